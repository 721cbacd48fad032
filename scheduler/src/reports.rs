//! Puts together the answers to one order.

use sparsemill_core::metrics::Counts;
use sparsemill_core::orders::{DataIdentity, EpochStats, Report};
use sparsemill_core::{Failure, Result};

/// Guessing gives 0.69. Weights that give this much are finite, but lost.
const DIVERGED_LOSS: f64 = 1000.0;

/// What the workers have said of the job.
#[derive(Default)]
pub struct Readiness {
    pub data: DataIdentity,
    /// Of an epoch.
    pub samples: u64,
    pub steps_per_epoch: u64,
    /// The tables that the servers restore by themselves.
    pub on_servers: Vec<String>,
}

pub fn readiness(reports: Vec<Report>) -> Result<Readiness> {
    let mut total = None;
    for (rank, report) in reports.into_iter().enumerate() {
        let Report::Ready { data, samples, steps_per_epoch, on_servers } = report else {
            return Err(out_of_step());
        };
        let first = Readiness { data: data.clone(), samples: 0, steps_per_epoch, on_servers };
        let total = total.get_or_insert(first);
        check_data(rank as u32, &data, ("worker 0", &total.data))?;
        total.samples += samples;
    }
    total.ok_or_else(out_of_step)
}

pub fn check_data(
    rank: u32,
    data: &DataIdentity,
    (whose, other): (&str, &DataIdentity),
) -> Result<()> {
    data.difference_from(other).map_or(Ok(()), |difference| {
        Err(Failure::input(format!(
            "worker {rank} has other data than {whose}: {difference}; give every worker the same data.source"
        )))
    })
}

pub fn training(reports: Vec<Report>) -> Result<Vec<EpochStats>> {
    let stats =
        |report| if let Report::Trained(stats) = report { Ok(stats) } else { Err(out_of_step()) };
    reports.into_iter().map(stats).collect()
}

pub fn inspections(reports: Vec<Report>) -> impl Iterator<Item = String> {
    reports
        .into_iter()
        .filter_map(|report| if let Report::Inspected(line) = report { line } else { None })
}

/// Of the steps between two sets of statistics.
pub fn check_loss(before: &[EpochStats], after: &[EpochStats], epoch: u32) -> Result<()> {
    let gain = |of: fn(&EpochStats) -> f64| {
        after.iter().map(of).sum::<f64>() - before.iter().map(of).sum::<f64>()
    };
    match gain(|stats| stats.loss_sum) / gain(|stats| stats.samples as f64).max(1.0) {
        ..=DIVERGED_LOSS => Ok(()),
        loss => {
            Err(Failure::diverged(format_args!("the mean loss is {loss:.3e} in epoch {epoch}")))
        }
    }
}

pub fn counts(reports: Vec<Report>) -> Result<Counts> {
    reports.into_iter().try_fold(Counts::default(), |mut total, report| {
        let Report::Evaluated(counts) = report else { return Err(out_of_step()) };
        total.absorb(&counts);
        Ok(total)
    })
}

pub fn out_of_step() -> Failure {
    Failure::run("a process is in another phase of the job than the scheduler")
}
