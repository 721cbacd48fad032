//! Binary cross-entropy on logits, and its gradient.

use fearless_simd::prelude::*;
use sparsemill_kernels::simd::{Vector, exp_of_negative, ln_1p, load};

/// Returns the summed loss, and replaces each logit with the loss's gradient. A sign is -1 for
/// label 1, 1 for label 0, and 0 to leave a place out. A logit that is not finite gives a loss
/// that is not.
#[inline(always)]
pub fn cross_entropy<S: Simd>(simd: S, signs: &[f32], logits: &mut [f32]) -> f64 {
    let zero = Vector::splat(simd, 0.0);
    let mut losses = zero;
    for (signs, logits) in signs.as_chunks().0.iter().zip(logits.as_chunks_mut().0) {
        let signs = load(simd, signs);
        let signed_logit = signs.simd_eq(zero).select(zero, signs * load(simd, logits));
        let small = exp_of_negative(simd, -signed_logit.abs());
        let softplus = (signed_logit + signed_logit.abs()).mul_add(0.5, ln_1p(simd, small));
        losses = softplus.mul_add(signs.abs(), losses);
        let sigmoid = signed_logit.simd_ge(zero).select(zero + 1.0, small) / (small + 1.0);
        (sigmoid * signs).store_array(logits);
    }
    f64::from(losses.reduce_sum())
}

#[cfg(test)]
mod tests {
    use super::*;
    use sparsemill_kernels::SimdLevel;
    use sparsemill_kernels::simd::with_simd;

    fn loss_and_gradient(level: SimdLevel, sign: f32, logit: f32) -> (f64, f64) {
        let (mut signs, mut logits) = ([0.0; 8], [f32::NAN; 8]);
        (signs[3], logits[3]) = (sign, logit);
        let loss = with_simd!(level, simd => cross_entropy(simd, &signs, &mut logits));
        (loss, f64::from(logits[3]))
    }

    #[test]
    fn agrees_with_float64_over_the_whole_range() {
        for level in SimdLevel::available() {
            for logit in (-8000..8000).map(|n| n as f32 / 100.0).chain([-1e30, 1e30]) {
                for sign in [-1.0, 1.0] {
                    let (loss, gradient) = loss_and_gradient(level, sign, logit);
                    let signed_logit = f64::from(sign * logit);
                    let exact = signed_logit.max(0.0) + (-signed_logit.abs()).exp().ln_1p();
                    let exact_gradient = f64::from(sign) / (1.0 + (-signed_logit).exp());
                    assert!((loss - exact).abs() <= 5e-7 * exact + 1e-37, "{logit}");
                    assert!(
                        (gradient - exact_gradient).abs() <= 5e-7 * exact_gradient.abs() + 1e-37
                    );
                }
            }
        }
    }

    #[test]
    fn a_logit_that_is_not_finite_shows_in_the_loss() {
        for level in SimdLevel::available() {
            for logit in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                assert!(!loss_and_gradient(level, 1.0, logit).0.is_finite());
            }
        }
    }
}
