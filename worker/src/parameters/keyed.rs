//! Rows under open keys that live in the worker, as they do in local mode.

use sparsemill_core::{Failure, Result};
use sparsemill_kernels::Team;
use sparsemill_store::checkpoint::PieceWriter;
use sparsemill_store::{KeyIndex, TableSpec};

use super::first_rows::initialize;
use super::{CHUNK_FLOATS, RowSlab};

pub struct Keyed<S> {
    pub spec: TableSpec,
    pub index: KeyIndex,
    pub slab: S,
    /// The keys that have just got slots, and room for their rows.
    new_keys: Vec<u64>,
    floats: Vec<f32>,
}

impl<S: RowSlab> Keyed<S> {
    /// It has room for `rows`, and grows beyond that.
    pub fn new(spec: TableSpec, rows: usize, place: &S::Place) -> Result<Self> {
        let (slab, mut index) =
            (S::zeros(place, spec.width, spec.stride(), rows)?, KeyIndex::new()?);
        index.reserve(rows)?;
        Ok(Self { spec, index, slab, new_keys: Vec::new(), floats: Vec::new() })
    }

    /// Sets the slots of each list of keys. The threads look up a list each, so no keys are merged.
    pub fn find_or_create<K: Copy + Into<u64> + Sync>(
        &mut self,
        mut lists: Vec<(&[K], &mut Vec<u32>)>,
        team: &mut Team,
    ) -> Result<()> {
        let (per_thread, index) = (lists.len().div_ceil(team.threads()), &self.index);
        let mut parts = Vec::from_iter(lists.chunks_mut(per_thread).map(|lists| (lists, false)));
        parts.resize_with(team.threads(), Default::default);
        team.each(&mut parts, |_, (lists, lacks_rows)| {
            for (keys, slots) in lists.iter_mut() {
                slots.clear();
                index.find_all(keys, slots);
                *lacks_rows |= slots.contains(&KeyIndex::ABSENT);
            }
        });
        if parts.iter().all(|(_, lacks_rows)| !lacks_rows) {
            return Ok(());
        }
        let first = self.index.count();
        self.new_keys.clear();
        lists.into_iter().try_for_each(|(keys, slots)| self.give_slots(keys, slots))?;
        self.floats.clear();
        self.floats.resize(self.new_keys.len() * self.spec.stride(), 0.0);
        initialize(&self.spec, &mut self.floats, |at| self.new_keys[at], team);
        self.slab.write(first, &self.floats)
    }

    fn give_slots(&mut self, keys: &[impl Copy + Into<u64>], slots: &mut [u32]) -> Result<()> {
        self.index.reserve(slots.iter().filter(|&&slot| slot == KeyIndex::ABSENT).count())?;
        for (&key, slot) in keys.iter().zip(slots).filter(|(_, slot)| **slot == KeyIndex::ABSENT) {
            // Another list may have had the same key.
            *slot = self.index.find(key.into()).unwrap_or_else(|| {
                self.index.insert(key.into(), self.index.count() as u32);
                self.new_keys.push(key.into());
                self.index.count() as u32 - 1
            });
        }
        self.slab.reserve(self.index.count())
    }

    /// Takes in whole rows, for keys that have none.
    pub fn append(&mut self, keys: &[u64], rows: &[f32]) -> Result<()> {
        let first = self.index.count();
        self.index.reserve(keys.len())?;
        for (&key, slot) in keys.iter().zip(first as u32..) {
            if self.index.insert(key, slot).is_some() {
                let table = &self.spec.name;
                return Err(Failure::input(format!("the {table} table has the key {key} twice")));
            }
        }
        self.slab.reserve(self.index.count())?;
        self.slab.write(first, rows)
    }

    /// The weights of `keys`, with zeros for those that have no row.
    pub fn look_up(&mut self, keys: &[u64]) -> Result<Vec<f32>> {
        let (mut slots, width) = (Vec::new(), self.spec.width);
        self.index.find_all(keys, &mut slots);
        let is_known = |slot: &u32| *slot != KeyIndex::ABSENT;
        self.floats.clear();
        let known = Vec::from_iter(slots.iter().copied().filter(is_known));
        self.slab.read(&known, 0..width, &mut self.floats)?;
        let mut weights = vec![0.0; keys.len() * width];
        let places = weights.chunks_mut(width).zip(&slots).filter(|(_, slot)| is_known(slot));
        places.zip(self.floats.chunks(width)).for_each(|((to, _), from)| to.copy_from_slice(from));
        Ok(weights)
    }

    pub fn save(&mut self, piece: &mut PieceWriter) -> Result<()> {
        let stride = self.spec.stride();
        self.index.for_each_sorted(|entries| {
            entries.chunks(CHUNK_FLOATS.div_ceil(stride)).try_for_each(|entries| {
                self.floats.clear();
                let slots = Vec::from_iter(entries.iter().map(|&(_, slot)| slot));
                self.slab.read(&slots, 0..stride, &mut self.floats)?;
                let mut rows = entries.iter().zip(self.floats.chunks(stride));
                rows.try_for_each(|(&(key, _), row)| piece.write(key, row))
            })
        })
    }
}
