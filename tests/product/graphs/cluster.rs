//! A graph cut over servers.

use std::fs;

use rustix::process::Signal;

use super::{JOB, kept_line, sandbox, train};
use crate::harness::{Sandbox, free_port, number, project_file, signal, wait_for};
use crate::real_data::real;

/// Adam's `eps` is large, so that rounding does not grow.
const STEADY: &str = "train.eps=1e-3";

#[test]
fn a_batch_is_the_same_under_any_partition_cache_and_number_of_threads() {
    let sandbox = sandbox();
    sandbox.run(&["data", "partition", "graph", "--parts", "6", "--out", "parts"], &[]).succeeded();
    let jobs = [
        ("graph", "{servers: 1}"),
        ("graph", "{servers: 3, cache: {policy: lru, capacity: 10%}}"),
        ("parts", "{servers: 2, cache: {policy: none}}"),
    ];
    for (at, (data, cluster)) in jobs.into_iter().enumerate() {
        train(
            &sandbox,
            &at.to_string(),
            data,
            &[STEADY, &format!("cluster={cluster}"), "cluster.workers=2"],
        );
        assert_eq!(sandbox.weights_file("0"), sandbox.weights_file(&at.to_string()));
    }
    let [whole, some, none] = ["0", "1", "2"].map(|run| sandbox.metrics(run).pop().unwrap());
    assert!(
        number(&whole["cache_hit_rate"]) > 0.95 && number(&some["cache_hit_rate"]) < 0.5,
        "{whole} {some}"
    );
    assert!(none.get("cache_hit_rate").is_none_or(|rate| rate.is_null()), "{none}");

    train(&sandbox, "local", "graph", &[STEADY]);
    train(&sandbox, "parted", "parts", &[STEADY]);
    assert_eq!(sandbox.weights_file("local"), sandbox.weights_file("parted"));
    for (run, changes) in [("threads", "cluster=null"), ("remote", "cluster.servers=4")] {
        train(&sandbox, run, "graph", &[STEADY, "train.threads=5", changes]);
        sandbox.assert_runs_agree(["local", run], 1e-5);
        assert_eq!(kept_line(&sandbox, run)["accuracy"], kept_line(&sandbox, "local")["accuracy"]);
    }
    if cfg!(feature = "mpi") {
        train(
            &sandbox,
            "hybrid",
            "graph",
            &[STEADY, "cluster={mode: hybrid, servers: 2, workers: 2}"],
        );
        sandbox.assert_runs_agree(["0", "hybrid"], 1e-5);
    }
}

#[test]
fn many_workers_learn_rows_for_a_graph_with_no_features() {
    let sandbox = sandbox();
    train(
        &sandbox,
        "run",
        "plain",
        &[
            "train={epochs: 30, batch_size: 3}",
            "eval.every=10",
            "cluster={servers: 4, workers: 16}",
            "checkpoint.every=never",
        ],
    );
    assert!(number(&kept_line(&sandbox, "run")["accuracy"]) > 0.8);
}

#[test]
fn a_job_whose_server_is_killed_ends_with_the_bits_of_an_unbroken_one() {
    let sandbox = sandbox();
    let job =
        [JOB[0], JOB[1], "train={epochs: 12, batch_size: 4}", "cluster={servers: 2, workers: 2}"];
    sandbox.train("unbroken", "graph", &[&job[..], &["checkpoint.every=never"]].concat());
    let running = sandbox.start(
        &["train", "--data", "graph", "--out", "run"],
        &[&job[..], &["checkpoint.every=7 steps"]].concat(),
    );
    wait_for("a checkpoint", || sandbox.checkpoints("run").pop());
    signal(sandbox.processes("run")["server 1"], Signal::KILL);
    assert!(running.finish().succeeded().stderr.contains("server 1"));
    assert_eq!(sandbox.weights_file("run"), sandbox.weights_file("unbroken"));
}

#[test]
fn each_daemon_needs_only_its_own_files_and_a_damaged_one_is_named() {
    let sandbox = sandbox();
    sandbox
        .run(
            &["data", "partition", "graph/edges.csv", "--parts", "2", "--out", "parts"],
            &["data.nodes=graph/nodes.csv"],
        )
        .succeeded();
    sandbox
        .run(&["data", "partition", "graph", "--parts", "2", "--out", "parts"], &[])
        .failed(2, &["exists already"]);
    let cluster = format!("cluster={{servers: 2, scheduler: 127.0.0.1:{}}}", free_port());
    let start = |(role, rank): (&str, Option<u32>)| {
        let host = format!("{role}{rank:?}");
        let files =
            rank.map(|rank| format!("part-{rank}.graph")).into_iter().chain(["nodes.graph".into()]);
        files.for_each(|name| {
            sandbox.write(
                &format!("{host}/{name}"),
                fs::read(sandbox.path("parts").join(&name)).unwrap(),
            )
        });
        let mut command = sandbox.command(format!("{}-{role}", crate::harness::PROGRAM));
        command.args(rank.map(|rank| format!("--rank={rank}")));
        sandbox.start_as(
            &mut command,
            &["--data", &host, "--out", "run"],
            &[JOB[0], JOB[1], &cluster],
        )
    };
    let daemons = [("scheduler", None), ("server", Some(0)), ("server", Some(1)), ("worker", None)]
        .map(start);
    daemons.into_iter().for_each(|daemon| _ = daemon.finish().succeeded());
    train(&sandbox, "whole", "graph", &["cluster.servers=1"]);
    assert_eq!(sandbox.weights_file("run"), sandbox.weights_file("whole"));

    let mut bytes = fs::read(sandbox.path("parts/part-1.graph")).unwrap();
    bytes[100] ^= 1;
    sandbox.write("parts/part-1.graph", bytes);
    let job =
        sandbox.run(&["train", "--data", "parts", "--out", "damaged"], &["cluster.servers=2"]);
    job.failed(2, &["part-1.graph", "damaged"]);
}

/// `benches/graphs.py quality` gives the mean of five seeds.
#[test]
#[cfg_attr(not(real_data), ignore = "SPARSEMILL_TEST_DATA is not set")]
fn the_citation_graphs_reach_their_marks() {
    let sandbox = Sandbox::with_own_defaults();
    for (name, cluster, mark) in
        [("cora", "{servers: 2, workers: 2}", 0.79), ("pubmed", "null", 0.76)]
    {
        let args = [
            "train",
            "-c",
            &project_file(&format!("configs/{name}.yaml")),
            "--data",
            &real(name),
            "--out",
            name,
        ];
        sandbox
            .run(
                &args,
                &[&format!("cluster={cluster}"), "train.threads=1", "checkpoint.every=never"],
            )
            .succeeded();
        let kept = kept_line(&sandbox, name);
        assert!(number(&kept["accuracy"]) >= mark, "{kept}");
    }
}
