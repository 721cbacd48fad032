use sparsemill_cuda::check::{Differences, difference};
use sparsemill_cuda::{Driver, Gpu};
use sparsemill_kernels::SimdLevel;
use sparsemill_nn::cuda::Cuda;
use sparsemill_nn::{Backend, Cpu, Masks, Reference, Sequences};
use sparsemill_ranking::{Query, VectorModel};

use crate::block::{Block, Tile};
use crate::check::{RandomStep, Sizes, hold};
use crate::scorer::{Scorer, item_vectors};

#[test]
fn the_cpu_follows_the_reference_over_several_tiles() {
    for level in SimdLevel::available() {
        // One backend takes them all, so that it reuses its memory.
        let backend = &mut Cpu::new(level);
        for sizes in [
            Sizes { factors: 64, heads: 1, lengths: &[200, 1, 24, 25, 113, 48, 7] },
            Sizes { factors: 15, heads: 3, lengths: &[9, 30, 2] },
            Sizes { factors: 2, heads: 2, lengths: &[1] },
        ] {
            let step = RandomStep::new(sizes);
            let expected = step.run(&mut Reference::default()).unwrap();
            for (found, expected) in step.run(backend).unwrap().iter().zip(&expected) {
                assert!(expected.iter().any(|value| value.abs() > 1e-3), "{sizes:?}");
                assert!(difference(found, expected) < 2e-5, "{sizes:?}");
            }
        }
    }
}

#[test]
fn cuda_follows_the_reference_on_the_stand_in() {
    sparsemill_stand_in::preload();
    let gpu = Gpu::open(&Driver::start().unwrap(), 0, None, Gpu::PATIENCE).unwrap();
    hold(&mut Cuda::new(&gpu).unwrap(), &mut Differences::new()).unwrap();
}

#[test]
fn gradients_under_dropout_are_the_slopes_of_the_loss() {
    let mut step = RandomStep::new(Sizes { factors: 4, heads: 2, lengths: &[3, 4] });
    let [_, of_rows, of_blocks] = step.run(&mut Reference::default()).unwrap();
    let places = Vec::from_iter(
        step.weights
            .iter()
            .enumerate()
            .flat_map(|(table, it)| (0..it.len()).map(move |at| (table, at))),
    );
    let slopes = places.into_iter().map(|(table, at)| {
        let weight = step.weights[table][at];
        let ends = [weight - 1e-5, weight + 1e-5];
        let losses = ends.map(|moved| {
            step.weights[table][at] = moved;
            step.run(&mut Reference::default()).unwrap()[0][0]
        });
        step.weights[table][at] = weight;
        (losses[1] - losses[0]) / (f64::from(ends[1]) - f64::from(ends[0]))
    });
    assert!(difference(&Vec::from_iter(slopes), &[of_rows, of_blocks].concat()) < 1e-6);
}

#[test]
fn a_position_depends_only_on_the_earlier_ones_of_its_own_sequence() {
    let step = RandomStep::new(Sizes { factors: 12, heads: 2, lengths: &[60] });
    let nn = &mut Cpu::new(SimdLevel::best());
    let mut outputs = |starts: &[u32], inputs: &[f32]| {
        nn.begin_step();
        let weights = nn.upload(&step.weights[1], step.network.shape.dense_size()[1]).unwrap();
        let (block, x) = (
            Block::load(nn, step.network.shape, 1, weights).unwrap(),
            nn.upload(inputs, 12).unwrap(),
        );
        block
            .forward(nn, Tile { sequences: Sequences(starts), masks: Masks(None, &[]) }, x)
            .unwrap();
        nn.download(x).unwrap()
    };
    let inputs = Vec::from_iter((0..100 * 12).map(|at| (at as f32).sin()));
    let whole = outputs(&[0, 7, 67, 100], &inputs);
    for len in [1, 8, 23, 24, 25, 59] {
        let own = 7 * 12..(7 + len) * 12;
        assert_eq!(outputs(&[0, len as u32], &inputs[own.clone()]), whole[own.clone()]);
        let mut changed = Vec::from_iter(inputs.iter().map(|value| 1e6 * value + 1.0));
        changed[own.clone()].copy_from_slice(&inputs[own.clone()]);
        let found = outputs(&[0, 7, 67, 100], &changed);
        assert!(found[own.clone()] == whole[own.clone()] && found[own.end] != whole[own.end]);
    }
}

#[test]
fn a_history_of_any_length_gets_a_finite_vector_whatever_is_scored_with_it() {
    let RandomStep { keys, mut weights, .. } =
        RandomStep::new(Sizes { factors: 8, heads: 1, lengths: &[5] });
    let items = item_vectors(weights.remove(0), &[0.0; 29]);
    let scorer = Scorer {
        items,
        blocks: weights,
        keys,
        level: SimdLevel::best(),
        encoders: Default::default(),
    };
    let histories: [&[u32]; 5] = [&[], &[3], &[9, 9, 1, 2, 3, 4, 3], &[], &[1, 2, 3, 4, 3]];
    let (queries, mut all) =
        (histories.map(|history| Query { user: None, history, weights: None }), [[0.0; 8]; 5]);
    scorer.user_vectors(&queries, all.as_flattened_mut());
    for (query, together) in queries.into_iter().zip(all) {
        let mut alone = [0.0; 8];
        scorer.user_vector(query, &mut alone);
        assert!(alone == together && (alone == [0.0; 8]) == query.history.is_empty());
    }
    assert!(all[2] == all[4] && all[1] != all[4]);
}
