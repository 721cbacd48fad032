//! What a training step asks of a GPU, as the stand-in driver counts it. docs/gpu.md has the table.

use crate::harness::{Sandbox, number, project_file};

const FIELDS: [&str; 6] =
    ["launches", "graph_launches", "stalls", "bytes_to_device", "bytes_to_host", "device_bytes"];
const BF16: &str = "train.precision=bf16";
const WIDE: &str = "model={factors: 64, layers: [256, 256, 128, 64]}";

/// Holds the mean of a job's last `steps` steps to the `most` of each of `FIELDS`. A step is counted
/// from one launch of `kernel` to the next.
#[track_caller]
fn assert_costs(
    mut sandbox: Sandbox,
    (args, settings): (&[&str], &[&str]),
    (kernel, steps): (&str, usize),
    most: [f64; 6],
) {
    sandbox.set_variable("STAND_IN_STEP_KERNEL", kernel);
    let job = ["train={device: cuda, threads: 1}", "data={holdout: none}"];
    sandbox.run(&[&["train"], args].concat(), &[&job, settings].concat()).succeeded();
    let traces = sandbox.take_gpu_traces();
    let all = traces[0]["steps"].as_array().unwrap();
    let last = &all[all.len() - steps..];
    let found = FIELDS
        .map(|field| last.iter().map(|step| number(&step[field])).sum::<f64>() / steps as f64);
    println!("{settings:?}: {:?}", Vec::from_iter(FIELDS.iter().zip(found)));
    for ((field, found), most) in FIELDS.into_iter().zip(found).zip(most) {
        // A count far below its mark is a fault of the counting, or a mark to be lowered.
        assert!((0.95 * most..=most).contains(&found), "{found} {field}, and the mark is {most}");
    }
}

/// An epoch has `steps` steps of 1,000 samples, on 200 users and 1,000 items. The first two are left out.
#[track_caller]
fn assert_neumf_costs(settings: &[&str], (kernel, steps): (&str, u32), most: [f64; 6]) {
    let sandbox = Sandbox::with_gpu();
    sandbox.write_ratings(&[steps; 200], 1000);
    let settings = [&["train={batch_size: 1000, epochs: 1}", "eval=null"], settings].concat();
    let args = ["--data", "ratings.csv"];
    assert_costs(sandbox, (&args, &settings), (kernel, steps as usize - 2), most);
}

/// The last of four steps, on a log in Criteo's layout.
#[track_caller]
fn assert_dlrm_costs(batch: usize, settings: &[&str], most: [f64; 6]) {
    let (sandbox, config) = (Sandbox::with_gpu(), project_file("configs/criteo.yaml"));
    sandbox.run(&["data", "synth", "criteo", "--scale=0.0003", "--out=all.tsv"], &[]).succeeded();
    let all = sandbox.read("all.tsv");
    sandbox.write("log.tsv", String::from_iter(all.split_inclusive('\n').take(4 * batch)));
    let batch = format!("train.batch_size={batch}");
    let args = ["-c", &config, "--data", "log.tsv"];
    assert_costs(sandbox, (&args, &[&[&*batch], settings].concat()), ("logistic_loss", 1), most);
}

#[test]
fn the_default_neumf_in_local_mode() {
    assert_neumf_costs(&[], ("sample_batch", 18), [3.0, 1.0, 0.0, 0.0, 0.0, 3.2e6]);
}

#[test]
fn the_wide_neumf_in_local_mode() {
    assert_neumf_costs(&[WIDE], ("sample_batch", 4), [18.0, 1.0, 0.0, 0.0, 0.0, 50e6]);
}

#[test]
fn the_wide_neumf_in_bf16() {
    assert_neumf_costs(&[WIDE, BF16], ("sample_batch", 4), [18.0, 1.0, 0.0, 0.0, 0.0, 44e6]);
}

#[test]
fn the_default_neumf_with_a_server() {
    assert_neumf_costs(
        &["cluster.workers=1"],
        ("claim_rows", 18),
        [5.0, 0.0, 1.13, 122e3, 114e3, 2.7e6],
    );
}

#[test]
fn the_default_neumf_with_a_full_cache() {
    let cluster = "cluster={workers: 1, cache: {policy: lru, capacity: 100%}}";
    assert_neumf_costs(&[cluster], ("claim_rows", 34), [3.1, 0.0, 0.063, 8e3, 800.0, 2.8e6]);
}

#[test]
fn the_default_neumf_with_a_small_cache() {
    let cluster = "cluster={workers: 1, cache: {policy: lru, capacity: 1%, bound: 2}}";
    assert_neumf_costs(&[cluster], ("claim_rows", 34), [7.0, 0.0, 1.19, 50e3, 96e3, 3.5e6]);
}

#[test]
fn a_small_dlrm_with_tiled_products() {
    assert_dlrm_costs(
        256,
        &["model={bottom_layers: [64], layers: [128, 64]}"],
        [99.0, 0.0, 0.0, 340e3, 0.0, 63e6],
    );
}

#[test]
fn a_large_dlrm_with_cublas() {
    assert_dlrm_costs(2560, &[], [107.0, 0.0, 1.0, 2.7e6, 0.0, 640e6]);
}

#[test]
fn a_large_dlrm_in_bf16() {
    assert_dlrm_costs(2560, &[BF16], [130.0, 0.0, 1.0, 2.7e6, 0.0, 660e6]);
}
