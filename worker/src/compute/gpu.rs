//! A step on a GPU. It is queued, and runs while the host plans the next.

use std::ops::Range;
use std::rc::Rc;

use sparsemill_core::Failure;
use sparsemill_core::job::Evaluation;
use sparsemill_core::profile::{Phase, Profiler};
use sparsemill_core::shape::{ITEMS, USERS};
use sparsemill_cuda::{DeviceRows, Gpu, Network, Outcome, SlotBatch};
use sparsemill_kernels::Team;
use sparsemill_model::folder::ReadRows;
use sparsemill_model::{DENSE, Scorer, Slice, TABLES, dense_rows};

use super::{Compute, diverged, evaluation_chunks};
use crate::pace::Beat;
use crate::parameters::{NOT_PLACED, ParameterStore};

/// Asking waits for the GPU. No weight changes after a divergence, so it can go unnoticed for a while.
const STEPS_PER_OUTCOME: u64 = 64;

pub struct GpuCompute {
    pub network: Network,
    batch: SlotBatch,
    loss_sum: f64,
}

impl GpuCompute {
    pub fn new(network: Network) -> Self {
        Self { network, batch: SlotBatch::default(), loss_sum: 0.0 }
    }

    /// Waits for the steps so far, and takes in their loss.
    pub fn catch_up(&mut self, epoch: u32) -> Result<(), Failure> {
        let Outcome { loss_sum, diverged_at } = self.network.take_outcome()?;
        self.loss_sum += loss_sum;
        diverged_at.map_or(Ok(()), |number| {
            let limit = Outcome::MAX_GRADIENT;
            Err(diverged(&format!("the loss or a gradient is NaN or above {limit}"), number, epoch))
        })
    }

    fn copy_unless_resident(
        &self,
        store: &mut ParameterStore<TABLES, DeviceRows>,
        table: usize,
        ids: Range<u32>,
    ) -> Result<Option<DeviceRows>, Failure> {
        if store.placements()[table].resident_keys().is_some() {
            return Ok(None);
        }
        let width = self.network.widths()[table];
        DeviceRows::of_weights(&self.network.gpu, width, &store.read(table, ids)?).map(Some)
    }
}

impl Compute for GpuCompute {
    type Slab = DeviceRows;

    fn place(&self) -> &Rc<Gpu> {
        &self.network.gpu
    }

    fn train(
        &mut self,
        beat: &Beat,
        slices: &[Slice],
        store: &mut ParameterStore<TABLES, DeviceRows>,
        _: &mut Team,
        profiler: &mut Profiler,
    ) -> Result<(), Failure> {
        let number = beat.step + 1;
        if number.is_multiple_of(STEPS_PER_OUTCOME) {
            self.catch_up(beat.epoch)?;
        }
        self.batch.clear();
        slices.iter().for_each(|slice| slice.append_to(&mut self.batch));
        self.network.sum_gradients(&self.batch, store.rows(), beat.regularizers, number)?;
        let (targets, rules) = store.update_targets(beat.applied);
        self.network.update(targets, rules).map(|()| profiler.lap(Phase::Compute))
    }

    fn begin_range(&mut self, loss_sum: f64) {
        self.loss_sum = loss_sum;
    }

    fn end_range(&mut self, epoch: u32) -> Result<f64, Failure> {
        self.catch_up(epoch).map(|()| self.loss_sum)
    }

    fn evaluate(
        &mut self,
        scorer: &Scorer,
        users: Range<u32>,
        store: &mut ParameterStore<TABLES, DeviceRows>,
        team: &mut Team,
        may_go_on: &mut dyn FnMut() -> Result<bool, Failure>,
    ) -> Result<Option<Evaluation>, Failure> {
        let (shape, mut evaluation) = (&scorer.settings.model.shape, scorer.empty());
        let items = self.copy_unless_resident(store, ITEMS, 0..scorer.data.items())?;
        let dense = self.copy_unless_resident(store, DENSE, 0..dense_rows(shape))?;
        for chunk in evaluation_chunks(users, scorer) {
            if !may_go_on()? {
                return Ok(None);
            }
            let users = self.copy_unless_resident(store, USERS, chunk.clone())?;
            let first_user = store.placements()[USERS]
                .resident_keys()
                .map_or(chunk.start, |keys| keys.start as u32);
            let (copies, held) = ([&users, &items, &dense], store.whole());
            let tables = std::array::from_fn(|at| copies[at].as_ref().or(held[at].as_deref()));
            let [Some(users), Some(items), Some(dense)] = tables else {
                return Err(Failure::run(NOT_PLACED));
            };
            let tables = ([users, items, dense], first_user);
            evaluation.absorb(&scorer.evaluate_on_gpu(team, chunk, &mut self.network, tables)?);
        }
        Ok(Some(evaluation))
    }
}
