//! Moves a tile's rows into padded buffers, and their gradients back out.

use std::ops::Range;

use fearless_simd::prelude::*;
use sparsemill_kernels::matmul::Matrix;
use sparsemill_kernels::simd::{LANES, Vector, add_scaled, copy_from, copy_into, load};

use super::{Embeddings, unrolled_for};
use crate::batch::Batch;
use crate::shape::{Shape, USERS};

/// The default model's factors, tower columns and row width.
const USUAL_WIDTHS: [usize; 3] = [8, 32, 40];

/// The three parts of some rows, or of their gradients.
pub struct Parts {
    pub product: Matrix,
    pub tower: Matrix,
    /// Empty if rows have no bias.
    pub bias: Vec<f32>,
}

/// A tile's users, or its items.
pub struct Side {
    /// Of the product's part, the tower's, and a whole row.
    widths: [usize; 3],
    pub values: Parts,
    pub gradients: Parts,
}

impl Side {
    pub fn new(shape: &Shape, rows: usize) -> Self {
        let parts = || Parts {
            product: Matrix::zeros(rows, shape.factors),
            tower: Matrix::zeros(rows, shape.tower_columns),
            bias: vec![0.0; if shape.row_bias { rows } else { 0 }],
        };
        Self {
            widths: [shape.factors, shape.tower_columns, shape.row_width()],
            values: parts(),
            gradients: parts(),
        }
    }

    #[inline(always)]
    pub fn gather<'a, S: Simd>(&mut self, simd: S, rows: impl Iterator<Item = &'a [f32]>) {
        unrolled_for!(USUAL_WIDTHS, widths = self.widths => self.gather_as(simd, widths, rows));
    }

    #[inline(always)]
    fn gather_as<'a, S: Simd>(
        &mut self,
        simd: S,
        [factors, tower_columns, width]: [usize; 3],
        rows: impl Iterator<Item = &'a [f32]>,
    ) {
        for (index, row) in rows.enumerate() {
            let (product, rest) = row[..width].split_at(factors);
            let (tower, bias) = rest.split_at(tower_columns);
            copy_into(simd, self.values.product.row_mut(index), product);
            copy_into(simd, self.values.tower.row_mut(index), tower);
            if let [bias] = bias {
                self.values.bias[index] = *bias;
            }
        }
    }

    /// Adds the gradient of the tile's row `n` to row `places[n]` of `sums`.
    #[inline(always)]
    pub fn scatter<S: Simd>(&self, simd: S, places: &[u32], sums: &mut Sums) {
        unrolled_for!(USUAL_WIDTHS, widths = self.widths => self.scatter_as(simd, widths, places, sums));
    }

    #[inline(always)]
    fn scatter_as<S: Simd>(
        &self,
        simd: S,
        [factors, tower_columns, width]: [usize; 3],
        places: &[u32],
        sums: &mut Sums,
    ) {
        for (index, &place) in places.iter().enumerate() {
            let (row, is_new) = sums.row(place, width);
            let (product, rest) = row.split_at_mut(factors);
            let (tower, bias) = rest.split_at_mut(tower_columns);
            let (of_product, of_tower) =
                (self.gradients.product.row(index), self.gradients.tower.row(index));
            if is_new {
                copy_from(simd, product, of_product);
                copy_from(simd, tower, of_tower);
            } else {
                add_scaled(simd, product, of_product.as_flattened(), 1.0);
                add_scaled(simd, tower, of_tower.as_flattened(), 1.0);
            }
            if let [bias] = bias {
                *bias = self.gradients.bias[index] + if is_new { 0.0 } else { *bias };
            }
        }
    }
}

/// A batch's gradients for one table. Rows mostly come in order and once, so they are not zeroed
/// beforehand.
pub struct Sums<'a> {
    floats: &'a mut [f32],
    /// From here on the floats are left over from earlier use.
    end: usize,
}

impl<'a> Sums<'a> {
    pub fn new(floats: &'a mut [f32]) -> Self {
        Self { floats, end: 0 }
    }

    /// Adds to what the floats hold.
    pub fn continued(floats: &'a mut [f32]) -> Self {
        Self { end: floats.len(), floats }
    }

    /// With whether it is new, and so has to be set.
    #[inline(always)]
    pub fn row(&mut self, place: u32, width: usize) -> (&mut [f32], bool) {
        let start = place as usize * width;
        if start > self.end {
            self.floats[self.end..start].fill(0.0);
        }
        let is_new = start >= self.end;
        self.end = self.end.max(start + width);
        (&mut self.floats[start..][..width], is_new)
    }

    pub fn finish(self) {
        self.floats[self.end..].fill(0.0);
    }
}

/// For one table, adds the gradients of the L2 term of `groups`, which have been scattered, and
/// returns the term.
#[inline(always)]
pub fn penalize<S: Simd>(
    simd: S,
    (batch, groups): (&Batch, Range<usize>),
    (table, rows): (usize, Embeddings),
    l2: f32,
    sums: &mut Sums,
) -> f64 {
    if l2 == 0.0 {
        return 0.0;
    }
    let mut squares = Vector::splat(simd, 0.0);
    for group in groups {
        let (samples, first) = (batch.samples_in(group), group * batch.group_len);
        let (entries, weight) = if table == USERS {
            (group..group + 1, l2 * samples as f32)
        } else {
            (first..first + samples, l2)
        };
        for entry in entries {
            squares += penalize_row(simd, rows, entry, weight, sums.floats);
        }
    }
    f64::from(squares.reduce_sum()) / 2.0
}

#[inline(always)]
fn penalize_row<S: Simd>(
    simd: S,
    table: Embeddings,
    entry: usize,
    weight: f32,
    gradients: &mut [f32],
) -> Vector<S> {
    let row = table.rows.weights(table.slot(entry));
    let start = table.places[entry] as usize * row.len();
    add_scaled(simd, &mut gradients[start..start + row.len()], row, weight);
    let (whole, rest) = row.as_chunks();
    let mut squares = Vector::splat(simd, rest.iter().map(|x| x * x).sum::<f32>() / LANES as f32);
    for lanes in whole {
        squares = load(simd, lanes).mul_add(load(simd, lanes), squares);
    }
    squares * weight
}
