use super::*;

const LOG: &str =
    "user,item,time\nu,a,1\nu,b,2\nu,a,3\nu,a,3\nu,c,4\nu,b,5\nu,d,6\nu,a,7\nu,d,8\nv,a,1\nv,b,2\n";

/// The first user's, up to the first `count` distinct items.
fn sequence(data: &Dataset, count: usize) -> String {
    data.sequence_of(0, count).iter().map(|&item| data.item_id(item)).collect()
}

#[test]
fn a_sequence_keeps_its_repeats_and_ends_before_what_is_held_out() {
    let data = Sandbox::set("holdout: last, validation: last").read(LOG).unwrap();
    assert_eq!(data.history_of(0).len(), 2);
    assert_eq!(
        [0, 1, 2, 3, 4].map(|count| sequence(&data, count)),
        ["", "a", "aba", "abacb", "abacbdad"]
    );
    assert!(data.repeats_of(1).is_empty() && data.sequence_of(1, 2).len() == 2);
    assert_eq!(sequence(&data.with_every_row(true), 4), "abacbdad");
}

#[test]
fn no_repeat_after_the_date_of_the_test_is_known() {
    let rows = ["u,a,01", "u,b,02", "u,a,03", "u,b,07", "u,a,08", "u,c,09", "v,a,01", "v,a,07"];
    let log = String::from_iter(rows.map(|row| format!("{}2024-{}-15\n", &row[..4], &row[4..])));
    let data = Sandbox::set("holdout: {after: 2024-06-01}")
        .read(format!("user,item,time\n{log}"))
        .unwrap();
    assert_eq!((sequence(&data, 2), data.sequence_of(1, 1).len()), ("aba".into(), 1));
    assert_eq!(sequence(&data.with_every_row(false), 2), "aba");
    assert_eq!(sequence(&data.with_every_row(true), 3), "ababac");
    assert_eq!(data.history().repeats[0].len(), 6);
}

#[test]
fn newer_data_goes_on_from_a_saved_sequence_and_never_doubles_it() {
    let sandbox = Sandbox::set("holdout: none");
    let (data, later) = (
        sandbox.read(LOG).unwrap(),
        sandbox.read("user,item,time\nu,e,9\nu,c,10\nu,e,11\n").unwrap(),
    );
    assert_eq!(sequence(&later.merged_with(&data.history()), 5), "abacbdadece");
    let overlapping = sandbox.read("user,item,time\nu,d,8\nu,e,9\n").unwrap();
    assert_eq!(sequence(&overlapping.merged_with(&data.history()), 5), "abacbade");
    let tested = Sandbox::set("holdout: last, validation: last")
        .read("user,item,time\nu,e,9\nu,f,10\nu,b,11\n");
    let merged = tested.unwrap().merged_with(&data.history());
    assert_eq!(sequence(&merged, merged.history_of(0).len()), "abacbdade");
    assert_eq!(sequence(&merged.with_every_row(true), 6), "abacbdadefb");
    assert_eq!(sequence(&data.merged_with(&data.history()), 4), "abacbdad");
    assert_eq!(sequence(&data.history().with_test_rows(&later).0, 4), "abacbdad");
}

#[test]
fn ties_in_time_go_by_a_hash_and_not_by_id_or_row() {
    let rows = Vec::from_iter((0..200).flat_map(|user| {
        [(0, 1), (1, 1), (0, 2), (1, 2)].map(|(item, time)| format!("u{user},i{item},{time}\n"))
    }));
    let read = |rows: Vec<String>| {
        Sandbox::set("holdout: none").read(format!("user,item,time\n{}", rows.concat())).unwrap()
    };
    let (data, reversed) = (read(rows.clone()), read(rows.into_iter().rev().collect()));
    assert!((0..200).all(|user| data.sequence_of(user, 2) == reversed.sequence_of(user, 2)));
    for place in [0, 2] {
        assert!(
            (70..130)
                .contains(&(0..200).filter(|&user| data.sequence_of(user, 2)[place] == 0).count())
        );
    }
}
