//! The work before and after a product that is done while its block is in registers.

use fearless_simd::prelude::*;

use super::Matrix;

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
pub type Place = (usize, usize);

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
pub unsafe fn read_at<S: Simd, V: Floating<S>>(
    simd: S,
    matrix: &Matrix,
    (row, column): Place,
) -> V {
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
