//! Products that skip the zeros of their left matrix.
//!
//! A ReLU leaves half of a layer's outputs zero, and of their gradients too, and training leaves
//! many more. The other terms are summed in the dense product's order, so the result is the same.

use std::ops::Range;

use fearless_simd::{f32x8, f32x16, prelude::*};

use super::fused::read_at;
use super::{Fused, Matrix, Product};
use crate::lanes::Lanes;
use crate::prefetch_queue::PrefetchQueue;
use crate::simd::{LANES, load};

/// The steps of the inner dimension that one mask covers. Their part of a panel stays in L1.
const SPAN: usize = u64::BITS as usize;
/// Narrower results do not repay the search for zeros.
const MIN_COLUMNS: usize = 64;
/// The share of values, in percent, up to which skipping the rest is faster.
const MAX_DENSITY: usize = 55;
const MAX_DENSITY_WITH_AVX512: usize = 25;

/// How many rows of the left matrix are taken at once, so that they stay in the core's second cache.
const TILE_ROWS: usize = 192;
/// A tile is dense, with no search of it, if this many of its rows have no zeros to speak of.
const PROBED_ROWS: usize = 4;

/// A product whose sizes have been checked against its result's.
struct Masked<'a, F> {
    product: Product<'a>,
    fused: F,
    out: &'a mut Matrix,
    /// The span's first step, and the first row of the result that is being computed.
    first: usize,
    first_row: usize,
    /// For each of those rows, a bit for each step of the span whose factor is not zero.
    masks: &'a [u64],
    /// The first that has not been computed.
    column: usize,
}

impl Product<'_> {
    /// As [`Self::compute`], but faster if most of `left` is zero. `masks` is room to work in.
    #[inline(never)]
    pub fn compute_sparse<S: Simd, F: Fused>(
        self,
        simd: S,
        fused: F,
        out: &mut Matrix,
        masks: &mut Vec<u64>,
    ) {
        let product = self.checked(fused, out);
        let left_rows = if F::TRANSPOSED { self.inner } else { product.rows };
        for first in (0..left_rows).step_by(TILE_ROWS) {
            let some = first..left_rows.min(first + TILE_ROWS);
            let tile = if F::TRANSPOSED { (0..product.rows, some) } else { (some, 0..self.inner) };
            product.compute_sparse_tile(simd, tile, fused, out, masks);
        }
    }

    #[inline(always)]
    fn compute_sparse_tile<S: Simd, F: Fused>(
        self,
        simd: S,
        (rows, inner): (Range<usize>, Range<usize>),
        fused: F,
        out: &mut Matrix,
        masks: &mut Vec<u64>,
    ) {
        let limit = self.avx512.map_or(MAX_DENSITY, |_| MAX_DENSITY_WITH_AVX512);
        let (left_rows, len) =
            if F::TRANSPOSED { (&inner, rows.len()) } else { (&rows, inner.len()) };
        let probed = left_rows.clone().take(PROBED_ROWS);
        let zeros =
            |row| self.left.row(row).as_flattened()[..len].iter().filter(|&&it| it == 0.0).count();
        let is_sparse = out.columns >= MIN_COLUMNS
            && probed.map(zeros).sum::<usize>() >= len
            && 100 * self.find_values::<S, F>(simd, (&rows, &inner), masks)
                < limit * rows.len() * inner.len();
        if !is_sparse {
            return self.compute_tile(
                simd,
                (rows, inner),
                fused,
                out,
                &mut PrefetchQueue::default(),
            );
        }
        for (masks, first) in masks.chunks_exact(rows.len()).zip(inner.step_by(SPAN)) {
            let first_row = rows.start;
            let mut masked =
                Masked { product: self, fused, out, first, first_row, masks, column: 0 };
            simd.vectorize(
                #[inline(always)]
                || {
                    masked.panels::<f32x16<S>, 4>(simd);
                    masked.panels::<f32x16<S>, 3>(simd);
                    masked.panels::<f32x16<S>, 2>(simd);
                    masked.panels::<f32x8<S>, 1>(simd);
                },
            );
        }
    }

    /// Sets the masks of each span in turn, and counts their bits.
    fn find_values<S: Simd, F: Fused>(
        &self,
        simd: S,
        (rows, inner): (&Range<usize>, &Range<usize>),
        masks: &mut Vec<u64>,
    ) -> usize {
        masks.clear();
        masks.resize(inner.len().div_ceil(SPAN) * rows.len(), 0);
        simd.vectorize(
            #[inline(always)]
            || {
                let firsts = inner.clone().step_by(SPAN);
                for (first, masks) in firsts.zip(masks.chunks_exact_mut(rows.len().max(1))) {
                    let len = SPAN.min(inner.end - first);
                    if F::TRANSPOSED {
                        mask_columns(self.left, first, len, masks);
                    } else {
                        mask_rows(simd, (self.left, rows.start), first, len, masks);
                    }
                }
                masks.iter().map(|mask| mask.count_ones() as usize).sum()
            },
        )
    }
}

/// Marks the values in `len` rows from `first` on, in a mask for each column.
#[inline(always)]
fn mask_columns(matrix: &Matrix, first: usize, len: usize, masks: &mut [u64]) {
    for step in 0..len {
        for (mask, &value) in masks.iter_mut().zip(matrix.row(first + step).as_flattened()) {
            *mask |= u64::from(value != 0.0) << step;
        }
    }
}

/// Marks the values in `len` columns from `first` on, in a mask for each row from `first_row` on.
#[inline(always)]
fn mask_rows<S: Simd>(
    simd: S,
    (matrix, first_row): (&Matrix, usize),
    first: usize,
    len: usize,
    masks: &mut [u64],
) {
    for (row, mask) in (first_row..).zip(masks) {
        let vectors = &matrix.row(row)[first / LANES..][..len.div_ceil(LANES)];
        let mut zeros = 0;
        for (at, lanes) in vectors.iter().enumerate() {
            zeros |= load(simd, lanes).simd_eq(0.0).to_bitmask() << (at * LANES);
        }
        *mask = !zeros & (u64::MAX >> (SPAN - len));
    }
}

impl<F: Fused> Masked<'_, F> {
    /// Adds the span's terms to as many panels of `N` vectors as there is room for.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn panels<V: Lanes, const N: usize>(&mut self, token: V::Token) {
        let (Product { left, right, inner, .. }, fused) = (self.product, self.fused);
        let (row_step, inner_step) =
            if F::TRANSPOSED { (1, left.stride) } else { (left.stride, 1) };
        let (out_start, out_stride) = (self.out.floats.as_mut_ptr(), self.out.stride);
        let (first, is_last) = (self.first, self.first + SPAN >= inner);
        while self.column + N * V::LEN <= self.out.columns {
            let column = |n: usize| self.column + n * V::LEN;
            for (row, &mask) in (self.first_row..).zip(self.masks) {
                let address = |n: usize| out_start.wrapping_add(row * out_stride + column(n));
                // SAFETY: each mask is for one of the checked rows, with bits only for steps
                // below `inner`, and the panel ends within the columns of `out` and `right`.
                unsafe {
                    let mut sums = [V::splat(token, 0.0); N];
                    for n in 0..N {
                        sums[n] = match first {
                            0 => fused.start(token, (row, column(n)), address(n)),
                            _ => V::read(token, address(n)),
                        };
                    }
                    let (left, mut steps) = (left.floats.as_ptr().add(row * row_step), mask);
                    while steps != 0 {
                        let k = first + steps.trailing_zeros() as usize;
                        let factor = V::splat(token, *left.add(k * inner_step));
                        for n in 0..N {
                            let other = read_at(token, right, (k, column(n)));
                            sums[n] = sums[n].add_product(factor, other);
                        }
                        steps &= steps - 1;
                    }
                    for n in 0..N {
                        if is_last {
                            sums[n] = fused.finish(token, (row, column(n)), sums[n]);
                        }
                        sums[n].write(address(n));
                    }
                }
            }
            self.column += N * V::LEN;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{AccumulateTransposed, Activate, WhereActive};
    use super::*;
    use crate::SimdLevel;
    use crate::simd::with_simd;

    /// One value in `period` is not zero. They are fractions, so the order of summing shows.
    fn filled(rows: usize, columns: usize, period: usize) -> Matrix {
        let mut matrix = Matrix::zeros(rows, columns);
        for at in (0..rows * columns).step_by(period) {
            matrix.row_mut(at / columns).as_flattened_mut()[at % columns] = (at as f32 + 0.5).sin();
        }
        matrix
    }

    fn assert_same<F: Fused>(left: &Matrix, [rows, inner, columns]: [usize; 3], fused: F) {
        let right = &filled(inner, columns, 1);
        for level in SimdLevel::available() {
            let product = Product { left, right, rows, inner, avx512: None };
            let [mut dense, mut sparse] = [(); 2].map(|()| filled(rows, columns, 1));
            let masks = &mut Vec::new();
            with_simd!(level, simd => {
                product.compute(simd, fused, &mut dense, &mut PrefetchQueue::default());
                product.compute_sparse(simd, fused, &mut sparse, masks);
            });
            assert!(masks.iter().any(|&mask| mask != 0));
            (0..rows).for_each(|row| assert_eq!(sparse.row(row), dense.row(row)));
        }
    }

    #[test]
    fn skipping_zeros_gives_the_dense_products_floats() {
        for size in [
            [4, 2, 64],
            [13, 64, 112],
            [30, 65, 100],
            [7, 200, 183],
            [120, 130, 72],
            [401, 390, 64],
        ] {
            let [rows, inner, columns] = size;
            let (left, other) = (&filled(rows, inner, 3), &filled(rows, columns, 2));
            assert_same(left, size, WhereActive { activations: other });
            let offset_rows = &[0; 404];
            assert_same(left, size, Activate { offsets: other, offset_rows, floor: 0.0 });
            assert_same(&filled(inner, rows, 7), size, AccumulateTransposed);
        }
    }
}
