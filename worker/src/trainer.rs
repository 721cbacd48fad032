//! Epochs and steps.

use std::ops::Range;

use sparsemill_core::Failure;
use sparsemill_core::job::{EpochWork, Evaluation, Report};
use sparsemill_core::settings::Consistency;
use sparsemill_core::shape::{ITEMS, USERS};
use sparsemill_datasets::sample::{Sampler, interactions_of};
use sparsemill_kernels::{Dropout, Regularizers, Team, Updater};
use sparsemill_model::folder::{self, ReadRows};
use sparsemill_model::{DENSE, Lane, Scorer, TABLES, Weights, dense_rows};
use sparsemill_store::Tick;

use crate::feed::Feed;
use crate::home::Home;
use crate::layout::{Layout, users_of};
use crate::{Assignment, Peers};

const EVALUATION_CHUNK_FLOATS: usize = 1 << 21;

pub struct Trainer<'a> {
    assignment: Assignment<'a>,
    home: Home<TABLES>,
    team: Team,
    feed: Feed<'a>,
    users: Range<u32>,
    /// Each worker's groups in an epoch.
    groups: Vec<u64>,
    /// Those of the worker with the most data. The others take empty steps at the end.
    steps_per_epoch: u64,
    lanes: Vec<Lane>,
    updaters: Vec<Updater>,
}

impl<'a> Trainer<'a> {
    pub fn new(
        assignment: Assignment<'a>,
        layout: &Layout,
        team: Team,
        home: Home<TABLES>,
    ) -> Result<Self, Failure> {
        let Assignment { settings, data, level, .. } = assignment;
        let interactions = (0..settings.workers())
            .map(|rank| interactions_of(data, &users_of(data, rank, settings.workers())));
        let groups: Vec<u64> = interactions.map(|serials| serials.end - serials.start).collect();
        let (shape, negatives) = (&settings.model.shape, settings.data.negatives);
        let sampler = Sampler::new(data, layout.users.clone(), negatives, settings.train.seed)?;
        Ok(Self {
            assignment,
            feed: Feed::new(settings, sampler, &team, &home),
            home,
            team,
            users: layout.users.clone(),
            steps_per_epoch: groups
                .iter()
                .max()
                .map_or(0, |most| most.div_ceil(settings.groups_per_step() as u64)),
            groups,
            lanes: (0..layout.threads)
                .map(|_| Lane::new(level, shape, 1 + negatives as usize))
                .collect(),
            updaters: (0..layout.threads).map(|_| Updater::new(level)).collect(),
        })
    }

    pub fn run(mut self, peers: &mut dyn Peers) -> Result<(), Failure> {
        let Assignment { settings, data, rank, run_folder, .. } = self.assignment;
        let batches = self.feed.sampler.groups().div_ceil(settings.groups_per_step() as u64);
        tracing::info!("training {} users, in {batches} batches an epoch", self.users.len());
        peers.meet(Report::Ready {
            data_fingerprint: data.fingerprint(),
            samples: self.feed.sampler.samples(),
        })?;
        for epoch in 1..=settings.train.epochs {
            let work = self.train_epoch(epoch, peers)?;
            peers.meet(Report::Trained(work))?;
            if settings.evaluates_after(epoch) {
                peers.meet(Report::Evaluated(self.evaluate()?))?;
            }
        }
        if rank == 0 {
            folder::write(run_folder, settings, data, &mut self.home)?;
        }
        peers.meet(Report::Finished)
    }

    fn train_epoch(&mut self, epoch: u32, peers: &mut dyn Peers) -> Result<EpochWork, Failure> {
        let mut work = EpochWork::default();
        self.feed.begin_epoch(epoch, &mut self.team, &mut self.home);
        self.home.begin_epoch()?;
        for step in 0..self.steps_per_epoch {
            self.train_step(epoch, step, &mut work)?;
            peers.progress(work.samples)?;
            if (epoch, step) == (1, 0) {
                tracing::info!("the first step is done");
            }
        }
        work.traffic = self.home.end_epoch(epoch == self.assignment.settings.train.epochs)?;
        Ok(work)
    }

    fn train_step(&mut self, epoch: u32, step: u64, work: &mut EpochWork) -> Result<(), Failure> {
        let settings = self.assignment.settings;
        let regularizers = Regularizers {
            dropout: Dropout::new(settings.model.dropout, settings.train.seed, epoch),
            embedding_l2: settings.train.embedding_l2 as f32,
        };
        let (sent, applied) = self.ticks(epoch, step);
        self.feed.advance(&mut self.team, &mut self.home);
        self.home.acquire()?;
        let (slices, rows) = (self.feed.current(&self.home), self.home.rows());
        self.team.each(&mut self.lanes, |thread, lane| {
            lane.compute(&slices[thread], rows, regularizers)
        });
        let lanes = &self.lanes;
        let loss: f64 = lanes.iter().map(|lane| lane.loss).sum();
        if !loss.is_finite() {
            return Err(Failure::run(format!(
                "training diverged: the loss is NaN or infinite at step {} of epoch {epoch}; lower train.lr",
                step + 1
            )));
        }
        let (targets, rules) = self.home.update_targets(applied);
        self.team.each_sharing(&mut self.updaters, targets, |_, updater, mut shares| {
            for (table, rows) in shares.iter_mut().enumerate() {
                let gradients =
                    lanes.iter().zip(slices).map(|(lane, slice)| lane.gradients(slice, table));
                updater.apply(rows, &rules[table], gradients);
            }
        });
        work.loss_sum += loss;
        work.samples += slices.iter().map(|slice| slice.batch.samples()).sum::<u64>();
        self.home.release(sent)
    }

    /// What the servers are told of a step, and what rows updated in this worker go by. Under
    /// `bsp` those count the whole job's samples, as the servers will.
    fn ticks(&self, epoch: u32, step: u64) -> (Tick, Tick) {
        let Assignment { settings, rank, .. } = self.assignment;
        let (train, per_step) = (&settings.train, settings.groups_per_step() as u64);
        let samples = |groups: &u64| {
            groups.saturating_sub(step * per_step).min(per_step)
                * u64::from(1 + settings.data.negatives)
        };
        let done = u64::from(epoch - 1) * self.steps_per_epoch + step;
        let lr =
            train.lr * train.schedule.factor(done, u64::from(train.epochs) * self.steps_per_epoch);
        let own = Tick { step: done + 1, lr, samples: samples(&self.groups[rank as usize]) };
        match settings.cluster.as_ref().map(|cluster| cluster.consistency) {
            Some(Consistency::Bsp) => {
                (own, Tick { samples: self.groups.iter().map(samples).sum(), ..own })
            }
            _ => (own, own),
        }
    }

    fn evaluate(&mut self) -> Result<Evaluation, Failure> {
        let Assignment { settings, data, level, .. } = self.assignment;
        let (scorer, shape) = (Scorer { settings, data, level }, &settings.model.shape);
        let items = self.home.read(ITEMS, 0..data.items())?;
        let dense = self.home.read(DENSE, 0..dense_rows(shape))?;
        let (mut evaluation, chunk_users) =
            (scorer.empty(), EVALUATION_CHUNK_FLOATS.div_ceil(shape.row_width()));
        for first in self.users.clone().step_by(chunk_users) {
            let chunk = first..first.saturating_add(chunk_users as u32).min(self.users.end);
            let weights = Weights {
                users: &self.home.read(USERS, chunk.clone())?,
                items: &items,
                dense: &dense,
            };
            evaluation.absorb(&scorer.evaluate(&mut self.team, chunk, weights));
        }
        Ok(evaluation)
    }
}

impl ReadRows for Home<TABLES> {
    fn read(&mut self, table: usize, ids: Range<u32>) -> Result<Vec<f32>, Failure> {
        self.weights(table, ids.map(u64::from))
    }
}
