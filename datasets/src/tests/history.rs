//! Joining data with what an earlier model knows.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::NewRows;

const FIRST_DAY: &str = "a,1,5,1\na,2,5,2\na,3,5,3\nb,2,5,1\nb,1,1,2\nb,7,1,3\nc,3,5,1\nc,1,5,2\n";

fn read(text: &str) -> Dataset {
    Sandbox::set("min_rating: 3").read(text).unwrap()
}

#[test]
fn a_merge_keeps_what_is_earlier_and_lets_the_new_data_decide() {
    let new = read("a,7,5,4\na,2,5,5\nb,2,1,4\nb,1,5,5\nb,3,5,6\nd,7,5,1\nd,1,1,1\n");
    let merged = new.merged_with(&read(FIRST_DAY).history());
    assert_eq!(splits(&merged), ["a: 1 3 7 2///", "b: 1//3/2 7", "c: 3 1///", "d: 7///1"]);
    assert_says(&merged, "4 pairs kept from the earlier model; 1 pair not held out");
    assert!(merged.unlisted_dislikes().is_empty());
    let sandbox = Sandbox::new();
    merged.save_snapshot(&sandbox.path("copy")).unwrap();
    let copy = Dataset::open_snapshot(&sandbox.path("copy")).unwrap();
    assert_eq!((copy.history(), copy.source_fingerprint()), (merged.history(), new.fingerprint()));
}

#[test]
fn later_rows_are_tested_unless_they_are_seen_or_unknown() {
    let later = read("a,3,5,3\nc,2,5,9\nc,8,5,9\nb,3,5,4\nb,1,5,5\nx,1,5,1\nx,9,5,1\n");
    let (data, counts) = read(FIRST_DAY).history().with_test_rows(&later);
    assert_eq!(splits(&data), ["a: 1 2 3///", "b: 2//3/1", "c: 3 1//2/"]);
    let expected = NewRows {
        new_rows: 2,
        seen_rows: 2,
        held_out_rows: 1,
        unknown_user_rows: 2,
        unknown_item_rows: 1,
        unknown_users: 1,
        unknown_items: 2,
    };
    assert_eq!(counts, expected);
}

#[test]
fn a_refit_has_the_data_that_no_holdout_gives() {
    let read = |split: &str| {
        Sandbox::set(&format!("min_rating: 3, columns: {{weight: 3}}, {split}"))
            .read(FIRST_DAY)
            .unwrap()
    };
    let (data, whole) = (read("validation: last"), read("holdout: none"));
    let refit = data.with_every_row(true);
    assert_eq!((refit.fingerprint(), refit.summary()), (whole.fingerprint(), whole.summary()));
    assert_eq!(refit.history(), whole.history());
    assert_eq!(splits(&data.with_every_row(false)), ["a: 1 2///", "b: 2///1", "c: 3///"]);
}

fn trained_pairs(history: &crate::History) -> Vec<(&str, &str)> {
    let of_users = history.user_ids.iter().zip(&history.positives);
    let pairs =
        of_users.flat_map(|(user, all)| all.iter().filter(|p| p.trained).map(move |p| (user, p)));
    pairs.map(|(user, p)| (user.as_str(), history.item_ids[p.item as usize].as_str())).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_was_trained_on_stays_in_training_and_a_merge_can_be_repeated(
        days in prop::collection::vec(prop::collection::vec((0..8u32, 0..12u32), 1..40), 2..5),
    ) {
        let settings = Sandbox::set("holdout: 30%, validation: last").settings;
        let mut earlier = crate::History::default();
        for pairs in days {
            let new = Dataset::from_pairs_with(&pairs, &settings);
            prop_assert_eq!(new.merged_with(&new.history()).fingerprint(), new.fingerprint());
            let merged = new.merged_with(&earlier);
            let history = merged.history();
            let trained = trained_pairs(&history);
            prop_assert!(trained_pairs(&earlier).iter().all(|pair| trained.contains(pair)));
            prop_assert_eq!(splits(&new.merged_with(&history)), splits(&merged));
            earlier = history;
        }
    }
}
