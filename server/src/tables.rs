//! The tables that a server holds, and what pushes and pulls do to them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use dashmap::{DashMap, Entry};
use sparsemill_core::Failure;
use sparsemill_core::job::NodeId;
use sparsemill_core::orders::Piece;
use sparsemill_kernels::{Gradients, Rule, SimdLevel, Updater};
use sparsemill_proto::wire::{Notices, push::Kind};
use sparsemill_store::{KeyIndex, OptimizerStep, Table, TableSpec};
use tonic::Status;

use crate::counts::{MAX_NOTICES, UpdateCounts};
use crate::limits;
use crate::request::{KeyList, Pull, Push, Request, Watch};

const PREFETCH_ROWS_AHEAD: usize = 16;

pub struct Tables {
    level: SimdLevel,
    by_name: DashMap<String, Arc<SharedTable>>,
    /// What the rows may take, and what they do.
    most_bytes: u64,
    bytes: AtomicU64,
    /// Held while a request's new rows are measured and created, so that two cannot take the same room.
    growing: Mutex<()>,
}

impl Tables {
    pub fn new(level: SimdLevel, most_bytes: u64) -> Self {
        let (by_name, bytes, growing) = Default::default();
        Self { level, by_name, most_bytes, bytes, growing }
    }

    pub fn create(&self, spec: TableSpec) -> Result<(), Status> {
        let count = self.by_name.len();
        match self.by_name.entry(spec.name.clone()) {
            Entry::Occupied(existing) if existing.get().spec == spec => Ok(()),
            Entry::Occupied(existing) => Err(Status::already_exists(format!(
                "table {:?} exists with another description: {:?}",
                spec.name,
                existing.get().spec
            ))),
            Entry::Vacant(place) => {
                limits::TABLES.check(count + 1)?;
                tracing::info!("created table {:?}, {} wide", spec.name, spec.width);
                let table = Table::new(spec.clone()).map_err(exhausted)?;
                let (updater, counts) = (Updater::new(self.level), UpdateCounts::default());
                let contents = Mutex::new(Contents { table, updater, counts });
                place.insert(Arc::new(SharedTable { spec, contents }));
                Ok(())
            }
        }
    }

    pub fn get(&self, name: &str) -> Result<Arc<SharedTable>, Status> {
        let missing =
            || Status::not_found(format!("no table is named {name:?}; call CreateTable first"));
        self.by_name.get(name).map(|table| Arc::clone(&table)).ok_or_else(missing)
    }

    /// The bytes that the rows take, and the most that they may.
    pub fn memory(&self) -> [u64; 2] {
        [self.bytes.load(Ordering::Relaxed), self.most_bytes]
    }

    /// Gives each of the request's keys its slot, or refuses it if its new rows would not fit. The rows
    /// are created now, as a request that waits for a step must not find its room gone.
    pub fn make_room(&self, request: &mut Request) -> Result<(), Status> {
        let mut incomplete = Vec::new();
        for list in request.key_lists() {
            let Contents { table, counts, .. } = &*lock(&list.table.contents)?;
            table.find(list.keys, list.slots);
            let known = if list.counts_updates { counts.rows() } else { table.row_count() };
            if list.slots.iter().max().is_some_and(|&slot| slot as usize >= known) {
                incomplete.push(list);
            }
        }
        if incomplete.is_empty() {
            return Ok(());
        }
        let _alone = lock(&self.growing)?;
        self.check_room(&incomplete)?;
        incomplete.into_iter().try_for_each(|list| {
            let contents = &mut *lock(&list.table.contents)?;
            let before = contents.bytes(&list.table.spec);
            let grown = contents.grow(list.keys, list.slots, list.counts_updates);
            self.bytes.fetch_add(contents.bytes(&list.table.spec) - before, Ordering::Relaxed);
            grown
        })
    }

    fn check_room(&self, lists: &[KeyList]) -> Result<(), Status> {
        let room = self.most_bytes.saturating_sub(self.bytes.load(Ordering::Relaxed));
        let mut by_table = BTreeMap::new();
        for list in lists {
            let (_, new, counts_updates) =
                by_table.entry(&list.table.spec.name).or_insert((list.table, Vec::new(), false));
            let found = list.keys.iter().zip(list.slots.iter());
            new.extend(found.filter(|(_, slot)| **slot == KeyIndex::ABSENT).map(|(&key, _)| key));
            *counts_updates |= list.counts_updates;
        }
        let mut needed = |is_exact: bool| {
            by_table.values_mut().try_fold(0, |sum, (shared, new, counts_updates)| {
                let contents = lock(&shared.contents)?;
                if is_exact {
                    new.retain(|&key| !contents.table.has_row(key));
                    new.sort_unstable();
                    new.dedup();
                }
                let rows = contents.table.row_count() + new.len();
                let counted = if *counts_updates { rows } else { contents.counts.rows() };
                let after = bytes_of(&shared.spec, rows, counted);
                Ok::<_, Status>(sum + after - contents.bytes(&shared.spec))
            })
        };
        // Only near the limit is it worth leaving out repeats, and rows that others have just created.
        if needed(false)? <= room {
            return Ok(());
        }
        match needed(true)? {
            needed if needed <= room => Ok(()),
            needed => Err(Status::resource_exhausted(format!(
                "the new rows need {needed} bytes, and {room} are left of this server's {}; add servers, or \
                 raise cluster.server_memory (for `serve`, --memory)",
                self.most_bytes
            ))),
        }
    }

    pub fn save(&self, folder: &Path, node: NodeId) -> Result<Vec<Piece>, Failure> {
        let tables = Vec::from_iter(self.by_name.iter().map(|table| Arc::clone(&table)));
        let save = |shared: &Arc<SharedTable>| {
            let table =
                &lock(&shared.contents).map_err(|status| Failure::run(status.message()))?.table;
            (table.row_count() > 0).then(|| table.save(folder, node)).transpose()
        };
        tables.iter().map(save).filter_map(Result::transpose).collect()
    }
}

pub struct SharedTable {
    pub spec: TableSpec,
    contents: Mutex<Contents>,
}

struct Contents {
    table: Table,
    updater: Updater,
    counts: UpdateCounts,
}

impl Contents {
    fn bytes(&self, spec: &TableSpec) -> u64 {
        bytes_of(spec, self.table.row_count(), self.counts.rows())
    }

    fn grow(
        &mut self,
        keys: &[u64],
        slots: &mut [u32],
        counts_updates: bool,
    ) -> Result<(), Status> {
        self.table.create_missing(keys, slots).map_err(exhausted)?;
        if counts_updates {
            let grown = self.counts.grow(self.table.row_count());
            grown.map_err(|cause| exhausted(Failure::run(cause)))?;
        }
        Ok(())
    }

    fn assign(&mut self, push: &Push) {
        let (mut rows, floats) = (self.table.rows_mut(), push.kind.floats_of(&push.table.spec));
        let pushed = push.values.as_chunks().0;
        for (at, &slot) in push.slots.iter().enumerate() {
            let (row, pushed) =
                (&mut rows.with_state(slot)[floats.clone()], &pushed[at * floats.len()..]);
            for (float, pushed) in
                row.iter_mut().zip(pushed.iter().copied().map(f32::from_le_bytes))
            {
                *float = match push.keep {
                    0.0 => pushed,
                    keep => keep * *float + (1.0 - keep) * pushed,
                };
            }
        }
        self.count(push);
    }

    fn update<'a>(&mut self, pushes: impl Iterator<Item = &'a Push> + Clone, rule: &Rule) {
        let sources =
            pushes.clone().map(|push| Gradients { slots: &push.slots, values: &push.values });
        self.updater.apply(&mut self.table.rows_mut(), rule, sources);
        pushes.for_each(|push| self.count(push));
    }

    fn count(&mut self, push: &Push) {
        for (&updates, (&key, &slot)) in push.updates.iter().zip(push.keys.iter().zip(&push.slots))
        {
            self.counts.add(key, slot, updates, push.staleness);
        }
    }

    fn read(&self, pull: &Pull, values: &mut Vec<u8>, counts: &mut Vec<u8>) {
        let rows = self.table.rows();
        for (at, &slot) in pull.slots.iter().enumerate() {
            if let Some(&ahead) = pull.slots.get(at + PREFETCH_ROWS_AHEAD) {
                rows.prefetch(ahead);
            }
            let row = if pull.with_state { rows.with_state(slot) } else { rows.weights(slot) };
            values.extend_from_slice(bytemuck::cast_slice(row));
        }
        if pull.with_updates {
            counts.extend(pull.slots.iter().flat_map(|&slot| self.counts.of(slot).to_le_bytes()));
        }
    }
}

fn bytes_of(spec: &TableSpec, rows: usize, counted_rows: usize) -> u64 {
    rows as u64 * Table::bytes_per_row(spec) as u64 + UpdateCounts::bytes_for(counted_rows)
}

/// Applies the pushes of one step. `optimizer_step` is present if any of them holds gradients.
pub fn push(pushes: &[Push], optimizer_step: Option<OptimizerStep>) -> Result<(), Status> {
    let mut with_gradients: Vec<&Arc<SharedTable>> = Vec::new();
    for push in pushes {
        match push.kind {
            Kind::Assign | Kind::AssignState => lock(&push.table.contents)?.assign(push),
            Kind::Add => lock(&push.table.contents)?.update(std::iter::once(push), &Rule::ADD),
            Kind::Gradient
                if with_gradients.iter().any(|table| Arc::ptr_eq(table, &push.table)) => {}
            Kind::Gradient => with_gradients.push(&push.table),
        }
    }
    let Some(optimizer_step) = optimizer_step else { return Ok(()) };
    with_gradients.into_iter().try_for_each(|table| {
        let is_for_it =
            |push: &&Push| push.kind == Kind::Gradient && Arc::ptr_eq(table, &push.table);
        lock(&table.contents)?
            .update(pushes.iter().filter(is_for_it), &table.spec.rule(optimizer_step));
        Ok(())
    })
}

pub fn pull(pulls: &[Pull]) -> Result<Bytes, Status> {
    let (mut values, bytes) = (Vec::new(), pulls.iter().map(Pull::reply_bytes).sum());
    values.try_reserve_exact(bytes).map_err(|_| {
        Status::resource_exhausted(format!(
            "there is no memory for a reply of {bytes} bytes; pull fewer keys"
        ))
    })?;
    let mut counts = Vec::new();
    for pull in pulls {
        lock(&pull.table.contents)?.read(pull, &mut values, &mut counts);
    }
    values.append(&mut counts);
    Ok(values.into())
}

pub fn watch(watches: &[Watch]) -> Result<Vec<Notices>, Status> {
    let mut room = MAX_NOTICES;
    let read = |Watch { table, since }: &Watch| {
        let notices = lock(&table.contents)?.counts.notices(*since, room);
        room -= notices.keys.len();
        Ok(notices)
    };
    watches.iter().map(read).collect()
}

pub fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>, Status> {
    mutex.lock().map_err(|_| Status::data_loss("an earlier request panicked"))
}

fn exhausted(failure: Failure) -> Status {
    Status::resource_exhausted(failure.message)
}
