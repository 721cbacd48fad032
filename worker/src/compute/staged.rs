//! A step of a pipeline's first stage: each slice goes to the next stage as a micro-batch, and the
//! rows are updated once all have come back.

use std::ops::Range;

use sparsemill_core::Failure;
use sparsemill_core::job::{Evaluation, Traffic};
use sparsemill_core::profile::{Phase, Profiler};
use sparsemill_core::shape::{ITEMS, USERS};
use sparsemill_kernels::{Gradients, SimdLevel, Team, Updater};
use sparsemill_model::{Scorer, Slice, TABLES};
use sparsemill_proto::wire::{MicroBatchReturns, StageStep};
use sparsemill_store::Slab;

use super::{Compute, check_loss, cpu};
use crate::pace::Beat;
use crate::parameters::ParameterStore;
use crate::pipeline::{Downstream, Parcel, Ticket};

pub struct StagedCompute {
    next: Downstream,
    /// Of the next micro-batch.
    ticket: Ticket,
    updater: Updater,
    loss_sum: f64,
}

impl StagedCompute {
    pub fn new(next: Downstream, rank: u32, level: SimdLevel) -> Self {
        Self {
            next,
            ticket: Ticket { number: 0, worker: rank },
            updater: Updater::new(level),
            loss_sum: 0.0,
        }
    }

    fn send(&mut self, parcel: Parcel) {
        self.next.send(self.ticket, parcel);
        self.ticket.number += 1;
    }

    /// In the order in which they were sent.
    fn receive(&mut self, count: usize) -> Result<Vec<MicroBatchReturns>, Failure> {
        let mut all: Vec<_> = (0..count).map(|_| self.next.receive()).collect::<Result<_, _>>()?;
        all.sort_by_key(|(ticket, _)| *ticket);
        Ok(all.into_iter().map(|(_, returns)| returns).collect())
    }
}

impl Compute for StagedCompute {
    type Slab = Slab;

    fn place(&self) -> &() {
        &()
    }

    fn train(
        &mut self,
        beat: &Beat,
        slices: &[Slice],
        store: &mut ParameterStore<TABLES>,
        _: &mut Team,
        profiler: &mut Profiler,
    ) -> Result<(), Failure> {
        let (optimizer_step, rows) = (beat.of_job, store.rows());
        let step = Some(StageStep {
            epoch: beat.epoch,
            number: optimizer_step.step,
            lr: optimizer_step.lr,
            samples: optimizer_step.samples,
        });
        slices.iter().for_each(|slice| self.send(Parcel { step, inputs: slice.to_inputs(rows) }));
        profiler.lap(Phase::Compute);
        let returned = self.receive(slices.len())?;
        profiler.lap(Phase::Wait);
        self.loss_sum += check_loss(returned.iter().map(|returns| returns.loss).sum(), beat)?;
        let (mut targets, rules) = store.update_targets(beat.applied);
        for table in [USERS, ITEMS] {
            let sources = slices.iter().zip(&returned).map(|(slice, returns)| Gradients {
                slots: &slice.slots[table],
                values: [&returns.user_rows, &returns.item_rows][table],
            });
            self.updater.apply(&mut targets[table], &rules[table], sources);
        }
        profiler.lap(Phase::Push);
        Ok(())
    }

    fn begin_range(&mut self, loss_sum: f64) {
        self.loss_sum = loss_sum;
    }

    /// Once every worker has had its answer, the servers have the stages' weights.
    fn end_range(&mut self, _: u32) -> Result<f64, Failure> {
        self.send(Parcel::default());
        self.receive(1).map(|_| self.loss_sum)
    }

    fn take_traffic(&mut self) -> Traffic {
        std::mem::take(&mut self.next.traffic)
    }

    fn evaluate(
        &mut self,
        scorer: &Scorer,
        users: Range<u32>,
        store: &mut ParameterStore<TABLES>,
        team: &mut Team,
        may_go_on: &mut dyn FnMut() -> Result<bool, Failure>,
    ) -> Result<Option<Evaluation>, Failure> {
        cpu::evaluate(scorer, users, store, team, may_go_on)
    }
}
