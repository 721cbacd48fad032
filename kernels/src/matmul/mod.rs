//! Blocked matrix products, with the work that follows each one fused into it.
//!
//! A block of the result stays in registers for the whole inner dimension. The panel of the right
//! matrix that feeds it stays in L1 while the left matrix streams past.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod fused;
mod matrix;
mod sparse;

use std::ops::Range;

use fearless_simd::{f32x8, f32x16, prelude::*};

#[cfg(target_arch = "x86_64")]
pub use self::bf16::Bf16;
pub use self::fused::{AccumulateTransposed, Activate, Assign, Fused, WhereActive};
use self::fused::{Place, read_at};
pub use self::matrix::{Band, Matrix, ROW_BLOCK};
pub use crate::lanes::*;
use crate::{PrefetchQueue, SimdLevel};

/// Other architectures never have one.
#[cfg(not(target_arch = "x86_64"))]
#[derive(Clone, Copy, Debug)]
pub enum Bf16 {}

/// A transposed left matrix is read a cache line for each step of the inner dimension. This many of
/// those lines stay in L1 beside the right matrix's panel.
const TRANSPOSED_SPAN: usize = 60;

/// The product of `rows` × `inner` of `left` with `inner` rows of `right`.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: &'a Matrix,
    pub right: &'a Matrix,
    pub rows: usize,
    pub inner: usize,
    pub avx512: Option<Avx512F>,
}

/// A product whose sizes have been checked against its result's, with whole blocks of rows.
struct Checked<'a, F> {
    product: Product<'a>,
    fused: F,
    out: &'a mut Matrix,
    queue: &'a mut PrefetchQueue,
    /// The rows of the result that are being computed, which are whole blocks.
    rows: Range<usize>,
    /// The part of the inner dimension that is being summed over.
    span: Range<usize>,
    /// The first that has not been computed.
    column: usize,
}

impl Product<'_> {
    /// Computes it into `out`, and lets `queue` fetch a row for each block.
    #[inline(always)]
    pub fn compute<S: Simd, F: Fused>(
        self,
        simd: S,
        fused: F,
        out: &mut Matrix,
        queue: &mut PrefetchQueue,
    ) {
        let product = self.checked(fused, out);
        product.compute_tile(simd, (0..product.rows, 0..self.inner), fused, out, queue);
    }

    /// The same for a layer's product, which is in the precision of `level`.
    #[inline(always)]
    pub fn compute_layer<S: Simd, F: Fused>(
        self,
        simd: S,
        level: SimdLevel,
        fused: F,
        out: &mut Matrix,
        queue: &mut PrefetchQueue,
    ) {
        match level.bf16 {
            #[cfg(target_arch = "x86_64")]
            Some(token) => self.checked(fused, out).compute_bf16(token, fused, out, queue),
            _ => self.compute(simd, fused, out, queue),
        }
    }

    /// For a product that has been checked: some whole blocks of its rows, and if it is transposed,
    /// some of its inner dimension.
    #[inline(never)]
    fn compute_tile<S: Simd, F: Fused>(
        self,
        simd: S,
        (rows, inner): (Range<usize>, Range<usize>),
        fused: F,
        out: &mut Matrix,
        queue: &mut PrefetchQueue,
    ) {
        let span = inner.start..inner.start;
        let mut checked = Checked { product: self, fused, out, queue, rows, span, column: 0 };
        while checked.next_span(inner.end) {
            checked.compute_span(simd);
        }
    }

    /// Rounds the rows up to whole blocks, and checks every size that unsafe code relies on.
    #[inline(always)]
    fn checked<F: Fused>(mut self, fused: F, out: &Matrix) -> Self {
        self.rows = self.rows.next_multiple_of(ROW_BLOCK);
        let left_size =
            if F::TRANSPOSED { (self.inner, self.rows) } else { (self.rows, self.inner) };
        assert!(left_size.0 <= self.left.rows && left_size.1 <= self.left.columns);
        assert!(self.inner <= self.right.rows && self.right.columns == out.columns);
        assert!(self.rows <= out.rows && fused.fits(self.rows, out));
        self
    }
}

impl<F: Fused> Checked<'_, F> {
    /// Moves on to the next part of the inner dimension, up to `end`. With no terms to sum there is
    /// still one, which is empty, so that the result is written.
    #[inline(always)]
    fn next_span(&mut self, end: usize) -> bool {
        let (start, has_begun) = (self.span.end, self.column > 0 || !self.span.is_empty());
        let len = if F::TRANSPOSED { TRANSPOSED_SPAN } else { end };
        (self.span, self.column) = (start..end.min(start + len), 0);
        start < end || !has_begun && self.out.columns > 0
    }

    #[inline(always)]
    fn compute_span<S: Simd>(&mut self, simd: S) {
        #[cfg(target_arch = "x86_64")]
        if let Some(token) = self.product.avx512 {
            return self.compute_with_avx512(token);
        }
        simd.vectorize(
            #[inline(always)]
            || {
                // Six rows of a panel fit in the registers, beside the operands.
                if cfg!(target_arch = "aarch64") || S::f32s::LEN > 4 {
                    self.panels::<f32x16<S>, 1, 6, 12>(simd);
                }
                self.panels::<f32x8<S>, 1, 8, 8>(simd);
            },
        );
    }

    #[cfg(target_arch = "x86_64")]
    fn compute_with_avx512(&mut self, token: Avx512F) {
        token.vectorize(
            #[inline(always)]
            || self.avx512_panels::<Zmm, Ymm>(token),
        );
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn avx512_panels<Wide: Lanes, Narrow: Lanes<Token = Wide::Token>>(
        &mut self,
        token: Wide::Token,
    ) {
        self.panels::<Wide, 4, 6, 12>(token);
        if F::TRANSPOSED {
            self.panels::<Wide, 2, 8, 8>(token);
            self.panels::<Wide, 1, 8, 8>(token);
        } else {
            self.panels::<Wide, 2, 6, 12>(token);
            self.panels::<Wide, 1, 12, 12>(token);
        }
        self.panels::<Narrow, 1, 8, 8>(token);
    }

    /// Computes as many panels of `N` vectors as there is room for. Blocks have `M` rows for as
    /// many runs of `RUN` rows as there are, and then [`ROW_BLOCK`].
    #[inline(always)]
    fn panels<V: Lanes, const N: usize, const M: usize, const RUN: usize>(
        &mut self,
        token: V::Token,
    ) {
        const { assert!(RUN.is_multiple_of(M) && RUN.is_multiple_of(ROW_BLOCK)) };
        let Range { start, end: rows } = self.rows;
        let tall_rows = start + (rows - start) / RUN * RUN;
        while self.column + N * V::LEN <= self.out.columns {
            let mut row = start;
            while row < tall_rows {
                self.queue.fetch_one();
                // SAFETY: `RUN` is a multiple of `M`, so the block ends within `tall_rows`.
                unsafe { self.block::<V, N, M>(token, (row, self.column)) };
                row += M;
            }
            while row < rows {
                self.queue.fetch_one();
                // SAFETY: `RUN`, `start` and `rows` are multiples of `ROW_BLOCK`.
                unsafe { self.block::<V, N, ROW_BLOCK>(token, (row, self.column)) };
                row += ROW_BLOCK;
            }
            self.column += N * V::LEN;
        }
    }

    /// # Safety
    /// The `M` rows and `N` vectors from that place on lie within the product's rows and columns.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn block<V: Lanes, const N: usize, const M: usize>(
        &mut self,
        token: V::Token,
        (row, column): Place,
    ) {
        let (Product { left, right, .. }, fused) = (self.product, self.fused);
        let (row_step, inner_step) =
            if F::TRANSPOSED { (1, left.stride) } else { (left.stride, 1) };
        let (out_start, out_stride) = (self.out.floats.as_mut_ptr(), self.out.stride);
        let place = |m: usize, n: usize| (row + m, column + n * V::LEN);
        let address = |at: Place| out_start.wrapping_add(at.0 * out_stride + at.1);
        // SAFETY: every place is within the block, and so within `out`, `right` and what `fused`
        // accepted. `left` has `rows` × `inner` values at these steps, and `span` ends by `inner`.
        unsafe {
            let mut sums = [[V::splat(token, 0.0); N]; M];
            for m in 0..M {
                for n in 0..N {
                    sums[m][n] = fused.start(token, place(m, n), address(place(m, n)));
                }
            }
            let left = left.floats.as_ptr().add(row * row_step);
            for k in self.span.clone() {
                let mut factors = [V::splat(token, 0.0); N];
                for n in 0..N {
                    factors[n] = read_at(token, right, (k, column + n * V::LEN));
                }
                for m in 0..M {
                    let factor = V::splat(token, *left.add(m * row_step + k * inner_step));
                    for n in 0..N {
                        sums[m][n] = sums[m][n].add_product(factor, factors[n]);
                    }
                }
            }
            for m in 0..M {
                for n in 0..N {
                    fused.finish(token, place(m, n), sums[m][n]).write(address(place(m, n)));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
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

    fn at(matrix: &Matrix, row: usize, column: usize) -> f32 {
        matrix.row(row).as_flattened()[column]
    }

    #[test]
    fn every_panel_width_gives_the_plain_product() {
        for (rows, inner, columns) in [(1, 1, 1), (13, 5, 24), (29, 70, 57), (28, 9, 183)] {
            let (left, right) = (filled(rows, inner, 0), filled(inner, columns, 1));
            for level in SimdLevel::available() {
                let product =
                    Product { left: &left, right: &right, rows, inner, avx512: level.avx512 };
                let (mut out, mut queue) = (Matrix::zeros(rows, columns), PrefetchQueue::default());
                with_simd!(level, simd => product.compute(simd, Assign, &mut out, &mut queue));
                for (row, column) in (0..rows * columns).map(|n| (n / columns, n % columns)) {
                    let terms = (0..inner).map(|k| at(&left, row, k) * at(&right, k, column));
                    assert_eq!(at(&out, row, column), terms.sum::<f32>());
                }
            }
        }
    }

    #[test]
    fn a_transposed_product_adds_every_span_once() {
        let (rows, columns) = (20, 104);
        for inner in [1, TRANSPOSED_SPAN, TRANSPOSED_SPAN + 1, 4 * TRANSPOSED_SPAN - 3] {
            let (left, right) = (filled(inner, rows, 0), filled(inner, columns, 1));
            let before = filled(rows, columns, 2);
            for level in SimdLevel::available() {
                let product =
                    Product { left: &left, right: &right, rows, inner, avx512: level.avx512 };
                let (mut out, mut queue) = (before.clone(), PrefetchQueue::default());
                with_simd!(level, simd => {
                    product.compute(simd, AccumulateTransposed, &mut out, &mut queue);
                });
                for (row, column) in (0..rows * columns).map(|n| (n / columns, n % columns)) {
                    let terms = (0..inner).map(|k| at(&left, k, row) * at(&right, k, column));
                    let expected = at(&before, row, column) + terms.sum::<f32>();
                    assert_eq!(at(&out, row, column), expected);
                }
            }
        }
    }
}
