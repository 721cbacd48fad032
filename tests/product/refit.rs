//! `train.refit`: the saved model has seen every row, however the job was interrupted.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::defaults::{SHOP, SHOP_ROWS, shop};
use crate::harness::{Sandbox, signal, wait_for};

const JOB: [&str; 2] =
    ["model={kind: mf, factors: 8}", "train={lr: 0.03, threads: 1, batch_size: 100}"];
const EVERY_ROW: &str = "data={holdout: none, validation: none}";

fn status(sandbox: &Sandbox, run: &str) -> Value {
    sandbox.run(&["status", run, "--json"], &[]).json()
}

#[test]
fn the_default_job_is_measured_and_then_trained_on_every_row() {
    let sandbox = shop();
    let outcome = sandbox.run(&["train", SHOP, "--out=run"], &[]).succeeded();
    let (lines, model) = (sandbox.metrics("run"), sandbox.json("run/model/model.json"));
    let kept = model["kept_epoch"].as_u64().unwrap() as usize;
    assert!(lines.len() < 100 && lines.len() == kept + 3, "{outcome:#?}");
    assert_eq!(
        (&model["refit"]["metrics"], &model["interactions"]),
        (&lines[kept - 1], &json!(SHOP_ROWS))
    );
    assert_eq!(outcome.stdout.matches("refit ").count(), kept);
    assert!(!outcome.stderr.contains("no better than popularity"), "{outcome:#?}");
    assert!(
        sandbox.read("run/report.html").contains("refitted")
            && !sandbox.path("run/refit.partial").exists()
    );
    assert_eq!(
        [&status(&sandbox, "run")["state"], &status(&sandbox, "run")["refit"]],
        ["finished", "done"]
    );

    let again = sandbox.run(&["train", SHOP, "--out=run", "--resume"], &[]).succeeded();
    assert!(
        again.stderr.contains("stopped early") && !again.stdout.contains("refit "),
        "{again:#?}"
    );
}

#[test]
fn a_refit_has_the_bits_of_a_job_on_every_row_in_each_mode() {
    let sandbox = shop();
    for (name, mode) in
        [("local", "cluster.mode=local"), ("ps", "cluster={workers: 2, consistency: bsp}")]
    {
        let train = |run: &str, settings: &[&str]| {
            sandbox.train(run, "shop.csv", &[&JOB, settings, &[mode]].concat())
        };
        let plain = format!("{name}-plain");
        assert_eq!(train(name, &["train.epochs=2"]).len(), 2);
        sandbox.run(&["train", "--out", name, "--resume"], &["train.epochs=3"]).succeeded();
        train(&plain, &["train.epochs=3", EVERY_ROW]);
        assert!(sandbox.weights_file(name) == sandbox.weights_file(&plain), "{name}");
        assert_eq!(sandbox.metrics(name).len(), 3);
        assert!(!sandbox.path(name).join("refit.partial").exists(), "{name}");
    }
}

#[test]
fn a_refit_takes_the_rows_of_a_validation_file_but_not_of_a_test_file() {
    let sandbox = shop();
    sandbox.write("valid.csv", "user,item,rating,time\nu0,i50,5,9\nu1,i51,5,9\n");
    sandbox.write("test.csv", "user,item,rating,time\nu0,i60,5,10\n");
    let job = [
        "data={validation: valid.csv, test: test.csv, negatives: 1}",
        "train={epochs: 1, refit: true}",
    ];
    sandbox.train("run", "shop.csv", &[&JOB[..], &job].concat());
    assert_eq!(sandbox.json("run/model/model.json")["interactions"], SHOP_ROWS + 2);
}

#[test]
fn a_job_that_is_stopped_or_killed_in_its_refit_resumes_to_the_same_model() {
    let sandbox = shop();
    let job = [&JOB[..], &["train={epochs: 12, batch_size: 5}", "eval.every=12"]].concat();
    sandbox.train("plain", "shop.csv", &[&job[..3], &[EVERY_ROW]].concat());
    for (run, sent) in [("stopped", Signal::INT), ("killed", Signal::KILL)] {
        // A job that finishes before the signal arrives must end with the same model.
        let train = sandbox.start(&["train", SHOP, "--out", run], &job);
        wait_for("the refit", || train.stdout().contains("refit ").then_some(()));
        signal(train.pid(), sent);
        train.finish();
        let has_model = sandbox.path(run).join("model").exists();
        assert_eq!(status(&sandbox, run)["state"], if has_model { "finished" } else { "stopped" });
        assert!(!has_model || sandbox.weights_file(run) == sandbox.weights_file("plain"));
        sandbox.run(&["train", "--out", run, "--resume"], &[]).succeeded();
        assert!(sandbox.weights_file(run) == sandbox.weights_file("plain"), "{run}");
        assert_eq!(
            (sandbox.metrics(run).len(), &status(&sandbox, run)["state"]),
            (12, &json!("finished"))
        );
        assert!(!sandbox.path(run).join("refit.partial").exists());
    }
    // As a kill between the measured job and its refit leaves it.
    fs::remove_dir_all(sandbox.path("killed/model")).unwrap();
    assert_eq!(
        [&status(&sandbox, "killed")["state"], &status(&sandbox, "killed")["refit"]],
        ["stopped", "pending"]
    );
    sandbox.run(&["train", SHOP, "--out=killed", "--resume"], &[]).succeeded();
    assert!(sandbox.weights_file("killed") == sandbox.weights_file("plain"));
}

#[test]
fn the_last_line_says_that_a_model_does_not_beat_popularity() {
    let sandbox = Sandbox::with_own_defaults();
    // Everyone's latest item is the most popular, and a model that hardly moves cannot know that.
    let rows = (0..200).flat_map(|user| {
        (0..4).map(move |at| (user, if at == user % 4 { 999 } else { (user * 7 + at) % 150 }, at))
    });
    sandbox.write(
        "a.csv",
        String::from_iter(rows.map(|(user, item, time)| format!("{user},{item},5,{time}\n"))),
    );
    for (run, validation) in
        [("plain", "data.validation=none"), ("validated", "data.validation=last")]
    {
        let job = ["model.kind=gmf", "train={epochs: 1, lr: 1e-9}", validation];
        let said = sandbox.run(&["train", "--data=a.csv", "--out", run], &job).succeeded().stderr;
        assert!(said.lines().last().unwrap().contains("popularity"), "{said}");
        assert_eq!(said.matches("than popularity").count(), 1, "{said}");
    }
}
