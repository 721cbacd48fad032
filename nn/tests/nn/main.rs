//! The reference's gradients against finite differences, and the other backends against the reference.
#![allow(clippy::unwrap_used)]

use std::cell::RefCell;

use ndarray::Array2;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use sparsemill_core::settings::Loss;
use sparsemill_cuda::{Driver, Gpu};
use sparsemill_kernels::SimdLevel;
use sparsemill_nn::check::{RandomStep, Sizes};
use sparsemill_nn::cuda::Cuda;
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

/// The stand-in driver runs the real kernels on the CPU, with checks of accesses and races.
fn on_stand_in() -> Cuda {
    sparsemill_stand_in::preload();
    Cuda::new(&Gpu::open(&Driver::start().unwrap(), 0, None, Gpu::PATIENCE).unwrap()).unwrap()
}

/// One backend takes all the steps, so that it reuses its memory.
#[test]
fn cuda_matches_the_reference_in_one_chunk_and_in_several() {
    let backend = RefCell::new(on_stand_in());
    proptest!(seeded(16), |((sizes, loss, seed) in steps(80), runs in 1..32usize, is_cut: bool)| {
        let backend = &mut *backend.borrow_mut();
        backend.chunk_logits = if is_cut { 0 } else { usize::MAX };
        assert_matches_reference(backend, &RandomStep::new(Sizes { runs, ..sizes }, loss, seed));
    });
}

#[test]
fn cuda_takes_the_least_and_the_greatest_sizes() {
    let backend = &mut on_stand_in();
    for (loss, width, runs, negatives) in [
        (Loss::Softmax, 1, 1, 1),
        (Loss::Softmax, 16_385, 1, 2),
        (Loss::Softmax, 2, 1, 100_000),
        (Loss::Bce, 2, 1, 4000),
        (Loss::Bpr, 3, 300, 5),
    ] {
        let sizes = Sizes { width, runs, negatives, decays: 1 };
        assert_matches_reference(backend, &RandomStep::new(sizes, loss, 1));
    }
}
