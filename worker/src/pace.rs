//! How many steps an epoch has, and what each step's optimizer and dropout go by.

use sparsemill_core::orders::StepRange;
use sparsemill_core::settings::{Consistency, Settings};
use sparsemill_datasets::sample::interactions_of;
use sparsemill_kernels::{Dropout, Regularizers};
use sparsemill_store::OptimizerStep;

use crate::Assignment;
use crate::layout::users_of;

pub struct Pace<'a> {
    settings: &'a Settings,
    rank: usize,
    /// Each worker's groups in an epoch.
    groups: Vec<u64>,
    /// Those of the worker with the most data. The others take empty steps at the end.
    pub steps_per_epoch: u64,
}

/// One step of the job.
#[derive(Clone, Copy)]
pub struct Beat {
    pub epoch: u32,
    /// From 0 in each epoch.
    pub step: u64,
    pub regularizers: Regularizers,
    /// What the servers are told.
    pub sent: OptimizerStep,
    /// With the whole job's samples.
    pub of_job: OptimizerStep,
    /// What rows updated in this worker go by: one of those two, as on the servers.
    pub applied: OptimizerStep,
}

impl<'a> Pace<'a> {
    pub fn new(Assignment { settings, data, rank, .. }: Assignment<'a>) -> Self {
        let interactions = (0..settings.workers())
            .map(|rank| interactions_of(data, &users_of(data, rank, settings.workers())));
        let groups: Vec<u64> = interactions.map(|serials| serials.end - serials.start).collect();
        let most = groups.iter().copied().max().unwrap_or(0);
        let steps_per_epoch = most.div_ceil(settings.groups_per_step() as u64);
        Self { settings, rank: rank as usize, groups, steps_per_epoch }
    }

    pub fn beat(&self, &StepRange { epoch, steps_before, .. }: &StepRange, step: u64) -> Beat {
        let settings = self.settings;
        let (train, per_step) = (&settings.train, settings.groups_per_step() as u64);
        let samples = |groups: &u64| {
            groups.saturating_sub(step * per_step).min(per_step) * settings.group_len() as u64
        };
        let done = u64::from(epoch - 1) * self.steps_per_epoch + step;
        let lr =
            train.lr * train.schedule.factor(done, u64::from(train.epochs) * self.steps_per_epoch);
        let sent = OptimizerStep {
            step: steps_before + step + 1,
            lr,
            samples: samples(&self.groups[self.rank]),
        };
        let of_job = OptimizerStep { samples: self.groups.iter().map(samples).sum(), ..sent };
        let applied = match settings.cluster.as_ref().map(|cluster| cluster.consistency) {
            Some(Consistency::Bsp) => of_job,
            _ => sent,
        };
        Beat { epoch, step, regularizers: regularizers(settings, epoch), sent, of_job, applied }
    }
}

pub fn regularizers(Settings { model, train, .. }: &Settings, epoch: u32) -> Regularizers {
    Regularizers {
        dropout: Dropout::new(model.dropout, train.seed, epoch),
        embedding_l2: train.embedding_l2 as f32,
    }
}
