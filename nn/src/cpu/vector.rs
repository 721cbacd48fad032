//! Arithmetic on padded rows, which all have the same length.

use fearless_simd::prelude::*;
use sparsemill_kernels::simd::{LANES, Vector, load};

pub type Row = [[f32; LANES]];

#[inline(always)]
pub fn dot<S: Simd>(simd: S, first: &Row, second: &Row) -> f32 {
    // Two sums, since one would wait for each addition before it.
    let mut sums = [Vector::splat(simd, 0.0); 2];
    for (first, second) in first.iter().zip(second) {
        sums = [sums[1], load(simd, first).mul_add(load(simd, second), sums[0])];
    }
    (sums[0] + sums[1]).reduce_sum()
}

/// `to = keep · to + scale · from`.
#[inline(always)]
pub fn blend<S: Simd>(simd: S, (keep, to): (f32, &mut Row), (scale, from): (f32, &Row)) {
    for (to, from) in to.iter_mut().zip(from) {
        load(simd, from).mul_add(scale, load(simd, to) * keep).store_array(to);
    }
}

#[inline(always)]
pub fn add_scaled<S: Simd>(simd: S, to: &mut Row, scale: f32, from: &Row) {
    for (to, from) in to.iter_mut().zip(from) {
        load(simd, from).mul_add(scale, load(simd, to)).store_array(to);
    }
}

#[inline(always)]
pub fn set_scaled<S: Simd>(simd: S, to: &mut Row, scale: f32, from: &Row) {
    for (to, from) in to.iter_mut().zip(from) {
        (load(simd, from) * scale).store_array(to);
    }
}

#[inline(always)]
pub fn scale<S: Simd>(simd: S, row: &mut Row, factor: f32) {
    for lanes in row {
        (load(simd, lanes) * factor).store_array(lanes);
    }
}

/// `to += first ⊙ second`.
#[inline(always)]
pub fn add_product<S: Simd>(simd: S, to: &mut Row, first: &Row, second: &Row) {
    for ((to, first), second) in to.iter_mut().zip(first).zip(second) {
        load(simd, first).mul_add(load(simd, second), load(simd, to)).store_array(to);
    }
}
