//! Puts together the answers to one order.

use sparsemill_core::Failure;
use sparsemill_core::job::Evaluation;
use sparsemill_core::orders::{DataIdentity, EpochStats, Piece, Report};

/// Guessing gives 0.69. Weights that give this much are finite, but lost.
const DIVERGED_LOSS: f64 = 1000.0;

/// The data that all workers have, and an epoch's samples and steps.
pub fn readiness(reports: Vec<Report>) -> Result<(DataIdentity, u64, u64), Failure> {
    let mut total = None;
    for (rank, report) in reports.into_iter().enumerate() {
        let Report::Ready { data, samples, steps_per_epoch } = report else {
            return Err(out_of_step());
        };
        let (first, all_samples, _) = total.get_or_insert((data.clone(), 0, steps_per_epoch));
        if let Some(difference) = data.difference_from(first) {
            return Err(Failure::input(format!(
                "worker {rank} has other data than worker 0: {difference}; give every worker the same data.source"
            )));
        }
        *all_samples += samples;
    }
    total.ok_or_else(out_of_step)
}

pub fn training(reports: Vec<Report>) -> Result<Vec<EpochStats>, Failure> {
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
pub fn check_loss(before: &[EpochStats], after: &[EpochStats], epoch: u32) -> Result<(), Failure> {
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

/// On the test items and on the validation ones, each if any user has one.
pub fn evaluations(reports: Vec<Report>) -> Result<[Option<Evaluation>; 2], Failure> {
    let mut totals = <[Evaluation; 2]>::default();
    for report in reports {
        let Report::Evaluated(both) = report else { return Err(out_of_step()) };
        totals.iter_mut().zip(&*both).for_each(|(total, own)| total.absorb(own));
    }
    Ok(totals.map(|total| (total.model.users > 0).then_some(total)))
}

pub fn pieces(reports: Vec<Report>) -> Result<Vec<Piece>, Failure> {
    let mut all = Vec::new();
    for report in reports {
        let Report::Saved(pieces) = report else { return Err(out_of_step()) };
        all.extend(pieces);
    }
    all.sort_by(|first, second| first.file.cmp(&second.file));
    Ok(all)
}

pub fn out_of_step() -> Failure {
    Failure::run("a process is in another phase of the job than the scheduler")
}
