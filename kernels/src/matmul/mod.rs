//! Blocked matrix products, with the work that follows each one fused into it.
//!
//! A block of the result stays in registers for the whole inner dimension. The panel of the right
//! matrix that feeds it stays in L1 while the left matrix streams past.

mod fused;
mod matrix;

use fearless_simd::{f32x8, f32x16, prelude::*};

pub use self::fused::{AccumulateTransposed, Activate, Assign, Fused, WhereActive};
use self::fused::{Floating, Place, read_at};
pub use self::matrix::{Matrix, ROW_BLOCK};
use crate::prefetch::PrefetchQueue;

/// The product of `rows` × `inner` of `left` with `inner` rows of `right`.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: &'a Matrix,
    pub right: &'a Matrix,
    pub rows: usize,
    pub inner: usize,
}

impl Product<'_> {
    /// Computes it into `out`, and lets `queue` fetch a row for each block.
    #[inline(never)]
    pub fn compute<S: Simd, F: Fused>(
        self,
        simd: S,
        fused: F,
        out: &mut Matrix,
        queue: &mut PrefetchQueue,
    ) {
        simd.vectorize(
            #[inline(always)]
            || self.compute_with(simd, widest_panel::<S>(), fused, out, queue),
        );
    }

    #[inline(always)]
    fn compute_with<S: Simd, F: Fused>(
        mut self,
        simd: S,
        widest_panel: usize,
        fused: F,
        out: &mut Matrix,
        queue: &mut PrefetchQueue,
    ) {
        self.rows = self.rows.next_multiple_of(ROW_BLOCK);
        let left_size =
            if F::TRANSPOSED { (self.inner, self.rows) } else { (self.rows, self.inner) };
        assert!(left_size.0 <= self.left.rows && left_size.1 <= self.left.columns);
        assert!(self.inner <= self.right.rows && self.right.columns == out.columns);
        assert!(self.rows <= out.rows && fused.fits(self.rows, out));
        let mut column = 0;
        while column < out.columns {
            let width = (out.columns - column).min(widest_panel);
            // SAFETY: the sizes are checked above, and each panel is at most `width` wide, as
            // `columns` is a multiple of 8.
            column += unsafe {
                match width {
                    32.. => {
                        self.panel::<S, f32x16<S>, F, 2, 6, 12>(simd, fused, column, out, queue)
                    }
                    16.. => {
                        self.panel::<S, f32x16<S>, F, 1, 6, 12>(simd, fused, column, out, queue)
                    }
                    _ => self.panel::<S, f32x8<S>, F, 1, 8, 8>(simd, fused, column, out, queue),
                }
            };
        }
    }

    /// Computes the `N` vectors of columns from `column` on, and returns their width. Blocks
    /// have `M` rows for as many runs of `RUN` rows as there are, and then [`ROW_BLOCK`].
    ///
    /// # Safety
    /// The checks of `compute_with` hold, and the panel lies within `out`.
    #[inline(always)]
    unsafe fn panel<
        S: Simd,
        V: Floating<S>,
        F: Fused,
        const N: usize,
        const M: usize,
        const RUN: usize,
    >(
        &self,
        simd: S,
        fused: F,
        column: usize,
        out: &mut Matrix,
        queue: &mut PrefetchQueue,
    ) -> usize {
        let tall_rows = self.rows / RUN * RUN;
        let mut row = 0;
        while row < tall_rows {
            queue.fetch_one();
            // SAFETY: `RUN` is a multiple of `M`, so the block ends within `tall_rows`.
            unsafe { self.block::<S, V, F, N, M>(simd, fused, (row, column), out) };
            row += M;
        }
        while row < self.rows {
            queue.fetch_one();
            // SAFETY: `RUN` and `rows` are multiples of `ROW_BLOCK`.
            unsafe { self.block::<S, V, F, N, ROW_BLOCK>(simd, fused, (row, column), out) };
            row += ROW_BLOCK;
        }
        N * V::LEN
    }

    /// # Safety
    /// As for `panel`, and the `M` rows from `row` on lie within `self.rows`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn block<S: Simd, V: Floating<S>, F: Fused, const N: usize, const M: usize>(
        &self,
        simd: S,
        fused: F,
        (row, column): Place,
        out: &mut Matrix,
    ) {
        let (row_step, inner_step) =
            if F::TRANSPOSED { (1, self.left.stride) } else { (self.left.stride, 1) };
        let (out_start, out_stride) = (out.floats.as_mut_ptr(), out.stride);
        let place = |m: usize, n: usize| (row + m, column + n * V::LEN);
        let address = |at: Place| out_start.wrapping_add(at.0 * out_stride + at.1);
        // SAFETY: every place is within the block, which the caller keeps within `out`, `right`
        // and what `fused` accepted. `left` has `rows` × `inner` values at these steps.
        unsafe {
            let mut sums = [[V::splat(simd, 0.0); N]; M];
            for m in 0..M {
                for n in 0..N {
                    sums[m][n] = fused.start(simd, place(m, n), address(place(m, n)));
                }
            }
            let left = self.left.floats.as_ptr().add(row * row_step);
            for k in 0..self.inner {
                let mut right = [V::splat(simd, 0.0); N];
                for n in 0..N {
                    right[n] = read_at(simd, self.right, (k, column + n * V::LEN));
                }
                for m in 0..M {
                    let factor = V::splat(simd, *left.add(m * row_step + k * inner_step));
                    for n in 0..N {
                        sums[m][n] = factor.mul_add(right[n], sums[m][n]);
                    }
                }
            }
            for m in 0..M {
                for n in 0..N {
                    let to = std::slice::from_raw_parts_mut(address(place(m, n)), V::LEN);
                    fused.finish(simd, place(m, n), sums[m][n]).store_slice(to);
                }
            }
        }
    }
}

/// The most columns of which six rows fit in registers beside the operands.
#[inline(always)]
fn widest_panel<S: Simd>() -> usize {
    if cfg!(target_arch = "aarch64") { 16 } else { 2 * S::f32s::LEN }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SimdLevel;
    use crate::simd::with_simd;

    /// Small whole numbers, so that every order of summing gives the same floats.
    fn filled(rows: usize, columns: usize, salt: usize) -> Matrix {
        let mut matrix = Matrix::zeros(rows, columns);
        for row in 0..rows {
            for column in 0..columns {
                let value = (row * 7 + column * 3 + row * column + salt) % 11;
                matrix.row_mut(row).as_flattened_mut()[column] = value as f32 - 5.0;
            }
        }
        matrix
    }

    /// The widest panel is only ever chosen with AVX-512, so this forces it on any CPU.
    #[test]
    fn every_panel_width_gives_the_plain_product() {
        let at = |matrix: &Matrix, row, column: usize| matrix.row(row).as_flattened()[column];
        for (rows, inner, columns) in [(1, 1, 1), (13, 5, 24), (29, 70, 57), (24, 9, 131)] {
            let (left, right) = (filled(rows, inner, 0), filled(inner, columns, 1));
            let product = Product { left: &left, right: &right, rows, inner };
            for widest in [8, 16, 32] {
                let (mut out, mut queue) = (Matrix::zeros(rows, columns), PrefetchQueue::default());
                with_simd!(SimdLevel::best(), simd => {
                    product.compute_with(simd, widest, Assign, &mut out, &mut queue);
                });
                for (row, column) in (0..rows * columns).map(|n| (n / columns, n % columns)) {
                    let terms = (0..inner).map(|k| at(&left, row, k) * at(&right, k, column));
                    assert_eq!(at(&out, row, column), terms.sum::<f32>());
                }
            }
        }
    }
}
