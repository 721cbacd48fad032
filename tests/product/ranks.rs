//! The hybrid and allreduce modes, with real MPI ranks.

use std::fs;

use rustix::process::Signal;

use crate::harness::{ENDLESS, PROGRAM, Sandbox, free_port, is_alive, number, signal, wait_for};

const BSP: &str = "cluster.consistency=bsp";
const HYBRID: &str = "cluster.mode=hybrid";
const ALLREDUCE: &str = "cluster.mode=allreduce";
const SHARDED: &str = "cluster.dense=sharded";
/// The dense weights are 5 rows, which neither 2 nor 3 ranks divide. Adam's `eps` is large, so that
/// rounding does not grow.
const JOB: [&str; 10] = [
    "train.epochs=2",
    "train.batch_size=85",
    "train.lr=0.01",
    "train.eps=1e-3",
    "train.schedule=cosine",
    "train.weight_decay=0.01",
    "train.threads=2",
    "model.init_std=0.3",
    "model.layers=[24,20,4]",
    "model.dropout=0.2",
];

/// The last user has so much that the workers get unequal numbers of batches.
fn ratings(sandbox: Sandbox) -> Sandbox {
    sandbox
        .write_ratings(&Vec::from_iter((0..12).map(|user| 2 + user * user % 17).chain([80])), 90);
    sandbox
}

#[track_caller]
fn train(sandbox: &Sandbox, run: &str, settings: &[&[&str]]) {
    sandbox.train(run, "ratings.csv", &[&JOB[..], &settings.concat()].concat());
}

/// What each rank says that its copy of the replicated weights hashes to.
fn hashes(sandbox: &Sandbox, run: &str, ranks: usize) -> Vec<String> {
    let hash = |rank| {
        let log =
            fs::read_to_string(sandbox.path(&format!("{run}/logs/worker-{rank}.log"))).unwrap();
        log.split_once("weights hash to ").unwrap().1[..16].to_owned()
    };
    (0..ranks).map(hash).collect()
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn every_mode_matches_ps_under_bsp_and_the_replicas_agree() {
    for ranks in [2, 3] {
        let (sandbox, workers) = (ratings(Sandbox::new()), format!("cluster.workers={ranks}"));
        train(&sandbox, "ps", &[&[&workers, BSP]]);
        let modes: [&[&str]; 4] = [
            &[HYBRID, BSP],
            &[HYBRID, BSP, SHARDED, "cluster={servers: 2, sharding: column, user_rows: servers}"],
            &[ALLREDUCE],
            &[ALLREDUCE, SHARDED],
        ];
        for (run, mode) in ["a", "b", "c", "d"].into_iter().zip(modes) {
            train(&sandbox, run, &[&[&workers], mode]);
            sandbox.assert_runs_agree(["ps", run], 1e-6);
            let hashes = hashes(&sandbox, run, ranks);
            assert!(
                hashes.iter().all(|hash| *hash == hashes[0] && hash != &"0".repeat(16)),
                "{hashes:?}"
            );
            assert!(number(&sandbox.metrics(run)[0]["network_bytes"]) > 0.0);
        }
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn ranks_with_no_batch_or_no_dense_weights_of_their_own_take_part() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[21, 22], 60);
    for (name, bias) in [("one-weight", "model.bias=true"), ("no-weight", "model.bias=false")] {
        let job = [
            "cluster.workers=3",
            "train={batch_size: 10, epochs: 2, eps: 1e-3}",
            "model.kind=mf",
            bias,
        ];
        let runs = ["ps", "ranks"].map(|mode| format!("{name}-{mode}"));
        sandbox.train(&runs[0], "ratings.csv", &[&job[..], &[BSP]].concat());
        sandbox.train(&runs[1], "ratings.csv", &[&job[..], &[ALLREDUCE, SHARDED]].concat());
        sandbox.assert_runs_agree([&runs[0], &runs[1]], 1e-6);
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn hybrid_learns_under_each_consistency_with_a_cache() {
    let sandbox = Sandbox::new();
    for (run, cache) in [("asp", "{policy: lookahead}"), ("ssp", "{policy: lru, capacity: 10%}")] {
        let cluster =
            format!("cluster={{mode: hybrid, workers: 2, consistency: {run}, cache: {cache}}}");
        let metrics = sandbox.train(run, "demo", &[&cluster, "train={epochs: 3, lr: 0.01}"]);
        assert!(
            number(&metrics[2]["hr"]) > 0.6 && number(&metrics[2]["cache_hit_rate"]) > 0.1,
            "{}",
            metrics[2]
        );
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn ranks_under_mpirun_join_daemons_started_by_hand() {
    let sandbox = ratings(Sandbox::new());
    let address = format!("cluster.scheduler=127.0.0.1:{}", free_port());
    train(&sandbox, "first", &[&[HYBRID, BSP, "cluster.workers=2", &address]]);
    let flags = ["-c", "first/config.yaml", "--out", "run"];
    let ranks = |count| {
        sandbox
            .spawn(sandbox.mpirun(count).arg(env!("CARGO_BIN_EXE_sparsemill-worker")).args(flags))
    };
    let refused = ranks(3).finish();
    assert!(
        refused.status == Some(2) && refused.stderr.contains("cluster.workers is 2, but MPI has 3"),
        "{refused:?}"
    );

    let mut nested = sandbox.mpirun(1);
    nested.arg(PROGRAM).arg("train").args(flags);
    sandbox.spawn(&mut nested).finish().failed(2, &["starts mpirun itself", "sparsemill task"]);

    let daemons =
        ["scheduler", "server"].map(|role| sandbox.start(&[&[role], &flags[..]].concat(), &[]));
    for process in [ranks(2)].into_iter().chain(daemons) {
        process.finish().succeeded();
    }
    assert!(sandbox.weights_file("first") == sandbox.weights_file("run"));
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn one_mpirun_or_a_list_of_hosts_starts_every_role() {
    let sandbox = ratings(Sandbox::new());
    train(&sandbox, "first", &[&[HYBRID, BSP, "cluster={servers: 2, workers: 2}"]]);
    let mut mpirun = sandbox.mpirun(5);
    mpirun.arg(PROGRAM).args(["task", "-c", "first/config.yaml", "--out", "tasks"]);
    assert_eq!(sandbox.spawn(&mut mpirun).finish().succeeded().stdout.matches("HR@10").count(), 2);
    train(
        &sandbox,
        "hosts",
        &[&[HYBRID, BSP, "cluster.hosts=[{host: 127.0.0.1, servers: 2, workers: 2}]"]],
    );
    assert!(
        sandbox.path("hosts/logs/mpirun.log").exists()
            && sandbox.path("hosts/logs/server-1.log").exists()
    );
    assert!(
        ["tasks", "hosts"]
            .iter()
            .all(|run| sandbox.weights_file(run) == sandbox.weights_file("first"))
    );
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn a_rank_that_dies_or_freezes_ends_the_job_and_is_named() {
    let hosts = "cluster.hosts=[{host: 127.0.0.1, servers: 1, workers: 2}]";
    for (sandbox, cluster, victim, sent) in [
        (Sandbox::new(), [HYBRID, "cluster.workers=2"], "worker 1", Signal::KILL),
        (Sandbox::new(), [ALLREDUCE, "cluster.workers=2"], "worker 0", Signal::STOP),
        (Sandbox::new(), [HYBRID, hosts], "server 0", Signal::KILL),
        (two_gpus(), [ALLREDUCE, "cluster.workers=2"], "worker 1", Signal::KILL),
    ] {
        sandbox.write_ratings(&[5; 6], 20);
        let settings =
            [&cluster[..], &[ENDLESS, "model.kind=gmf", "cluster={timeout: 5s, max_restarts: 0}"]]
                .concat();
        let train = sandbox.start(&["train", "--data", "ratings.csv", "--out", "run"], &settings);
        let processes = sandbox.training_cluster("run");
        signal(processes[victim], sent);
        train.finish().failed(1, &[&format!("{victim} (pid {}", processes[victim])]);
        wait_for("every process to be gone", || {
            processes.values().all(|&pid| !is_alive(pid)).then_some(())
        });
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn ranks_do_not_outlive_train() {
    let hosts = "cluster.hosts=[{host: 127.0.0.1, workers: 2}]";
    for (placement, sent) in [
        ("cluster.workers=2", Signal::INT),
        ("cluster.workers=2", Signal::KILL),
        (hosts, Signal::KILL),
    ] {
        let sandbox = ratings(Sandbox::new());
        let train = sandbox.start(
            &["train", "--data", "ratings.csv", "--out", "run"],
            &[ALLREDUCE, placement, ENDLESS],
        );
        let processes = sandbox.training_cluster("run");
        signal(train.pid(), sent);
        assert_eq!(train.finish().status, (sent == Signal::INT).then_some(130));
        wait_for("every process to be gone", || {
            processes.values().all(|&pid| !is_alive(pid)).then_some(())
        });
    }
}

fn two_gpus() -> Sandbox {
    let mut sandbox = Sandbox::with_gpu();
    sandbox.set_variable("STAND_IN_GPUS", "2");
    sandbox
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn gpu_ranks_reduce_over_nccl_and_follow_the_cpu() {
    let (sandbox, workers) = (ratings(two_gpus()), "cluster.workers=2");
    assert!(
        !sparsemill_stand_in::nccl_folder().join("libnccl.so").exists(),
        "libnccl.so.2 alone is to be found"
    );
    train(&sandbox, "cpu", &[&[workers, BSP, "train.device=cpu"]]);
    for (run, mode) in [
        ("hybrid", &[HYBRID, BSP][..]),
        ("sharded", &[HYBRID, BSP, SHARDED]),
        ("allreduce", &[ALLREDUCE]),
    ] {
        train(&sandbox, run, &[&[workers, "train.device=cuda"], mode]);
        sandbox.assert_runs_agree(["cpu", run], 1e-5);
        let traces = sandbox.take_gpu_traces();
        assert!(
            traces.len() == 2 && traces.iter().all(|trace| number(&trace["collectives"]) > 10.0),
            "{traces:?}"
        );
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn two_ranks_on_one_gpu_are_refused_or_use_the_cpu() {
    let sandbox = ratings(Sandbox::with_gpu());
    let train = |device| {
        let settings = [ALLREDUCE, "cluster.workers=2", "model.kind=gmf", "train.epochs=1", device];
        sandbox.run(&["train", "--data", "ratings.csv"], &settings)
    };
    train("train.device=cuda").failed(2, &["two ranks share a GPU", "cluster.mode ps"]);
    let notes = train("train.device=auto").succeeded().stderr;
    assert!(
        notes.contains("warning: a GPU is present but not used: on worker")
            && notes.contains("Device: cpu"),
        "{notes}"
    );
}

#[test]
#[cfg_attr(feature = "mpi", ignore = "needs a build without the feature mpi")]
fn a_build_without_mpi_says_how_to_get_it() {
    let sandbox = Sandbox::new();
    sandbox.run(&["train"], &[HYBRID]).failed(2, &["--features mpi", "libopenmpi-dev"]);
    assert!(!sandbox.path("runs").exists());
    sandbox
        .run(&["worker", "--out", "run"], &[ALLREDUCE, "cluster.scheduler=127.0.0.1:1"])
        .failed(2, &["--features mpi"]);
    sandbox.run(&["train", "--dry-run"], &[HYBRID]).succeeded();
}
