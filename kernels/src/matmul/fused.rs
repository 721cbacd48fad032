//! The work before and after a product that is done while its block is in registers.

use super::Matrix;
use crate::lanes::Lanes;

/// What becomes of each block of a product.
pub trait Fused: Copy {
    /// Whether the left matrix is read as its transpose. Such a product is summed in parts, so it
    /// must start from what the result holds.
    const TRANSPOSED: bool = false;

    /// Whether it can be asked about `rows` rows of `out`.
    fn fits(&self, rows: usize, out: &Matrix) -> bool;

    /// The value to start from at a place of the result, whose address is `out`.
    ///
    /// # Safety
    /// A vector at that place lies within what `fits` accepted.
    unsafe fn start<V: Lanes>(&self, token: V::Token, at: Place, out: *const f32) -> V;

    /// The value to store there.
    ///
    /// # Safety
    /// As for `start`.
    #[inline(always)]
    unsafe fn finish<V: Lanes>(&self, _token: V::Token, _at: Place, sum: V) -> V {
        sum
    }
}

/// A row and a column.
pub type Place = (usize, usize);

/// # Safety
/// A vector at that place lies within `matrix`.
#[inline(always)]
pub unsafe fn read_at<V: Lanes>(token: V::Token, matrix: &Matrix, (row, column): Place) -> V {
    // SAFETY: promised by the caller.
    unsafe { V::read(token, matrix.floats.as_ptr().add(row * matrix.stride + column)) }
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
    unsafe fn start<V: Lanes>(&self, token: V::Token, at: Place, _: *const f32) -> V {
        // SAFETY: `fits` checked the rows that `offset_rows` names, and the width.
        unsafe {
            read_at(token, self.offsets, (*self.offset_rows.get_unchecked(at.0) as usize, at.1))
        }
    }

    #[inline(always)]
    unsafe fn finish<V: Lanes>(&self, token: V::Token, _: Place, sum: V) -> V {
        sum.at_least(V::splat(token, self.floor))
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
    unsafe fn start<V: Lanes>(&self, token: V::Token, _: Place, _: *const f32) -> V {
        V::splat(token, 0.0)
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
    unsafe fn start<V: Lanes>(&self, token: V::Token, _: Place, _: *const f32) -> V {
        V::splat(token, 0.0)
    }

    #[inline(always)]
    unsafe fn finish<V: Lanes>(&self, token: V::Token, at: Place, sum: V) -> V {
        // SAFETY: `fits` checked that `activations` is as large as the result.
        sum.where_positive(unsafe { read_at(token, self.activations, at) })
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
    unsafe fn start<V: Lanes>(&self, token: V::Token, _: Place, out: *const f32) -> V {
        // SAFETY: the caller passes the address of a whole vector of the result.
        unsafe { V::read(token, out) }
    }
}
