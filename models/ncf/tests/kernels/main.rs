//! The reference against PyTorch, and the SIMD and CUDA kernels against both.
#![allow(clippy::unwrap_used)]

mod fast_model;
mod gpu;
mod properties;
mod pytorch;
mod subject;

/// Fails on NaN, and on a difference above `tolerance` times the largest expected value.
#[track_caller]
fn assert_close<'a>(
    actual: impl IntoIterator<Item = &'a f64>,
    expected: impl IntoIterator<Item = &'a f64>,
    tolerance: f64,
    what: &str,
) {
    let (actual, expected) = (Vec::from_iter(actual), Vec::from_iter(expected));
    assert_eq!(actual.len(), expected.len(), "{what}");
    let scale = expected.iter().fold(0.1, |scale, value| value.abs().max(scale));
    for (at, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance * scale,
            "{what}[{at}]: {actual}, not {expected}"
        );
    }
}
