//! The floats of a cache: each row's copy, and the part of it that the server knows of.

use sparsemill_core::Result;
use sparsemill_kernels::Team;
use sparsemill_proto::wire::push::Kind;
use sparsemill_store::TableSpec;

use super::CacheRules;
use crate::parameters::RowSlab;
use crate::parameters::slab::ShardedSlots;
use crate::remote::PushPull;

#[derive(Default)]
pub struct RowList {
    keys: Vec<u64>,
    slots: Vec<u32>,
}

impl RowList {
    #[inline]
    pub fn push(&mut self, key: u64, slot: u32) {
        self.keys.push(key);
        self.slots.push(slot);
    }

    fn move_to(&mut self, keys: &mut Vec<u64>, slots: &mut Vec<u32>) {
        keys.append(&mut self.keys);
        slots.append(&mut self.slots);
    }
}

/// What one shard wants of the next message.
#[derive(Default)]
pub struct Transfers {
    /// To be fetched: with their state, and without.
    pub whole: RowList,
    pub weights: RowList,
    /// To be sent, with how many updates each stands for, and what it is multiplied by.
    pub changes: RowList,
    pub updates: Vec<u32>,
    pub factors: Vec<f32>,
    pub states: RowList,
    /// Keys, and how often each was seen.
    pub sightings: Vec<(u64, u32)>,
}

pub struct Copies<S> {
    width: usize,
    stride: usize,
    shards: usize,
    /// Weights and optimizer state.
    pub rows: S,
    /// The weights as last fetched or sent. What a row has beyond these is its unsent change.
    synced: S,
    /// The slots that the exchange in flight brings whole rows for, and weights for.
    awaited: [Vec<u32>; 2],
    /// What each change that has yet to be collected is multiplied by.
    factors: Vec<f32>,
}

impl<S: RowSlab> Copies<S> {
    pub fn new(spec: &TableSpec, rules: &CacheRules, place: &S::Place) -> Result<Self> {
        let (width, stride, shards) = (spec.width, spec.stride(), rules.shards);
        let slots = rules.slots();
        let (rows, synced) =
            (S::zeros(place, width, stride, slots)?, S::zeros(place, width, width, slots)?);
        Ok(Self {
            width,
            stride,
            shards,
            rows,
            synced,
            awaited: Default::default(),
            factors: Vec::new(),
        })
    }

    pub fn reserve(&mut self, slots: usize) -> Result<()> {
        self.rows.reserve(slots).and_then(|()| self.synced.reserve(slots))
    }

    /// Empties each shard's lists into `push_pull`. The floats go all at once, so that the rows can be
    /// prefetched, or cross from a GPU in one copy. It must be called before the rows next change.
    pub fn post<'a>(
        &mut self,
        shards: impl Iterator<Item = &'a mut Transfers>,
        keep: f32,
        push_pull: &mut PushPull,
        team: &mut Team,
    ) -> Result<()> {
        let (mut changed, mut state_keys, mut with_state) = (Vec::new(), Vec::new(), Vec::new());
        for shard in shards {
            shard.whole.move_to(&mut push_pull.with_state.keys, &mut self.awaited[0]);
            shard.weights.move_to(&mut push_pull.weights.keys, &mut self.awaited[1]);
            shard.states.move_to(&mut state_keys, &mut with_state);
            let changes = push_pull.pushes_mut(Kind::Add);
            shard.changes.move_to(&mut changes.keys, &mut changed);
            changes.updates.append(&mut shard.updates);
            self.factors.append(&mut shard.factors);
            let sightings = push_pull.pushes_mut(Kind::Sight);
            for (key, times) in shard.sightings.drain(..) {
                sightings.keys.push(key);
                sightings.updates.push(times);
            }
        }
        let changes = &mut push_pull.pushes_mut(Kind::Add).values;
        let slots = ShardedSlots { slots: &changed, shards: self.shards, team };
        self.rows.take_changes(&mut self.synced, slots, changes)?;
        if self.stride == self.width || with_state.is_empty() {
            return Ok(());
        }
        let states = push_pull.pushes_mut(Kind::AssignState);
        states.keys.append(&mut state_keys);
        states.keep = keep;
        let slots = ShardedSlots { slots: &with_state, shards: self.shards, team };
        self.rows.start_read(slots, self.width..self.stride, &mut states.values)
    }

    /// Completes what was posted.
    pub fn collect(&mut self, push_pull: &mut PushPull) -> Result<()> {
        let changes = &mut push_pull.pushes_mut(Kind::Add).values;
        self.synced.collect(changes)?;
        for (change, factor) in changes.rchunks_mut(self.width).zip(self.factors.drain(..).rev()) {
            if factor != 1.0 {
                change.iter_mut().for_each(|float| *float *= factor);
            }
        }
        self.rows.collect(&mut push_pull.pushes_mut(Kind::AssignState).values)
    }

    /// Each list is in the order of the shards.
    pub fn awaited(&self) -> [&[u32]; 2] {
        self.awaited.each_ref().map(Vec::as_slice)
    }

    /// Takes in the rows that came. Updates made while the weights were on their way are kept, on top
    /// of them.
    pub fn receive(&mut self, reply: &PushPull, team: &mut Team) -> Result<()> {
        let Self { rows, synced, awaited: [whole, weights], shards, .. } = self;
        let slots = ShardedSlots { slots: whole, shards: *shards, team };
        rows.admit(synced, slots, &reply.with_state.values)?;
        let slots = ShardedSlots { slots: weights, shards: *shards, team };
        rows.renew(synced, slots, &reply.weights.values)?;
        self.awaited.iter_mut().for_each(Vec::clear);
        Ok(())
    }
}
