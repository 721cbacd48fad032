use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::{Holdout, RawSettings};
use sparsemill_datasets::Dataset;
use sparsemill_kernels::Team;
use sparsemill_nn::loss_of;
use sparsemill_ranking::{Query, VectorModel};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::Sampler as _;

use crate::job::Job;
use crate::network::{Batch, GATE_ROWS, GATES, ITEMS};
use crate::sample::Sampler;
use crate::scorer::PooledScorer;
use crate::settings::SCHEMA;

const WIDTH: usize = 5;

/// User `n` has `lengths[n]` of `items` items.
fn job(lengths: &[usize], items: u32, settings: &[&str]) -> Job {
    let mut raw = RawSettings::new(&[SCHEMA]);
    settings.iter().chain(&["model.factors=5"]).for_each(|setting| raw.set(setting).unwrap());
    let pairs = (0..).zip(lengths).flat_map(|(user, &len)| {
        let mut all = Vec::from_iter(0..items);
        all.sort_by_cached_key(|&item| Stream::new(user as u64, "items").bits(item.into()));
        all.into_iter().take(len).map(move |item| (user, item))
    });
    Job::new(&raw.resolve().unwrap(), Dataset::from_pairs(&Vec::from_iter(pairs), Holdout::None))
        .unwrap()
}

struct RandomWeights;

impl ReadRows for RandomWeights {
    fn width(&self, _: usize) -> usize {
        WIDTH
    }

    fn gather(&mut self, table: usize, keys: &[u32]) -> Result<Vec<f32>> {
        let stream = Stream::new(table as u64, "weights");
        let row = |&key: &u32| {
            (0..WIDTH as u64).map(move |at| stream.fork(key.into()).normal_pair(at)[0])
        };
        Ok(keys.iter().flat_map(row).collect())
    }
}

fn batch(job: &Job, rank: u32, positions: Range<u64>) -> Batch {
    let (mut sampler, mut batch) = (Sampler::new(job, rank), Batch::default());
    sampler.begin_epoch(3, &mut Team::new(1).unwrap());
    sampler.fill(positions, &mut batch);
    batch
}

fn loss(job: &Job, positions: Range<u64>) -> f64 {
    loss_of(&job.network, &batch(job, 0, positions), &job.tables, &mut RandomWeights).unwrap()
}

fn seeded() -> ProptestConfig {
    ProptestConfig {
        cases: 20,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

#[test]
fn an_epoch_has_each_positive_once_and_no_step_has_more_rows_than_were_planned() {
    proptest!(seeded(), |(lengths in vec(prop_oneof![1..4usize, 1..700usize], 1..12), step in 1..300u64)| {
        let job = &job(&lengths, 3000, &[&format!("train.batch_size={step}"), "cluster.workers=3", "data.negatives=7"]);
        let mut serials = Vec::new();
        for (rank, len) in (0..3).map(|rank| (rank, job.positives_of(rank))) {
            for first in (0..len).step_by(step as usize) {
                let mut batch = batch(job, rank, first..len.min(first + step));
                batch.items.sort_unstable();
                batch.items.dedup();
                assert!(batch.items.len() <= job.tables[ITEMS].step_keys);
                serials.append(&mut batch.serials);
            }
        }
        serials.sort_unstable();
        let of_users = job.data.train_offsets().windows(2).map(|pair| pair[0]..pair[1]);
        assert_eq!(serials, Vec::from_iter(of_users.filter(|own| own.end - own.start > 1).flatten()));
    });
}

#[test]
fn a_steps_loss_does_not_depend_on_where_threads_cut_it() {
    let losses =
        proptest::sample::select(&["train.loss=softmax", "train.loss=bpr", "train.loss=bce"][..]);
    proptest!(seeded(), |(lengths in vec(2..300usize, 2..4), cut in any::<u64>(), kind in losses)| {
        let job = &job(&lengths, 400, &[kind, "model.dropout=0.2"]);
        let (len, cut) = (job.positives_of(0), 1 + cut % (job.positives_of(0) - 1));
        let (whole, parts) = (loss(job, 0..len), loss(job, 0..cut) + loss(job, cut..len));
        assert!((whole - parts).abs() < 1e-5 * whole, "{whole}, {parts}");
    });
}

/// A history's last item is predicted from just those before it, as a recommendation is.
#[test]
fn training_predicts_a_last_item_as_scoring_does() {
    let job = &job(&[9, 20, 14], 30, &["data.negatives=all", "model.balance=0"]);
    let tables = [(ITEMS, job.data.items()), (GATES, GATE_ROWS as u32)];
    let [rows, gates] = tables.map(|(table, rows)| RandomWeights.read(table, 0..rows).unwrap());
    let scorer = PooledScorer::new([rows, gates, job.biases()], WIDTH, job.model.temperature);
    let all = batch(job, 0, 0..job.positives_of(0));
    for user in 0..3 {
        let (last, history) = job.data.history_of(user).split_last().unwrap();
        let (items, mut vector) = (scorer.items(), [0.0; WIDTH]);
        scorer.user_vector(Query { user: None, history, weights: None }, &mut vector);
        let score = |item| {
            f64::from(
                items
                    .row(item)
                    .iter()
                    .zip(vector)
                    .fold(items.bias(item), |sum, (a, b)| sum + a * b),
            )
        };
        let unseen = (0..job.data.items()).filter(|item| !history.contains(item));
        let expected = unseen.map(|item| score(item).exp()).sum::<f64>().ln() - score(*last);
        let serial = job.data.train_offsets()[user as usize + 1] - 1;
        let position = all.serials.iter().position(|&other| other == serial).unwrap() as u64;
        let found = loss(job, position..position + 1);
        assert!((found - expected).abs() < 1e-4, "{found}, not {expected}");
    }
}
