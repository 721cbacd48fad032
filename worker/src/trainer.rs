//! Epochs, evaluation and the barriers between them.

use std::ops::Range;
use std::path::Path;

use sparsemill_core::Failure;
use sparsemill_core::job::{EpochWork, Report};
use sparsemill_datasets::sample::Sampler;
use sparsemill_kernels::Team;
use sparsemill_model::folder::{self, ReadRows};
use sparsemill_model::{DENSE, Scorer, TABLES, initial_dense, table_specs};

use crate::compute::Compute;
use crate::home::{Home, Partners, RowSlab};
use crate::layout::Layout;
use crate::pace::Pace;
use crate::steps::{Position, Steps};
use crate::{Assignment, Peers, replicas};

/// What a step is taken with.
pub struct Rig<C: Compute> {
    pub home: Home<TABLES, C::Slab>,
    pub team: Team,
    pub compute: C,
}

impl<C: Compute> Rig<C> {
    pub fn new(
        Assignment { settings, level, rank, .. }: Assignment,
        layout: &Layout,
        compute: C,
        partners: Partners<C::Slab>,
    ) -> Result<Self, Failure> {
        let (mut team, placements) = (Team::new(layout.threads)?, layout.placements.clone());
        let mut home = Home::new(
            table_specs(settings),
            placements,
            partners,
            compute.place(),
            level,
            &mut team,
        )?;
        home.assign(DENSE, &initial_dense(&settings.model.shape, settings.train.seed), rank == 0)?;
        Ok(Self { home, team, compute })
    }
}

pub struct Trainer<'a, C: Compute, S> {
    assignment: Assignment<'a>,
    users: Range<u32>,
    pace: Pace<'a>,
    sampler: Sampler<'a>,
    steps: S,
    rig: Rig<C>,
}

impl<'a, C: Compute, S: Steps<C>> Trainer<'a, C, S> {
    pub fn new(
        assignment: Assignment<'a>,
        layout: &Layout,
        steps: S,
        rig: Rig<C>,
    ) -> Result<Self, Failure> {
        let (Assignment { settings, data, .. }, users) = (assignment, layout.users.clone());
        let sampler =
            Sampler::new(data, users.clone(), settings.data.negatives, settings.train.seed)?;
        Ok(Self { assignment, users, pace: Pace::new(assignment), sampler, steps, rig })
    }

    pub fn run(mut self, run_folder: &Path, peers: &mut dyn Peers) -> Result<(), Failure> {
        let Assignment { settings, data, level, rank, .. } = self.assignment;
        let batches = self.sampler.groups().div_ceil(settings.groups_per_step() as u64);
        tracing::info!("training {} users, in {batches} batches an epoch", self.users.len());
        let samples = self.sampler.samples();
        let (users, items, interactions) =
            (data.users(), data.items(), data.summary().interactions);
        let size = format!("{users} users, {items} items and {interactions} interactions");
        peers.meet(Report::Ready { data_fingerprint: data.fingerprint(), data: size, samples })?;
        for epoch in 1..=settings.train.epochs {
            let work = self.train_epoch(epoch, peers)?;
            peers.meet(Report::Trained(work))?;
            if settings.evaluates_after(epoch) {
                let (Rig { home, team, compute }, scorer) =
                    (&mut self.rig, Scorer { settings, data, level });
                peers.meet(Report::Evaluated(compute.evaluate(
                    &scorer,
                    self.users.clone(),
                    home,
                    team,
                )?))?;
            }
        }
        replicas::check(&mut self.rig.home)?;
        if rank == 0 {
            folder::write(run_folder, settings, data, &mut self.rig.home)?;
        }
        peers.meet(Report::Finished)
    }

    fn train_epoch(&mut self, epoch: u32, peers: &mut dyn Peers) -> Result<EpochWork, Failure> {
        let mut at = Position { epoch, steps: 0, samples: 0 };
        self.steps.begin_epoch(epoch, &mut self.sampler, &mut self.rig)?;
        while at.steps < self.pace.steps_per_epoch {
            let is_first = (epoch, at.steps) == (1, 0);
            self.steps.advance(&mut at, &self.pace, &self.sampler, &mut self.rig)?;
            peers.progress(at.samples)?;
            if is_first {
                tracing::info!("the first step is done");
            }
        }
        let loss_sum = self.rig.compute.take_loss(epoch)?;
        let traffic = self.rig.home.end_epoch(epoch == self.assignment.settings.train.epochs)?;
        Ok(EpochWork { loss_sum, samples: at.samples, traffic })
    }
}

impl<S: RowSlab> ReadRows for Home<TABLES, S> {
    fn read(&mut self, table: usize, ids: Range<u32>) -> Result<Vec<f32>, Failure> {
        self.weights(table, ids.map(u64::from))
    }
}
