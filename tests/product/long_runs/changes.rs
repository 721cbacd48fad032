//! Checkpoints of only the rows that have changed.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::{EVERY_ROW, own_keys};
use crate::harness::{Sandbox, number};

/// A checkpoint comes after each fiftieth of the rows.
pub const JOB: [&str; 5] = [
    "data={source: log.csv, features: {categorical: [id]}}",
    "model={kind: fm, factors: 16}",
    EVERY_ROW,
    "train={epochs: 2, batch_size: 100, threads: 1}",
    "checkpoint.every=8 steps",
];

pub fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.write("log.csv", own_keys(0..40_000));
    sandbox
}

fn bytes_in(folder: &Path) -> u64 {
    let sizes = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    sizes.map(|it| if it.is_dir() { bytes_in(&it) } else { it.metadata().unwrap().len() }).sum()
}

fn bytes_of(manifest: &Value, is_wanted: impl Fn(&Value) -> bool) -> f64 {
    let pieces = manifest["pieces"].as_array().unwrap().iter();
    pieces.filter(|piece| is_wanted(piece)).map(|piece| number(&piece["bytes"])).sum()
}

#[test]
fn a_checkpoint_writes_what_has_changed_and_resumes_to_the_same_bits_anywhere() {
    let sandbox = sandbox();
    let train = |run, settings: &[&str]| {
        sandbox.run(&["train", "--out", run, "--resume"], &[&JOB, settings].concat()).succeeded();
    };
    train("unbroken", &["checkpoint.every=never", "train.epochs=3"]);
    let places = ["cluster=null", "cluster={servers: 4, sharding: {rows: 2, columns: 2}}"];
    for (run, [first, second]) in [("local", places), ("cluster", [places[1], places[0]])] {
        train(run, &[first, "train.epochs=1"]);
        // The second start builds on the first one's checkpoints.
        train(run, &[first]);
        let manifest = sandbox.newest_manifest(run);
        let (whole, own) =
            (40_000.0 * 212.0, bytes_of(&manifest, |piece| piece["folder"].is_null()));
        assert!(own < 0.03 * whole && bytes_of(&manifest, |_| true) >= whole, "{manifest:#}");
        assert!((bytes_in(&sandbox.path(run).join("checkpoints")) as f64) < 5.0 * whole);
        train(run, &[second, "train.epochs=3", "checkpoint.every=1 epoch"]);
        sandbox.assert_same_run([run, "unbroken"]);
    }
}

#[test]
fn numbered_rows_that_a_worker_holds_are_written_as_they_change_too() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[3; 6000], 50);
    let job = [
        "data.source=ratings.csv",
        "model={kind: mf, factors: 32}",
        "train={batch_size: 500, threads: 2}",
    ];
    let train = |run, settings: &[&str]| {
        sandbox.run(&["train", "--out", run, "--resume"], &[&job, settings].concat()).succeeded();
    };
    train("unbroken", &["train.epochs=2"]);
    train("run", &["train.epochs=1", "checkpoint.every=7 steps"]);
    let manifest = sandbox.newest_manifest("run");
    let own = bytes_of(&manifest, |piece| piece["folder"].is_null() && piece["table"] == "user");
    assert!(0.0 < own && own < 0.2 * 6000.0 * 392.0, "{manifest:#}");
    train("run", &["train.epochs=2"]);
    sandbox.assert_same_run(["run", "unbroken"]);
}

#[test]
fn a_damaged_layer_is_named_and_the_checkpoint_before_it_is_used() {
    let sandbox = sandbox();
    let train = |run, epochs| {
        sandbox.run(&["train", "--out", run, "--resume"], &[&JOB[..], &[epochs]].concat())
    };
    train("unbroken", "train.epochs=2").succeeded();
    train("run", "train.epochs=1").succeeded();
    fs::remove_dir_all(sandbox.path("run/model")).unwrap();
    fs::write(sandbox.checkpoints("run").pop().unwrap().join("embedding.worker-0.rows"), "")
        .unwrap();
    assert!(
        train("run", "train.epochs=2")
            .succeeded()
            .stderr
            .contains("embedding.worker-0.rows has 0 bytes")
    );
    sandbox.assert_same_run(["run", "unbroken"]);
}
