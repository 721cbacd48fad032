//! `tune` and `compare`.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::defaults::{SHOP, SHOP_ROWS, shop};
use crate::harness::{Sandbox, number, signal, wait_for};

/// With these fixed, the search has so few settings left that it ends long before its budget.
const NARROW: [&str; 3] = [
    "model={kind: mf, factors: 8}",
    "train={threads: 1, batch_size: 100, embedding_l2: 0.002, schedule: constant, epochs: 6}",
    "data.negatives=4",
];
const AMPLE: &str = "--budget=1h";

fn trials(sandbox: &Sandbox, run: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(sandbox.path(run).join("trials.jsonl")).unwrap_or_default();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// What each trial tried and found.
fn course(sandbox: &Sandbox, run: &str) -> Vec<Value> {
    trials(sandbox, run).iter().map(|trial| json!([trial["settings"], trial["score"]])).collect()
}

#[test]
fn the_winner_is_the_best_on_validation_and_its_settings_train_the_same_model() {
    let sandbox = shop();
    let outcome = sandbox.run(&["tune", SHOP, "--out=run", AMPLE], &NARROW).succeeded();
    let (all, model) = (trials(&sandbox, "run"), sandbox.json("run/model/model.json"));
    assert!(
        all.len() >= 4 && outcome.stdout.matches("trial ").count() == all.len(),
        "{outcome:#?}"
    );
    assert_eq!(all[0]["settings"], json!({"model.kind": "mf"}));
    let is_free = |key: &String| key == "model.kind" || key == "train.lr";
    assert!(all.iter().all(|trial| trial["settings"].as_object().unwrap().keys().all(is_free)));
    assert!(
        !sandbox.read("run/trials.jsonl").contains("\"ndcg\""),
        "a trial has looked at the test"
    );
    let best = all.iter().map(|trial| number(&trial["validation_ndcg"])).fold(0.0, f64::max);
    assert!(best > number(&all[0]["validation_ndcg"]));
    let figures = &model["refit"]["metrics"];
    assert_eq!(
        (number(&figures["validation_ndcg"]), &model["interactions"]),
        (best, &json!(SHOP_ROWS))
    );
    assert!(!sandbox.path("run/trials").exists() && !sandbox.path("run/refit.partial").exists());
    assert_eq!(sandbox.run(&["status", "run", "--json"], &[]).json()["state"], "finished");

    sandbox.copy(sandbox.path("run"), "elsewhere");
    sandbox.run(&["train", "-c", "elsewhere/best.yaml", "--out=again"], &[]).succeeded();
    assert!(sandbox.weights_file("run") == sandbox.weights_file("again"));
    let compared = sandbox.run(&["compare", "run", "again", "--json"], &[]).json();
    assert_eq!(compared["warnings"], json!([]));
    assert_eq!([0, 1].map(|run| &compared["runs"][run]["metrics"]["ndcg"]), [&figures["ndcg"]; 2]);

    sandbox.run(&["tune", SHOP, "--out=run"], &NARROW).failed(2, &["never overwritten"]);
    sandbox
        .run(&["tune", "--out=run", "--resume"], &["train.seed=5"])
        .failed(2, &["train.seed is 5"]);
    sandbox.run(&["train", "--out=run", "--resume"], &[]).failed(2, &["tune --out run --resume"]);
    sandbox
        .run(&["tune", SHOP, "--out=again", "--resume"], &NARROW)
        .failed(2, &["a run of `train`"]);
}

#[test]
fn a_search_that_is_killed_goes_on_as_an_unbroken_one() {
    let sandbox = shop();
    sandbox.run(&["tune", SHOP, "--out=whole", AMPLE], &NARROW).succeeded();
    let tune = sandbox.start(&["tune", SHOP, "--out=run", AMPLE], &NARROW);
    wait_for("a trial", || trials(&sandbox, "run").pop());
    signal(tune.pid(), Signal::KILL);
    tune.finish();
    for _ in 0..2 {
        sandbox.run(&["tune", "--out=run", "--resume"], &[]).succeeded();
        assert_eq!(course(&sandbox, "run"), course(&sandbox, "whole"));
        assert!(sandbox.weights_file("run") == sandbox.weights_file("whole"));
    }
}

#[test]
fn the_test_rows_have_no_say_in_the_choice() {
    let sandbox = shop();
    for (run, item) in [("a", "i50"), ("b", "i70")] {
        sandbox.write("test.csv", format!("user,item,rating,time\nu0,{item},5,9\n"));
        let job = [&NARROW[..], &["data.test=test.csv"]].concat();
        sandbox.run(&["tune", SHOP, "--out", run, AMPLE], &job).succeeded();
        assert_eq!(sandbox.json(&format!("{run}/model/model.json"))["refit"], Value::Null);
    }
    assert_eq!(course(&sandbox, "a"), course(&sandbox, "b"));
}

#[test]
fn a_schedule_is_tried_with_its_epochs_fixed_beforehand() {
    let sandbox = shop();
    let job = [NARROW[0], NARROW[2], "train={threads: 1, lr: 0.05, embedding_l2: 0.002}"];
    sandbox.run(&["tune", SHOP, "--out=run", AMPLE], &job).succeeded();
    let all = trials(&sandbox, "run");
    assert_eq!(all[1]["settings"]["train.schedule"], "linear");
    assert_eq!(
        number(&all[1]["settings"]["train.epochs"]),
        (1.5 * number(&all[0]["kept_epoch"])).ceil()
    );
}

#[test]
fn a_trial_that_diverges_is_only_a_bad_trial() {
    let sandbox = shop();
    // Under this penalty, SGD diverges at all but the lowest rate.
    let job = [&NARROW[..], &["train={optimizer: sgd, embedding_l2: 20000}"]].concat();
    sandbox.run(&["tune", SHOP, "--out=run", AMPLE], &job).succeeded();
    let all = trials(&sandbox, "run");
    assert!(all.iter().any(|trial| trial["outcome"] == "failed" && trial["score"].is_null()));
    assert!(sandbox.path("run/model/model.safetensors").exists());
}

#[test]
fn what_cannot_be_searched_is_refused() {
    let sandbox = shop();
    let tune = |budget, setting| sandbox.run(&["tune", SHOP, "--out=run", budget], &[setting]);
    tune(AMPLE, "cluster.workers=2").failed(2, &["does not apply to `tune`"]);
    tune(AMPLE, "checkpoint.every=1 epoch").failed(2, &["`checkpoint` section does not apply"]);
    tune(AMPLE, "data.validation=none").failed(2, &["chooses on validation"]);
    tune("--budget=300ms", "train.threads=1").failed(2, &["--budget 300ms is too small"]);
    // That has left nothing in the way.
    sandbox.train("run", "shop.csv", &["train.epochs=1"]);
}

#[test]
fn compare_shows_what_differs_and_warns_of_unlike_figures() {
    let sandbox = shop();
    for (run, setting) in [
        ("a", "train.lr=0.01"),
        ("b", "data.validation=last"),
        ("sampled", "eval.negatives=20"),
        ("resplit", "data.holdout=30%"),
    ] {
        sandbox.train(run, "shop.csv", &["model.kind=mf", "train.epochs=1", setting]);
    }
    let shown = sandbox.run(&["compare", "a", "b"], &[]).succeeded();
    let row = |title: &str| shown.stdout.lines().find_map(|line| line.strip_prefix(title));
    let cells = |title| Vec::from_iter(row(title).unwrap().split_whitespace().map(String::from));
    assert_eq!(cells("train.lr"), ["0.01", "0.001"]);
    assert_eq!(
        cells("NDCG@10"),
        ["a", "b"].map(|run| format!("{:.4}", number(&sandbox.metrics(run)[0]["ndcg"])))
    );
    assert!(row("model.kind").is_none() && shown.stderr.is_empty(), "{shown:#?}");
    for (other, cause) in [("sampled", "eval_negatives is all against 20"), ("resplit", "splits")] {
        assert!(sandbox.run(&["compare", "a", other], &[]).succeeded().stderr.contains(cause));
    }
    sandbox.run(&["compare", "a", "nowhere"], &[]).failed(2, &["nowhere is not a run folder"]);
}

#[test]
fn a_search_starts_from_the_default_job_and_tries_other_kinds() {
    let sandbox = shop();
    let default = sandbox.train("default", "shop.csv", &["train.threads=1"]);
    let tune = sandbox.start(&["tune", SHOP, "--out=run", AMPLE], &["train.threads=1"]);
    let is_mf = |trial: &Value| trial["settings"]["model.kind"] == "mf";
    let all = wait_for("a second kind", || {
        Some(trials(&sandbox, "run")).filter(|all| all.iter().any(is_mf))
    });
    drop(tune);
    let curve =
        |lines: &[Value]| Vec::from_iter(lines.iter().map(|line| number(&line["validation_ndcg"])));
    assert_eq!(curve(all[0]["epochs"].as_array().unwrap()), curve(&default));
}
