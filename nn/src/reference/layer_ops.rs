//! The operations of feed-forward models, as their formulas read.

use std::ops::Range;

use ndarray::{Array2, ArrayView1, Axis, s};
use sparsemill_core::Result;

use super::{Reference, softmax};
use crate::backend::Tensor;
use crate::layer_ops::{Bags, LayerOps};

/// The columns of both vectors of each pair.
fn pairs(columns: usize, width: usize) -> Vec<[Range<usize>; 2]> {
    let earlier = |first: usize| (0..first).map(move |second| [first, second]);
    let pairs = (0..columns / width).flat_map(earlier);
    pairs.map(|pair| pair.map(|at| at * width..(at + 1) * width)).collect()
}

/// For each entry: its sample, its field's columns, its row and its weight.
fn entries(bags: Bags, width: usize) -> Vec<(usize, Range<usize>, usize, f64)> {
    let of_bag = |bag: usize| {
        let (sample, first) = (bag / bags.fields, bag % bags.fields * width);
        let entry = move |at: usize| {
            (sample, first..first + width, bags.rows[at] as usize, bags.weights[at].into())
        };
        bags.entries(bag).map(entry)
    };
    (0..bags.starts.len() - 1).flat_map(of_bag).collect()
}

impl Reference {
    fn pair_gradients(&self, vectors: Tensor, width: usize, of_pairs: &Array2<f64>) -> Array2<f64> {
        let (vectors, mut sums) =
            (self.copy(vectors), Array2::zeros((vectors.rows, vectors.columns)));
        for (pair, factors) in pairs(vectors.ncols(), width).into_iter().zip(of_pairs.columns()) {
            for [own, other] in [[0, 1], [1, 0]].map(|sides| sides.map(|side| pair[side].clone())) {
                let term = &vectors.slice(s![.., other]) * &factors.insert_axis(Axis(1));
                sums.slice_mut(s![.., own]).scaled_add(1.0, &term);
            }
        }
        sums
    }
}

impl LayerOps for Reference {
    fn unflatten(&mut self, flat: Tensor, offset: usize, size: [usize; 2]) -> Result<Tensor> {
        let values = Vec::from_iter(self.copy(flat));
        Ok(self.add(Array2::from_shape_fn(size, |(row, at)| values[offset + row * size[1] + at])))
    }

    fn flatten(&mut self, tensor: Tensor, flat: Tensor, offset: usize) -> Result<()> {
        let values = self.copy(tensor);
        let places = self.tensors[flat.index].iter_mut().skip(offset);
        places.zip(&values).for_each(|(to, from)| *to = *from);
        Ok(())
    }

    fn transpose(&mut self, tensor: Tensor) -> Result<Tensor> {
        Ok(self.add(self.copy(tensor).reversed_axes()))
    }

    fn linear(
        &mut self,
        input: Tensor,
        [weight, bias]: [Tensor; 2],
        rectifies: bool,
    ) -> Result<Tensor> {
        let sums = self.copy(input).dot(&self.copy(weight)) + self.copy(bias);
        Ok(self.add(sums.mapv(|sum| if rectifies { sum.max(0.0) } else { sum })))
    }

    fn multiply(
        &mut self,
        [left, right]: [Tensor; 2],
        activations: Option<Tensor>,
    ) -> Result<Tensor> {
        let product = self.add(self.copy(left).dot(&self.copy(right)));
        activations.into_iter().try_for_each(|it| self.rectify_backward(it, product))?;
        Ok(product)
    }

    fn accumulate(&mut self, gradient: Tensor, input: Tensor, sums: [Tensor; 2]) -> Result<()> {
        let (gradient, input) = (self.copy(gradient), self.copy(input));
        self.tensors[sums[0].index] += &gradient.t().dot(&input);
        self.tensors[sums[1].index] += &gradient.sum_axis(Axis(0));
        Ok(())
    }

    fn rectify_backward(&mut self, activations: Tensor, gradient: Tensor) -> Result<()> {
        let is_active = self.copy(activations).mapv(|value| f64::from(value > 0.0));
        self.tensors[gradient.index] *= &is_active;
        Ok(())
    }

    fn add_columns(
        &mut self,
        from: Tensor,
        columns: Range<usize>,
        to: Tensor,
        first: usize,
    ) -> Result<()> {
        let (from, places) = (self.copy(from), first..first + columns.len());
        self.tensors[to.index]
            .slice_mut(s![.., places])
            .scaled_add(1.0, &from.slice(s![.., columns]));
        Ok(())
    }

    fn add_products(&mut self, [first, second]: [Tensor; 2], to: Tensor) -> Result<()> {
        let products = self.copy(first) * self.copy(second);
        self.tensors[to.index] += &products;
        Ok(())
    }

    fn embed(&mut self, bags: Bags, rows: Tensor, columns: Range<usize>) -> Result<Tensor> {
        let mut sums = Array2::zeros((bags.samples(), bags.fields * columns.len()));
        for (sample, field, row, weight) in entries(bags, columns.len()) {
            let values = self.tensors[rows.index].slice(s![row, columns.clone()]);
            sums.slice_mut(s![sample, field]).scaled_add(weight, &values);
        }
        Ok(self.add(sums))
    }

    fn embed_backward(
        &mut self,
        bags: Bags,
        gradient: Tensor,
        of_rows: Tensor,
        columns: Range<usize>,
    ) -> Result<()> {
        let gradient = self.copy(gradient);
        for (sample, field, row, weight) in entries(bags, columns.len()) {
            let mut sums = self.tensors[of_rows.index].slice_mut(s![row, columns.clone()]);
            sums.scaled_add(weight, &gradient.slice(s![sample, field]));
        }
        Ok(())
    }

    fn factorize(&mut self, vectors: Tensor, width: usize, logits: Tensor) -> Result<()> {
        let products = self.pair_products(vectors, width)?;
        let sums = self.copy(products).sum_axis(Axis(1)).insert_axis(Axis(1));
        self.tensors[logits.index] += &sums;
        Ok(())
    }

    fn factorize_backward(
        &mut self,
        vectors: Tensor,
        width: usize,
        of_logits: Tensor,
        of_vectors: Tensor,
    ) -> Result<()> {
        let each = Array2::ones((1, pairs(vectors.columns, width).len()));
        let gradients = self.pair_gradients(vectors, width, &self.copy(of_logits).dot(&each));
        self.tensors[of_vectors.index] += &gradients;
        Ok(())
    }

    fn pair_products(&mut self, vectors: Tensor, width: usize) -> Result<Tensor> {
        let (pairs, vectors) = (pairs(vectors.columns, width), self.copy(vectors));
        Ok(self.add(Array2::from_shape_fn((vectors.nrows(), pairs.len()), |(sample, pair)| {
            let [first, second]: [ArrayView1<f64>; 2] =
                pairs[pair].clone().map(|columns| vectors.slice(s![sample, columns]));
            first.dot(&second)
        })))
    }

    fn pair_products_backward(
        &mut self,
        vectors: Tensor,
        width: usize,
        gradient: Tensor,
    ) -> Result<Tensor> {
        Ok(self.add(self.pair_gradients(vectors, width, &self.copy(gradient))))
    }

    fn logistic_loss(&mut self, logits: Tensor, labels: &[f32]) -> Result<Tensor> {
        let mut values = self.copy(logits);
        for (value, label) in values.iter_mut().zip(labels.iter().copied().map(f64::from)) {
            self.loss += value.max(0.0) + (-value.abs()).exp().ln_1p() - label * *value;
            *value = 1.0 / (1.0 + (-*value).exp()) - label;
        }
        Ok(self.add(values))
    }

    fn class_loss(&mut self, logits: Tensor, classes: &[u32]) -> Result<Tensor> {
        let mut values = self.copy(logits);
        for (mut row, &class) in values.rows_mut().into_iter().zip(classes) {
            let shares = softmax(row.view());
            row.assign(&shares);
            self.loss -= row[class as usize].ln();
            row[class as usize] -= 1.0;
        }
        Ok(self.add(values))
    }
}
