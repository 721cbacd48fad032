//! Products whose factors are rounded to bfloat16, and whose sums are float32.
//!
//! Two neighbours along the inner dimension share the place of one float, and one instruction adds
//! both their products. So the float32 kernel computes it, from matrices of half the inner size.

use std::arch::x86_64::*;
use std::cell::RefCell;
use std::mem::transmute;

use super::{Checked, Fused, Matrix, Product};
use crate::lanes::{Avx512F, Lanes, Ymm, Zmm};
use crate::prefetch_queue::PrefetchQueue;

thread_local! {
    static PAIRED: RefCell<[Matrix; 2]> = RefCell::default();
}

/// Proves that the CPU has AVX-512 F, VL, BW and BF16.
#[derive(Clone, Copy, Debug)]
pub struct Bf16(Avx512F);

impl Bf16 {
    pub(crate) fn detect(avx512: Avx512F) -> Option<Self> {
        (is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512bf16"))
            .then_some(Self(avx512))
    }
}

impl Product<'_> {
    /// For a product that has been checked.
    #[inline(never)]
    pub(super) fn compute_bf16<F: Fused>(
        self,
        token: Bf16,
        fused: F,
        out: &mut Matrix,
        queue: &mut PrefetchQueue,
    ) {
        // SAFETY: the token proves that the CPU has the instructions.
        PAIRED.with_borrow_mut(|paired| unsafe { compute(token, self, paired, fused, out, queue) });
    }
}

#[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512bf16")]
fn compute<F: Fused>(
    token: Bf16,
    product: Product,
    [left, right]: &mut [Matrix; 2],
    fused: F,
    out: &mut Matrix,
    queue: &mut PrefetchQueue,
) {
    let Product { rows, inner, .. } = product;
    match F::TRANSPOSED {
        true => pair_rows(product.left, [inner, rows], left),
        false => pair_columns(product.left, [rows, inner], left),
    }
    pair_rows(product.right, [inner, out.columns], right);
    let product = Product { left, right, inner: inner.div_ceil(2), ..product }.checked(fused, out);
    let mut checked = Checked { product, fused, out, queue, rows: 0..rows, span: 0..0, column: 0 };
    while checked.next_span(product.inner) {
        checked.avx512_panels::<Pairs<Zmm>, Pairs<Ymm>>(token);
    }
}

/// Loads up to 16 floats from `first` on, with zeros after the row's end.
#[target_feature(enable = "avx512f")]
#[inline]
fn load(row: &[f32], first: usize) -> __m512 {
    let (len, start) = (row.len().saturating_sub(first), row.as_ptr().wrapping_add(first));
    // SAFETY: only floats of the row are read.
    unsafe {
        if len >= 16 {
            _mm512_loadu_ps(start)
        } else {
            _mm512_maskz_loadu_ps((1 << len) - 1, start)
        }
    }
}

/// Sets a row, 16 pairs at a time. `pairs` is given the number of the first.
#[target_feature(enable = "avx512f")]
#[inline]
fn set_row(row: &mut [[f32; 8]], pairs: impl Fn(usize) -> __m512i) {
    let (whole, rest) = row.as_chunks_mut::<2>();
    for (at, to) in whole.iter_mut().enumerate() {
        // SAFETY: `to` has 16 floats.
        unsafe { _mm512_storeu_si512(to.as_mut_ptr().cast(), pairs(16 * at)) }
    }
    if let [to] = rest {
        let half = _mm512_castsi512_si256(pairs(16 * whole.len()));
        // SAFETY: `to` has 8 floats.
        unsafe { _mm256_storeu_si256(to.as_mut_ptr().cast(), half) }
    }
}

/// The 16 of `first` and then the 16 of `second`, each rounded to the nearest.
#[target_feature(enable = "avx512f,avx512bf16")]
#[inline]
fn round(first: __m512, second: __m512) -> __m512i {
    // SAFETY: both types are 64 plain bytes.
    unsafe { transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second, first)) }
}

#[target_feature(enable = "avx512f,avx512bf16")]
fn pair_columns(from: &Matrix, [rows, columns]: [usize; 2], to: &mut Matrix) {
    to.reshape(rows, columns.div_ceil(2));
    for row in 0..rows {
        let from = &from.row(row).as_flattened()[..columns];
        set_row(to.row_mut(row), |at| round(load(from, 2 * at), load(from, 2 * at + 16)));
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
fn pair_rows(from: &Matrix, [rows, columns]: [usize; 2], to: &mut Matrix) {
    let in_turn: [u16; 32] = std::array::from_fn(|at| (at / 2 + at % 2 * 16) as u16);
    // SAFETY: both types are 64 plain bytes.
    let in_turn = unsafe { transmute::<[u16; 32], __m512i>(in_turn) };
    to.reshape(rows.div_ceil(2), columns);
    for pair in 0..rows.div_ceil(2) {
        let first = &from.row(2 * pair).as_flattened()[..columns];
        let is_last_alone = 2 * pair + 1 == rows;
        let second =
            if is_last_alone { &[] } else { &from.row(2 * pair + 1).as_flattened()[..columns] };
        set_row(to.row_mut(pair), |at| {
            _mm512_permutexvar_epi16(in_turn, round(load(first, at), load(second, at)))
        });
    }
}

/// As a factor, each lane has two bfloat16s. As a sum, it has a float. Only a [`Bf16`] makes one.
#[derive(Clone, Copy)]
struct Pairs<V>(V);

macro_rules! paired_lanes {
    ($lanes:ident, $raw:ty, $halves:ty, $dot:ident) => {
        impl Lanes for Pairs<$lanes> {
            type Token = Bf16;
            const LEN: usize = $lanes::LEN;

            #[inline(always)]
            fn splat(token: Bf16, value: f32) -> Self {
                Self($lanes::splat(token.0, value))
            }

            #[inline(always)]
            unsafe fn read(token: Bf16, from: *const f32) -> Self {
                // SAFETY: promised by the caller.
                Self(unsafe { $lanes::read(token.0, from) })
            }

            #[inline(always)]
            unsafe fn write(self, to: *mut f32) {
                // SAFETY: promised by the caller.
                unsafe { self.0.write(to) }
            }

            #[inline(always)]
            fn add_product(self, first: Self, second: Self) -> Self {
                // SAFETY: `self` proves that the CPU has the instruction, and both types are plain
                // bytes of one size.
                Self($lanes(unsafe {
                    let first = transmute::<$raw, $halves>(first.0.0);
                    $dot(self.0.0, first, transmute::<$raw, $halves>(second.0.0))
                }))
            }

            #[inline(always)]
            fn at_least(self, floor: Self) -> Self {
                Self(self.0.at_least(floor.0))
            }

            #[inline(always)]
            fn where_positive(self, other: Self) -> Self {
                Self(self.0.where_positive(other.0))
            }
        }
    };
}

paired_lanes!(Zmm, __m512, __m512bh, _mm512_dpbf16_ps);
paired_lanes!(Ymm, __m256, __m256bh, _mm256_dpbf16_ps);
