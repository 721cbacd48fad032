//! A step of a pipeline's first stage: each slice goes to the next stage as a micro-batch, and the
//! rows are updated once all have come back.

use sparsemill_core::Result;
use sparsemill_core::profile::Phase;
use sparsemill_core::settings::Settings;
use sparsemill_core::traffic::Traffic;
use sparsemill_kernels::{Gradients, Rows, Updater};
use sparsemill_proto::wire::{MicroBatchGradients, StageStep};
use sparsemill_store::{OptimizerStep, Slab};
use sparsemill_worker::{Assignment, Compute, Resident, Resources, Slice, TrainStep, Worker};

use super::downstream::Downstream;
use super::micro_batch::{MicroBatch, MicroBatchId};
use crate::batch::Batch;
use crate::cpu::Inputs;
use crate::shape::{ITEMS, USERS};

const PREFETCH_ROWS_AHEAD: usize = 8;

pub struct FirstStage {
    next: Downstream,
    /// Of the next micro-batch.
    id: MicroBatchId,
    micro_batches: usize,
    updater: Updater,
}

impl FirstStage {
    /// `None` if the job is not a pipeline.
    pub fn connect(settings: &Settings, worker: &Worker) -> Result<Option<Self>> {
        let (Some(cluster), Some(next), Some(link)) =
            (&settings.cluster, settings.stages().first(), worker.member)
        else {
            return Ok(None);
        };
        let Assignment { rank, level, .. } = worker.assignment;
        let next = Downstream::new(next, &[rank], cluster, link)?;
        Ok(Some(Self {
            next,
            id: MicroBatchId { number: 0, worker: rank },
            micro_batches: cluster.micro_batches as usize,
            updater: Updater::new(level),
        }))
    }

    fn send(&mut self, micro_batch: MicroBatch) {
        self.next.send(self.id, micro_batch);
        self.id.number += 1;
    }

    /// In the order in which they were sent.
    fn receive(&mut self, count: usize) -> Result<Vec<MicroBatchGradients>> {
        let mut all: Vec<_> = (0..count).map(|_| self.next.receive()).collect::<Result<_, _>>()?;
        all.sort_by_key(|(id, _)| *id);
        Ok(all.into_iter().map(|(_, returns)| returns).collect())
    }
}

impl Compute for FirstStage {
    type Batch = Batch;
    type Slab = Slab;

    fn place(&self) -> &() {
        &()
    }

    fn slices(&self, _: usize) -> usize {
        self.micro_batches
    }

    fn train(
        &mut self,
        step: &TrainStep,
        slices: &[Slice<Batch>],
        resident: &Resident,
        Resources { store, profiler, .. }: &mut Resources,
    ) -> Result<f64> {
        let (OptimizerStep { step: number, lr, samples }, rows) =
            (step.of_job, store.rows(resident));
        let sent = Some(StageStep { epoch: step.epoch, number, lr, samples });
        slices.iter().for_each(|slice| {
            self.send(MicroBatch { step: sent, inputs: inputs_of(slice, &rows) })
        });
        profiler.lap(Phase::Compute);
        let returned = self.receive(slices.len())?;
        profiler.lap(Phase::Wait);
        let loss = step.check_loss(returned.iter().map(|returns| returns.loss).sum())?;
        let mut targets = store.update_targets(resident, step.applied);
        for table in [USERS, ITEMS] {
            let sources = slices.iter().zip(&returned).map(|(slice, returns)| Gradients {
                slots: &slice.keys[table].slots,
                values: returns.tensors.get(table).map_or(&[], |values| values),
            });
            let (rows, rule) = &mut targets[table];
            self.updater.apply(rows, rule, sources);
        }
        profiler.lap(Phase::Push);
        Ok(loss)
    }

    /// Once every worker has had its answer, the servers have the stages' weights.
    fn finish(&mut self, _: u32) -> Result<(f64, Traffic)> {
        self.send(MicroBatch::default());
        self.receive(1).map(|_| (0.0, std::mem::take(&mut self.next.traffic)))
    }
}

/// With copies of the slice's rows, and places among those instead of keys.
fn inputs_of(Slice { batch, keys }: &Slice<Batch>, rows: &[Rows]) -> Inputs {
    let gather = |table: usize| {
        let (slots, rows) = (&keys[table].slots, rows[table]);
        let mut floats = Vec::with_capacity(slots.len() * rows.width());
        for (at, &slot) in slots.iter().enumerate() {
            slots.get(at + PREFETCH_ROWS_AHEAD).into_iter().for_each(|&ahead| rows.prefetch(ahead));
            floats.extend_from_slice(rows.weights(slot));
        }
        floats
    };
    let [users, items] = [USERS, ITEMS].map(|table| keys[table].places.clone());
    let batch = Batch { users, items, ..batch.clone() };
    Inputs { batch, rows: [USERS, ITEMS].map(gather), ..Inputs::default() }
}
