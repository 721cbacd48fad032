//! Moving whole tables while no step is under way: into their places, out to a checkpoint, and back
//! to the servers.

use std::ops::Range;

use sparsemill_core::{Failure, Result};
use sparsemill_proto::wire::push::Kind;
use sparsemill_store::checkpoint::Draft;
use sparsemill_store::tensors::ReadRows;
use sparsemill_store::{BitSet, KeyIndex, KeyedRows, TableSpec};

use super::placed::WriteBack;
use super::{CHUNK_FLOATS, NOT_PLACED, ParameterStore, Placement, RowSlab, RowSource};
use crate::remote::{ExchangeKind, ServerClient};

/// Cuts a run of keys or slots, for rows of `stride` floats.
fn chunks(all: Range<u64>, stride: usize) -> impl Iterator<Item = Range<u64>> {
    let len = CHUNK_FLOATS.div_ceil(stride);
    all.clone().step_by(len).map(move |first| first..all.end.min(first + len as u64))
}

fn as_slots(run: Range<u64>) -> Range<u32> {
    run.start as u32..run.end as u32
}

/// Gives `take` these whole rows, which are read a run at a time. `floats` is only room for a run.
pub(super) fn for_each_row(
    slab: &impl RowSlab,
    spec: &TableSpec,
    mut slots: impl Iterator<Item = u32>,
    floats: &mut Vec<f32>,
    mut take: impl FnMut(u32, &[f32]) -> Result<()>,
) -> Result<()> {
    loop {
        let run = Vec::from_iter(slots.by_ref().take(CHUNK_FLOATS.div_ceil(spec.stride())));
        if run.is_empty() {
            return Ok(());
        }
        floats.clear();
        slab.read(&run, 0..spec.stride(), floats)?;
        run.iter()
            .zip(floats.chunks(spec.stride()))
            .try_for_each(|(&slot, row)| take(slot, row))?;
    }
}

impl<S: RowSlab> ReadRows for ParameterStore<S> {
    fn width(&self, table: usize) -> usize {
        self.specs[table].width
    }

    fn gather(&mut self, table: usize, keys: &[u32]) -> Result<Vec<f32>> {
        self.weights(table, keys.iter().map(|&key| key.into()))
    }

    fn look_up(&mut self, table: usize, keys: &[u64]) -> Result<Vec<f32>> {
        match self.keyed(table) {
            Some(keyed) => keyed.look_up(keys),
            None => self.pull(table, keys.iter().copied(), true),
        }
    }

    fn in_memory(&mut self, table: usize) -> Option<KeyedRows<'_>> {
        self.keyed(table)?.on_host()
    }

    fn count_keys(&mut self, table: usize) -> Result<u64> {
        match self.keyed(table) {
            Some(keyed) => Ok(keyed.slots_by_key().count() as u64),
            None => Ok(self.servers()?.list_keys(table, 0, 0)?.rows),
        }
    }

    fn list_keys(&mut self, table: usize, part: u64, parts: u64) -> Result<Vec<u64>> {
        let mut keys = match self.keyed(table) {
            Some(keyed) => keyed.slots_by_key().part(part, parts).collect(),
            None => self.servers()?.list_keys(table, part, parts)?.keys,
        };
        KeyIndex::sort_by_hash(&mut keys);
        Ok(keys)
    }
}

impl<S: RowSlab> ParameterStore<S> {
    /// Before the first step, takes a table's rows from `source`. Every worker calls it. If the
    /// table is on the servers, this one sends them the keys `share`.
    pub fn load(&mut self, table: usize, share: Range<u64>, source: RowSource) -> Result<()> {
        if let Some(loaded) = self.tables[table].load(source) {
            return loaded;
        }
        let (remote, stride) =
            (self.remote.as_mut().ok_or(Failure::run(NOT_PLACED))?, self.specs[table].stride());
        chunks(share, stride).try_for_each(|keys| {
            let rows = self.push_pull[table].pushes_mut(Kind::Assign);
            rows.keys.extend(keys.clone());
            rows.values.resize(rows.keys.len() * stride, 0.0);
            source(keys.start, &mut rows.values)?;
            remote.exchange(&mut self.push_pull, ExchangeKind::Transfer)
        })
    }

    /// Before the first step, gives an open table some whole rows.
    pub fn assign(&mut self, table: usize, keys: &[u64], rows: &[f32]) -> Result<()> {
        if let Some(keyed) = self.keyed(table) {
            return keyed.append(keys, rows);
        }
        let push = self.push_pull[table].pushes_mut(Kind::Assign);
        push.keys.extend(keys);
        push.values.extend(rows);
        let remote = self.remote.as_mut().ok_or(Failure::run(NOT_PLACED))?;
        remote.exchange(&mut self.push_pull, ExchangeKind::Transfer)
    }

    fn servers(&mut self) -> Result<&mut ServerClient> {
        self.remote.as_mut().ok_or(Failure::run(NOT_PLACED))
    }

    /// If the table is held, takes its rows from the servers.
    pub fn fetch_held(&mut self, table: usize) -> Result<()> {
        let (Placement::Held(held), Some(remote)) = (&self.placements[table], &mut self.remote)
        else {
            return Ok(());
        };
        let (mut fetched, stride) = (Vec::new(), self.specs[table].stride());
        for keys in chunks(held.clone(), stride) {
            self.push_pull[table].with_state.keys.extend(keys);
            remote.exchange(&mut self.push_pull, ExchangeKind::Transfer)?;
            fetched.extend_from_slice(&self.push_pull[table].with_state.values);
        }
        let source = |first: u64, rows: &mut [f32]| {
            rows.iter_mut()
                .zip(&fetched[(first - held.start) as usize * stride..])
                .for_each(|(to, from)| *to = *from);
            Ok(())
        };
        self.tables[table].load(&source).unwrap_or(Ok(()))
    }

    /// Before a range of steps, counts `steps` as done.
    pub fn start_after(&mut self, steps: u64) -> Result<()> {
        self.steps_done = steps;
        let Some(remote) = &mut self.remote else { return Ok(()) };
        remote.exchange(&mut self.push_pull, ExchangeKind::Start { step: steps })
    }

    /// Returns once the servers have these rows or parts of rows.
    pub fn write_back(&mut self, what: WriteBack) -> Result<()> {
        let Some(remote) = &mut self.remote else { return Ok(()) };
        for (table, placed) in self.tables.iter_mut().enumerate() {
            for slots in
                chunks(0..placed.slots_to_write_back(what) as u64, self.specs[table].stride())
            {
                placed.write_back(what, as_slots(slots), &mut self.push_pull[table])?;
                remote.exchange(&mut self.push_pull, ExchangeKind::Transfer)?;
            }
        }
        Ok(())
    }

    /// From now on, the held tables note which of their rows change.
    pub fn track_changes(&mut self) {
        let tracked = self.tables.iter_mut().filter_map(|table| table.changes());
        tracked.for_each(|changes| *changes = Some(BitSet::default()));
    }

    /// Writes the rows that no server has, as they are once `step` is done.
    pub fn save(&mut self, draft: &mut Draft, step: u64) -> Result<()> {
        for (placed, spec) in self.tables.iter_mut().zip(&self.specs) {
            if let Some(keyed) = placed.keyed() {
                keyed.save(draft, step)?;
                continue;
            }
            let changes = placed.changes().and_then(Option::take);
            let Some((keys, slab)) = placed.kept() else { continue };
            let rows = keys.end.saturating_sub(keys.start) as usize;
            let changes = changes.filter(|it| !draft.takes_whole(spec, rows, it.count()));
            let all = 0..if changes.is_none() { rows as u32 } else { 0 };
            let mut writer = draft.table(spec, [0, 1], changes.is_none());
            let slots = all.chain(changes.iter().flat_map(BitSet::iter));
            for_each_row(slab, spec, slots, &mut Vec::new(), |slot, row| {
                writer.write(keys.start + u64::from(slot), row, 0)
            })?;
            writer.finish()?;
        }
        Ok(())
    }

    /// The weights of some rows: this worker's if it holds them all, and else the
    /// servers'.
    pub fn weights(
        &mut self,
        table: usize,
        keys: impl Iterator<Item = u64> + Clone,
    ) -> Result<Vec<f32>> {
        if let Placement::Sharded { .. } = self.placements[table] {
            let slots = Vec::from_iter(keys.map(|key| key as u32));
            return self.read_block(Some((table, &slots))).map(Option::unwrap_or_default);
        }
        let held = self.placements[table].resident_keys();
        let held = held.filter(|held| keys.clone().all(|key| held.contains(&key)));
        let Some((held, slab)) = held.zip(self.tables[table].whole()) else {
            return self.pull(table, keys, false);
        };
        let slots = Vec::from_iter(keys.map(|key| (key - held.start) as u32));
        let width = self.specs[table].width;
        let mut weights = Vec::with_capacity(slots.len() * width);
        for slots in slots.chunks(CHUNK_FLOATS.div_ceil(width)) {
            slab.read(slots, 0..width, &mut weights)?;
        }
        Ok(weights)
    }

    fn pull(
        &mut self,
        table: usize,
        mut keys: impl Iterator<Item = u64>,
        without_creating: bool,
    ) -> Result<Vec<f32>> {
        let (remote, width) =
            (self.remote.as_mut().ok_or(Failure::run(NOT_PLACED))?, self.specs[table].width);
        let mut weights = Vec::with_capacity(keys.size_hint().0 * width);
        loop {
            let push_pull = &mut self.push_pull[table];
            push_pull.weights.keys.extend(keys.by_ref().take(CHUNK_FLOATS.div_ceil(width)));
            if push_pull.weights.keys.is_empty() {
                return Ok(weights);
            }
            push_pull.without_creating = without_creating;
            remote.exchange(&mut self.push_pull, ExchangeKind::Transfer)?;
            weights.extend_from_slice(&self.push_pull[table].weights.values);
        }
    }
}
