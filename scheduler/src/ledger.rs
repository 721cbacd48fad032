//! Adds up what workers report at each barrier. Local mode uses it too, with one worker.

use std::time::Instant;

use sparsemill_core::Failure;
use sparsemill_core::job::{EpochWork, Evaluation, Report};
use sparsemill_core::settings::Settings;

use crate::{EpochSummary, Event};

enum Phase {
    Starting,
    Training { epoch: u32 },
    Evaluating(Box<EpochSummary>),
    Saving,
    Finished,
}

pub struct Ledger<'a> {
    settings: &'a Settings,
    phase: Phase,
    phase_start: Instant,
    samples_per_epoch: u64,
}

impl<'a> Ledger<'a> {
    pub fn new(settings: &'a Settings, now: Instant) -> Self {
        Self { settings, phase: Phase::Starting, phase_start: now, samples_per_epoch: 0 }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished)
    }

    /// The event for being `samples` into the current epoch, if one is being trained.
    pub fn progress(&self, samples: u64) -> Option<Event> {
        let Phase::Training { epoch } = self.phase else { return None };
        Some(Event::Progress { epoch, samples, of: self.samples_per_epoch })
    }

    /// Passes a barrier, given every worker's report in rank order. Returns the epoch that this
    /// completes, if any.
    pub fn pass(&mut self, reports: &[Report], now: Instant) -> Result<Option<Event>, Failure> {
        let seconds = (now - std::mem::replace(&mut self.phase_start, now)).as_secs_f64();
        let summary = match std::mem::replace(&mut self.phase, Phase::Saving) {
            Phase::Starting => {
                self.samples_per_epoch = total_samples(reports)?;
                self.phase = Phase::Training { epoch: 1 };
                return Ok(None);
            }
            Phase::Training { epoch } => {
                let work = total_work(reports)?;
                let summary = EpochSummary {
                    epoch,
                    work,
                    train_seconds: seconds,
                    evaluation: None,
                    eval_seconds: 0.0,
                };
                if self.settings.evaluates_after(epoch) {
                    self.phase = Phase::Evaluating(Box::new(summary));
                    return Ok(None);
                }
                summary
            }
            Phase::Evaluating(summary) => EpochSummary {
                evaluation: total_evaluation(reports)?,
                eval_seconds: seconds,
                ..*summary
            },
            Phase::Saving | Phase::Finished => {
                if let Some(rank) = reports.iter().position(|report| *report != Report::Finished) {
                    return Err(out_of_step(rank));
                }
                self.phase = Phase::Finished;
                return Ok(None);
            }
        };
        if summary.epoch < self.settings.train.epochs {
            self.phase = Phase::Training { epoch: summary.epoch + 1 };
        }
        Ok(Some(Event::Epoch(summary)))
    }
}

fn total_samples(reports: &[Report]) -> Result<u64, Failure> {
    let (mut total, mut first) = (0, None);
    for (rank, report) in reports.iter().enumerate() {
        let Report::Ready { data_fingerprint, data, samples } = report else {
            return Err(out_of_step(rank));
        };
        let (first_fingerprint, first_data) = *first.get_or_insert((data_fingerprint, data));
        if first_fingerprint != data_fingerprint {
            let difference = match data == first_data {
                true => format!("both have {data}, but the ids or pairs differ"),
                false => format!("{data}, against {first_data}"),
            };
            return Err(Failure::input(format!(
                "worker {rank} has other data than worker 0: {difference}; give every worker the same data.source"
            )));
        }
        total += samples;
    }
    Ok(total)
}

fn total_work(reports: &[Report]) -> Result<EpochWork, Failure> {
    let mut total = EpochWork::default();
    for (rank, report) in reports.iter().enumerate() {
        let Report::Trained(work) = report else { return Err(out_of_step(rank)) };
        total.loss_sum += work.loss_sum;
        total.samples += work.samples;
        total.traffic.absorb(&work.traffic);
    }
    Ok(total)
}

/// `None` if no user has a held-out item.
fn total_evaluation(reports: &[Report]) -> Result<Option<Evaluation>, Failure> {
    let mut total = Evaluation::default();
    for (rank, report) in reports.iter().enumerate() {
        let Report::Evaluated(evaluation) = report else { return Err(out_of_step(rank)) };
        total.absorb(evaluation);
    }
    Ok((total.model.users > 0).then_some(total))
}

fn out_of_step(rank: usize) -> Failure {
    Failure::run(format!("worker {rank} is in another phase of the job than the scheduler"))
}
