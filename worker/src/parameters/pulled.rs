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
use crate::merge::{range_of_shard, slots_by_shard};
use crate::remote::PushPull;

/// With fewer, waking a thread would take longer than its share of the shared rows' update.
const MIN_FLOATS_PER_THREAD: usize = 1 << 14;

/// One step's rows. Those shared with the step before have the last slots, and the keys of each kind are
/// in the order of their shards.
#[derive(Default)]
struct Stage {
    keys: Vec<u64>,
    weights: Vec<f32>,
    /// For each shared row, its slot in the step before.
    earlier_slots: Vec<u32>,
}

/// Divides one shard of a step's keys into those that the step before lacks and those that it shares.
#[derive(Default)]
struct Shard {
    earlier_keys: Distinct<u64>,
    places: Vec<u32>,
    /// The fresh keys, and then the shared ones.
    keys: [Vec<u64>; 2],
    earlier_slots: Vec<u32>,
    /// For each of the step's keys in this shard.
    is_shared: Vec<bool>,
}

impl Shard {
    fn divide(&mut self, keys: &[u64], earlier: &Stage, (shard, shards): (usize, usize)) {
        let (fresh, shared) =
            earlier.keys.split_at(earlier.keys.len() - earlier.earlier_slots.len());
        let [own_fresh, own_shared] =
            [fresh, shared].map(|keys| range_of_shard(keys, shard, shards));
        self.earlier_keys.reset(own_fresh.len() + own_shared.len());
        self.places.clear();
        for keys in [&fresh[own_fresh.clone()], &shared[own_shared.clone()]] {
            self.earlier_keys.place_all(keys.iter().copied(), &mut self.places);
        }
        let earlier_slot = |place: u32| match (place as usize).checked_sub(own_fresh.len()) {
            None => own_fresh.start as u32 + place,
            Some(at) => (fresh.len() + own_shared.start + at) as u32,
        };
        self.keys.iter_mut().for_each(Vec::clear);
        self.earlier_slots.clear();
        self.is_shared.clear();
        for &key in keys {
            let place = self.earlier_keys.find(key);
            self.keys[usize::from(place.is_some())].push(key);
            self.earlier_slots.extend(place.map(earlier_slot));
            self.is_shared.push(place.is_some());
        }
    }
}

/// What one thread needs to update its share of the shared rows.
struct SharedUpdate {
    slots: Vec<u32>,
    gradients: Vec<f32>,
    updater: Updater,
}

pub struct Pulled {
    spec: TableSpec,
    level: SimdLevel,
    /// The current step's first.
    stages: VecDeque<Stage>,
    spare: Stage,
    /// The current step's summed gradients, by slot, and the rule that the server will apply.
    gradients: Vec<f32>,
    rule: Rule,
    /// By slot, if the table counts sightings.
    times_seen: Vec<u32>,
    shards: Vec<Shard>,
    updates: Vec<SharedUpdate>,
}

impl Pulled {
    pub fn new(spec: TableSpec, shards: usize, level: SimdLevel) -> Self {
        let (stages, spare, gradients, times_seen, updates) = Default::default();
        let shards = Vec::from_iter((0..shards).map(|_| Shard::default()));
        Self { spec, level, stages, spare, gradients, rule: Rule::ADD, times_seen, shards, updates }
    }
}

impl<S: RowSlab> PlacedTable<S> for Pulled {
    fn plan(
        &mut self,
        Planning { step: Step { keys, slots, .. }, .. }: Planning,
        push_pull: &mut PushPull,
        team: &mut Team,
    ) -> Result<()> {
        let mut stage = std::mem::take(&mut self.spare);
        stage.keys.clear();
        stage.earlier_slots.clear();
        match self.stages.back() {
            None => {
                stage.keys.extend(&*keys);
                slots.extend(0..keys.len() as u32);
            }
            Some(earlier) => {
                let count = self.shards.len();
                team.each_item(&mut self.shards, |at, shard| {
                    shard.divide(&keys[range_of_shard(keys, at, count)], earlier, (at, count));
                });
                let parts = self.shards.iter().zip(slots_by_shard(slots, keys, count));
                let mut parts = Vec::from_iter(parts.map(|(shard, slots)| {
                    stage.earlier_slots.extend(&shard.earlier_slots);
                    (shard, slots, [0; 2])
                }));
                for kind in 0..2 {
                    for (shard, _, next_slots) in &mut parts {
                        next_slots[kind] = stage.keys.len() as u32;
                        stage.keys.extend(&shard.keys[kind]);
                    }
                }
                team.each_item(&mut parts, |_, &mut (shard, ref mut slots, mut next_slots)| {
                    for (slot, &is_shared) in slots.iter_mut().zip(&shard.is_shared) {
                        *slot = next_slots[usize::from(is_shared)];
                        next_slots[usize::from(is_shared)] += 1;
                    }
                });
            }
        }
        let (fresh, shared) = stage.keys.split_at(keys.len() - stage.earlier_slots.len());
        push_pull.weights.keys.extend(fresh);
        push_pull.with_state.keys.extend(shared);
        self.stages.push_back(stage);
        Ok(())
    }

    fn list_coming(&self, keys: &[u64], coming: &mut Vec<u64>) {
        coming.extend(keys);
    }

    fn receive(&mut self, push_pull: &mut PushPull, team: &mut Team) -> Result<()> {
        let Some(stage) = self.stages.back_mut() else { return Ok(()) };
        if self.gradients.is_empty() && !stage.earlier_slots.is_empty() {
            // The step range has ended without the step before this one.
            return Ok(());
        }
        let (width, stride) = (self.spec.width, self.spec.stride());
        std::mem::swap(&mut stage.weights, &mut push_pull.weights.values);
        let (fresh_floats, shared) = (stage.weights.len(), &mut push_pull.with_state.values);
        stage.weights.resize(stage.keys.len() * width, 0.0);
        let threads = (shared.len() / MIN_FLOATS_PER_THREAD).clamp(1, team.os_threads());
        self.updates.resize_with(self.updates.len().max(threads), || SharedUpdate {
            slots: Vec::new(),
            gradients: Vec::new(),
            updater: Updater::new(self.level),
        });
        let rows = stage.earlier_slots.len().div_ceil(threads).max(1);
        let weights = stage.weights[fresh_floats..].chunks_mut(rows * width);
        let shares =
            stage.earlier_slots.chunks(rows).zip(shared.chunks_mut(rows * stride)).zip(weights);
        let mut parts = Vec::from_iter(self.updates.iter_mut().zip(shares));
        team.each_item(&mut parts, |_, (update, ((earlier_slots, shared), weights))| {
            let SharedUpdate { slots, gradients, updater } = update;
            slots.clear();
            slots.extend(0..earlier_slots.len() as u32);
            gradients.clear();
            for &slot in *earlier_slots {
                gradients.extend_from_slice(&self.gradients[slot as usize * width..][..width]);
            }
            let pending = Gradients { slots, values: bytemuck::cast_slice(gradients) };
            updater.apply(
                &mut RowsMut::new(shared, width, stride),
                &self.rule,
                std::iter::once(pending),
            );
            for (weights, row) in weights.chunks_mut(width).zip(shared.chunks(stride)) {
                weights.copy_from_slice(&row[..width]);
            }
        });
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
