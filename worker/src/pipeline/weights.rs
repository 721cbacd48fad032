//! A stage's rows of the dense table. The only process of a stage holds them during a step range. Several
//! agree through the servers, as the workers of `ps` mode do.

use std::ops::Range;

use sparsemill_core::Failure;
use sparsemill_core::settings::Consistency;
use sparsemill_core::shape::DENSE_ROW_WIDTH;
use sparsemill_kernels::{Gradients, Team, Updater};
use sparsemill_model::{DENSE, TABLES, table_specs};
use sparsemill_proto::wire::StageStep;
use sparsemill_proto::{Access, Member};
use sparsemill_store::OptimizerStep;

use super::StageAssignment;
use crate::parameters::{ParameterStore, Partners, Placement, WriteBack};
use crate::remote::{Contact, ServerClient};

pub struct Weights {
    pub store: ParameterStore<TABLES>,
    keys: Range<u64>,
    /// Those of the current step.
    slots: Vec<u32>,
    updater: Updater,
    is_synchronous: bool,
}

impl Weights {
    pub fn connect(
        assignment: StageAssignment,
        (member, access): (&Member, &Access),
    ) -> Result<Self, Failure> {
        let StageAssignment { settings, cluster, stage, level, .. } = assignment;
        let rows = settings.model.shape.dense_rows_of(&stage.layers);
        let (keys, specs) = (rows.start as u64..rows.end as u64, table_specs(settings));
        // To the servers, the stages' processes are the ranks after the workers'.
        let earlier =
            cluster.whole().stages.partition_point(|&number| number < stage.number) as u32;
        let contact = Contact {
            rank: cluster.workers + earlier + member.node.rank,
            ..Contact::of_servers(member, cluster, access)
        };
        let is_synchronous = cluster.consistency == Consistency::Bsp;
        let consistency = if is_synchronous { Consistency::Bsp } else { Consistency::Asp };
        let remote = Some(ServerClient::connect(contact, &specs, cluster.sharding, consistency)?);
        let own =
            if stage.processes == 1 { Placement::Held(keys.clone()) } else { Placement::Pulled };
        let (placements, partners) =
            ([Placement::Pulled, Placement::Pulled, own], Partners { remote, group: None });
        let store =
            ParameterStore::new(specs, placements, partners, &(), level, &mut Team::new(1)?)?;
        Ok(Self { store, keys, slots: Vec::new(), updater: Updater::new(level), is_synchronous })
    }

    /// Its part of the dense vector.
    pub fn floats(&self) -> Range<usize> {
        self.keys.start as usize * DENSE_ROW_WIDTH..self.keys.end as usize * DENSE_ROW_WIDTH
    }

    pub fn begin_range(&mut self, first_step: u64) -> Result<(), Failure> {
        self.store.fetch_held(DENSE)?;
        self.store.start_after(first_step.saturating_sub(1))?;
        (0..self.store.steps_ahead()).for_each(|_| self.announce());
        self.store.begin_range()
    }

    fn announce(&mut self) {
        self.store
            .announce(|table, keys| keys.extend(self.keys.clone().filter(|_| table == DENSE)));
    }

    /// Begins a step, and sets its part of `dense`.
    pub fn read(&mut self, dense: &mut [f32]) -> Result<(), Failure> {
        self.announce();
        self.store.acquire()?;
        self.slots = match self.store.held_from()[DENSE] {
            Some(_) => (0..(self.keys.end - self.keys.start) as u32).collect(),
            None => self.store.slots(DENSE).to_vec(),
        };
        let (rows, own) =
            (self.store.rows()[DENSE], dense[self.floats()].chunks_mut(DENSE_ROW_WIDTH));
        own.zip(&self.slots).for_each(|(row, &slot)| row.copy_from_slice(rows.weights(slot)));
        Ok(())
    }

    /// Ends the step, whose `gradients` are the sums over `samples`.
    pub fn update(
        &mut self,
        gradients: &[f32],
        step: StageStep,
        samples: u64,
    ) -> Result<(), Failure> {
        let optimizer_step = |samples| OptimizerStep { step: step.number, lr: step.lr, samples };
        // The servers add up a synchronous step's samples, and have them from the first stage.
        let [applied, sent] =
            if self.is_synchronous { [step.samples, 0] } else { [samples; 2] }.map(optimizer_step);
        let source = Gradients {
            slots: &self.slots,
            values: bytemuck::cast_slice(&gradients[self.floats()]),
        };
        let (mut targets, rules) = self.store.update_targets(applied);
        self.updater.apply(&mut targets[DENSE], &rules[DENSE], std::iter::once(source));
        self.store.release(sent)
    }

    /// Returns the step range's bytes once the servers have the weights.
    pub fn end_range(&mut self) -> Result<u64, Failure> {
        self.store.end_range()?;
        self.store.write_back(WriteBack::HeldRows).map(|()| self.store.take_traffic().bytes)
    }
}
