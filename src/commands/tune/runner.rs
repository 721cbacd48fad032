//! Trains in this process against the clock. It plays the scheduler's part, but keeps no checkpoints.

use std::path::Path;

use sparsemill_core::gate::Gate;
use sparsemill_core::metrics::VALIDATION_PREFIX;
use sparsemill_core::orders::{EpochStats, Order, Report, StepRange};
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Result};
use sparsemill_family::Workload;
use sparsemill_kernels::SimdLevel;
use sparsemill_scheduler::{EpochSummary, Event, check_loss};
use sparsemill_store::checkpoint::{CheckpointDir, Draft};
use sparsemill_worker::{Assignment, SchedulerLink, Worker};

use super::budget::Budget;
use super::trial::{Costs, Outcome, Trial};
use crate::commands::device;
use crate::console::{self, JobView};
use crate::plan::Plan;
use crate::{families, run_folder};

/// After `n` epochs, a trial is dropped if it is more than this share over `n` behind what the best
/// trial had by then.
const LAG: f64 = 0.4;
/// Another kind or schedule learns at another pace, so it may lag this many times as far.
const LAG_OF_ANOTHER_PACE: f64 = 3.0;
/// A trial that is not the best is dropped after this many evaluations that are no better.
const PATIENCE_BEHIND: u32 = 2;
const PROGRESS_SECONDS: f64 = 0.1;

#[derive(Clone, Copy)]
pub enum Goal<'a> {
    /// The model is saved whenever it does better on validation than this trial, and than before.
    Beat(Option<&'a Trial>),
    /// The model is saved at the end, or when the time is up. The costs are the measured job's.
    Refit(Costs),
}

#[derive(Clone, Copy)]
enum Phase {
    Starting,
    Loading,
    Training,
    Evaluating,
    Flushing,
    Saving,
}

pub struct Runner<'a> {
    /// What has been found so far.
    trial: Trial,
    settings: &'a Settings,
    goal: Goal<'a>,
    budget: Budget,
    view: JobView,
    progress_due: f64,
    /// What is being waited for, and since when.
    phase: (Phase, f64),
    gate: Gate,
    /// Of a whole epoch.
    size: EpochStats,
    /// The epoch that is being trained or evaluated.
    summary: EpochSummary,
    evaluations_since_best: u32,
}

impl<'a> Runner<'a> {
    pub fn new(trial: Trial, settings: &'a Settings, goal: Goal<'a>, budget: Budget) -> Self {
        let name = if let Goal::Refit(_) = goal { "refit" } else { "epoch" };
        Self {
            trial,
            settings,
            goal,
            budget,
            view: JobView::new(name, settings),
            progress_due: 0.0,
            phase: (Phase::Starting, budget.now()),
            gate: Gate::default(),
            size: EpochStats::default(),
            summary: EpochSummary::default(),
            evaluations_since_best: 0,
        }
    }

    /// A model that is saved goes into `folder`.
    pub fn train(
        &mut self,
        workload: &dyn Workload,
        level: SimdLevel,
        folder: &Path,
    ) -> Result<()> {
        Plan::new(workload, level)?.check_fits()?;
        let assignment = Assignment { model: workload, level, rank: 0, workers_here: 1 };
        let device = device::for_training(assignment, 0, None)?;
        device.notes.iter().filter(|_| self.trial.number == 1).for_each(console::show);
        let (run_folder, checkpoints) = (folder, CheckpointDir::of(folder));
        let worker = Worker {
            assignment,
            run_folder,
            checkpoints,
            scheduler: self,
            member: None,
            transport: None,
        };
        workload.train(worker, device.engine)
    }

    pub fn into_trial(self) -> Trial {
        self.trial
    }

    /// Whether `seconds` more would leave too little time for what must follow.
    fn is_out_of_time(&self, seconds: f64) -> bool {
        match self.goal {
            // Cutting the first epoch leaves no model, which a moment saved is not worth.
            Goal::Refit(costs) if self.summary.epoch <= 1 && self.budget.is_refit_brief(costs) => {
                false
            }
            Goal::Refit(costs) => self.budget.left() < Budget::for_saving(costs),
            Goal::Beat(leader) => {
                let own = self.budget.reserve(self.trial.costs, self.summary.epoch);
                !self.budget.allows(seconds, own.max(self.budget.reserve_for(leader)))
            }
        }
    }

    fn end(&mut self, outcome: Outcome) -> (Phase, Order) {
        self.trial.outcome = outcome;
        (Phase::Saving, Order::Exit)
    }

    /// Decides between two epochs.
    fn go_on(&mut self) -> (Phase, Order) {
        let (done, Costs { epoch, evaluation, .. }) = (self.summary.epoch, self.trial.costs);
        let patience = self.settings.eval.patience.unwrap_or(u32::MAX);
        if done == self.settings.train.epochs || self.evaluations_since_best >= patience {
            return self.end(Outcome::Finished);
        }
        if self.is_behind() {
            return self.end(Outcome::Pruned);
        }
        self.summary = EpochSummary { epoch: done + 1, ..EpochSummary::default() };
        if matches!(self.goal, Goal::Beat(_)) && done > 0 && self.is_out_of_time(epoch + evaluation)
        {
            return self.end(Outcome::OutOfTime);
        }
        let (steps_before, until) = (u64::from(done) * self.size.steps, self.size.steps);
        let range = StepRange { epoch: done + 1, steps_before, from: EpochStats::default(), until };
        (Phase::Training, Order::Train(Box::new(range)))
    }

    fn objective(&self) -> String {
        format!("{VALIDATION_PREFIX}{}", families::of(self.settings).metrics().objective.name)
    }

    fn is_behind(&self) -> bool {
        let (Goal::Beat(Some(leader)), Some(score)) = (self.goal, self.trial.score) else {
            return false;
        };
        let done = self.summary.epoch;
        let has_same_pace =
            leader.kind() == self.trial.kind() && !self.trial.tried.contains_key("train.schedule");
        let lag = LAG / f64::from(done) * if has_same_pace { 1.0 } else { LAG_OF_ANOTHER_PACE };
        let has_stalled =
            self.settings.eval.patience.is_some() && self.evaluations_since_best >= PATIENCE_BEHIND;
        Some(score) <= leader.score
            && (has_stalled
                || leader
                    .best_by(&self.objective(), done)
                    .is_some_and(|then| score < (1.0 - lag) * then))
    }

    fn after_training(&mut self, stats: EpochStats, seconds: f64) -> Result<(Phase, Order)> {
        let (epoch, is_cut) = (self.summary.epoch, stats.steps < self.size.steps);
        check_loss(&[], &[stats], epoch)?;
        (self.summary.workers, self.summary.train_seconds) = (vec![stats], seconds);
        // An epoch that was cut short still tells what a whole one takes.
        let whole = seconds * self.size.steps as f64 / stats.steps.max(1) as f64;
        let earlier = if epoch == 1 { 0.0 } else { self.trial.costs.epoch * f64::from(epoch - 1) };
        self.trial.costs.epoch = (earlier + whole) / f64::from(epoch);
        let is_last = epoch == self.settings.train.epochs;
        Ok(match self.goal {
            Goal::Refit(_) if is_cut && epoch > 1 => {
                self.trial.outcome = Outcome::OutOfTime;
                (Phase::Flushing, Order::PushHeldRows)
            }
            _ if is_cut => self.end(Outcome::OutOfTime),
            Goal::Refit(_) => {
                self.view.show(&Event::Epoch(Box::new(self.summary.clone())))?;
                self.trial.kept_epoch = epoch;
                if is_last { (Phase::Flushing, Order::PushHeldRows) } else { self.go_on() }
            }
            Goal::Beat(_) if is_last || self.settings.evaluates_after(epoch) => {
                (Phase::Evaluating, Order::Evaluate)
            }
            Goal::Beat(_) => {
                self.trial.epochs.push(run_folder::epoch_json(&self.summary));
                self.go_on()
            }
        })
    }

    fn after_evaluation(&mut self) -> (Phase, Order) {
        let line = run_folder::epoch_json(&self.summary);
        let score = line[self.objective()].as_f64();
        self.trial.epochs.push(line);
        if score <= self.trial.score {
            self.evaluations_since_best += 1;
            return self.go_on();
        }
        (self.trial.score, self.trial.kept_epoch) = (score, self.summary.epoch);
        (self.trial.figures, self.evaluations_since_best) = (self.summary.metrics.clone(), 0);
        match self.goal {
            Goal::Beat(Some(leader)) if score <= leader.score => self.go_on(),
            _ => (Phase::Flushing, Order::PushHeldRows),
        }
    }
}

impl SchedulerLink for Runner<'_> {
    fn answer(&mut self, report: Report) -> Result<Order> {
        let seconds = self.budget.now() - self.phase.1;
        let (phase, order) = match (self.phase.0, report) {
            (Phase::Starting, Report::Ready { samples, steps_per_epoch: steps, .. }) => {
                self.size = EpochStats { steps, samples, ..EpochStats::default() };
                self.trial.costs.start = seconds;
                (Phase::Loading, Order::Load { checkpoint: None })
            }
            (Phase::Loading, _) => {
                self.trial.costs.start += seconds;
                self.go_on()
            }
            (Phase::Training, Report::Trained(stats)) => self.after_training(stats, seconds)?,
            (Phase::Evaluating, Report::Evaluated(counts)) => {
                self.summary.metrics = (families::of(self.settings).metrics().compute)(&counts);
                (self.summary.eval_seconds, self.trial.costs.evaluation) = (seconds, seconds);
                self.after_evaluation()
            }
            (Phase::Evaluating, _) => {
                self.trial.costs.evaluation = self.trial.costs.evaluation.max(seconds);
                self.end(Outcome::OutOfTime)
            }
            (Phase::Flushing, _) => {
                (Phase::Saving, Order::WriteModel { epoch: self.trial.kept_epoch })
            }
            (Phase::Saving, _) => {
                self.trial.costs.save = seconds;
                if let Goal::Refit(_) = self.goal {
                    self.end(self.trial.outcome)
                } else {
                    self.go_on()
                }
            }
            _ => return Err(Failure::run("the worker is in another phase than its trial")),
        };
        (self.phase, self.gate) = ((phase, self.budget.now()), Gate::for_order(&order));
        Ok(order)
    }

    /// It never has a checkpoint saved.
    fn persist(&mut self, _: Draft) {}

    fn claim(&mut self, steps: u64, &EpochStats { samples, .. }: &EpochStats) -> Result<u64> {
        let (granted, now) = (self.gate.claim(steps), self.budget.now());
        if let Phase::Training = self.phase.0 {
            if self.summary.epoch == 1 {
                self.trial.costs.epoch = now - self.phase.1;
            }
            if now >= self.progress_due {
                self.progress_due = now + PROGRESS_SECONDS;
                self.view.show(&Event::Progress {
                    epoch: self.summary.epoch,
                    samples,
                    of: self.size.samples,
                })?;
            }
        }
        if self.is_out_of_time(0.0) {
            self.gate.pause_at(0);
        }
        Ok(granted.unwrap_or(steps))
    }
}
