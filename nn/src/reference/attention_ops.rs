//! The operations of transformers, as their formulas read.

use std::ops::Range;

use ndarray::{Array1, Array2, Axis, s};
use sparsemill_core::Result;

use super::{Reference, softmax};
use crate::attention_ops::{AttentionOps, NORM_EPSILON, Sequences};
use crate::backend::Tensor;

/// One head of one position, and what it attends to.
struct Query {
    row: usize,
    head: usize,
    /// Of the keys and values.
    rows: Range<usize>,
    /// Of the query, the key and the value.
    columns: [Range<usize>; 3],
    factor: f64,
    shares: Array1<f64>,
}

fn queries(sequences: Sequences, projections: &Array2<f64>, bias: &Array2<f64>) -> Vec<Query> {
    let (heads, mut all) = (bias.nrows(), Vec::new());
    let width = projections.ncols() / 3 / heads;
    for (first, row) in
        sequences.rows().flat_map(|rows| rows.clone().map(move |row| (rows.start, row)))
    {
        for head in 0..heads {
            let columns =
                [0, 1, 2].map(|part| (part * heads + head) * width).map(|at| at..at + width);
            let (rows, factor) = (first..row + 1, (width as f64).sqrt().recip());
            let keys = projections.slice(s![rows.clone(), columns[1].clone()]);
            let scores = keys.dot(&projections.slice(s![row, columns[0].clone()])) * factor
                + Array1::from_iter(rows.clone().map(|key| bias[[head, row - key]]));
            all.push(Query { row, head, rows, columns, factor, shares: softmax(scores.view()) });
        }
    }
    all
}

impl AttentionOps for Reference {
    fn rms_norm(&mut self, input: Tensor) -> Result<[Tensor; 2]> {
        let mean_squares = self.copy(input).pow2().sum_axis(Axis(1)) / input.columns as f64;
        let factors = (mean_squares + f64::from(NORM_EPSILON)).sqrt().recip().insert_axis(Axis(1));
        Ok([self.add(self.copy(input) * &factors), self.add(factors)])
    }

    fn rms_norm_backward(
        &mut self,
        rows_and_factors: [Tensor; 2],
        gradient: Tensor,
        of_input: Tensor,
    ) -> Result<()> {
        let ([rows, factors], gradient) =
            (rows_and_factors.map(|it| self.copy(it)), self.copy(gradient));
        let along = (&rows * &gradient).sum_axis(Axis(1)) / rows.ncols() as f64;
        self.tensors[of_input.index] += &((gradient - rows * along.insert_axis(Axis(1))) * factors);
        Ok(())
    }

    fn attend(&mut self, sequences: Sequences, inputs: [Tensor; 2]) -> Result<Tensor> {
        let [projections, bias] = inputs.map(|it| self.copy(it));
        let mut results = Array2::zeros((projections.nrows(), projections.ncols() / 3));
        for Query { row, rows, columns: [own, _, value], shares, .. } in
            queries(sequences, &projections, &bias)
        {
            results
                .slice_mut(s![row, own])
                .assign(&shares.dot(&projections.slice(s![rows, value])));
        }
        Ok(self.add(results))
    }

    fn attend_backward(
        &mut self,
        sequences: Sequences,
        inputs: [Tensor; 2],
        gradient: Tensor,
        of_bias: Tensor,
    ) -> Result<Tensor> {
        let ([projections, bias], gradient) = (inputs.map(|it| self.copy(it)), self.copy(gradient));
        let mut sums = Array2::zeros(projections.dim());
        for Query { row, head, rows, columns, factor, shares } in
            queries(sequences, &projections, &bias)
        {
            let [query, key, value] =
                columns.map(|columns| move |row: usize| s![row, columns.clone()]);
            let of_result = gradient.slice(query(row));
            let of_shares = Array1::from_iter(
                rows.clone().map(|at| projections.slice(value(at)).dot(&of_result)),
            );
            let of_scores = &shares * &(&of_shares - shares.dot(&of_shares));
            for ((at, share), of_score) in rows.zip(shares).zip(of_scores) {
                sums.slice_mut(value(at)).scaled_add(share, &of_result);
                sums.slice_mut(key(at))
                    .scaled_add(factor * of_score, &projections.slice(query(row)));
                sums.slice_mut(query(row))
                    .scaled_add(factor * of_score, &projections.slice(key(at)));
                self.tensors[of_bias.index][[head, row - at]] += of_score;
            }
        }
        Ok(self.add(sums))
    }
}
