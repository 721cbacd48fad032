//! Training on the stand-in driver, which runs the real kernels with access and race checks.

use std::fs;

use crate::harness::{Sandbox, number};

const CUDA: &str = "train.device=cuda";
/// Adam's `eps` is large, so that rounding does not grow.
const JOB: [&str; 9] = [
    "train.epochs=2",
    "train.batch_size=85",
    "train.lr=0.01",
    "train.eps=1e-3",
    "train.schedule=cosine",
    "train.weight_decay=0.01",
    "train.embedding_l2=0.01",
    "model.init_std=0.3",
    "eval.negatives=21",
];
const SMALL: [&str; 3] = ["model.factors=4", "model.layers=[16,8,4]", "model.dropout=0.2"];
/// Too large for shared memory.
const WIDE: [&str; 2] = ["model.factors=4", "model.layers=[16,2500]"];

/// One user has seen nearly every item, so that negatives must be counted out.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_gpu();
    sandbox
        .write_ratings(&Vec::from_iter((0..20).map(|user| 2 + user * user % 17).chain([59])), 60);
    sandbox
}

/// Trains the job on both devices, and holds the GPU's figures and model to the CPU's.
#[track_caller]
fn assert_follows_cpu(sandbox: &Sandbox, run: &str, settings: &[&[&str]], tolerance: f64) {
    let runs = ["cpu", "cuda"].map(|device| {
        let (run, device) = (format!("{run}-{device}"), format!("train.device={device}"));
        sandbox.train(&run, "ratings.csv", &[&JOB[..], &settings.concat(), &[&device]].concat());
        run
    });
    sandbox.assert_runs_agree([&runs[0], &runs[1]], tolerance);
}

#[test]
fn local_training_of_every_model_follows_the_cpu() {
    let sandbox = sandbox();
    assert_follows_cpu(&sandbox, "neumf", &[&SMALL], 1e-5);
    assert_follows_cpu(
        &sandbox,
        "gmf",
        &[&["model.kind=gmf", "train.optimizer=adagrad", "data.negatives=0"]],
        1e-5,
    );
    let mlp = [
        "model.kind=mlp",
        "model.layers=[10,3]",
        "train.optimizer=momentum",
        "train.eps=null",
        "train.batch_size=9999",
    ];
    assert_follows_cpu(&sandbox, "mlp", &[&mlp], 1e-5);
    let mf = [
        "model.kind=mf",
        "model.bias=false",
        "train.optimizer=sgd",
        "train.eps=null",
        "train.lr=1",
    ];
    assert_follows_cpu(&sandbox, "mf", &[&mf], 1e-5);
}

#[test]
fn a_wide_tower_follows_the_cpu_as_far_as_tf32_allows() {
    let sandbox = Sandbox::with_gpu();
    sandbox.write_ratings(&[9; 6], 30);
    assert_follows_cpu(&sandbox, "local", &[&WIDE], 1e-3);
    let [trace] = &sandbox.take_gpu_traces()[..] else { panic!() };
    assert!(number(&trace["gemms"]) > 0.0 && number(&trace["graph_launches"]) > 0.0, "{trace}");
    assert_follows_cpu(
        &sandbox,
        "cached",
        &[&WIDE, &["cluster={workers: 1, cache: {policy: lru, bound: 2}}"]],
        1e-3,
    );
}

#[test]
fn a_user_who_has_seen_every_item_has_no_negatives() {
    let sandbox = Sandbox::with_gpu();
    sandbox.write_ratings(&[12, 3, 12, 5], 12);
    assert_follows_cpu(&sandbox, "run", &[&SMALL, &["data.holdout=none", "eval=null"]], 1e-5);
}

#[test]
fn local_runs_repeat_bit_for_bit_and_evaluate_alike_from_the_saved_model() {
    let sandbox = sandbox();
    let settings = [&JOB[..], &SMALL, &[CUDA]].concat();
    let [first, second] =
        ["first", "second"].map(|run| sandbox.train(run, "ratings.csv", &settings));
    assert!(sandbox.weights_file("first") == sandbox.weights_file("second"));
    assert_eq!(first[1]["loss"], second[1]["loss"]);
    let compilations =
        sandbox.take_gpu_traces().iter().map(|trace| number(&trace["compilations"])).sum::<f64>();
    assert_eq!(compilations, 2.0, "the second run finds both programs on disk");

    for entry in fs::read_dir(sandbox.path("cache/kernels")).unwrap() {
        fs::write(
            entry.unwrap().path(),
            "a damaged file is compiled again, and not handed to the driver",
        )
        .unwrap();
    }
    let scored = sandbox.run(&["eval", "first", "--json"], &[CUDA]).json();
    assert!(
        scored["ndcg"] == first[1]["ndcg"] && sandbox.take_gpu_traces()[0]["compilations"] == 2
    );
}

#[test]
fn local_steps_replay_a_graph_and_the_host_does_not_wait_for_each() {
    let sandbox = Sandbox::with_gpu();
    let [short, long] = [11, 61].map(|count| {
        sandbox.write_ratings(&[count; 8], 70);
        let settings =
            [CUDA, "model.kind=gmf", "train.batch_size=5", "train.epochs=1", "eval.every=0"];
        sandbox.train(&count.to_string(), "ratings.csv", &settings);
        sandbox.take_gpu_traces().remove(0)
    });
    let more = |field| number(&long[field]) - number(&short[field]);
    assert!(more("graph_launches") == 400.0 && more("kernel_launches") == 0.0, "{short} {long}");
    assert!(more("host_waits") <= 3.0, "{short} {long}");
}

#[test]
fn two_workers_under_bsp_follow_the_cpu_with_and_without_a_cache() {
    let sandbox = sandbox();
    let cluster = ["cluster={servers: 2, workers: 2, consistency: bsp}", "train.threads=2"];
    assert_follows_cpu(
        &sandbox,
        "pulled",
        &[&SMALL, &cluster, &["cluster.user_rows=servers"]],
        1e-5,
    );
    let cache = "cluster.cache={policy: lfuopt, bound: 3, capacity: 10%}";
    assert_follows_cpu(&sandbox, "cached", &[&SMALL, &cluster, &[cache]], 1e-5);
}

/// With one worker, `asp` repeats, so that every path of the cache can be held to the CPU's.
#[test]
fn a_cache_on_the_device_follows_the_cpus() {
    let sandbox = sandbox();
    for (run, cluster) in [
        "cluster={workers: 1, cache: {policy: lookahead, bound: 12, capacity: 30%}, user_rows: servers}",
        "cluster={workers: 1, cache: {policy: lru, bound: 1, capacity: 1}}",
        "cluster={servers: 2, sharding: column, user_rows: servers}",
    ]
    .into_iter()
    .enumerate()
    {
        assert_follows_cpu(&sandbox, &run.to_string(), &[&SMALL, &[cluster]], 1e-5);
    }
}

#[test]
fn workers_take_the_gpus_in_turn_and_their_cached_rows_stay_there() {
    let mut sandbox = sandbox();
    sandbox.set_variable("STAND_IN_GPUS", "2");
    let job =
        [&JOB[..], &SMALL, &["cluster={workers: 3, cache: {policy: lru}}", "train.batch_size=10"]]
            .concat();
    let on_cpu = sandbox.train("cpu", "ratings.csv", &[&job[..], &["train.device=cpu"]].concat());
    let outcome =
        sandbox.run(&["train", "--data", "ratings.csv", "--out", "gpu"], &job).succeeded();
    assert!(
        ["Device: cuda:0", "Device: cuda:1"].iter().all(|line| outcome
            .stderr
            .matches(line)
            .count()
            == 1)
    );
    for (cpu, gpu) in on_cpu.iter().zip(sandbox.metrics("gpu")) {
        assert!((number(&cpu["loss"]) - number(&gpu["loss"])).abs() < 0.05, "{cpu} {gpu}");
    }
    let traces = sandbox.take_gpu_traces();
    let mut devices = Vec::from_iter(traces.iter().map(|trace| number(&trace["device"])));
    devices.sort_by(f64::total_cmp);
    assert_eq!(devices, [0.0, 0.0, 1.0]);
    assert!(traces.iter().all(|trace| number(&trace["overlapped_copies"]) > 20.0), "{traces:?}");
}

#[test]
fn divergence_is_named_with_its_step() {
    let sandbox = sandbox();
    for (run, mode) in
        [("local", "cluster=null"), ("ps", "cluster={workers: 2, cache: {policy: lru}}")]
    {
        let settings = [
            CUDA,
            "model.kind=gmf",
            "train.optimizer=sgd",
            "train.lr=1e30",
            "train.batch_size=50",
            mode,
        ];
        let outcome = sandbox.run(&["train", "--data", "ratings.csv", "--out", run], &settings);
        outcome.failed(1, &["diverged", "at step 2 of epoch 1", "train.lr"]);
    }
}
