//! `tables.min_count` and `tables.expire_after`.

use std::collections::BTreeSet;
use std::fs;

use rustix::process::Signal;

use super::{COUNTING, EVERY_ROW, key, own_keys};
use crate::clicks::log;
use crate::harness::{Sandbox, signal, wait_for};

const PLACES: [&str; 5] = [
    "cluster=null",
    "cluster={servers: 2, workers: 2, sharding: column}",
    "cluster={workers: 2, consistency: asp}",
    "cluster={workers: 1, cache: {policy: lru, bound: 2}}",
    "cluster={workers: 3, consistency: asp, cache: {policy: lfu, capacity: 20%}}",
];

#[test]
fn exactly_the_keys_that_were_seen_often_enough_get_rows() {
    let sandbox = Sandbox::with_own_defaults();
    let rows = (0..600).flat_map(|id| (0..=id % 6).map(move |at| format!("{},k{id}\n", at % 2)));
    sandbox.write("log.csv", format!("label,id\n{}", String::from_iter(rows)));
    let expected = BTreeSet::from_iter((0..600).filter(|id| id % 6 >= 3).map(key));
    for (at, place) in PLACES.into_iter().enumerate() {
        let job = ["model.kind=fm", EVERY_ROW, "train.epochs=1", "tables.min_count=4", place];
        sandbox.train(&format!("run{at}"), "log.csv", &job);
        assert!(sandbox.rows(&format!("run{at}")).keys().eq(&expected), "{place}");
    }
}

#[test]
fn rows_that_are_no_longer_updated_are_freed_and_the_others_keep_their_weights() {
    let sandbox = Sandbox::with_own_defaults();
    // A file is 10 steps of one worker. The key k0 comes twice in each, and the others never again.
    for file in 1..=12 {
        let rows = own_keys(1000 * file..1000 * file + 118) + "1,k0\n1,k0\n";
        sandbox.write(&format!("logs/{file}.csv"), rows);
    }
    let jobs = PLACES.into_iter().enumerate().map(|(at, place)| {
        let (run, workers) = (format!("run{at}"), [1, 2, 2, 1, 3][at]);
        let train = format!("train={{batch_size: {}, optimizer: sgd, lr: 1e-3}}", 12 / workers);
        let job =
            [COUNTING[0], COUNTING[1], "data.follow=true", "tables.expire_after=30", &train, place];
        (sandbox.start(&["train", "--data=logs", "--out", &run], &job), run, workers, place)
    });
    for (job, run, workers, place) in Vec::from_iter(jobs) {
        wait_for("the files", || {
            assert!(!job.stderr().contains("error: "), "{}", job.stderr());
            (sandbox.metrics(&run).len() == 12).then_some(())
        });
        signal(job.pid(), Signal::TERM);
        assert_eq!(job.finish().status, Some(143));
        let rows = sandbox.rows(&run);
        let kept =
            |file: u64| (0..118).filter(|row| rows.contains_key(&key(1000 * file + row))).count();
        assert!((1..=8).all(|file| kept(file) == 0) && kept(11) + kept(12) == 236, "{place}");
        assert!(
            place.contains("cache") || place.contains("asp") || (kept(9), kept(10)) == (0, 118)
        );
        // Each of its 24 sightings adds half of the rate over a batch, unless its row was made anew.
        let samples = if place.contains("asp") { 12 / workers } else { 12 };
        let sightings = rows[&key(0)][0] / (0.5e-3 / samples as f32);
        assert!((23.0..25.0).contains(&sightings), "{place}: {sightings}");
    }
}

#[test]
fn counts_and_ages_survive_a_checkpoint_and_are_the_same_on_any_servers() {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.write("log.csv", log(0..3000));
    let job = [
        "model.kind=fm",
        EVERY_ROW,
        "train={epochs: 4, batch_size: 50, threads: 1}",
        "tables={min_count: 3, expire_after: 45}",
        "checkpoint={every: 50 steps, keep: 100}",
    ];
    sandbox.train("unbroken", "log.csv", &job);
    sandbox.train("forever", "log.csv", &[&job[..], &["tables=null"]].concat());
    assert!((50..sandbox.rows("forever").len()).contains(&sandbox.rows("unbroken").len()));
    sandbox.copy("unbroken", "moved");
    // Back to the middle of the second epoch, before any advert that comes once an epoch has a row.
    for (checkpoints, place) in
        [(2, "cluster={servers: 3}"), (3, "cluster={servers: 2}"), (4, "cluster=null")]
    {
        fs::remove_dir_all(sandbox.path("moved/model")).unwrap();
        sandbox.checkpoints("moved")[checkpoints..]
            .iter()
            .for_each(|it| fs::remove_dir_all(it).unwrap());
        sandbox.run(&["train", "--out=moved", "--resume"], &["cluster=null", place]).succeeded();
        assert!(sandbox.rows("moved") == sandbox.rows("unbroken"), "{place}");
    }
}

#[test]
fn settings_that_do_not_apply_are_refused() {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.write("log.csv", log(0..300));
    let refused = |settings: &[&str], phrases: &[&str]| {
        let outcome = sandbox.run(
            &["train", "--data=log.csv", "--out=run"],
            &[&["model.kind=fm"], settings].concat(),
        );
        outcome.failed(2, phrases);
        outcome
    };
    refused(
        &["model.kind=mf", "tables.min_count=2"],
        &["tables.min_count", "only to click models"],
    );
    refused(&["tables.expire_after=0"], &["never, or a number of steps"]);
    refused(&["tables.disk=rows"], &["tables.disk", "cluster.servers"]);
    refused(&["cluster={workers: 2, on_failure: replace}"], &["cluster.consistency to asp or ssp"]);
    refused(
        &["cluster={workers: 2, on_failure: replace, consistency: asp}", "checkpoint.every=never"],
        &["returns to a checkpoint"],
    );
    refused(&["data.follow=true"], &["needs a folder"]);
    refused(&["data={follow: true, holdout: 10%}"], &["data.holdout", "scores each row"]);
    refused(&["data.follow=true", "train.epochs=3"], &["train.epochs", "never ends"]);
    refused(&["checkpoint.url=https://host/bucket"], &["s3://bucket/prefix"]);
    refused(&["checkpoint.url=s3://bucket/run"], &["no credentials", "AWS_ACCESS_KEY_ID"]);
    assert!(
        !refused(&["checkpoint.url=s3://me:hush@bucket"], &["no credentials"])
            .stderr
            .contains("hush")
    );
    assert!(!sandbox.path("run").exists());
}
