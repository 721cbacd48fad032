//! Click models on the stand-in driver.

use super::log;
use crate::harness::{Sandbox, number};

/// Adam's `eps` is large, so that rounding does not grow. A GPU takes a step as one slice, and the
/// order of a step's keys decides what a cache evicts.
const JOB: [&str; 2] =
    ["train={epochs: 2, batch_size: 40, eps: 1e-3, threads: 1}", "data.validation=none"];

#[test]
fn jobs_follow_the_cpu_locally_and_on_servers() {
    let mut sandbox = Sandbox::with_gpu();
    sandbox.set_variable("STAND_IN_GPUS", "2");
    sandbox.write("log.txt", log(0..200));
    let mut jobs = vec![
        [
            "model={kind: dcn, factors: 3, layers: [7], dropout: 0.1}",
            "train.optimizer=rowwise_adagrad",
        ],
        ["model.kind=lr", "cluster={servers: 2, workers: 2, consistency: bsp}"],
    ];
    if cfg!(feature = "mpi") {
        jobs.push([
            "model={kind: wdl, layers: [7]}",
            "cluster={mode: hybrid, workers: 2, consistency: bsp}",
        ]);
    }
    for (at, settings) in jobs.iter().enumerate() {
        let runs = ["cpu", "cuda"].map(|device| {
            let (run, device) = (format!("{device}{at}"), format!("train.device={device}"));
            sandbox.train(&run, "log.txt", &[&JOB[..], settings, &[&device]].concat());
            run
        });
        sandbox.assert_runs_agree([&runs[0], &runs[1]], 1e-4);
        let traces = sandbox.take_gpu_traces();
        assert!(traces.iter().any(|trace| number(&trace["kernel_launches"]) > 40.0), "{traces:?}");
    }
}
