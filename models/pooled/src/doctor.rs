//! The part of `doctor --gpu` that checks the operations which this model shares with others.

use serde_json::json;
use sparsemill_core::settings::Loss;
use sparsemill_family::GpuCheck;
use sparsemill_nn::check::Sizes;
use sparsemill_nn::cuda::check;

/// So many that a thread of the kernels on rows takes several.
const RUNS_PER_MULTIPROCESSOR: usize = 16;

pub fn checks() -> Vec<GpuCheck> {
    vec![
        operations("kernels/pooled-tiles", false),
        operations("kernels/pooled-cublas", true).with_cublas(),
    ]
}

fn operations(name: &'static str, uses_cublas: bool) -> GpuCheck {
    GpuCheck::new(name, move |gpu, send_finding| {
        // A long row gets a block instead of a warp, and a long product is cut into parts.
        let steps = [
            (Loss::Softmax, 67, 3, 70),
            (Loss::Bpr, 5, 2, 300),
            (Loss::Bce, 5, RUNS_PER_MULTIPROCESSOR * gpu.card().multiprocessors, 9),
            (Loss::Softmax, 3, 2, 2100),
            (Loss::Bpr, 2100, 1, 3),
        ];
        let (finding, verdict) = check::survey(gpu, uses_cublas, |backend, differences| {
            steps.into_iter().try_for_each(|(loss, width, runs, negatives)| {
                check::step(backend, Sizes { width, runs, negatives, decays: 2 }, loss, differences)
            })
        })?;
        let send = |(line, found)| send_finding(line, json!({ "differences": found }));
        finding.map_or(Ok(()), send).and(verdict)
    })
}
