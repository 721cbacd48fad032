//! The reference's gradients against finite differences, and the other backends against the reference.
#![allow(clippy::unwrap_used)]

use ndarray::Array2;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use sparsemill_core::settings::Loss;
use sparsemill_kernels::SimdLevel;
use sparsemill_nn::check::{RandomStep, Sizes};
use sparsemill_nn::{Backend, Cpu, Reference};

fn steps(most: usize) -> impl Strategy<Value = (Sizes, Loss, u64)> {
    let sizes = (1..most, 1..most, 1..most, 0..3usize)
        .prop_map(|(width, runs, negatives, decays)| Sizes { width, runs, negatives, decays });
    (sizes, select(&[Loss::Softmax, Loss::Bpr, Loss::Bce][..]), any::<u64>())
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// Fails on NaN, and on a difference above `tolerance` times the largest expected value.
#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    let scale = expected.iter().fold(0.1, |scale, value| value.abs().max(scale));
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance * scale, "[{at}]: {found}, not {expected}");
    }
}

fn assert_matches_reference(backend: &mut dyn Backend, step: &RandomStep) {
    let expected = step.run(&mut Reference::default()).unwrap();
    for (found, expected) in step.run(backend).unwrap().iter().zip(&expected) {
        assert_close(found, expected, 1e-4);
    }
}

#[test]
fn the_references_gradients_are_those_of_its_loss() {
    proptest!(seeded(12), |((sizes, loss, seed) in steps(4))| {
        let step = RandomStep::new(sizes, loss, seed);
        let loss_with = |table: usize, at: usize, change: f64| {
            let mut weights = step.weights.each_ref().map(|all| Vec::from_iter(all.iter().copied().map(f64::from)));
            weights[table][at] += change;
            let mut reference = Reference::default();
            let tensors = weights.map(|all| reference.add(Array2::from_shape_vec((all.len() / sizes.width, sizes.width), all).unwrap()));
            step.run_on(&mut reference, tensors).unwrap()[0][0]
        };
        for (table, gradients) in step.run(&mut Reference::default()).unwrap()[1..].iter().enumerate() {
            let slope = |at| (loss_with(table, at, 1e-6) - loss_with(table, at, -1e-6)) / 2e-6;
            assert_close(gradients, &Vec::from_iter((0..gradients.len()).map(slope)), 1e-5);
        }
    });
}

/// One backend takes steps of several sizes, so that it reuses its memory.
#[test]
fn the_cpu_matches_the_reference() {
    proptest!(seeded(25), |((sizes, loss, seed) in steps(50), runs in 1..50usize, width in 1..50usize)| {
        let steps = [sizes, Sizes { runs, ..sizes }, Sizes { width, ..sizes }].map(|sizes| RandomStep::new(sizes, loss, seed));
        for level in SimdLevel::available() {
            let backend = &mut Cpu::new(level);
            steps.iter().for_each(|step| assert_matches_reference(backend, step));
        }
    });
}
