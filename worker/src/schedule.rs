//! How many steps an epoch has, and each step's samples and learning rate.

use std::ops::Range;

use sparsemill_core::division;
use sparsemill_core::orders::StepRange;
use sparsemill_core::settings::{Consistency, Settings};
use sparsemill_core::{Failure, Result};
use sparsemill_store::OptimizerStep;

use crate::model::Assignment;

pub struct StepSchedule<'a> {
    pub settings: &'a Settings,
    rank: usize,
    /// Each worker's groups in an epoch.
    groups: Vec<u64>,
    /// Those of the worker with the most data. The others take empty steps at the end.
    pub steps_per_epoch: u64,
    /// The steps that stand for what other workers have done of the epoch.
    steps_done_before: u64,
}

/// One step of the job.
#[derive(Clone, Copy)]
pub struct TrainStep {
    pub epoch: u32,
    /// From 1 in each epoch.
    pub number: u64,
    /// What the servers are told.
    pub sent: OptimizerStep,
    /// With the whole job's samples.
    pub of_job: OptimizerStep,
    /// What rows updated in this worker go by: one of those two, as on the servers.
    pub applied: OptimizerStep,
}

impl<'a> StepSchedule<'a> {
    pub fn new(Assignment { model, rank, .. }: Assignment<'a>) -> Self {
        let settings = model.settings();
        let groups = Vec::from_iter((0..settings.workers()).map(|rank| model.share(rank).groups));
        let most = groups.iter().copied().max().unwrap_or(0);
        let steps_per_epoch = most.div_ceil(settings.groups_per_step() as u64);
        Self { settings, rank: rank as usize, groups, steps_per_epoch, steps_done_before: 0 }
    }

    /// For what is left of an epoch after `done`, with this worker's positions in its order. `total` is
    /// the epoch's groups, if they are not the model's.
    pub fn divided(
        assignment: Assignment<'a>,
        total: Option<u64>,
        done: &[Vec<u64>],
    ) -> (Self, Vec<Range<u64>>) {
        let whole = Self::new(assignment);
        let (total, workers) = (total.unwrap_or(whole.groups.iter().sum()), whole.groups.len());
        let share = |rank| division::share_of(total, done, (rank, workers));
        let groups = Vec::from_iter((0..workers).map(|rank| division::len_of(&share(rank))));
        let most = groups.iter().copied().max().unwrap_or(0);
        let steps_done_before = whole
            .steps_per_epoch
            .saturating_sub(most.div_ceil(whole.settings.groups_per_step() as u64));
        (Self { groups, steps_done_before, ..whole }, share(whole.rank))
    }

    /// This worker's groups in the step that follows `steps` others, by position in the epoch.
    pub fn positions(&self, steps: u64) -> Range<u64> {
        let after =
            |steps| self.groups[self.rank].min(steps * self.settings.groups_per_step() as u64);
        after(steps)..after(steps + 1)
    }

    /// The step that follows `steps` others of its epoch.
    pub fn step(
        &self,
        &StepRange { epoch, steps_before, .. }: &StepRange,
        steps: u64,
    ) -> TrainStep {
        let settings = self.settings;
        let (train, per_step) = (&settings.train, settings.groups_per_step() as u64);
        let samples = |groups: &u64| {
            groups.saturating_sub(steps * per_step).min(per_step) * settings.group_len() as u64
        };
        let done = u64::from(epoch - 1) * self.steps_per_epoch + self.steps_done_before + steps;
        let lr =
            train.lr * train.schedule.factor(done, u64::from(train.epochs) * self.steps_per_epoch);
        let (number, own_samples) = (steps + 1, samples(&self.groups[self.rank]));
        let sent = OptimizerStep { step: steps_before + number, lr, samples: own_samples };
        let of_job = OptimizerStep { samples: self.groups.iter().map(samples).sum(), ..sent };
        let applied = match settings.cluster.as_ref().map(|cluster| cluster.consistency) {
            Some(Consistency::Bsp) => of_job,
            _ => sent,
        };
        TrainStep { epoch, number, sent, of_job, applied }
    }
}

impl TrainStep {
    /// Passes on a loss that is finite.
    pub fn check_loss(&self, loss: f64) -> Result<f64> {
        let finite = loss.is_finite().then_some(loss);
        finite.ok_or_else(|| Self::diverged("the loss is NaN or infinite", self.number, self.epoch))
    }

    pub fn diverged(symptom: &str, number: u64, epoch: u32) -> Failure {
        Failure::diverged(format_args!("{symptom} at step {number} of epoch {epoch}"))
    }
}
