use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sparsemill_core::metrics::Counts;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::Holdout;
use sparsemill_datasets::Dataset;
use sparsemill_kernels::{SimdLevel, Team};

use crate::candidates::{Candidates, Target};
use crate::rank_counts::{RankCounts, Totals};
use crate::ranker::{Catalogue, Ranker, Request};
use crate::top::top_k;
use crate::{ItemVectors, Query, VectorModel};

/// Small whole numbers, so that there are many ties, and every order of summing gives the same.
struct WholeNumbers(ItemVectors, Stream, u32);

fn whole_number(stream: Stream, at: usize, spread: u32) -> f32 {
    stream.below(at as u64, 2 * spread + 1) as f32 - spread as f32
}

impl VectorModel for WholeNumbers {
    fn items(&self) -> &ItemVectors {
        &self.0
    }

    fn user_vector(&self, query: Query, vector: &mut [f32]) {
        let stream = self.1.fork(query.user.unwrap().into());
        (0..).zip(vector).for_each(|(at, value)| *value = whole_number(stream, at, self.2));
    }
}

#[test]
fn the_product_finds_what_a_whole_sort_does() {
    for (seed, (items, width, k, spread)) in (0..).zip([
        (1, 1, 1, 3),
        (70, 5, 99, 3),
        (513, 8, 10, 0),
        (1500, 33, 10, 1),
        (1500, 16, 61, 50),
        (1100, 3, 200, 50),
    ]) {
        let stream = Stream::new(seed, "vectors");
        let floats =
            Vec::from_iter((0..items * (width + 1)).map(|at| whole_number(stream, at, spread)));
        let (biases, rows) = floats.split_at(items);
        let model = WholeNumbers(ItemVectors::new(width, rows, biases), stream, spread);
        let offered = Vec::from_iter((0..items as u32).filter(|item| item % 9 != 4));
        let requests = Vec::from_iter((0..13).map(|user| Request {
            user: Some(user),
            excluded: (0..user * 40).map(|at| stream.below(at.into(), items as u32)).collect(),
            ..Request::default()
        }));
        let catalogue = Catalogue::new(
            &model,
            items,
            offered.clone(),
            (SimdLevel::best(), &mut Team::on_os_threads(3, 3).unwrap()),
        );
        for level in SimdLevel::available() {
            let mut answered = 0;
            Ranker::new(&model, level).score(
                &requests,
                (Some(&catalogue), k),
                |at, found, scores| {
                    let mut user = vec![0.0; width];
                    model.user_vector(
                        Query { user: Some(at as u32), history: &[], weights: None },
                        &mut user,
                    );
                    let score = |item| {
                        user.iter()
                            .zip(model.0.row(item))
                            .fold(model.0.bias(item), |sum, (a, b)| sum + a * b)
                    };
                    let left = offered.iter().filter(|item| !requests[at].excluded.contains(item));
                    let mut sorted =
                        Vec::from_iter(left.map(|&item| (item, f64::from(score(item)))));
                    sorted.sort_by_key(|&(item, score)| (-score as i64, item));
                    sorted.truncate(k);
                    assert_eq!(
                        top_k(
                            found.iter().zip(scores).map(|(&item, &score)| (item, score.into())),
                            k
                        ),
                        sorted
                    );
                    answered += 1;
                },
            );
            assert_eq!(answered, requests.len());
        }
    }
}

/// HR, NDCG, MRR and recall at `k`, of users who each have some held-out scores and other ones.
fn means(users: &[(Vec<f64>, Vec<f64>)], parts: usize, k: u32) -> [f64; 4] {
    let (mut counts, cutoffs) = (Counts::default(), [3, 7]);
    for part in users.chunks(users.len().div_ceil(parts)) {
        let mut ranks = RankCounts::new(&cutoffs, None);
        for (own, others) in part {
            ranks.add_scores(own.len(), &[], own.iter().chain(others).copied());
        }
        ranks.add_to(&mut counts, "");
    }
    let means = Totals { counts: &counts, ranker: "" }.means(k.into());
    [means.hit_rate, means.ndcg, means.mrr, means.recall]
}

#[test]
fn ties_and_nan_count_against_the_held_out_items() {
    let mrr = |own: &[f64], others: &[f64]| means(&[(own.into(), others.into())], 1, 7)[2];
    for own in [&[2.0][..], &[f64::NAN, 2.0]] {
        assert_eq!(mrr(own, &[1.0, 3.0]), 1.0 / 2.0);
        assert_eq!(mrr(own, &[2.0, 2.0]), 1.0 / 3.0);
        assert_eq!(mrr(own, &[f64::NAN, 0.0]), 1.0 / 2.0);
    }
    assert_eq!(mrr(&[f64::NAN], &[0.0]), 0.0);
}

fn scores(len: std::ops::Range<usize>) -> impl Strategy<Value = Vec<f64>> {
    prop::collection::vec((0..9).prop_map(f64::from), len)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn figures_follow_their_definitions_and_merge_exactly(
        users in prop::collection::vec((scores(1..10), scores(0..20)), 1..12), parts in 2..5usize
    ) {
        for k in [3, 7] {
            let mut sums = [0.0; 4];
            for (own, others) in &users {
                let marked = |scores: &[f64], is_own| Vec::from_iter(scores.iter().map(|&score| (-score as i64, is_own)));
                let mut order = [marked(own, true), marked(others, false)].concat();
                order.sort_unstable();
                let hits = Vec::from_iter((1..=k).zip(order).filter(|(_, (_, is_own))| *is_own).map(|(rank, _)| rank));
                let gain = |rank: u32| 1.0 / f64::from(rank + 1).log2();
                let ideal: f64 = (1..=k.min(own.len() as u32)).map(gain).sum();
                sums[0] += f64::from(u8::from(!hits.is_empty()));
                sums[1] += hits.iter().copied().map(gain).sum::<f64>() / ideal;
                sums[2] += hits.first().map_or(0.0, |&rank| 1.0 / f64::from(rank));
                sums[3] += hits.len() as f64 / own.len() as f64;
            }
            let found = means(&users, 1, k);
            prop_assert!(found.iter().zip(sums).all(|(mean, sum)| (mean - sum / users.len() as f64).abs() < 1e-12));
            prop_assert_eq!(found, means(&users, parts, k));
        }
    }

    #[test]
    fn evaluation_negatives_are_distinct_unseen_and_fixed(
        pairs in prop::collection::vec((0..12u32, 0..30u32), 1..300), wanted in 1..20u32
    ) {
        let data = Dataset::from_pairs(&pairs, Holdout::Last);
        let mut candidates = Candidates::new(&data, Target::Test, wanted, 4);
        for user in 0..data.users() {
            let (held_out, seen) = (Target::Test.items(&data, user), data.train_items_of(user));
            let mut alone = Candidates::new(&data, Target::Test, wanted, 4);
            let items = candidates.of(user);
            prop_assert_eq!(items, alone.of(user));
            prop_assert_eq!(&items[..held_out.len()], held_out);
            let unseen = data.items() as usize - seen.len() - held_out.len();
            prop_assert_eq!(items.len() - held_out.len(), unseen.min(wanted as usize));
            let all: BTreeSet<_> = items.iter().chain(seen).collect();
            prop_assert_eq!(all.len(), items.len() + seen.len());
        }
    }
}
