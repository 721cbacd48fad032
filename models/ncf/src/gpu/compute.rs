//! Steps on a GPU. Each is queued, and runs while the host plans the next.

use std::ops::Range;
use std::rc::Rc;

use sparsemill_core::metrics::Counts;
use sparsemill_core::profile::Phase;
use sparsemill_core::traffic::Traffic;
use sparsemill_core::{Failure, Result};
use sparsemill_cuda::{DeviceRows, Gpu};
use sparsemill_ranking::Evaluation;
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::{
    ActiveRange, Assignment, Compute, MayGoOn, NOT_PLACED, ParameterStore, Resident, Resources,
    Slice, TrainStep,
};

use super::batch::SlotBatch;
use super::network::{Network, Outcome};
use super::ranking;
use super::replay::{PlannedSteps, Replay};
use crate::batch::Batch;
use crate::job::Job;
use crate::regularizers::Regularizers;
use crate::sample::Sampler;
use crate::shape::{DENSE, ITEMS, USERS, per_table};

pub struct GpuCompute<'a> {
    job: &'a Job,
    network: Network,
    batch: SlotBatch,
}

impl<'a> GpuCompute<'a> {
    pub fn new(job: &'a Job, network: Network) -> Self {
        Self { job, network, batch: SlotBatch::default() }
    }

    /// Takes steps that the GPU samples too, for which it must hold every table. The host only
    /// writes the steps' plans ahead.
    pub fn replay_steps(
        &mut self,
        replay: &mut Replay,
        range: &mut ActiveRange,
        sampler: &Sampler,
        Resources { store, profiler, .. }: &mut Resources<DeviceRows>,
    ) -> Result<()> {
        let (Job { settings, model, tables: specs, .. }, epoch) = (self.job, range.steps.epoch);
        let epoch_samples = sampler.samples();
        while range.claim(replay.steps_at_once())? {
            let [Some(users), Some(items), Some(dense)] = per_table(store.whole()) else {
                return Err(Failure::run(NOT_PLACED));
            };
            let first = range.steps.from.steps;
            let end = range.steps.until.min(first + replay.steps_at_once());
            let planned = PlannedSteps {
                steps: first..end,
                draws: sampler.draws_of(epoch),
                regularizers: Regularizers::of(settings, model, epoch),
                rules: &|steps| {
                    let applied = range.step(steps).applied;
                    specs.each_ref().map(|table| table.spec.rule(applied))
                },
            };
            replay.queue(&mut self.network, [users, items, dense], &planned)?;
            let done = &mut range.steps.from;
            (done.steps, done.samples) =
                (end, epoch_samples.min(end * settings.global_batch_size()));
            done.loss_sum += self.take_loss(epoch)?;
            profiler.lap(Phase::Compute);
        }
        Ok(())
    }

    /// Waits for the steps so far.
    fn take_loss(&mut self, epoch: u32) -> Result<f64> {
        let Outcome { loss_sum, diverged_at } = self.network.take_outcome()?;
        diverged_at.map_or(Ok(loss_sum), |number| {
            let symptom =
                format!("the loss or a gradient is NaN or above {}", Outcome::MAX_GRADIENT);
            Err(TrainStep::diverged(&symptom, number, epoch))
        })
    }
}

impl Compute for GpuCompute<'_> {
    type Batch = Batch;
    type Slab = DeviceRows;

    fn place(&self) -> &Rc<Gpu> {
        &self.network.gpu
    }

    fn train(
        &mut self,
        &TrainStep { epoch, number, applied, .. }: &TrainStep,
        slices: &[Slice<Batch>],
        resident: &Resident,
        Resources { store, profiler, .. }: &mut Resources<DeviceRows>,
    ) -> Result<f64> {
        let loss = if number.is_multiple_of(Gpu::STEPS_PER_OUTCOME) {
            self.take_loss(epoch)?
        } else {
            0.0
        };
        // A GPU takes all threads' slices as one batch.
        self.batch.clear();
        for Slice { batch, keys } in slices {
            let slots = [&keys[USERS], &keys[ITEMS]]
                .map(|keys| keys.places.iter().map(|&place| keys.slots[place as usize]));
            self.batch.extend(batch, slots);
            if self.batch.dense_slots.is_empty() {
                self.batch.dense_slots.extend(&keys[DENSE].slots);
            }
        }
        let regularizers = Regularizers::of(&self.job.settings, &self.job.model, epoch);
        self.network.sum_gradients(
            &self.batch,
            per_table(store.rows(resident)),
            regularizers,
            number,
        )?;
        let targets = per_table(store.update_targets(resident, applied));
        let rules = targets.each_ref().map(|(_, rule)| *rule);
        self.network.update(targets.map(|(target, _)| target), rules)?;
        profiler.lap(Phase::Compute);
        Ok(loss)
    }

    fn finish(&mut self, epoch: u32) -> Result<(f64, Traffic)> {
        Ok((self.take_loss(epoch)?, Traffic::default()))
    }

    fn evaluate(
        &mut self,
        Assignment { rank, .. }: Assignment,
        Resources { store, team, .. }: &mut Resources<DeviceRows>,
        may_go_on: MayGoOn,
    ) -> Result<Option<Counts>> {
        let Self { job, network, .. } = self;
        let [items, dense] = [ITEMS, DENSE].map(|table| {
            copy_unless_resident(&network.gpu, store, table, 0..job.tables[table].rows as u32)
        });
        let (items, dense) = (items?, dense?);
        let (shape, users) = (&job.model.shape, job.users_of(rank));
        let job = (&job.settings, &job.data);
        Evaluation::in_chunks(job, users, shape.row_width(), may_go_on, |split, chunk| {
            let users = copy_unless_resident(&network.gpu, store, USERS, chunk.clone())?;
            let resident_users = store.placements()[USERS].resident_keys();
            let first_user = resident_users.map_or(chunk.start, |keys| keys.start as u32);
            let (copies, held) = ([&users, &items, &dense], store.whole());
            let tables = std::array::from_fn(|at| copies[at].as_ref().or(held[at].as_deref()));
            let [Some(users), Some(items), Some(dense)] = tables else {
                return Err(Failure::run(NOT_PLACED));
            };
            ranking::evaluate(
                split,
                team,
                chunk,
                (network, shape),
                ([users, items, dense], first_user),
            )
        })
    }
}

fn copy_unless_resident(
    gpu: &Rc<Gpu>,
    store: &mut ParameterStore<DeviceRows>,
    table: usize,
    keys: Range<u32>,
) -> Result<Option<DeviceRows>> {
    if store.placements()[table].resident_keys().is_some() {
        return Ok(None);
    }
    DeviceRows::of_weights(gpu, store.width(table), &store.read(table, keys)?).map(Some)
}
