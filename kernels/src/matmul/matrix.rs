//! The padded matrix that products read and write.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::Floats;
use crate::simd::{LANES, Vector, load};

/// Products are computed for a multiple of this many rows.
pub const ROW_BLOCK: usize = 4;

/// Row-major, and padded with zeros to whole vectors and row blocks.
#[derive(Clone, Default)]
pub struct Matrix {
    pub(super) floats: Floats,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) stride: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        let (rows, columns) = (rows.next_multiple_of(ROW_BLOCK), columns.next_multiple_of(LANES));
        // An odd number of cache lines per row spreads a panel over all of the cache's sets.
        let stride = if columns < 64 { columns } else { columns.next_multiple_of(16) | 16 };
        Self { floats: Floats::zeros(rows * stride), rows, columns, stride }
    }

    /// The same in the memory of `floats`.
    pub fn zeros_in(floats: Floats, rows: usize, columns: usize) -> Self {
        let mut matrix = Self { floats, ..Self::zeros(0, columns) };
        matrix.set_rows(rows);
        matrix.clear();
        matrix
    }

    /// Its first `rows`, each with its padding.
    pub fn into_floats(mut self, rows: usize) -> Floats {
        self.floats.set_len(rows * self.stride);
        self.floats
    }

    /// Changes the number of rows, and keeps the memory. Rows that come into use again have the
    /// values that they had.
    pub fn set_rows(&mut self, rows: usize) {
        self.rows = rows.next_multiple_of(ROW_BLOCK);
        self.floats.set_len(self.floats.len().max(self.rows * self.stride));
    }

    /// Changes both sizes, and keeps the memory. Its values and its padding are then of no use.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn reshape(&mut self, rows: usize, columns: usize) {
        *self = Self { floats: std::mem::take(&mut self.floats), ..Self::zeros(0, columns) };
        self.set_rows(rows);
    }

    /// Leaves the columns from `columns` on out of products, or takes them in again. They keep their
    /// values. It cannot grow beyond the columns that it was made with.
    pub fn set_columns(&mut self, columns: usize) {
        assert!(columns.next_multiple_of(LANES) <= self.stride);
        self.columns = columns.next_multiple_of(LANES);
    }

    pub fn clear(&mut self) {
        self.floats[..self.rows * self.stride].fill(0.0);
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[[f32; LANES]] {
        assert!(row < self.rows);
        let start = row * self.stride;
        // SAFETY: there are `rows` rows of `stride` floats, and `columns` is at most `stride`.
        unsafe { self.floats.get_unchecked(start..start + self.columns) }.as_chunks().0
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [[f32; LANES]] {
        assert!(row < self.rows);
        let start = row * self.stride;
        // SAFETY: as in `row`.
        unsafe { self.floats.get_unchecked_mut(start..start + self.columns) }.as_chunks_mut().0
    }

    /// All its vectors, and how many of them each row takes. A loop can keep these in registers.
    #[inline(always)]
    pub fn vectors(&self) -> (&[[f32; LANES]], usize) {
        (self.floats.as_chunks().0, self.stride / LANES)
    }

    #[inline(always)]
    pub fn vectors_mut(&mut self) -> (&mut [[f32; LANES]], usize) {
        (self.floats.as_chunks_mut().0, self.stride / LANES)
    }

    pub fn set_row(&mut self, row: usize, values: &[f32]) {
        self.row_mut(row).as_flattened_mut()[..values.len()].copy_from_slice(values);
    }

    /// Moves the start of a row out, and leaves the row zero.
    pub fn take_row(&mut self, row: usize, values: &mut [f32]) {
        let row = self.row_mut(row).as_flattened_mut();
        values.copy_from_slice(&row[..values.len()]);
        row.fill(0.0);
    }

    /// Sets this to the transpose of the first `rows` rows of `other`, with zeros up to a whole vector.
    #[inline(always)]
    pub fn transpose_from<S: Simd>(&mut self, simd: S, other: &Self, rows: usize) {
        let floats = &mut self.floats[..self.rows * self.stride];
        Band { first: 0, floats, stride: self.stride }.transpose_from(simd, other, rows);
    }

    /// Cuts it into runs of rows that have about `floats` each.
    pub fn bands(&mut self, floats: usize) -> impl Iterator<Item = Band<'_>> {
        // Two vectors are a cache line of the matrix that a band is transposed from.
        let (stride, rows) =
            (self.stride, floats.div_ceil(self.stride).next_multiple_of(2 * LANES));
        let bands = self.floats[..self.rows * stride].chunks_mut(rows * stride).enumerate();
        bands.map(move |(at, floats)| Band { first: at * rows, floats, stride })
    }
}

/// Some rows of a matrix, for one thread to set.
pub struct Band<'a> {
    first: usize,
    floats: &'a mut [f32],
    stride: usize,
}

impl Band<'_> {
    pub fn rows(&self) -> Range<usize> {
        self.first..self.first + self.floats.len() / self.stride.max(1)
    }

    /// By its number in the whole matrix, and with its padding.
    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.floats[(row - self.first) * self.stride..][..self.stride]
    }

    /// Its part of [`Matrix::transpose_from`].
    #[inline(always)]
    pub fn transpose_from<S: Simd>(&mut self, simd: S, other: &Matrix, rows: usize) {
        let columns = self.rows().end.min(other.columns);
        for to_chunk in 0..rows.div_ceil(LANES) {
            for chunk in self.first / LANES..columns.div_ceil(LANES) {
                let mut block = [Vector::splat(simd, 0.0); LANES];
                for (vector, row) in block.iter_mut().zip(to_chunk * LANES..) {
                    if row < rows {
                        *vector = load(simd, &other.row(row)[chunk]);
                    }
                }
                // Interleaving the halves three times moves each lane to its mirror place.
                for _ in 0..LANES.ilog2() {
                    let before = block;
                    for at in 0..LANES / 2 {
                        block[2 * at] = before[at].zip_low(before[at + LANES / 2]);
                        block[2 * at + 1] = before[at].zip_high(before[at + LANES / 2]);
                    }
                }
                for (vector, row) in block.into_iter().zip(chunk * LANES..) {
                    if row < columns {
                        vector.store_array(&mut self.row_mut(row).as_chunks_mut().0[to_chunk]);
                    }
                }
            }
        }
    }
}
