//! What a later file takes from a saved model, and what it may never be measured on.

use std::fmt::Write;
use std::fs;

use serde_json::{Value, json};

use crate::defaults::{SHOP, SHOP_ROWS, SHOP_USERS, dry_run, shop};
use crate::harness::{Outcome, Sandbox, number, project_file};

const HEADER: &str = "user,item,rating,time\n";
const QUICK: &str = "train.epochs=1";
const EVERY_ROW: [&str; 2] = [QUICK, "data.holdout=none"];
const DOUBT: &str = "may include items that an earlier model was trained on";

/// For each of `users`, a row of an item that `shop.csv` has, but not for that user.
fn new_rows(users: std::ops::Range<u64>, group_shift: u64, rating: u32) -> String {
    let item = |user: u64| (user + group_shift) % 6 * 15 + user / 6 % 15;
    users.map(|user| format!("u{user},i{},{rating},99\n", item(user))).collect()
}

fn eval(sandbox: &Sandbox, args: &[&str], settings: &[&str]) -> Outcome {
    sandbox.run(&[&["eval", "--json"], args].concat(), settings)
}

fn interactions(sandbox: &Sandbox, run: &str) -> Value {
    sandbox.json(&format!("{run}/model/model.json"))["interactions"].clone()
}

#[test]
fn the_scale_of_the_ratings_is_decided_once() {
    let sandbox = shop();
    sandbox.write("ten.csv", sandbox.read("shop.csv").replace(",5,", ",9,"));
    // By itself, this file looks like ratings out of 5 that are all high.
    sandbox.write("low.csv", [HEADER, &new_rows(0..30, 2, 4), &new_rows(30..32, 2, 5)].concat());
    sandbox.write("unrated.csv", "user,item,time\nu0,i50,100\n");
    let line = sandbox.train("monday", "ten.csv", &[QUICK]).remove(0);
    let own = eval(&sandbox, &["monday"], &[]).json();
    assert_eq!((&own["ndcg"], &own["before_refit"]), (&line["ndcg"], &json!(true)));
    assert_eq!(eval(&sandbox, &["monday", "--data=low.csv"], &[]).json()["new_rows"], 2);
    assert_eq!(eval(&sandbox, &["monday", "--data=unrated.csv"], &[]).json()["new_rows"], 1);
    let night = |run: &str, data, from: &str| {
        sandbox.train(run, data, &[QUICK, EVERY_ROW[1], &format!("train.init_from={from}")]);
        interactions(&sandbox, run)
    };
    assert_eq!(night("tuesday", "unrated.csv", "monday"), SHOP_ROWS + 1);
    assert_eq!(night("wednesday", "low.csv", "tuesday"), SHOP_ROWS + 3);
    sandbox.run(&["train", "-c", "tuesday/config.yaml", "--dry-run"], &[]).succeeded();

    // Counts stay counts, and a model that has seen no ratings leaves the choice open.
    sandbox.write("counts.csv", sandbox.read("shop.csv").replace(",5,", ",500,"));
    sandbox.write("ones.csv", [HEADER, &new_rows(0..3, 2, 1), &new_rows(3..9, 2, 5)].concat());
    sandbox.train("counts", "counts.csv", &EVERY_ROW);
    assert_eq!(night("more-counts", "ones.csv", "counts"), SHOP_ROWS + SHOP_USERS + 9);
    sandbox.train("unrated", "unrated.csv", &["model.kind=mf", QUICK, "data.negatives=0"]);
    assert_eq!(night("rated", "ones.csv", "unrated"), 7);
}

/// The first release's run, with the `train.init_from` that its settings name, if it has them.
fn released(init_from: Option<&str>) -> Sandbox {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.copy(project_file("tests/fixtures/format-1"), "old");
    if let Some(init_from) = init_from {
        let config = format!(
            "data: {{source: ../ratings.csv, negatives: 1, min_rating: null, holdout: last, validation: none}}\n\
             model: {{kind: neumf, factors: 2, layers: [4, 2]}}\neval: {{k: 2, negatives: 4, every: 1}}\n\
             train: {{epochs: 2, batch_size: 6, lr: 0.05, init_from: {init_from}}}\n"
        );
        sandbox.write("old/run/config.yaml", config);
    }
    sandbox
}

fn is_measured_from_released(sandbox: &Sandbox) -> bool {
    let lines = sandbox.train("next", "old/ratings.csv", &[QUICK, "train.init_from=old/run"]);
    lines[0].get("hr").is_some()
}

#[test]
fn only_a_released_model_that_started_fresh_leaves_its_test_items_to_measure_on() {
    for (init_from, is_measured) in [(Some("[]"), true), (Some("[gone]"), false), (None, false)] {
        let sandbox = released(init_from);
        assert_eq!(is_measured_from_released(&sandbox), is_measured, "{init_from:?}");
        let said = eval(&sandbox, &["old/run"], &[]);
        assert_eq!(said.stderr.contains(DOUBT), init_from == Some("[gone]"), "{said:#?}");
        assert_eq!(said.json()["users"], 6);
    }
}

#[test]
fn a_released_warm_start_resumes_with_a_warning_that_its_model_keeps() {
    let sandbox = released(Some("[gone]"));
    let said = sandbox.run(&["train", "--resume", "--out=old/run"], &["train.epochs=3"]);
    assert!(said.succeeded().stderr.contains(DOUBT));
    let figures = eval(&sandbox, &["old/run"], &[]).json();
    assert_eq!(figures["ndcg"], sandbox.metrics("old/run")[2]["ndcg"]);
    assert_eq!(figures["may_include_trained"], true);
    assert!(!is_measured_from_released(&sandbox));
}

#[test]
fn a_pair_that_was_trained_on_and_then_disliked_is_never_measured() {
    let sandbox = shop();
    // The user `gone` has no other item, so that dislike is one of the unlisted.
    let rows = |rating| format!("{HEADER}{}gone,i1,{rating},99\n", new_rows(0..20, 2, rating));
    sandbox.write("all.csv", sandbox.read("shop.csv") + &rows(5)[HEADER.len()..]);
    sandbox.write("disliked.csv", rows(1) + "u0,i50,5,1\n");
    sandbox.write(
        "liked.csv",
        rows(5) + &new_rows(0..20, 3, 5).replace(",99", ",1") + "gone,i2,5,1\n",
    );
    sandbox.write("again.csv", rows(5));
    sandbox.train("first", "all.csv", &EVERY_ROW);
    sandbox.train("second", "disliked.csv", &[QUICK, EVERY_ROW[1], "train.init_from=first"]);
    eval(&sandbox, &["second", "--data=again.csv"], &[]).failed(2, &["no new row"]);
    let lines = sandbox.train("third", "liked.csv", &[QUICK, "train.init_from=second"]);
    assert_eq!(lines[0].get("hr"), None);
}

#[test]
fn low_ratings_among_the_test_rows_do_not_change_validation() {
    let sandbox = shop();
    let liked = new_rows(0..SHOP_USERS, 2, 5);
    let (mut disliked, rows) = (String::new(), sandbox.read("shop.csv"));
    for (user, place) in (0..SHOP_USERS).flat_map(|user| (0..15).map(move |place| (user, place))) {
        let pair = format!("u{user},i{},", user % 6 * 15 + place);
        if !rows.contains(&pair) {
            writeln!(disliked, "{pair}1,99").unwrap();
        }
    }
    for (start, data, split) in [
        (HEADER, "shop.csv", "data.test=later.csv"),
        (&rows, "later.csv", "data.holdout={after: 50}"),
    ] {
        let [without, with] = ["", &disliked].map(|low| {
            sandbox.write("later.csv", [start, &liked, low].concat());
            let _ = fs::remove_dir_all(sandbox.path("run"));
            let job = [split, "data.validation=last", "train={epochs: 1, threads: 1}"];
            number(&sandbox.train("run", data, &job)[0]["validation_ndcg"])
        });
        assert!(without > 0.0 && without == with, "{split}: {without} {with}");
    }
}

#[test]
fn a_models_own_test_file_is_not_called_seen() {
    let sandbox = shop();
    sandbox.write("test.csv", [HEADER, &new_rows(0..20, 2, 5)].concat());
    sandbox.train("run", "shop.csv", &[QUICK, "data.test=test.csv"]);
    let said = eval(&sandbox, &["run", "--data=test.csv"], &[]);
    said.failed(2, &["20 rows that its own job held out", "with no --data"]);
    assert!(!said.stderr.contains("has seen") && !said.stderr.contains("unknown"), "{said:#?}");
    assert_eq!(eval(&sandbox, &["run"], &[]).json()["users"], 20);
}

#[test]
fn a_warm_start_inherits_what_was_chosen_and_fits_the_rest_to_its_own_data() {
    let sandbox = shop();
    let rows =
        (0..3000u32).flat_map(|user| (0..12).map(move |at| (user, (user + at * at) % 200, at)));
    let rows = rows.map(|(user, item, time)| format!("v{user},i{item},5,{time}\n"));
    sandbox.write("large.csv", HEADER.to_owned() + &String::from_iter(rows));
    let keys = ["train.batch_size", "train.lr", "eval.users"];
    for (run, setting, on_shop, on_large) in [
        // In a cluster, the model is written by a process that has only the run's settings.
        ("fitted", "cluster.workers=1", "16 0.01 all", "1024 0.01 all"),
        ("chosen", "train.batch_size=16", "16 0.01 all", "16 0.01 all"),
        ("sampled", "eval.users=50", "16 0.01 50", "1024 0.01 50"),
        ("tower", "model.layers=[8,4]", "32 0.003 all", "1024 0.001 all"),
    ] {
        sandbox.train(run, "shop.csv", &[QUICK, setting]);
        let warm = format!("train.init_from={run}");
        let found = [SHOP, "--data=large.csv"].map(|data| dry_run(&sandbox, data, &[&warm], &keys));
        assert_eq!(found, [on_shop, on_large], "{run}");
    }
    // So many items and users are measured on a sample.
    let rows = (0..36_000).map(|row| format!("v{},j{},5,{row}\n", row / 3, row % 13_000));
    sandbox.write("wide.csv", HEADER.to_owned() + &String::from_iter(rows));
    let users = dry_run(&sandbox, "--data=wide.csv", &["train.init_from=fitted"], &keys[2..]);
    assert_eq!(users, "5000");
}

#[test]
fn a_warm_start_is_described_by_the_split_that_it_has() {
    let sandbox = shop();
    sandbox.train("monday", "shop.csv", &EVERY_ROW);
    let (warm, new) = ([QUICK, "train.init_from=monday"], new_rows(0..20, 2, 5));
    sandbox.write("recent.csv", [HEADER, &new].concat());
    let said = sandbox.run(&["train", "--data=recent.csv", "--out=recent"], &warm).succeeded();
    assert!(!said.stderr.contains("order number"), "{said:#?}");
    sandbox.write("full.csv", sandbox.read("shop.csv") + &new);
    sandbox.train("full", "full.csv", &warm);
    let said = sandbox.run(&["eval", "full"], &[]).succeeded();
    assert!(said.stdout.contains("20 users") && !said.stderr.contains("held out"), "{said:#?}");
}

#[test]
fn a_night_of_only_low_ratings_records_them() {
    let sandbox = shop();
    sandbox.write("low.csv", [HEADER, &new_rows(0..1, 2, 1)].concat());
    sandbox.train("monday", "shop.csv", &EVERY_ROW);
    sandbox.train("tuesday", "low.csv", &[QUICK, EVERY_ROW[1], "train.init_from=monday"]);
    assert_eq!(interactions(&sandbox, "tuesday"), SHOP_ROWS);
    let offers_it = |run| {
        let args = ["recommend", run, "--user=u0", "-k1000", "--format=csv"];
        sandbox.run(&args, &[]).succeeded().stdout.contains(",i30,")
    };
    assert!(offers_it("monday") && !offers_it("tuesday"));
    sandbox
        .run(&["train", "--data=low.csv"], &["data.min_rating={if_rated: 3}"])
        .failed(2, &["no row left"]);
}
