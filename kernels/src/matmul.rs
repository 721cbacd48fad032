//! Blocked matrix products, with the work that follows each one fused into it.
//!
//! A block of the result stays in registers for the whole inner dimension. The panel of the right
//! matrix that feeds it stays in L1 while the left matrix streams past.

use fearless_simd::{f32x8, f32x16, prelude::*};

use crate::Floats;
use crate::prefetch::PrefetchQueue;
use crate::simd::LANES;

/// Products are computed for a multiple of this many rows.
pub const ROW_BLOCK: usize = 4;

/// Row-major, and padded with zeros to whole vectors and row blocks.
#[derive(Clone, Default)]
pub struct Matrix {
    floats: Floats,
    rows: usize,
    columns: usize,
    stride: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        let (rows, columns) = (rows.next_multiple_of(ROW_BLOCK), columns.next_multiple_of(LANES));
        // An odd number of cache lines per row spreads a panel over all of the cache's sets.
        let stride = if columns < 64 { columns } else { columns.next_multiple_of(16) | 16 };
        Self { floats: Floats::zeros(rows * stride), rows, columns, stride }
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

    pub fn set_row(&mut self, row: usize, values: &[f32]) {
        self.row_mut(row).as_flattened_mut()[..values.len()].copy_from_slice(values);
    }

    /// Moves the start of a row out, and leaves the row zero.
    pub fn take_row(&mut self, row: usize, values: &mut [f32]) {
        let row = self.row_mut(row).as_flattened_mut();
        values.copy_from_slice(&row[..values.len()]);
        row.fill(0.0);
    }

    /// Sets this to the transpose of the first `rows` rows of `other`.
    pub fn transpose_from(&mut self, other: &Self, rows: usize) {
        for row in 0..self.rows.min(other.columns) {
            let (stride, column) = (other.stride, &other.floats[row..]);
            let to = &mut self.row_mut(row).as_flattened_mut()[..rows];
            to.iter_mut().zip(column.chunks(stride)).for_each(|(to, from)| *to = from[0]);
        }
    }
}

/// What becomes of each block of a product.
pub trait Fused: Copy {
    /// Whether the left matrix is read as its transpose.
    const TRANSPOSED: bool = false;

    /// Whether it can be asked about `rows` rows of `out`.
    fn fits(&self, rows: usize, out: &Matrix) -> bool;

    /// The value to start from at a place of the result, whose address is `out`.
    ///
    /// # Safety
    /// A vector at that place lies within what `fits` accepted.
    unsafe fn start<S: Simd, V: Floating<S>>(&self, simd: S, at: Place, out: *const f32) -> V;

    /// The value to store there.
    ///
    /// # Safety
    /// As for `start`.
    #[inline(always)]
    unsafe fn finish<S: Simd, V: Floating<S>>(&self, _simd: S, _at: Place, sum: V) -> V {
        sum
    }
}

pub trait Floating<S: Simd>: SimdFloat<S, Element = f32> {}
impl<S: Simd, V: SimdFloat<S, Element = f32>> Floating<S> for V {}

/// A row and a column.
type Place = (usize, usize);

/// # Safety
/// `V::LEN` floats can be read at `from`.
#[inline(always)]
unsafe fn read<S: Simd, V: Floating<S>>(simd: S, from: *const f32) -> V {
    // SAFETY: promised by the caller.
    V::from_slice(simd, unsafe { std::slice::from_raw_parts(from, V::LEN) })
}

/// # Safety
/// A vector at that place lies within `matrix`.
#[inline(always)]
unsafe fn read_at<S: Simd, V: Floating<S>>(simd: S, matrix: &Matrix, (row, column): Place) -> V {
    // SAFETY: promised by the caller.
    unsafe { read(simd, matrix.floats.as_ptr().add(row * matrix.stride + column)) }
}

/// `out = max(left · right + offsets[offset_rows[row]], floor)`: a layer's forward pass.
#[derive(Clone, Copy)]
pub struct Activate<'a> {
    pub offsets: &'a Matrix,
    pub offset_rows: &'a [u32],
    pub floor: f32,
}

impl Fused for Activate<'_> {
    #[inline(always)]
    fn fits(&self, rows: usize, out: &Matrix) -> bool {
        let last = self.offset_rows[..rows].iter().fold(0, |last, &row| row.max(last));
        (last as usize) < self.offsets.rows && self.offsets.columns == out.columns
    }

    #[inline(always)]
    unsafe fn start<S: Simd, V: Floating<S>>(&self, simd: S, at: Place, _: *const f32) -> V {
        // SAFETY: `fits` checked the rows that `offset_rows` names, and the width.
        unsafe {
            read_at(simd, self.offsets, (*self.offset_rows.get_unchecked(at.0) as usize, at.1))
        }
    }

    #[inline(always)]
    unsafe fn finish<S: Simd, V: Floating<S>>(&self, simd: S, _: Place, sum: V) -> V {
        // With the sum second, both x86 and Arm pass a NaN on, so that it shows in the loss.
        V::splat(simd, self.floor).max(sum)
    }
}

/// `out = left · right`.
#[derive(Clone, Copy)]
pub struct Assign;

impl Fused for Assign {
    fn fits(&self, _: usize, _: &Matrix) -> bool {
        true
    }

    #[inline(always)]
    unsafe fn start<S: Simd, V: Floating<S>>(&self, simd: S, _: Place, _: *const f32) -> V {
        V::splat(simd, 0.0)
    }
}

/// `out = left · right` where `activations` is above zero, and zero elsewhere: the way back
/// through a ReLU.
#[derive(Clone, Copy)]
pub struct WhereActive<'a> {
    pub activations: &'a Matrix,
}

impl Fused for WhereActive<'_> {
    fn fits(&self, rows: usize, out: &Matrix) -> bool {
        rows <= self.activations.rows && self.activations.columns == out.columns
    }

    #[inline(always)]
    unsafe fn start<S: Simd, V: Floating<S>>(&self, simd: S, _: Place, _: *const f32) -> V {
        V::splat(simd, 0.0)
    }

    #[inline(always)]
    unsafe fn finish<S: Simd, V: Floating<S>>(&self, simd: S, at: Place, sum: V) -> V {
        // SAFETY: `fits` checked that `activations` is as large as the result.
        let activation: V = unsafe { read_at(simd, self.activations, at) };
        activation.simd_gt(V::splat(simd, 0.0)).select(sum, V::splat(simd, 0.0))
    }
}

/// `out += leftᵀ · right`: a weight gradient.
#[derive(Clone, Copy)]
pub struct AccumulateTransposed;

impl Fused for AccumulateTransposed {
    const TRANSPOSED: bool = true;

    fn fits(&self, _: usize, _: &Matrix) -> bool {
        true
    }

    #[inline(always)]
    unsafe fn start<S: Simd, V: Floating<S>>(&self, simd: S, _: Place, out: *const f32) -> V {
        // SAFETY: the caller passes the address of a whole vector of the result.
        unsafe { read(simd, out) }
    }
}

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
