//! Open keys on the servers, and jobs that change their size.

use rustix::process::Signal;

use super::{EVERY_ROW, HEADER, kept_line, predict, sandbox};
use crate::harness::{DEADLINE, Sandbox, number, project_file, signal, wait_for};
use crate::real_data::real;

const JOB: [&str; 3] = [
    "model={kind: deepfm, factors: 5, layers: [9], dropout: 0.1}",
    "train={epochs: 2, batch_size: 50, threads: 1, lr: 0.01}",
    "data={test: later.csv, validation: none}",
];

fn train(sandbox: &Sandbox, run: &str, settings: &[&str]) {
    sandbox.train(run, "log.csv", &[&JOB[..], settings].concat());
}

#[track_caller]
fn assert_same_model(sandbox: &Sandbox, runs: [&str; 2]) {
    let keys =
        runs.map(|run| std::fs::read(sandbox.path(run).join("model/keys.safetensors")).unwrap());
    assert!(
        keys[0] == keys[1] && sandbox.weights_file(runs[0]) == sandbox.weights_file(runs[1]),
        "{runs:?}"
    );
    let [first, second] = runs.map(|run| kept_line(sandbox, run));
    assert!(first["auc"] == second["auc"] && first["log_loss"] == second["log_loss"], "{runs:?}");
}

#[test]
fn bsp_gives_the_same_bits_under_any_sharding_and_evaluation_creates_no_row() {
    let sandbox = sandbox(700);
    for optimizer in ["adam", "rowwise_adagrad"] {
        let setting = &format!("train.optimizer={optimizer}");
        let plans =
            [(1, "row"), (3, "row"), (2, "column"), (2, "table"), (4, "{rows: 2, columns: 2}")];
        for (at, (servers, sharding)) in plans.into_iter().enumerate() {
            let cluster = format!(
                "cluster={{workers: 3, consistency: bsp, servers: {servers}, sharding: {sharding}}}"
            );
            train(&sandbox, &format!("{optimizer}{at}"), &[setting, &cluster]);
            assert_same_model(&sandbox, [&format!("{optimizer}0"), &format!("{optimizer}{at}")]);
        }
    }
    // Three workers' figures are those of one process that scores the saved model.
    let (alone, line) =
        (sandbox.run(&["eval", "adam0", "--json"], &[]).json(), kept_line(&sandbox, "adam0"));
    assert!(alone["auc"] == line["auc"] && alone["log_loss"] == line["log_loss"]);
    sandbox.train("unmeasured", "log.csv", &[JOB[0], JOB[1], EVERY_ROW]);
    train(&sandbox, "local", &[]);
    let keys = ["unmeasured", "local", "adam4"]
        .map(|run| sandbox.json(&format!("{run}/model/model.json"))["keys"].clone());
    assert!(keys[0] == keys[1] && keys[0] == keys[2], "{keys:?}");
    train(&sandbox, "one-worker", &["cluster={servers: 2, consistency: bsp}"]);
    sandbox.assert_runs_agree(["local", "one-worker"], 1e-5);
}

#[test]
fn every_consistency_and_cache_learns_as_one_process_does() {
    let sandbox = sandbox(4000);
    train(&sandbox, "local", &[]);
    let mut clusters = vec![
        "{workers: 4, consistency: asp, servers: 2}",
        "{workers: 2, consistency: ssp, cache: {policy: lookahead, capacity: 20%}}",
        "{workers: 2, consistency: bsp, servers: 2, sharding: column, cache: {policy: lfu, capacity: 50%}}",
        "{workers: 16, consistency: asp, cache: {policy: lru}}",
    ];
    if cfg!(feature = "mpi") {
        clusters.push(
            "{workers: 2, mode: hybrid, dense: sharded, cache: {policy: lru, capacity: 10%}}",
        );
    }
    for (at, cluster) in clusters.into_iter().enumerate() {
        train(&sandbox, &at.to_string(), &[&format!("cluster={cluster}"), "train.schedule=linear"]);
        let [local, own] =
            ["local", &at.to_string()].map(|run| number(&kept_line(&sandbox, run)["auc"]));
        assert!(local > 0.8 && own > local - 0.03, "{cluster}: {own} against {local}");
    }
}

/// Without the damping of common rows, the cached job ends near 0.96.
#[test]
#[cfg_attr(not(real_data), ignore = "SPARSEMILL_TEST_DATA is not set")]
fn frappe_reaches_its_mark_locally_and_with_16_cached_workers() {
    let (sandbox, config) = (Sandbox::with_own_defaults(), project_file("configs/frappe.yaml"));
    let [data, test] = ["train", "test"].map(|name| real(&format!("frappe/{name}.csv.gz")));
    let split = format!("data={{test: {test}, validation: none}}");
    for (run, cluster, mark) in
        [("local", "null", 0.982), ("cached", "{workers: 16, cache: {policy: lru}}", 0.98)]
    {
        let settings = [&split, &format!("cluster={cluster}"), "checkpoint.every=never"];
        let job =
            sandbox.start(&["train", "-c", &config, "--data", &data, "--out", run], &settings);
        job.finish_within(8 * DEADLINE).succeeded();
        let last = sandbox.metrics(run).pop().unwrap();
        assert!(number(&last["auc"]) >= mark, "{last}");
    }
}

#[test]
fn a_checkpoint_restores_the_same_bits_on_other_servers() {
    let sandbox = sandbox(700);
    let bsp = "cluster={workers: 2, consistency: bsp}";
    train(&sandbox, "unbroken", &[bsp, "train.epochs=3"]);
    train(&sandbox, "moved", &[bsp, "train.epochs=1", "cluster={servers: 3, sharding: column}"]);
    for (epochs, servers) in [(2, 2), (3, 1)] {
        let changes = [
            format!("train.epochs={epochs}"),
            format!("cluster={{servers: {servers}, sharding: row}}"),
        ];
        sandbox
            .run(&["train", "--out", "moved", "--resume"], &[&changes[0], &changes[1]])
            .succeeded();
    }
    assert_same_model(&sandbox, ["unbroken", "moved"]);
    // Local mode takes the servers' rows in too.
    let local = ["cluster=null", "train={epochs: 4, lr: 1e-12}"];
    sandbox.run(&["train", "--out", "moved", "--resume"], &local).succeeded();
    let [before, after] = ["unbroken", "moved"].map(|run| predict(&sandbox, run, "later.csv"));
    assert!(before.iter().zip(after).all(|(before, after)| (before - after).abs() < 1e-6));
}

/// Each row has a key of its own, whose weight moves by the same amount each time that it is trained.
#[test]
fn a_single_pass_trains_each_row_once_whatever_workers_resume_it() {
    const ROWS: usize = 24_000;
    let sandbox = Sandbox::with_own_defaults();
    let rows = (0..ROWS).map(|row| format!("{},k{row}\n", row % 2));
    sandbox.write("log.csv", format!("{}\n{}", &HEADER[..10], String::from_iter(rows)));
    let job = [
        "model.kind=lr",
        EVERY_ROW,
        "train={epochs: 1, batch_size: 1, optimizer: sgd, lr: 1e-4, embedding_l2: 0}",
        "checkpoint.every=300 steps",
    ];
    let args = ["train", "--data", "log.csv", "--out", "run", "--resume"];
    let checkpoints = || {
        let names =
            std::fs::read_dir(sandbox.path("run/checkpoints")).into_iter().flatten().flatten();
        names.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok()).max().unwrap_or(0)
    };
    // Under `bsp` the amount would depend on the number of workers.
    for cluster in [
        "cluster={workers: 3, consistency: asp, servers: 2}",
        "cluster={workers: 2, consistency: asp, cache: {policy: lru}}",
    ] {
        let (before, running) =
            (checkpoints(), sandbox.start(&args, &[&job[..], &[cluster]].concat()));
        wait_for("a checkpoint", || (checkpoints() > before).then_some(()));
        signal(running.pid(), Signal::TERM);
        assert_eq!(running.finish().status, Some(143));
    }
    let last = sandbox.run(&args, &[&job[..], &["checkpoint.every=never"]].concat()).succeeded();
    assert!(last.stderr.contains("The rest of epoch 1 is divided again"), "{last:?}");
    assert_eq!(sandbox.metrics("run")[0]["samples"], ROWS);
    let (_, weights) = &sandbox.tensors("run")["embedding"];
    assert!(
        weights.len() == ROWS
            && weights.iter().all(|weight| (weight.abs() / 5e-5 - 1.0).abs() < 0.1)
    );
}
