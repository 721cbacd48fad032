//! Rows that are pulled for one step, whose gradients go to the servers.
//!
//! With overlap, a step's rows are read before the previous step's gradients are sent. Rows that
//! both steps touch therefore come with their optimizer state, and the worker gives them the very
//! update that the server is going to.

use std::collections::VecDeque;

use sparsemill_core::Result;
use sparsemill_kernels::{Distinct, Gradients, RowsMut, Rule, SimdLevel, Team, Updater};
use sparsemill_proto::wire::push::Kind;
use sparsemill_store::{OptimizerStep, TableSpec};

use super::RowSlab;
use super::placed::{PlacedTable, Planning, Step};
use crate::remote::PushPull;

/// One step's rows. Those shared with the step before have the last slots.
#[derive(Default)]
struct Stage {
    keys: Vec<u64>,
    weights: Vec<f32>,
    /// For each shared row, its slot in the step before.
    earlier_slots: Vec<u32>,
}

pub struct Pulled {
    spec: TableSpec,
    /// The current step's first.
    stages: VecDeque<Stage>,
    spare: Stage,
    /// The current step's summed gradients, by slot, and the rule that the server will apply.
    gradients: Vec<f32>,
    rule: Rule,
    /// By slot, if the table counts sightings.
    times_seen: Vec<u32>,
    earlier_keys: Distinct<u64>,
    shared_slots: Vec<u32>,
    shared_gradients: Vec<f32>,
    updater: Updater,
}

impl Pulled {
    pub fn new(spec: TableSpec, level: SimdLevel) -> Self {
        let (stages, spare, gradients, earlier_keys, shared_slots, shared_gradients) =
            Default::default();
        let updater = Updater::new(level);
        Self {
            spec,
            stages,
            spare,
            gradients,
            rule: Rule::ADD,
            times_seen: Vec::new(),
            earlier_keys,
            shared_slots,
            shared_gradients,
            updater,
        }
    }
}

impl<S: RowSlab> PlacedTable<S> for Pulled {
    fn plan(
        &mut self,
        Planning { step, .. }: Planning,
        push_pull: &mut PushPull,
        _: &mut Team,
    ) -> Result<()> {
        let mut stage = std::mem::take(&mut self.spare);
        let earlier = self.stages.back().map_or(&[][..], |stage| &stage.keys);
        self.earlier_keys.index(earlier, &mut stage.earlier_slots);
        stage.earlier_slots.clear();
        let (fresh, shared) = (&mut push_pull.weights.keys, &mut push_pull.with_state.keys);
        // Shared rows count down from the end, and are put in order below.
        step.slots.extend(step.keys.iter().map(|&key| match self.earlier_keys.find(key) {
            None => {
                fresh.push(key);
                fresh.len() as u32 - 1
            }
            Some(earlier_slot) => {
                shared.push(key);
                stage.earlier_slots.push(earlier_slot);
                (step.keys.len() - shared.len()) as u32
            }
        }));
        shared.reverse();
        stage.earlier_slots.reverse();
        stage.keys.clear();
        stage.keys.extend(fresh.iter().chain(&*shared));
        self.stages.push_back(stage);
        Ok(())
    }

    fn list_coming(&self, keys: &[u64], coming: &mut Vec<u64>) {
        coming.extend(keys);
    }

    fn receive(&mut self, push_pull: &mut PushPull, _: &mut Team) -> Result<()> {
        let Some(stage) = self.stages.back_mut() else { return Ok(()) };
        if self.gradients.is_empty() && !stage.earlier_slots.is_empty() {
            // The step range has ended without the step before this one.
            return Ok(());
        }
        let (width, stride) = (self.spec.width, self.spec.stride());
        std::mem::swap(&mut stage.weights, &mut push_pull.weights.values);
        self.shared_slots.clear();
        self.shared_slots.extend(0..stage.earlier_slots.len() as u32);
        self.shared_gradients.clear();
        for &slot in &stage.earlier_slots {
            self.shared_gradients
                .extend_from_slice(&self.gradients[slot as usize * width..][..width]);
        }
        let pending = Gradients {
            slots: &self.shared_slots,
            values: bytemuck::cast_slice(&self.shared_gradients),
        };
        let shared = &mut push_pull.with_state.values;
        self.updater.apply(
            &mut RowsMut::new(shared, width, stride),
            &self.rule,
            std::iter::once(pending),
        );
        shared.chunks(stride).for_each(|row| stage.weights.extend_from_slice(&row[..width]));
        Ok(())
    }

    fn rows(&self) -> S::Source<'_> {
        S::host_source(&self.stages[0].weights, self.spec.width)
    }

    fn update_target(&mut self, optimizer_step: OptimizerStep) -> (S::Target<'_>, Rule) {
        self.rule = self.spec.rule(optimizer_step);
        self.gradients.clear();
        self.gradients.resize(self.stages[0].weights.len(), 0.0);
        (S::host_target(&mut self.gradients, self.spec.width), Rule::ADD)
    }

    fn sight(&mut self, slots: &[u32], times: &[u32]) {
        self.times_seen.resize(self.stages[0].keys.len(), 0);
        slots.iter().zip(times).for_each(|(&slot, times)| self.times_seen[slot as usize] += times);
    }

    fn finish_step(&mut self, _: &Step, push_pull: &mut PushPull) -> Result<()> {
        self.spare = self.stages.pop_front().unwrap_or_default();
        if !self.times_seen.is_empty() {
            let sightings = push_pull.pushes_mut(Kind::Sight);
            sightings.keys.extend(&self.spare.keys);
            sightings.updates.append(&mut self.times_seen);
        }
        let push = push_pull.pushes_mut(Kind::Gradient);
        std::mem::swap(&mut push.keys, &mut self.spare.keys);
        std::mem::swap(&mut push.values, &mut self.gradients);
        Ok(())
    }

    fn end_range(&mut self) {
        self.stages.clear();
    }
}
