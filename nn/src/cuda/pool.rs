//! Describes histories to the kernels of `pool.cu`.

use sparsemill_core::{Failure, Result};

use super::program::{Histories, MAX_DECAYS, Run};
use super::queue::{Launcher, Queue};
use crate::backend::{Pooling, Tensor};

/// Adds the lists to the step's, and returns what finds them once they have been sent.
pub fn histories(
    queue: &mut Queue,
    pooling: Pooling,
    rows_and_gates: [Tensor; 2],
) -> Result<impl Fn(&Launcher) -> Histories + use<>> {
    if pooling.decays.len() > MAX_DECAYS {
        return Err(Failure::run(format!("a GPU pools with at most {MAX_DECAYS} decays")));
    }
    let decays = std::array::from_fn(|at| pooling.decays.get(at).copied().unwrap_or(1.0));
    let (mut runs, mut mean_factors, mut entries_before) = (Vec::new(), Vec::new(), 0);
    for run in pooling.runs {
        runs.push(Run {
            start: run.start as u32,
            first_target: run.targets.start as u32,
            targets_end: run.targets.end as u32,
            end: run.end as u32,
            first_query: mean_factors.len() as u32,
            first_gradient: entries_before as u32,
        });
        mean_factors.extend(run.targets.clone().map(pooling.mean_factors(run)));
        entries_before += run.end - run.start;
    }
    let [rows, gates] = rows_and_gates.map(|tensor| queue.matrix(tensor));
    let (gates, run_count) = (gates.slice(0, 1 + pooling.decays.len()), runs.len() as u64);
    let (runs, entries) = (queue.list(&runs), queue.list(pooling.rows));
    let (weights, mean_factors) = (queue.list(pooling.weights), queue.list(&mean_factors));
    Ok(move |on: &Launcher| Histories {
        rows,
        gates,
        runs: on.at(runs),
        entries: on.at(entries),
        weights: on.at(weights),
        mean_factors: on.at(mean_factors),
        decays,
        run_count,
    })
}
