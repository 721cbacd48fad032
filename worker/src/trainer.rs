//! Epochs and steps.

use std::ops::Range;

use sparsemill_core::Failure;
use sparsemill_core::job::{EpochWork, Evaluation, Report};
use sparsemill_core::shape::{ITEMS, USERS};
use sparsemill_datasets::Dataset;
use sparsemill_datasets::sample::{Sampler, interactions_of, share_of};
use sparsemill_kernels::{Dropout, Regularizers, Team};
use sparsemill_model::{DENSE, Lane, Scorer, Slice, Weights, dense_rows, folder};
use sparsemill_store::Tick;

use crate::home::{Computed, Home};
use crate::{Assignment, Peers};

const EVALUATION_CHUNK_USERS: u32 = 1 << 15;

pub struct Trainer<'a, H> {
    assignment: Assignment<'a>,
    home: H,
    team: Team,
    users: Range<u32>,
    sampler: Sampler<'a>,
    /// Those of the worker with the most data. The others send empty steps at the end.
    steps_per_epoch: u64,
    lanes: Vec<Lane>,
    /// The step being computed and the next, each with a slice for every thread.
    current: Vec<Slice>,
    next: Vec<Slice>,
}

impl<'a, H: Home> Trainer<'a, H> {
    pub fn new(assignment: Assignment<'a>, team: Team, home: H) -> Result<Self, Failure> {
        let Assignment { settings, data, level, threads, rank, .. } = assignment;
        let users_of = |rank| users_of(data, rank, settings.workers());
        let groups = (0..settings.workers()).map(|rank| interactions_of(data, &users_of(rank)));
        let most_groups = groups.map(|groups| groups.end - groups.start).max().unwrap_or(0);
        let (shape, negatives) = (&settings.model.shape, settings.data.negatives);
        Ok(Self {
            assignment,
            home,
            team,
            users: users_of(rank),
            sampler: Sampler::new(data, users_of(rank), negatives, settings.train.seed)?,
            steps_per_epoch: most_groups.div_ceil(settings.groups_per_step() as u64),
            lanes: (0..threads).map(|_| Lane::new(level, shape, 1 + negatives as usize)).collect(),
            current: vec![Slice::new(shape); threads],
            next: vec![Slice::new(shape); threads],
        })
    }

    pub fn run(mut self, peers: &mut dyn Peers) -> Result<(), Failure> {
        let Assignment { settings, data, rank, run_folder, .. } = self.assignment;
        let batches = self.sampler.groups().div_ceil(settings.groups_per_step() as u64);
        tracing::info!("training {} users, in {batches} batches an epoch", self.users.len());
        peers.meet(Report::Ready {
            data_fingerprint: data.fingerprint(),
            samples: self.sampler.samples(),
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
        let settings = self.assignment.settings;
        let regularizers = Regularizers {
            dropout: Dropout::new(settings.model.dropout, settings.train.seed, epoch),
            embedding_l2: settings.train.embedding_l2 as f32,
        };
        let (mut work, bytes_before) = (EpochWork::default(), self.home.network_bytes());
        self.sampler.begin_epoch(epoch, &mut self.team);
        self.sample_next(0);
        self.home.request(&mut self.next)?;
        for step in 0..self.steps_per_epoch {
            std::mem::swap(&mut self.current, &mut self.next);
            self.sample_next(step + 1);
            let (rows, slices) = (self.home.acquire()?, &self.current);
            self.team.each(&mut self.lanes, |thread, lane| {
                lane.compute(&slices[thread], rows, regularizers)
            });
            let loss: f64 = self.lanes.iter().map(|lane| lane.loss).sum();
            if !loss.is_finite() {
                return Err(Failure::run(format!(
                    "training diverged: the loss is NaN or infinite at step {} of epoch {epoch}; lower train.lr",
                    step + 1
                )));
            }
            let tick = self.tick(epoch, step);
            let computed = Computed { slices: &self.current, lanes: &self.lanes, tick };
            self.home.release(&mut self.team, computed, &mut self.next)?;
            if tick.step == 1 {
                tracing::info!("the first step is done");
            }
            work.loss_sum += loss;
            work.samples += tick.samples;
            peers.progress(work.samples)?;
        }
        // Once this returns, the last step's updates have been applied.
        self.home.acquire()?;
        Ok(EpochWork { network_bytes: self.home.network_bytes() - bytes_before, ..work })
    }

    /// Past the end of this worker's data, a step is empty.
    fn sample_next(&mut self, step: u64) {
        let (sampler, threads) = (&self.sampler, self.team.threads() as u64);
        let per_step = self.assignment.settings.groups_per_step() as u64;
        let first = (step * per_step).min(sampler.groups());
        let groups = per_step.min(sampler.groups() - first);
        let boundary = |thread: usize| first + groups * thread as u64 / threads;
        self.team.each(&mut self.next, |thread, slice| {
            sampler.fill(boundary(thread)..boundary(thread + 1), &mut slice.batch);
            slice.index();
        });
    }

    fn tick(&self, epoch: u32, step: u64) -> Tick {
        let train = &self.assignment.settings.train;
        let done = u64::from(epoch - 1) * self.steps_per_epoch + step;
        Tick {
            step: done + 1,
            lr: train.lr
                * train.schedule.factor(done, u64::from(train.epochs) * self.steps_per_epoch),
            samples: self.current.iter().map(|slice| slice.batch.samples()).sum(),
        }
    }

    fn evaluate(&mut self) -> Result<Evaluation, Failure> {
        let Assignment { settings, data, level, .. } = self.assignment;
        let scorer = Scorer { settings, data, level };
        let items = self.home.read(ITEMS, 0..data.items())?;
        let dense = self.home.read(DENSE, 0..dense_rows(&settings.model.shape))?;
        let mut evaluation = scorer.empty();
        for first in self.users.clone().step_by(EVALUATION_CHUNK_USERS as usize) {
            let chunk = first..first.saturating_add(EVALUATION_CHUNK_USERS).min(self.users.end);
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

fn users_of(data: &Dataset, rank: u32, workers: u32) -> Range<u32> {
    share_of(data, &(0..data.users()), rank as usize, workers as usize)
}
