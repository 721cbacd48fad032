//! The operations of feed-forward models, on one thread.

use std::ops::Range;

use fearless_simd::prelude::*;
use sparsemill_core::Result;
use sparsemill_kernels::matmul::{
    AccumulateTransposed, Activate, Assign, Fused, Matrix, Product, ROW_BLOCK, WhereActive,
};
use sparsemill_kernels::simd::add_scaled;
use sparsemill_kernels::{PrefetchQueue, SimdLevel, with_simd};

use super::{Cpu, fields, pick, vector};
use crate::backend::{Backend, Tensor};
use crate::layer_ops::{Bags, LayerOps, pair_count};

/// A tile's activations stay in the core's second cache, and each weight that is fetched serves
/// this many samples.
const TILE_ROWS: usize = 120;
/// The loops over a vector of this width are unrolled.
const USUAL_WIDTH: usize = 16;

/// As `with_simd!`, with a second copy of `$body` in which `$width` is a constant.
macro_rules! with_width {
    ($level:expr, $simd:ident, $width:ident => $body:expr) => {
        if $width == USUAL_WIDTH {
            with_simd!($level, $simd => {
                let $width = USUAL_WIDTH;
                $body
            })
        } else {
            with_simd!($level, $simd => $body)
        }
    };
}

fn multiply(
    (level, masks): (SimdLevel, &mut Vec<u64>),
    [left, right]: [&Matrix; 2],
    [rows, inner]: [usize; 2],
    fused: impl Fused,
    out: &mut Matrix,
) {
    let product = Product { left, right, rows, inner, avx512: level.avx512 };
    with_simd!(level, simd => match level.bf16 {
        Some(_) => product.compute_layer(simd, level, fused, out, &mut PrefetchQueue::default()),
        None => product.compute_sparse(simd, fused, out, masks),
    });
}

/// Calls `visit` with each run of values that lies in one row of `tensor` and in one of a flat
/// tensor `flat_width` wide: the row and the columns in the first, and then in the second.
fn for_each_run(
    tensor: Tensor,
    (flat_width, offset): (usize, usize),
    mut visit: impl FnMut((usize, Range<usize>), (usize, Range<usize>)),
) {
    let (mut flat_row, mut flat_column) = (offset / flat_width, offset % flat_width);
    for row in 0..tensor.rows {
        let mut column = 0;
        while column < tensor.columns {
            let len = (tensor.columns - column).min(flat_width - flat_column);
            visit((row, column..column + len), (flat_row, flat_column..flat_column + len));
            (column, flat_column) = (column + len, flat_column + len);
            if flat_column == flat_width {
                (flat_row, flat_column) = (flat_row + 1, 0);
            }
        }
    }
}

fn copy_run(
    from: &Matrix,
    run: (usize, Range<usize>),
    to: &mut Matrix,
    place: (usize, Range<usize>),
) {
    to.row_mut(place.0).as_flattened_mut()[place.1]
        .copy_from_slice(&from.row(run.0).as_flattened()[run.1]);
}

impl LayerOps for Cpu {
    fn tile_rows(&self) -> usize {
        TILE_ROWS
    }

    fn free_after(&mut self, last: Tensor) {
        self.in_use = last.index + 1;
    }

    fn unflatten(
        &mut self,
        flat: Tensor,
        offset: usize,
        [rows, columns]: [usize; 2],
    ) -> Result<Tensor> {
        let tensor = self.allocate(rows, columns);
        let (own, to) = self.matrices.split_at_mut(tensor.index);
        let (from, to) = (self.shared.read(own, flat), &mut to[0]);
        for_each_run(tensor, (flat.columns, offset), |own, of_flat| {
            copy_run(from, of_flat, to, own)
        });
        Ok(tensor)
    }

    fn flatten(&mut self, tensor: Tensor, flat: Tensor, offset: usize) -> Result<()> {
        let [from, to] = pick(&mut self.matrices, [tensor, flat]);
        for_each_run(tensor, (flat.columns, offset), |own, of_flat| {
            copy_run(from, own, to, of_flat)
        });
        Ok(())
    }

    fn transpose(&mut self, tensor: Tensor) -> Result<Tensor> {
        let transposed = self.allocate(tensor.columns, tensor.rows);
        let [from, to] = pick(&mut self.matrices, [tensor, transposed]);
        with_simd!(self.level, simd => to.transpose_from(simd, from, tensor.rows));
        Ok(transposed)
    }

    fn layer_weights(
        &mut self,
        flat: Tensor,
        offset: usize,
        size: [usize; 2],
    ) -> Result<[Tensor; 2]> {
        if let Some(shared) = self.shared.layer(flat, offset, size) {
            return Ok(shared);
        }
        let weight = self.unflatten(flat, offset, size)?;
        Ok([weight, self.transpose(weight)?])
    }

    fn linear(
        &mut self,
        input: Tensor,
        [weight, bias]: [Tensor; 2],
        rectifies: bool,
    ) -> Result<Tensor> {
        let (result, size) =
            (self.allocate(input.rows, weight.columns), [input.rows, input.columns]);
        let (own, out) = self.matrices.split_at_mut(result.index);
        let ([input, weight, offsets], out) =
            ([input, weight, bias].map(|it| self.shared.read(own, it)), &mut out[0]);
        let floor = if rectifies { 0.0 } else { f32::NEG_INFINITY };
        let offset_rows = &vec![0; size[0].next_multiple_of(ROW_BLOCK)];
        multiply(
            (self.level, &mut self.masks),
            [input, weight],
            size,
            Activate { offsets, offset_rows, floor },
            out,
        );
        Ok(result)
    }

    fn multiply(
        &mut self,
        [left, right]: [Tensor; 2],
        activations: Option<Tensor>,
    ) -> Result<Tensor> {
        let (result, size) = (self.allocate(left.rows, right.columns), [left.rows, left.columns]);
        let (inputs, out) = self.matrices.split_at_mut(result.index);
        let (factors, out) = ([left, right].map(|it| self.shared.read(inputs, it)), &mut out[0]);
        match activations.map(|tensor| &inputs[tensor.index]) {
            Some(activations) => multiply(
                (self.level, &mut self.masks),
                factors,
                size,
                WhereActive { activations },
                out,
            ),
            None => multiply((self.level, &mut self.masks), factors, size, Assign, out),
        }
        Ok(result)
    }

    fn accumulate(&mut self, gradient: Tensor, input: Tensor, sums: [Tensor; 2]) -> Result<()> {
        let size = [gradient.columns, gradient.rows];
        let [gradient, input, of_weight, of_bias] =
            pick(&mut self.matrices, [gradient, input, sums[0], sums[1]]);
        multiply(
            (self.level, &mut self.masks),
            [gradient, input],
            size,
            AccumulateTransposed,
            of_weight,
        );
        with_simd!(self.level, simd => for row in 0..size[1] {
            vector::add_scaled(simd, of_bias.row_mut(0), 1.0, gradient.row(row));
        });
        Ok(())
    }

    fn rectify_backward(&mut self, activations: Tensor, gradient: Tensor) -> Result<()> {
        let (rows, [activations, gradient]) =
            (gradient.rows, pick(&mut self.matrices, [activations, gradient]));
        with_simd!(self.level, _simd => for row in 0..rows {
            let values = gradient.row_mut(row).as_flattened_mut().iter_mut();
            for (value, &activation) in values.zip(activations.row(row).as_flattened()) {
                *value = if activation > 0.0 { *value } else { 0.0 };
            }
        });
        Ok(())
    }

    fn add_columns(
        &mut self,
        from: Tensor,
        columns: Range<usize>,
        to: Tensor,
        first: usize,
    ) -> Result<()> {
        let (rows, [from, to]) = (from.rows, pick(&mut self.matrices, [from, to]));
        with_simd!(self.level, simd => for row in 0..rows {
            let sums = &mut to.row_mut(row).as_flattened_mut()[first..first + columns.len()];
            add_scaled(simd, sums, &from.row(row).as_flattened()[columns.start..], 1.0);
        });
        Ok(())
    }

    fn add_products(&mut self, [first, second]: [Tensor; 2], to: Tensor) -> Result<()> {
        let (rows, [first, second, to]) = (to.rows, pick(&mut self.matrices, [first, second, to]));
        with_simd!(self.level, simd => for row in 0..rows {
            vector::add_product(simd, to.row_mut(row), first.row(row), second.row(row));
        });
        Ok(())
    }

    fn embed(&mut self, bags: Bags, rows: Tensor, columns: Range<usize>) -> Result<Tensor> {
        let (first, width) = (columns.start, columns.len());
        let result = self.allocate(bags.samples(), bags.fields * width);
        let [rows, out] = pick(&mut self.matrices, [rows, result]);
        with_width!(self.level, simd, width => fields::embed(simd, bags, rows, (first, width), out));
        Ok(result)
    }

    fn embed_backward(
        &mut self,
        bags: Bags,
        gradient: Tensor,
        of_rows: Tensor,
        columns: Range<usize>,
    ) -> Result<()> {
        let (first, width) = (columns.start, columns.len());
        let [gradient, of_rows] = pick(&mut self.matrices, [gradient, of_rows]);
        with_width!(self.level, simd, width => {
            fields::embed_backward(simd, bags, gradient, (first, width), of_rows)
        });
        Ok(())
    }

    fn factorize(&mut self, vectors: Tensor, width: usize, logits: Tensor) -> Result<()> {
        let size = [vectors.rows, vectors.columns];
        let [vectors, logits] = pick(&mut self.matrices, [vectors, logits]);
        with_width!(self.level, simd, width => fields::factorize(simd, vectors, size, width, logits));
        Ok(())
    }

    fn factorize_backward(
        &mut self,
        vectors: Tensor,
        width: usize,
        of_logits: Tensor,
        of_vectors: Tensor,
    ) -> Result<()> {
        let size = [vectors.rows, vectors.columns];
        let [vectors, of_logits, out] = pick(&mut self.matrices, [vectors, of_logits, of_vectors]);
        with_width!(self.level, simd, width => {
            fields::factorize_backward(simd, [vectors, of_logits], size, width, out)
        });
        Ok(())
    }

    fn pair_products(&mut self, vectors: Tensor, width: usize) -> Result<Tensor> {
        let size = [vectors.rows, vectors.columns];
        let result = self.allocate(size[0], pair_count(size[1], width));
        let [vectors, out] = pick(&mut self.matrices, [vectors, result]);
        with_width!(self.level, simd, width => fields::pair_products(simd, vectors, size, width, out));
        Ok(result)
    }

    fn pair_products_backward(
        &mut self,
        vectors: Tensor,
        width: usize,
        gradient: Tensor,
    ) -> Result<Tensor> {
        let size = [vectors.rows, vectors.columns];
        let result = self.zeros(size[0], size[1])?;
        let [vectors, gradient, out] = pick(&mut self.matrices, [vectors, gradient, result]);
        with_width!(self.level, simd, width => {
            fields::pair_products_backward(simd, [vectors, gradient], size, width, out)
        });
        Ok(result)
    }

    fn logistic_loss(&mut self, logits: Tensor, labels: &[f32]) -> Result<Tensor> {
        let result = self.allocate(logits.rows, 1);
        let [logits, gradient] = pick(&mut self.matrices, [logits, result]);
        for (row, &label) in labels.iter().enumerate() {
            let logit = logits.row(row)[0][0];
            let small = libm::expf(-logit.abs());
            self.loss += f64::from(logit.max(0.0) - label * logit + libm::log1pf(small));
            gradient.row_mut(row)[0][0] =
                if logit < 0.0 { small } else { 1.0 } / (1.0 + small) - label;
        }
        Ok(result)
    }

    fn class_loss(&mut self, logits: Tensor, classes: &[u32]) -> Result<Tensor> {
        let result = self.allocate(logits.rows, logits.columns);
        let [logits, gradient] = pick(&mut self.matrices, [logits, result]);
        for (row, &class) in classes.iter().enumerate() {
            let logits = &logits.row(row).as_flattened()[..result.columns];
            let shares = &mut gradient.row_mut(row).as_flattened_mut()[..result.columns];
            let top = logits.iter().copied().fold(f32::MIN, f32::max);
            shares
                .iter_mut()
                .zip(logits)
                .for_each(|(share, logit)| *share = libm::expf(logit - top));
            let sum: f32 = shares.iter().sum();
            self.loss += f64::from(libm::logf(sum) + top - logits[class as usize]);
            shares.iter_mut().for_each(|share| *share /= sum);
            shares[class as usize] -= 1.0;
        }
        Ok(result)
    }
}
