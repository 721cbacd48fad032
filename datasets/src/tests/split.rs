//! Repeats, the held-out item and ties.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn a_repeated_pair_counts_once_at_its_first_time() {
    let data = Sandbox::new().read("1,5,1,90\n1,6,1,20\n1,5,1,10\n2,5,1,1\n2,5,1,2\n").unwrap();
    assert_eq!(listing(&data), ["1: 5 | 6", "2: 5"]);
    assert_eq!(data.item_counts(), [2, 0]);
    let summary = data.summary();
    assert_eq!((summary.interactions, summary.rows_merged, summary.evaluated_users), (3, 2, 1));
}

#[test]
fn pairs_take_their_position_as_time() {
    let pairs = [(10, 7), (2, 4_000_000_000), (10, 9), (10, 8)];
    let data = Dataset::from_pairs(&pairs, Holdout::Last);
    assert_eq!(listing(&data), ["2: 4000000000", "10: 7 9 | 8"]);
    assert_eq!((data.train_offsets(), data.train_items()), (&[0, 1, 3][..], &[3, 0, 2][..]));
    assert_eq!((data.given_negative_count(), data.given_negatives(1)), (None, &[][..]));
    let whole = Dataset::from_pairs(&pairs, Holdout::None);
    assert_eq!(listing(&whole), ["2: 4000000000", "10: 7 8 9"]);
    assert_ne!(whole.fingerprint(), data.fingerprint());
}

#[test]
fn ties_are_settled_evenly_by_the_seed_and_the_original_ids() {
    let text: String = (1..=400).map(|user| format!("{user},5\n{user},6\n")).collect();
    let read = |seed, text: &str| {
        listing(&Sandbox::with(DataSettings { seed, ..Default::default() }).read(text).unwrap())
    };
    let (first, second) = (read(0, &text), read(1, &text));
    assert!((160..240).contains(&first.iter().filter(|line| line.ends_with("| 5")).count()));
    assert!((160..240).contains(&first.iter().zip(&second).filter(|(a, b)| a == b).count()));
    // A new user and item shift every number, but no original id.
    assert_eq!(read(0, &format!("0,0\n{text}"))[1..], first);
}

#[test]
fn validation_takes_the_latest_training_item_if_another_remains() {
    let text = "1,5,1,10\n1,6,1,30\n1,7,1,20\n2,5,1,1\n2,6,1,2\n3,7,1,1\n";
    for (holdout, expected, set_aside) in [
        (Holdout::Last, ["1: 5 | 6", "2: 5 | 6", "3: 7"], [Some("7"), None, None]),
        (Holdout::None, ["1: 5 7", "2: 5", "3: 7"], [Some("6"), Some("6"), None]),
    ] {
        let settings = DataSettings { holdout, validation: Holdout::Last, ..Default::default() };
        let sandbox = Sandbox::with(settings);
        sandbox.write("r.csv", text);
        let data = sandbox.open("r.csv").unwrap();
        assert_eq!(listing(&data), expected);
        let item_of = |user| data.validation_items(user).first().map(|&item| data.item_id(item));
        assert_eq!([0, 1, 2].map(item_of), set_aside);
        assert_eq!(data.summary().validated_users as usize, set_aside.iter().flatten().count());
        assert_eq!((data.summary().interactions, data.item_counts()[1]), (6, 0));
    }
}

type Rows = Vec<(u32, u32, u32)>;

fn rows() -> impl Strategy<Value = Rows> {
    prop::collection::vec((0..12u32, 0..12u32, 0..4u32), 1..80)
}

fn rows_in_two_orders() -> impl Strategy<Value = (Rows, Rows)> {
    rows().prop_flat_map(|rows| (Just(rows.clone()), Just(rows).prop_shuffle()))
}

fn table(rows: &Rows, separator: &str) -> String {
    let line = |(user, item, time): &(_, _, _)| format!("{user},{item},3,{time}\n");
    rows.iter().map(line).collect::<String>().replace(',', separator)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn row_order_and_separator_do_not_change_the_fingerprint(
        (rows, shuffled) in rows_in_two_orders(),
        separator in prop::sample::select(vec!["\t", "::", ";"]),
    ) {
        let fingerprint = |text: String| Sandbox::new().read(text).unwrap().fingerprint();
        let original = fingerprint(table(&rows, ","));
        prop_assert_eq!(original, fingerprint(table(&shuffled, separator)));
        prop_assert_ne!(original, fingerprint(table(&rows, ",") + "0,99,3,0\n"));
    }

    #[test]
    fn the_split_agrees_with_a_plain_model(rows in rows()) {
        let mut first_times = BTreeMap::<u32, BTreeMap<u32, u32>>::new();
        for &(user, item, time) in &rows {
            let first = first_times.entry(user).or_default().entry(item).or_insert(time);
            *first = time.min(*first);
        }
        let data = Sandbox::new().read(table(&rows, ",")).unwrap();
        let original = |item: u32| data.item_id(item).parse::<u32>().unwrap();
        prop_assert_eq!(data.users() as usize, first_times.len());
        for (user, (id, times)) in (0..).zip(&first_times) {
            prop_assert_eq!(data.user_id(user), id.to_string());
            let held_out = data.test_items(user).first().copied().map(original);
            let latest = times.values().max().filter(|_| times.len() > 1);
            prop_assert_eq!(held_out.map(|item| &times[&item]), latest);
            let rest = times.keys().copied().filter(|&item| Some(item) != held_out);
            prop_assert!(data.train_items_of(user).iter().map(|&item| original(item)).eq(rest));
        }
    }
}
