use std::collections::BTreeSet;
use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sparsemill_core::permutation::Permutation;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::Holdout;
use sparsemill_datasets::Dataset;
use sparsemill_kernels::Team;
use sparsemill_ranking::share_of;

use super::*;
use crate::batch::Batch;

fn epoch(data: &Dataset, users: Range<u32>, negatives: u32, epoch: u32, threads: usize) -> Batch {
    let mut sampler = Sampler::new(data, users, negatives, 9).unwrap();
    sampler.begin_epoch(epoch, &mut Team::new(threads).unwrap());
    let mut batch = Batch::default();
    sampler.fill(0..sampler.groups(), &mut batch);
    assert_eq!(batch.samples(), sampler.samples());
    batch
}

/// Dense enough that some users have seen everything, or nearly.
fn pairs() -> impl Strategy<Value = Vec<(u32, u32)>> {
    (1..12u32, 1..30u32)
        .prop_flat_map(|(users, items)| prop::collection::vec((0..users, 0..items), 1..300))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn workers_use_every_interaction_once_with_unseen_negatives(
        pairs in pairs(), negatives in 0..7u32, workers in 1..5usize
    ) {
        let data = Dataset::from_pairs(&pairs, Holdout::Last);
        let mut used = Vec::new();
        for worker in 0..workers {
            let users = share_of(&data, &(0..data.users()), worker, workers);
            let batch = epoch(&data, users.clone(), negatives, 1, 1);
            prop_assert_eq!(&batch, &epoch(&data, users, negatives, 1, 3));
            for (group, items) in batch.items.chunks(batch.group_len).enumerate() {
                let (user, counted) = (batch.users[group], batch.samples_in(group));
                let seen = data.train_items_of(user);
                let has_unseen = seen.len() < data.items() as usize;
                prop_assert_eq!(counted, if has_unseen { items.len() } else { 1 });
                prop_assert!(items[1..counted].iter().all(|n| *n < data.items() && !seen.contains(n)));
                used.push((user, items[0]));
            }
        }
        used.sort_unstable();
        let of_user = |user| data.train_items_of(user).iter().map(move |&item| (user, item));
        prop_assert_eq!(used, (0..data.users()).flat_map(of_user).collect::<Vec<_>>());
    }
}

#[test]
fn negatives_are_fresh_and_uniform_also_when_few_items_are_unseen() {
    let unseen = [0, 1, 250, 499];
    let seen = (0..500).filter(|item| !unseen.contains(item)).map(|item| (0, item));
    let pairs: Vec<_> = seen.chain(unseen.map(|item| (1, item))).collect();
    let data = Dataset::from_pairs(&pairs, Holdout::None);
    let excess = |batch: &Batch, item| {
        batch.items.iter().filter(|&&drawn| drawn == item).count() as f64 - 4960.0
    };
    let batches: Vec<Batch> = (1..=100).map(|number| epoch(&data, 0..1, 40, number, 1)).collect();
    let squares = batches.iter().flat_map(|batch| unseen.map(|item| excess(batch, item).powi(2)));
    let chi_squared = squares.sum::<f64>() / 4960.0;
    assert!((225.0..375.0).contains(&chi_squared), "{chi_squared} is far from 300");
    assert_ne!(batches[0].serials, batches[1].serials);
    let negatives = |number| BTreeSet::from_iter(epoch(&data, 1..2, 4, number, 1).items);
    assert_ne!(negatives(1), negatives(2));
}

#[test]
fn the_held_out_item_is_drawn_like_any_unseen_one() {
    let data = Dataset::from_pairs(&[(0, 0), (0, 1), (1, 2)], Holdout::Last);
    let drawn = BTreeSet::from_iter(epoch(&data, 0..1, 50, 1, 1).items.split_off(1));
    assert_eq!((data.test_items(0).first().copied(), drawn), (Some(1), BTreeSet::from([1, 2])));
}

#[test]
fn the_shuffle_sends_neighbours_everywhere() {
    let (len, bins) = (150_000, 20);
    let order = Permutation::new(len, Stream::new(1, "test"));
    let mut counts = vec![0.0; (bins * bins) as usize];
    for position in (0..len).step_by(2) {
        let [first, second] = [position, position + 1].map(|at| order.at(at) * bins / len);
        counts[(first * bins + second) as usize] += 1.0;
    }
    let expected = (len / 2) as f64 / counts.len() as f64;
    let chi_squared: f64 = counts.iter().map(|count| (count - expected).powi(2) / expected).sum();
    assert!((280.0..480.0).contains(&chi_squared), "{chi_squared} is far from 380");
}
