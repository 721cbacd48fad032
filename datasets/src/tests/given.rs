//! The three-file split.

use super::*;

const TRAIN: &str = "0\t1\t5\t900\n0\t2\t5\t0\n1\t1\t4\t0\n1\t3\t4\t0\n2\t2\t1\t0\n";
const TEST: &str = "0\t10\t5\t1\n1\t3\t4\t1\n3\t1\t4\t1\n";
const NEGATIVES: &str = "(1,3)\t2\t3\t2\n(0, 10)\t11\t3\t\n(3,1)\t2\n";

fn open(sandbox: &Sandbox, test: &str, negatives: &str) -> Result<Dataset, DataError> {
    sandbox.write("split/x.train.rating", TRAIN);
    sandbox.write("split/x.test.rating", test);
    sandbox.write("split/x.test.negative.gz", gzip(negatives));
    sandbox.open("split")
}

#[test]
fn a_split_is_used_as_given_but_a_test_pair_is_never_trained_on() {
    let data = open(&Sandbox::new(), TEST, NEGATIVES).unwrap();
    assert_eq!(listing(&data), ["0: 1 2 | 10", "1: 1 | 3", "2: 2", "3:  | 1"]);
    let negatives = |user| data.given_negatives(user).iter().map(|&item| data.item_id(item));
    let lists = [0, 1, 2].map(|user| negatives(user).collect::<Vec<_>>().join(" "));
    assert_eq!(lists, ["11 3", "2 3 2", ""]);
    assert_eq!((data.given_negative_count(), data.item_counts()), (Some(3), &[2, 2, 0, 0, 0][..]));
    assert_eq!((data.summary().interactions, data.summary().held_out_in_training), (7, 1));
}

#[test]
fn with_no_holdout_the_test_pairs_are_trained_on() {
    let sandbox = Sandbox::with(DataSettings { holdout: Holdout::None, ..Default::default() });
    let data = open(&sandbox, TEST, NEGATIVES).unwrap();
    assert_eq!(listing(&data), ["0: 1 2 10", "1: 1 3", "2: 2", "3: 1"]);
    assert_eq!((data.items(), data.given_negative_count()), (5, None));
}

#[test]
fn validation_is_taken_from_what_the_split_trains_on() {
    let data = open(&Sandbox::set("validation: last"), TEST, NEGATIVES).unwrap();
    assert_eq!(listing(&data), ["0: 2 | 10", "1: 1 | 3", "2: 2", "3:  | 1"]);
    assert_eq!(data.item_id(data.validation_items(0)[0]), "1");
    assert_eq!((data.summary().validated_users, data.summary().interactions), (1, 7));
}

#[test]
fn the_test_files_must_agree() {
    for (test, negatives, problem) in [
        ("0\t10\n", "(0,11)\t3\n", "line 1: \"(0,11)\" is not a pair in x.test.rating"),
        ("0\t10\n", "(0,10)\t3\n(1,3)\t2\n", "line 2: \"(1,3)\" is not a pair"),
        ("0\t10\n1\t3\n", "(0,10)\t3\n", "has no list for user \"1\""),
        ("0\t10\n", "(0,10)\t3\n(0,10)\t3\n", "has a second list"),
        ("0\t10\n0\t11\n", "(0,10)\t3\n", "line 2: user \"0\" has a second test item"),
        ("0\t10\n", "(0,10)\n", "expected (user,item) and negatives"),
        ("0\t10\n", "0\t10\t3\n", "expected (user,item) and negatives"),
    ] {
        assert_refused(open(&Sandbox::new(), test, negatives), problem);
    }
}

#[test]
fn a_split_must_be_whole_and_unfiltered() {
    let sandbox =
        Sandbox::with(DataSettings { min_rating: MinRating::AtLeast(4.0), ..Default::default() });
    assert_refused(open(&sandbox, TEST, NEGATIVES), "remove data.min_rating");
    assert_refused(open(&Sandbox::set("holdout: 10%"), TEST, NEGATIVES), "remove data.holdout");
    assert_eq!(
        open(&Sandbox::set("min_rating: auto"), TEST, NEGATIVES).unwrap().summary().dislikes,
        0
    );
    assert!(crate::is_given_split(&sandbox.path("split")));
    assert!(!crate::is_given_split(&sandbox.path("split/x.train.rating")));
    fs::remove_file(sandbox.path("split/x.test.rating")).unwrap();
    assert_refused(sandbox.open("split"), "x.test.rating: is missing");
}
