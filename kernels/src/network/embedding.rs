//! Moves a tile's rows into padded buffers, and their gradients back out.

use std::ops::Range;

use fearless_simd::prelude::*;
use sparsemill_core::shape::{ITEMS, Shape, USERS};

use super::Embeddings;
use crate::Batch;
use crate::matmul::Matrix;
use crate::simd::{Vector, add_scaled, copy_into, load, load_short};

/// The three parts of some rows, or of their gradients.
pub struct Parts {
    pub product: Matrix,
    pub tower: Matrix,
    /// Empty if rows have no bias.
    pub bias: Vec<f32>,
}

/// A tile's users, or its items.
pub struct Side {
    factors: usize,
    tower_columns: usize,
    width: usize,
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
            factors: shape.factors,
            tower_columns: shape.tower_columns,
            width: shape.row_width(),
            values: parts(),
            gradients: parts(),
        }
    }

    #[inline(always)]
    pub fn gather<'a, S: Simd>(&mut self, simd: S, rows: impl Iterator<Item = &'a [f32]>) {
        for (index, row) in rows.enumerate() {
            let (product, rest) = row.split_at(self.factors);
            let (tower, bias) = rest.split_at(self.tower_columns);
            copy_into(simd, self.values.product.row_mut(index), product);
            copy_into(simd, self.values.tower.row_mut(index), tower);
            if let [bias] = bias {
                self.values.bias[index] = *bias;
            }
        }
    }

    /// Adds the gradient of the tile's row `n` to row `places[n]` of `sums`.
    #[inline(always)]
    pub fn scatter<S: Simd>(&self, simd: S, places: &[u32], sums: &mut [f32]) {
        for (index, &place) in places.iter().enumerate() {
            let row = &mut sums[place as usize * self.width..][..self.width];
            let (product, rest) = row.split_at_mut(self.factors);
            let (tower, bias) = rest.split_at_mut(self.tower_columns);
            add_scaled(simd, product, self.gradients.product.row(index).as_flattened(), 1.0);
            add_scaled(simd, tower, self.gradients.tower.row(index).as_flattened(), 1.0);
            if let [bias] = bias {
                *bias += self.gradients.bias[index];
            }
        }
    }
}

/// Adds the gradients of the L2 term of `groups`, and returns the term.
#[inline(always)]
pub fn penalize<S: Simd>(
    simd: S,
    batch: &Batch,
    groups: Range<usize>,
    tables: [Embeddings; 2],
    l2: f32,
    gradients: &mut [&mut [f32]; 2],
) -> f64 {
    let mut squares = Vector::splat(simd, 0.0);
    for group in groups {
        let (samples, first) = (batch.samples_in(group), group * batch.group_len);
        squares += penalize_row(simd, tables[USERS], group, l2 * samples as f32, gradients[USERS]);
        for entry in first..first + samples {
            squares += penalize_row(simd, tables[ITEMS], entry, l2, gradients[ITEMS]);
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
    let mut squares = load_short(simd, rest) * load_short(simd, rest);
    for lanes in whole {
        squares = load(simd, lanes).mul_add(load(simd, lanes), squares);
    }
    squares * weight
}
