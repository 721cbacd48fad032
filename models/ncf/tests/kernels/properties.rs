//! The kernels against the reference, on odd sizes and repeated rows.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::Optimizer;
use sparsemill_kernels::{
    Dropout, Gradients, RowsMut, Rule, SimdLevel, Team, Updater, reference_direction,
};
use sparsemill_ncf::batch::Batch;
use sparsemill_ncf::reference::Model;
use sparsemill_ncf::regularizers::Regularizers;
use sparsemill_ncf::shape::{ModelKind, Shape};
use sparsemill_store::tensors::Tensor;

use crate::assert_close;
use crate::subject::{CPU, Device, GPU, on_each_device};

const ROWS: u32 = 11;

fn shape() -> impl Strategy<Value = Shape> {
    let kind = select(&[ModelKind::NeuMf, ModelKind::Gmf, ModelKind::Mlp, ModelKind::Mf][..]);
    let widths = (1..36usize, prop::collection::vec(1..42usize, 0..4));
    (kind, 1..35usize, widths, any::<bool>()).prop_map(|(kind, factors, (half, rest), bias)| {
        Shape::new(kind, factors, &[vec![2 * half], rest].concat(), bias)
    })
}

fn optimizer() -> impl Strategy<Value = Optimizer> {
    select(vec![
        Optimizer::Sgd,
        Optimizer::Momentum { momentum: 0.9 },
        Optimizer::Adagrad { eps: 1e-3 },
        Optimizer::Adam { betas: [0.9, 0.999], eps: 1e-3 },
        Optimizer::SparseAdam { betas: [0.9, 0.999], eps: 1e-3 },
    ])
}

/// Runs a second, shorter batch through the same buffers, so that leftovers would show.
fn check_kernels(
    device: Device,
    shape: &Shape,
    groups: usize,
    group_len: usize,
    regularizers: Regularizers,
    seed: u64,
) {
    let stream = Stream::new(seed, "kernels");
    let reference = Model::random(shape, ROWS as usize, stream);
    let batches = [groups, groups / 3]
        .map(|groups| Batch::random(groups, group_len, ROWS, stream.fork(groups as u64)));
    let expected = batches.each_ref().map(|batch| reference.gradients(batch, regularizers));
    let logits: Vec<f64> = batches[0].items.iter().map(|&item| reference.logit(3, item)).collect();
    for (level, mut fast) in device(shape, group_len, &reference.weights) {
        for (batch, (expected_loss, expected)) in batches.iter().zip(&expected) {
            let (loss, gradients) = fast.gradients(batch, regularizers);
            assert_close([&loss], [expected_loss], 1e-5, &format!("{level} loss"));
            for table in 0..3 {
                assert_close(
                    &gradients[table],
                    &expected[table],
                    2e-5,
                    &format!("{level} table {table}"),
                );
            }
        }
        assert_close(&fast.score(3, &batches[0].items), &logits, 1e-5, &format!("{level} logits"));
    }
}

on_each_device!(
    wide_towers_match_the_reference,
    products_of_whole_vectors_match_the_reference,
    groups_longer_than_a_tile_match_the_reference,
    a_nan_anywhere_reaches_the_loss
);

fn groups_longer_than_a_tile_match_the_reference(device: Device) {
    let regularizers = Regularizers { dropout: Dropout::new(0.1, 1, 1), embedding_l2: 0.01 };
    check_kernels(
        device,
        &Shape::new(ModelKind::NeuMf, 4, &[8, 8, 4], true),
        4,
        301,
        regularizers,
        3,
    );
}

fn wide_towers_match_the_reference(device: Device) {
    let regularizers = Regularizers { dropout: Dropout::new(0.1, 1, 1), embedding_l2: 0.01 };
    check_kernels(
        device,
        &Shape::new(ModelKind::NeuMf, 64, &[256, 256, 128, 64], true),
        53,
        5,
        regularizers,
        1,
    );
    check_kernels(
        device,
        &Shape::new(ModelKind::Mlp, 0, &[270, 129, 67], true),
        131,
        2,
        Regularizers::default(),
        2,
    );
}

fn products_of_whole_vectors_match_the_reference(device: Device) {
    for (kind, bias, embedding_l2) in
        [(ModelKind::Mf, true, 0.01), (ModelKind::Mf, false, 0.0), (ModelKind::Gmf, true, 0.01)]
    {
        let regularizers = Regularizers { dropout: None, embedding_l2 };
        check_kernels(device, &Shape::new(kind, 24, &[], bias), 53, 3, regularizers, 4);
    }
}

fn a_nan_anywhere_reaches_the_loss(device: Device) {
    let shape = Shape::new(ModelKind::NeuMf, 3, &[6, 5, 4], true);
    let batch = Batch {
        group_len: 2,
        users: vec![0],
        items: vec![0, 1],
        serials: vec![0],
        lone_positives: vec![],
    };
    for Tensor { table, columns, .. } in shape.tensors([0..2, 0..2]) {
        for column in columns {
            let mut weights = Model::random(&shape, 2, Stream::new(0, "nan")).weights;
            weights[table][(0, column)] = f64::NAN;
            for (name, mut subject) in device(&shape, 2, &weights) {
                let (loss, _) = subject.gradients(&batch, Regularizers::default());
                assert!(loss.is_nan(), "{name}: table {table}, column {column}");
            }
        }
    }
}

fn check_random_models(device: Device, cases: u32) {
    let rates = (select(&[0.0, 0.3][..]), select(&[0.0, 0.02][..]));
    proptest!(seeded(cases), |(shape in shape(), groups in 1..70usize, group_len in 1..9usize, (dropout, embedding_l2) in rates, seed: u64)| {
        let dropout = Dropout::new(dropout, seed, 1).filter(|_| !shape.layers.is_empty());
        check_kernels(device, &shape, groups, group_len, Regularizers { dropout, embedding_l2 }, seed);
    });
}

#[test]
fn loss_gradients_and_scores_match_the_reference_on_the_cpu() {
    check_random_models(CPU, 200);
}

/// Fewer, since each model is compiled.
#[test]
fn loss_gradients_and_scores_match_the_reference_on_the_stand_in_gpu() {
    check_random_models(GPU, 24);
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn updates_sum_their_sources_and_have_the_same_bits_on_any_number_of_threads(
        optimizer in optimizer(),
        width in prop_oneof![4 => 1..28usize, 1 => 64..100usize],
        padding in 0..3usize,
        sources in prop::collection::vec(prop::collection::vec(0..ROWS, 0..15), 1..12),
        seed: u64,
    ) {
        let mut sources = sources;
        if let [only] = &mut sources[..] {
            only.sort_unstable();
            only.dedup();
        }
        let stride = optimizer.stride(width);
        let floats = |label: usize, len: usize| -> Vec<f32> {
            (0..len as u64).map(|n| Stream::new(seed, "update").fork(label as u64).unit(n) as f32).collect()
        };
        let start = floats(9, ROWS as usize * stride);
        let values: Vec<_> = sources.iter().enumerate().map(|(n, slots)| floats(n, slots.len() * (width + padding))).collect();
        let gradients = sources.iter().zip(&values).map(|(slots, v)| Gradients { slots, values: bytemuck::cast_slice(v) });

        let mut expected: Vec<f64> = start.iter().map(|&value| value.into()).collect();
        for (slot, column) in (0..ROWS).flat_map(|slot| (0..width).map(move |column| (slot, column))) {
            let rows = sources.iter().zip(&values).flat_map(|(slots, v)| slots.iter().zip(v.chunks(width + padding)));
            let terms = rows.filter(|row| *row.0 == slot).map(|row| f64::from(row.1[column]));
            let Some(sum) = terms.reduce(|sum, term| sum + term) else { continue };
            let places: Vec<usize> = (column..stride).step_by(width).map(|at| slot as usize * stride + at).collect();
            let mut row = [0, 1, 2].map(|run| places.get(run).map_or(0.0, |&at| expected[at]));
            let [weight, first, second] = &mut row;
            *weight -= 0.1 * reference_direction(optimizer, 3, sum / 7.0 + 0.01 * *weight, [first, second]);
            places.into_iter().zip(row).for_each(|(at, value)| expected[at] = value);
        }

        for (level, os_threads) in SimdLevel::available().into_iter().flat_map(|level| [1, 2, 5, 12].map(|count| (level, sources.len().min(count)))) {
            let (mut alone, mut shared) = (start.clone(), start.clone());
            let rule = Rule::new(optimizer, 0.01, 3, 0.1, 7);
            Updater::new(level).apply(&mut RowsMut::new(&mut alone, width, stride), &rule, gradients.clone());
            Updater::apply_together(
                &mut Team::on_os_threads(sources.len(), os_threads).unwrap(),
                &mut Vec::from_iter((0..os_threads).map(|_| Updater::new(level))),
                &mut [(RowsMut::new(&mut shared, width, stride), rule)],
                &Vec::from_iter(gradients.clone()),
            );
            let [alone, shared] = [alone, shared].map(|slab| Vec::from_iter(slab.into_iter().map(f64::from)));
            assert_close(&alone, &expected, 1e-6, "rows");
            prop_assert_eq!(alone, shared);
        }
    }
}
