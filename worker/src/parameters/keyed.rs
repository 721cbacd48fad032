//! Rows under open keys that live in the worker, as they do in local mode. They come and go by the
//! same rules as on a server.

use sparsemill_core::{Failure, Result};
use sparsemill_kernels::{Rows, Rule, Team};
use sparsemill_store::checkpoint::{Draft, SavedRows};
use sparsemill_store::{
    BitSet, KeyIndex, KeyedRows, OptimizerStep, RowIndex, Sightings, TableSpec,
};

use super::RowSlab;
use super::first_rows::initialize;
use super::placed::{PlacedTable, Step};
use super::transfer::for_each_row;
use crate::remote::PushPull;

const PREFETCH_KEYS_AHEAD: usize = 16;
const ONE_GROUP: [usize; 2] = [0, 1];

pub struct Keyed<S> {
    spec: TableSpec,
    index: RowIndex,
    slab: S,
    sightings: Option<Sightings>,
    /// The slots that the current step has been given for keys with no row. Under `tables.min_count`,
    /// those that have not earned one are freed after the step.
    new_slots: Vec<u32>,
    is_new: BitSet,
    /// By slot, the current step's sightings of those.
    times_seen: Vec<u32>,
    floats: Vec<f32>,
}

impl<S: RowSlab> Keyed<S> {
    /// It has room for `rows`, and grows beyond that.
    pub fn new(spec: TableSpec, rows: usize, place: &S::Place) -> Result<Self> {
        // A log's count of keys says little of how many will have rows at once.
        let rows = if spec.is_transient() { 1 } else { rows };
        let (slab, mut index) = (
            S::zeros(place, spec.width, spec.stride(), rows)?,
            RowIndex::new(spec.lifetime, true)?,
        );
        index.reserve(rows)?;
        let (sightings, (new_slots, is_new, times_seen, floats)) =
            (Sightings::of(&spec)?, Default::default());
        Ok(Self { spec, index, slab, sightings, new_slots, is_new, times_seen, floats })
    }

    pub fn slots_by_key(&self) -> &KeyIndex {
        self.index.slots_by_key()
    }

    /// Sets the slots of each list of keys that `step` updates. The threads look up a list each, so no
    /// keys are merged.
    pub fn find_or_create<K: Copy + Into<u64> + Sync>(
        &mut self,
        lists: Vec<(&[K], &mut Vec<u32>)>,
        step: u64,
        team: &mut Team,
    ) -> Result<()> {
        let mut lists =
            Vec::from_iter(lists.into_iter().map(|(keys, slots)| (keys, slots, Vec::new())));
        let (per_thread, index) = (lists.len().div_ceil(team.threads()), &self.index);
        let mut parts = Vec::from_iter(lists.chunks_mut(per_thread));
        parts.resize_with(team.threads(), Default::default);
        team.each(&mut parts, |_, lists| {
            for (keys, slots, missing) in lists.iter_mut() {
                slots.clear();
                index.slots_by_key().find_all(keys, slots);
                index.note_changes(slots);
                *missing = absent(slots);
            }
        });
        self.new_slots.clear();
        lists
            .iter_mut()
            .try_for_each(|(keys, slots, missing)| self.give_slots_at(keys, slots, missing))?;
        if !self.new_slots.is_empty() {
            let Self { spec, index, slab, new_slots, floats, .. } = self;
            slab.set_with((new_slots, spec.stride()), floats, |rows| {
                initialize(spec, rows, |at| index.key(new_slots[at]), team)
            })?;
        }
        lists.iter().for_each(|(_, slots, _)| self.index.put_off_expiry(slots, step));
        if self.sightings.is_some() {
            self.times_seen.resize(self.index.slots(), 0);
            self.new_slots.iter().for_each(|&slot| self.is_new.insert(slot));
        }
        Ok(())
    }

    /// Adds the slots that it gives out to `new_slots`.
    fn give_slots(&mut self, keys: &[impl Copy + Into<u64>], slots: &mut [u32]) -> Result<()> {
        self.give_slots_at(keys, slots, &absent(slots))
    }

    /// The same, given the places of the keys that are `missing`.
    fn give_slots_at(
        &mut self,
        keys: &[impl Copy + Into<u64>],
        slots: &mut [u32],
        missing: &[usize],
    ) -> Result<()> {
        self.slab.reserve(self.index.reserve(missing.len())?)?;
        for (number, &at) in missing.iter().enumerate() {
            if let Some(&ahead) = missing.get(number + PREFETCH_KEYS_AHEAD) {
                self.index.slots_by_key().prefetch(keys[ahead].into());
            }
            // Another list may have had the same key.
            slots[at] = self.index.slots_by_key().find(keys[at].into()).unwrap_or_else(|| {
                let slot = self.index.insert(keys[at].into());
                self.new_slots.push(slot);
                slot
            });
        }
        Ok(())
    }

    /// Before the first step, takes in whole rows for keys that have none.
    pub fn append(&mut self, keys: &[u64], rows: &[f32]) -> Result<()> {
        self.new_slots.clear();
        self.give_slots(keys, &mut vec![KeyIndex::ABSENT; keys.len()])?;
        if self.new_slots.len() < keys.len() {
            let mut pairs = keys.iter().zip(self.new_slots.iter().map(Some).chain([None]));
            let repeat =
                pairs.find(|(key, slot)| slot.is_none_or(|&it| self.index.key(it) != **key));
            let (table, key) = (&self.spec.name, repeat.map_or(0, |(&key, _)| key));
            return Err(Failure::input(format!("the {table} table has the key {key} twice")));
        }
        self.index.put_off_expiry(&self.new_slots, 0);
        self.slab.set(&self.new_slots, rows)
    }

    pub fn on_host(&mut self) -> Option<KeyedRows<'_>> {
        let rows = Rows::new(self.slab.on_host()?, self.spec.width, self.spec.stride());
        Some(KeyedRows { index: self.index.slots_by_key(), rows })
    }

    /// The weights of `keys`, with zeros for those that have no row.
    pub fn look_up(&mut self, keys: &[u64]) -> Result<Vec<f32>> {
        let (mut slots, width) = (Vec::new(), self.spec.width);
        self.slots_by_key().find_all(keys, &mut slots);
        let is_known = |slot: &u32| *slot != KeyIndex::ABSENT;
        self.floats.clear();
        let known = Vec::from_iter(slots.iter().copied().filter(is_known));
        self.slab.read(&known, 0..width, &mut self.floats)?;
        let mut weights = vec![0.0; keys.len() * width];
        let places = weights.chunks_mut(width).zip(&slots).filter(|(_, slot)| is_known(slot));
        places.zip(self.floats.chunks(width)).for_each(|((to, _), from)| to.copy_from_slice(from));
        Ok(weights)
    }

    /// `step` is the latest that has been taken.
    pub fn save(&mut self, draft: &mut Draft, step: u64) -> Result<()> {
        let Self { spec, index, slab, floats, .. } = self;
        let is_whole = draft.takes_whole(spec, index.count(), index.changed().count());
        let mut writer = draft.table(spec, ONE_GROUP, is_whole);
        for_each_row(slab, spec, index.slots_to_save(is_whole), floats, |slot, row| {
            writer.write(index.key(slot), row, index.last_update(slot, step))
        })?;
        writer.finish()?;
        draft.note_step(spec, step);
        index.note_saved();
        self.sightings.iter().try_for_each(|sightings| sightings.save(draft, ONE_GROUP))
    }

    /// Replaces its rows with a checkpoint's.
    pub fn restore(&mut self, saved: &SavedRows) -> Result<()> {
        let (spec, mut slots) = (self.spec.clone(), Vec::new());
        (self.index, self.sightings) = (RowIndex::new(spec.lifetime, true)?, Sightings::of(&spec)?);
        saved.replay(&spec, ONE_GROUP, |records| {
            let keys = Vec::from_iter(records.iter().map(|record| record.key));
            slots.clear();
            self.slots_by_key().find_all(&keys, &mut slots);
            let are_new = Vec::from_iter(slots.iter().map(|&slot| slot == KeyIndex::ABSENT));
            self.new_slots.clear();
            self.give_slots(&keys, &mut slots)?;
            self.floats.clear();
            self.slab.read(&slots, 0..spec.stride(), &mut self.floats)?;
            let rows = self.floats.chunks_mut(spec.stride()).zip(are_new).zip(&slots);
            for (record, ((row, is_new), &slot)) in records.iter().zip(rows) {
                record.restore(row, &spec, is_new);
                self.index.note_loaded(slot, record.last_update, false);
            }
            self.slab.set(&slots, &self.floats)
        })?;
        self.sightings.iter_mut().try_for_each(|sightings| sightings.restore(saved, ONE_GROUP))
    }
}

/// Where the keys are that have no slot.
fn absent(slots: &[u32]) -> Vec<usize> {
    (0..slots.len()).filter(|&at| slots[at] == KeyIndex::ABSENT).collect()
}

impl<S: RowSlab> PlacedTable<S> for Keyed<S> {
    fn keyed(&mut self) -> Option<&mut Self> {
        Some(self)
    }

    fn sight(&mut self, slots: &[u32], times: &[u32]) {
        for (&slot, times) in
            slots.iter().zip(times).filter(|(slot, _)| self.is_new.contains(**slot))
        {
            self.times_seen[slot as usize] += times;
        }
    }

    fn rows(&self) -> S::Source<'_> {
        self.slab.source()
    }

    fn update_target(&mut self, optimizer_step: OptimizerStep) -> (S::Target<'_>, Rule) {
        (self.slab.target(), self.spec.rule(optimizer_step))
    }

    fn finish_step(&mut self, step: &Step, _: &mut PushPull) -> Result<()> {
        if let Some(sightings) = &mut self.sightings {
            for slot in self.new_slots.drain(..) {
                self.is_new.remove(slot);
                let times = std::mem::take(&mut self.times_seen[slot as usize]);
                if !sightings.add(self.index.key(slot), times)? {
                    self.index.remove(slot);
                }
            }
        }
        self.index.expired(step.number).into_iter().flatten().for_each(|it| self.index.remove(it));
        Ok(())
    }
}
