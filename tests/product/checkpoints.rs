//! Stopping and resuming, in every mode and across them.

use std::fs;

use rustix::process::Signal;

use crate::harness::{
    ENDLESS, Outcome, PROGRAM, Running, Sandbox, is_alive, number, project_file, signal, wait_for,
};

const JOB: [&str; 6] = [
    "data.source=ratings.csv",
    "train={epochs: 3, batch_size: 50, threads: 1, lr: 0.01}",
    "model={factors: 3, layers: [24, 20, 4], dropout: 0.1}",
    "eval.negatives=20",
    "train.weight_decay=0.01",
    "checkpoint.keep=2",
];
const BSP: &str = "cluster={servers: 2, workers: 2, consistency: bsp}";

/// An epoch of one worker has 56 steps.
fn ratings(sandbox: Sandbox) -> Sandbox {
    sandbox.write_ratings(&Vec::from_iter((0..40).map(|user| 5 + user * 7 % 21)), 60);
    sandbox
}

fn start(sandbox: &Sandbox, run: &str, settings: &[&str]) -> Running {
    sandbox.start(&["train", "--out", run, "--resume"], &[&JOB, settings].concat())
}

fn resume(sandbox: &Sandbox, run: &str, settings: &[&str]) -> Outcome {
    start(sandbox, run, settings).finish()
}

/// Leaves `run` as a crash at step 20 of its second epoch would, or with two workers near there.
fn crash_within_an_epoch(sandbox: &Sandbox, run: &str, settings: &[&str]) {
    let often = ["train.epochs=2", "checkpoint={every: 19 steps, keep: 100}"];
    resume(sandbox, run, &[settings, &often].concat()).succeeded();
    fs::remove_dir_all(sandbox.path(run).join("model")).unwrap();
    while sandbox.newest_manifest(run)["position"]["epochs_done"] == 2 {
        fs::remove_dir_all(sandbox.checkpoints(run).pop().unwrap()).unwrap();
    }
    assert!(number(&sandbox.newest_manifest(run)["position"]["tallies"][0]["steps"]) > 0.0);
}

#[test]
fn a_local_run_that_is_stopped_and_resumed_has_the_bits_of_an_unbroken_one() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[100; 300], 400);
    for (optimizer, sent, status) in [
        ("sgd", Signal::INT, 130),
        ("momentum", Signal::TERM, 143),
        ("adagrad", Signal::INT, 130),
        ("adam", Signal::TERM, 143),
    ] {
        let job = [
            &*format!("train.optimizer={optimizer}"),
            "train.schedule=cosine",
            "checkpoint.every=never",
        ];
        let (unbroken, train) = (format!("{optimizer}-unbroken"), start(&sandbox, optimizer, &job));
        let log = sandbox.path(optimizer).join("logs/train.log");
        wait_for("a step", || fs::read_to_string(&log).ok()?.contains("first step").then_some(()));
        signal(train.pid(), sent);
        train.finish().failed(status, &["a checkpoint at", "--resume"]);
        // With no settings, it takes the run's own.
        let resumed = sandbox.run(&["train", "--out", optimizer, "--resume"], &[]).succeeded();
        assert!(resumed.stderr.contains("Resuming from"), "{resumed:?}");
        resume(&sandbox, &unbroken, &job).succeeded();
        sandbox.assert_same_run([optimizer, &unbroken]);
        assert!(sandbox.checkpoints(&unbroken).is_empty());
    }
}

#[test]
fn rows_and_optimizer_state_are_the_same_on_any_servers() {
    let sandbox = ratings(Sandbox::new());
    resume(&sandbox, "unbroken", &[BSP]).succeeded();
    crash_within_an_epoch(&sandbox, "saved", &[BSP]);
    for (run, changes) in [
        ("one", "cluster={servers: 1}"),
        ("columns", "cluster={servers: 3, sharding: column, user_rows: servers}"),
    ] {
        sandbox.copy("saved", run);
        resume(&sandbox, run, &[BSP, changes]).succeeded();
        sandbox.assert_same_run([run, "unbroken"]);
        assert!(sandbox.newest_floats(run) == sandbox.newest_floats("unbroken"));
    }
    // Three floats for each weight of 40 users, 60 items and 6 dense rows.
    assert_eq!(sandbox.newest_floats("columns").len(), 3 * (100 * 15 + 6 * 128));
}

#[test]
fn a_run_moves_between_local_mode_and_a_cluster_and_keeps_its_bits() {
    let sandbox = ratings(Sandbox::new());
    resume(&sandbox, "unbroken", &["train.epochs=4"]).succeeded();
    crash_within_an_epoch(&sandbox, "run", &[]);
    resume(&sandbox, "run", &["cluster={servers: 4, sharding: {rows: 2, columns: 2}}"]).succeeded();
    sandbox
        .run(&["train", "--out", "run", "--resume"], &["cluster.mode=local", "train.epochs=4"])
        .succeeded();
    sandbox.assert_same_run(["run", "unbroken"]);
}

/// A lone worker's cache differs from local mode only by the rounding of its changes.
#[test]
fn a_checkpoint_has_the_changes_and_optimizer_state_that_were_cached() {
    let sandbox = ratings(Sandbox::new());
    let gentle = ["train.eps=1e-3", "train.epochs=2"];
    let cached = "cluster={workers: 1, user_rows: servers, cache: {policy: lru, bound: 1000}}";
    resume(&sandbox, "local", &gentle).succeeded();
    crash_within_an_epoch(&sandbox, "cached", &[gentle[0], cached]);
    resume(&sandbox, "cached", &[gentle[0], gentle[1], cached]).succeeded();
    let [local, cached] = ["local", "cached"].map(|run| sandbox.newest_floats(run));
    assert!(local.keys().eq(cached.keys()));
    for ((place, local), cached) in local.iter().zip(cached.values()) {
        assert!((local - cached).abs() <= 1e-2 * local.abs() + 1e-5, "{place:?}: {local} {cached}");
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn ranks_resume_with_their_own_bits_and_from_each_others_checkpoints() {
    let sandbox = ratings(Sandbox::new());
    let modes = [
        "cluster={mode: hybrid, workers: 2, consistency: bsp, dense: sharded}",
        "cluster={mode: allreduce, workers: 2}",
    ];
    for (mode, other, run) in [(modes[0], modes[1], "hybrid"), (modes[1], modes[0], "allreduce")] {
        let [unbroken, moved] = ["unbroken", "moved"].map(|kind| format!("{run}-{kind}"));
        resume(&sandbox, &unbroken, &[mode, "train.eps=1e-3"]).succeeded();
        crash_within_an_epoch(&sandbox, run, &[mode, "train.eps=1e-3"]);
        sandbox.copy(run, &moved);
        resume(&sandbox, run, &[mode, "train.eps=1e-3"]).succeeded();
        sandbox.assert_same_run([run, &unbroken]);
        resume(&sandbox, &moved, &[other, "train.eps=1e-3"]).succeeded();
        sandbox.assert_runs_agree([&moved, &unbroken], 1e-5);
    }
}

#[test]
fn a_run_moves_between_the_cpu_and_a_gpu() {
    let sandbox = ratings(Sandbox::with_gpu());
    let on = |device| [device, "train={eps: 1e-3, batch_size: 100, epochs: 2}", "eval.every=0"];
    let (cpu, cuda) = (on("train.device=cpu"), on("train.device=cuda"));
    resume(&sandbox, "unbroken", &cpu).succeeded();
    for (run, first, second) in [("up", cpu, cuda), ("down", cuda, cpu)] {
        crash_within_an_epoch(&sandbox, run, &first);
        resume(&sandbox, run, &second).succeeded();
        sandbox.assert_runs_agree([run, "unbroken"], 1e-5);
    }
    assert_eq!(sandbox.take_gpu_traces().len(), 2);
}

#[test]
fn other_workers_restart_the_epochs_data_and_say_so() {
    let sandbox = ratings(Sandbox::new());
    crash_within_an_epoch(&sandbox, "run", &[BSP]);
    let said = resume(&sandbox, "run", &["cluster.workers=3"]).succeeded().stderr;
    for phrase in
        ["Epoch 2 restarts", "number of workers", "global batch size changes from 100 to 150"]
    {
        assert!(said.contains(phrase), "{said}");
    }
    let lines = sandbox.metrics("run");
    assert!(lines.len() == 3 && lines.iter().all(|line| line["samples"] == lines[0]["samples"]));
}

#[test]
fn resume_can_be_run_again_and_again_and_refuses_another_job() {
    let sandbox = ratings(Sandbox::new());
    sandbox.write("other.csv", "1,1\n1,2\n2,1\n");
    fs::create_dir(sandbox.path("run")).unwrap();
    resume(&sandbox, "run", &[]).succeeded();
    resume(&sandbox, "unsaved", &["checkpoint.every=never"]).succeeded();
    let files = || {
        ["config.yaml", "metrics.jsonl"]
            .map(|file| fs::read(sandbox.path("run").join(file)).unwrap())
    };
    let before = (files(), sandbox.checkpoints("run"), sandbox.weights_file("run"));
    for run in ["run", "unsaved"] {
        assert!(
            resume(&sandbox, run, &[BSP]).succeeded().stderr.contains("has finished its 3 epochs")
        );
        for (change, phrase) in [
            ("model.factors=4", "model.factors is 4, but was 3"),
            ("data.source=other.csv", "2 users, 2 items and 3 interactions, against 40 users"),
            ("data={holdout: none}", "data.holdout is none, but was last"),
        ] {
            resume(&sandbox, run, &[change, "eval=null"]).failed(2, &["cannot resume", phrase]);
        }
    }
    resume(&sandbox, "run", &["train.optimizer=sgd"])
        .failed(2, &["train.optimizer is sgd, but was adam"]);
    resume(&sandbox, "unsaved", &["train.epochs=4"]).failed(2, &["no checkpoint to go on from"]);
    sandbox.run(&["train", "--out", "run"], &JOB).failed(2, &["earlier run", "--resume"]);
    assert!(before == (files(), sandbox.checkpoints("run"), sandbox.weights_file("run")));
    assert_eq!(before.1.len(), 2);
}

#[test]
fn a_run_that_has_a_checkpoint_ends_with_one_of_its_last_epoch() {
    let sandbox = ratings(Sandbox::new());
    resume(&sandbox, "run", &["train.epochs=1"]).succeeded();
    resume(&sandbox, "run", &["checkpoint.every=never"]).succeeded();
    assert_eq!(sandbox.newest_manifest("run")["position"]["epochs_done"], 3);
}

#[test]
fn a_damaged_checkpoint_is_reported_and_the_one_before_is_used() {
    let sandbox = ratings(Sandbox::new());
    resume(&sandbox, "unbroken", &[BSP]).succeeded();
    resume(&sandbox, "run", &[BSP, "train.epochs=2"]).succeeded();
    let damage = |run: &str, at: usize| {
        let file = sandbox.checkpoints(run)[at].join("item.server-1.rows");
        let mut bytes = fs::read(&file).unwrap();
        bytes[100] ^= 1;
        fs::write(file, bytes).unwrap();
    };
    damage("run", 1);
    sandbox.copy("run", "lost");
    let said = resume(&sandbox, "run", &[BSP]).succeeded().stderr;
    assert!(
        said.contains("item.server-1.rows does not match") && said.contains("end of epoch 1"),
        "{said}"
    );
    sandbox.assert_same_run(["run", "unbroken"]);
    damage("lost", 0);
    let config = sandbox.read("lost/config.yaml");
    for mode in [BSP, "cluster=null"] {
        resume(&sandbox, "lost", &[mode, "train.lr=0.5"]).failed(2, &["no earlier one is sound"]);
    }
    assert_eq!(sandbox.read("lost/config.yaml"), config);
    assert_eq!((sandbox.metrics("lost").len(), sandbox.checkpoints("lost").len()), (2, 2));
}

#[test]
fn neither_a_full_disk_nor_divergence_replaces_a_good_checkpoint() {
    let sandbox = ratings(Sandbox::new());
    for (run, mode) in [("local", "cluster=null"), ("cluster", BSP)] {
        let job = [mode, "checkpoint={every: 1 step, keep: 1}", "train.batch_size=500"];
        resume(&sandbox, run, &[&job[..], &["train.epochs=1"]].concat()).succeeded();
        let good =
            (sandbox.checkpoints(run), sandbox.newest_floats(run), sandbox.weights_file(run));
        // Logs fit within this limit on a file's size, and the rows do not.
        let mut limited = sandbox.command("prlimit");
        limited.args(["--fsize=4500", PROGRAM, "train", "--resume", "--out", run]);
        let full = sandbox.spawn(limited.args(["--set", "train.epochs=2"])).finish();
        full.failed(1, &["cannot write", ".rows"]);
        let diverged = resume(&sandbox, run, &[&job[..], &["train.lr=1e15"]].concat());
        diverged.failed(1, &["diverged", "train.lr"]);
        let finite = ["train.lr=100", "checkpoint.every=1 epoch"];
        resume(&sandbox, run, &[&job[..], &finite].concat()).failed(1, &["diverged", "mean loss"]);
        assert!(!full.stderr.contains("Restarting") && !diverged.stderr.contains("Restarting"));
        assert!(
            good == (
                sandbox.checkpoints(run),
                sandbox.newest_floats(run),
                sandbox.weights_file(run)
            )
        );
        assert!(sandbox.drafts(run).is_empty());
        resume(&sandbox, run, &job).succeeded();
    }
}

#[test]
fn two_jobs_cannot_share_a_folder_and_a_dead_ones_lock_does_not_last() {
    let sandbox = ratings(Sandbox::new());
    let first = start(&sandbox, "run", &[BSP, ENDLESS, "checkpoint.every=100ms"]);
    let processes = sandbox.training_cluster("run");
    resume(&sandbox, "run", &[]).failed(2, &["another job is running"]);
    wait_for("a checkpoint", || sandbox.checkpoints("run").pop());
    signal(processes["server 0"], Signal::STOP);
    drop(first);
    wait_for("the children to exit", || {
        processes.values().all(|&pid| !is_alive(pid)).then_some(())
    });
    let epochs = format!("train.epochs={}", sandbox.metrics("run").len() + 2);
    assert!(resume(&sandbox, "run", &[BSP, &epochs]).succeeded().stderr.contains("Resuming from"));
    resume(&sandbox, "unbroken", &[BSP, &epochs]).succeeded();
    sandbox.assert_same_run(["run", "unbroken"]);
}

/// These settings leave every weight, and nearly all optimizer state, as it was loaded.
#[test]
fn the_checkpoints_and_models_of_format_1_open() {
    let sandbox = Sandbox::new();
    sandbox.copy(project_file("tests/fixtures/format-1/."), ".");
    let (floats, weights) = (sandbox.newest_floats("run"), sandbox.tensors("run"));
    let scored = sandbox.run(&["eval", "run", "--json"], &[]).json();
    assert_eq!(scored["ndcg"], sandbox.metrics("run")[1]["ndcg"]);
    sandbox.copy("run", "within");
    let go_on = |run| {
        let still = "train={epochs: 3, lr: 1e-30, betas: [0.9999999, 0.9999999]}";
        sandbox
            .run(&["train", "-c", "job.yaml", "--out", run, "--resume"], &[still])
            .succeeded()
            .stderr
    };
    go_on("run");
    assert_eq!(sandbox.tensors("run"), weights);
    let now = sandbox.newest_floats("run");
    let is_close = |(place, then): (_, &f32)| (now[place] - then).abs() <= 1e-3 * then.abs() + 1e-7;
    assert!(floats.iter().all(is_close));
    fs::remove_dir_all(sandbox.checkpoints("within").pop().unwrap()).unwrap();
    assert!(go_on("within").contains("at step 3 of epoch 2"));
    assert_eq!(sandbox.metrics("within")[1]["samples"], sandbox.metrics("run")[1]["samples"]);
}
