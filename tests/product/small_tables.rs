//! The defaults of `train` and `tune` on tables with few rows, or few rows for each user.

use crate::defaults::{SHOP, SHOP_ROWS, dry_run, shop};
use crate::harness::{Sandbox, number, wait_for};

/// Writes `short.csv`, in which user `n` has `counts[n]` of the 5 items of one of 8 groups.
fn short_histories(counts: &[usize]) -> Sandbox {
    let rows = counts.iter().enumerate().flat_map(|(user, &count)| {
        let item = move |time| user % 8 * 5 + (user / 8 + time * (1 + user / 40 % 4)) % 5;
        (0..count).map(move |time| format!("u{user},i{},{time}\n", item(time)))
    });
    let sandbox = Sandbox::with_own_defaults();
    sandbox.write("short.csv", "user,item,time\n".to_owned() + &String::from_iter(rows));
    sandbox
}

#[track_caller]
fn assert_knows_a_group(sandbox: &Sandbox, run: &str) {
    let answer = sandbox.run(&["recommend", run, "--history=i0", "-k4"], &[]).json();
    let items = answer["items"].as_array().unwrap().iter();
    let mut items = Vec::from_iter(items.map(|item| item["item"].as_str().unwrap()));
    items.sort_unstable();
    assert_eq!(items, ["i1", "i2", "i3", "i4"]);
}

#[test]
fn a_tower_that_the_defaults_choose_learns_from_a_small_table() {
    let sandbox = shop();
    let layers = "model.layers=[32,16,8]";
    sandbox.train("run", "shop.csv", &[layers]);
    let kept = &sandbox.json("run/model/model.json")["refit"]["metrics"];
    assert!(number(&kept["hr"]) > 0.6 && number(&kept["popularity_hr"]) < 0.2, "{kept}");
    let keys = ["train.batch_size", "train.lr"];
    assert_eq!(dry_run(&sandbox, SHOP, &["cluster.mode=pipeline"], &keys), "32 0.003");
    assert_eq!(dry_run(&sandbox, SHOP, &[layers, "model.kind=neumf"], &keys), "1024 0.001");
    assert_eq!(dry_run(&sandbox, "--data=demo", &[layers], &keys), "1024 0.001");
}

#[test]
fn users_with_two_items_are_learnt_from_and_not_tested() {
    for longer in [0, 3] {
        let sandbox = short_histories(&[vec![2; 480], vec![5; longer]].concat());
        let said = sandbox.run(&["train", "--data=short.csv", "--out=run"], &[]).succeeded();
        assert!(said.stderr.contains("no test figures"), "{said:#?}");
        assert_knows_a_group(&sandbox, "run");
        sandbox.run(&["train", "--data=short.csv", "--out=run", "--resume"], &[]).succeeded();
        let asked =
            dry_run(&sandbox, "--data=short.csv", &["data.holdout=last"], &["data.holdout"]);
        assert_eq!(asked, "last");
    }
}

#[test]
fn a_search_goes_without_a_test_where_it_needs_those_rows() {
    let sandbox = short_histories(&[3; 480]);
    let narrow = [
        "model={kind: pooled, factors: 16, temperature: 0.15, popularity: 0.5, dropout: 0, balance: 0.5}",
        "train={threads: 1, schedule: constant, epochs: 4}",
        "data.negatives=64",
    ];
    let tune = ["tune", "--data=short.csv", "--budget=1h", "--out"];
    sandbox.run(&[&tune[..], &["run"]].concat(), &narrow).succeeded();
    assert_knows_a_group(&sandbox, "run");
    assert_eq!(sandbox.json("run/model/model.json")["interactions"], 3 * 480);
    sandbox.run(&["tune", "--out=run", "--resume"], &[]).succeeded();

    let free = sandbox.start(&[&tune[..], &["free"]].concat(), &[]);
    wait_for("a trial", || free.stdout().contains("trial 1 ").then_some(()));
}

#[test]
fn a_search_that_cannot_be_made_names_the_cause() {
    let tune = |sandbox: &Sandbox, settings: &[&str]| {
        sandbox.run(&["tune", "--data=short.csv", "--out=search"], settings)
    };
    tune(&short_histories(&[2; 80]), &[]).failed(2, &["no user two", "sparsemill train"]);
    let sandbox = short_histories(&[3; 80]);
    tune(&sandbox, &["data.holdout=last"]).failed(2, &["without data.holdout"]);
    sandbox.train("run", "short.csv", &["train.epochs=1"]);
    tune(&sandbox, &["train.init_from=run"]).failed(2, &["trained on every row", "newer rows"]);
}

#[test]
fn a_job_that_measures_nothing_trains_once() {
    let sandbox = shop();
    let said = sandbox.run(&["train", SHOP, "--out=run"], &["eval.every=0"]).succeeded();
    assert!(!said.stdout.contains("refit "), "{said:#?}");
    assert_eq!(number(&sandbox.metrics("run")[0]["samples"]), SHOP_ROWS as f64);
    sandbox.run(&["train", SHOP, "--out=run", "--resume"], &["eval.every=0"]).succeeded();
}
