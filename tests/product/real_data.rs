//! On real MovieLens files, in the folder that `SPARSEMILL_TEST_DATA` names.

use serde_json::Value;

use crate::harness::{CLUSTER, DEADLINE, Sandbox, number, python};

pub fn real(name: &str) -> String {
    let folder = std::path::absolute(std::env::var_os("SPARSEMILL_TEST_DATA").unwrap()).unwrap();
    folder.join(name).display().to_string()
}

/// HR@10 and NDCG@10.
const MARK: [f64; 2] = [0.665, 0.39];
const DEFAULT_RECIPE: [&str; 1] = ["train.epochs=20"];
/// Runs under `asp` do not repeat, and at a constant rate they end about 0.003 apart. This NeuMF's
/// rate falls to 0, so that one run is enough, and it is held to a higher mark.
const STEADY_RECIPE: [&str; 2] =
    ["model.factors=32", "train={epochs: 6, lr: 0.008, schedule: linear, embedding_l2: 0.002}"];
const STEADY_MARK: [f64; 2] = [0.675, 0.40];
/// With larger batches, two workers reach that mark sooner. `benches/quality.py modes` runs the
/// default recipe in each mode.
const SHORT_RECIPE: [&str; 2] = [
    "model.factors=32",
    "train={epochs: 4, batch_size: 4096, lr: 0.02, schedule: linear, embedding_l2: 0.002}",
];
/// Runs under `bsp` repeat, so they need less room above the mark.
const SHORT_BSP_RECIPE: [&str; 4] = [
    SHORT_RECIPE[0],
    SHORT_RECIPE[1],
    "train={epochs: 3, lr: 0.03, embedding_l2: 0.001}",
    "cluster.consistency=bsp",
];

/// Trains on He et al.'s split of MovieLens-1M, and returns the last epoch's figures.
#[track_caller]
fn reaches([hr, ndcg]: [f64; 2], sandbox: &Sandbox, recipe: &[&str], settings: &[&str]) -> Value {
    let settings = [settings, recipe, &["eval.every=20"]].concat();
    let job = sandbox.start(&["train", "--data", &real("ncf-ml-1m"), "--out=run"], &settings);
    job.finish_within(8 * DEADLINE).succeeded();
    let last = sandbox.metrics("run").pop().unwrap();
    assert!(last["samples"] == 994_169 * 5 && last["users"] == 6040, "{last}");
    assert!((number(&last["popularity_hr"]) - 0.453).abs() < 0.001, "{last}");
    assert!(number(&last["hr"]) >= hr && number(&last["ndcg"]) >= ndcg, "{last}");
    last
}

#[test]
#[cfg_attr(
    not(all(real_data, python)),
    ignore = "SPARSEMILL_TEST_DATA or SPARSEMILL_TEST_PYTHON is not set"
)]
fn ml_1m_locally_and_again_in_numpy() {
    let sandbox = Sandbox::new();
    let ours = reaches(MARK, &sandbox, &DEFAULT_RECIPE, &["train.threads=1"]);
    let theirs = python(
        &sandbox,
        "tests/numpy_eval.py",
        &["run/model", &real("ncf-ml-1m/ml-1m.test.negative")],
    )
    .json();
    for field in ["hr", "ndcg"] {
        // Room for one user whose scores tie in float32 and not in float64.
        assert!((number(&ours[field]) - number(&theirs[field])).abs() < 2e-4, "{ours} {theirs}");
    }
}

#[test]
#[cfg_attr(not(real_data), ignore = "SPARSEMILL_TEST_DATA is not set")]
fn ml_1m_under_asp() {
    reaches(STEADY_MARK, &Sandbox::new(), &SHORT_RECIPE, &CLUSTER);
}

#[test]
#[cfg_attr(not(real_data), ignore = "SPARSEMILL_TEST_DATA is not set")]
fn ml_1m_under_bsp() {
    reaches(STEADY_MARK, &Sandbox::new(), &SHORT_BSP_RECIPE, &CLUSTER);
}

#[test]
#[cfg_attr(
    not(all(real_data, feature = "mpi")),
    ignore = "SPARSEMILL_TEST_DATA or the feature mpi is not set"
)]
fn ml_1m_in_hybrid_mode() {
    let cluster = "cluster={mode: hybrid, workers: 2, cache: {policy: lfuopt, bound: 3}}";
    reaches(STEADY_MARK, &Sandbox::new(), &SHORT_RECIPE, &[cluster]);
}

#[test]
#[cfg_attr(not(real_data), ignore = "SPARSEMILL_TEST_DATA is not set")]
fn ml_1m_through_a_pipeline() {
    let cluster = "cluster={mode: pipeline, workers: 2, micro_batches: 2}";
    reaches(STEADY_MARK, &Sandbox::new(), &SHORT_BSP_RECIPE, &[cluster]);
}

/// While the table fits, the other policies run the very code of `lfuopt`.
#[test]
#[cfg_attr(not(real_data), ignore = "SPARSEMILL_TEST_DATA is not set")]
fn ml_1m_with_a_cache_moves_far_fewer_bytes() {
    let (sandbox, four) = (Sandbox::new(), "cluster.workers=4");
    let one_epoch = [&STEADY_RECIPE[..], &[four, "train.epochs=1"]].concat();
    let uncached = sandbox.train("uncached", &real("ncf-ml-1m"), &one_epoch);
    reaches(STEADY_MARK, &sandbox, &STEADY_RECIPE, &[four, "cluster.cache.policy=lfuopt"]);
    let bytes: f64 =
        sandbox.metrics("run").iter().map(|epoch| number(&epoch["network_bytes"])).sum();
    assert!(bytes < 0.1 * 6.0 * number(&uncached[0]["network_bytes"]), "{bytes}");
}

#[test]
#[cfg_attr(not(real_data), ignore = "SPARSEMILL_TEST_DATA is not set")]
fn each_movielens_layout_is_read_whole() {
    let sandbox = Sandbox::new();
    for (source, users, interactions) in [
        ("ml-100k", 943, 100_000),
        ("ml-latest-small/ratings.csv", 610, 100_836),
        ("ml-1m-half", 2999, 487_650),
        ("ncf-ml-1m", 6040, 1_000_209),
    ] {
        let summary = sandbox
            .run(&["data", "inspect", &real(source), "--json"], &["data.min_rating=none"])
            .json();
        assert!(summary["users"] == users && summary["interactions"] == interactions, "{summary}");
    }
}
