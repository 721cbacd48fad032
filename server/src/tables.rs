//! The tables that a server holds, and the memory that their rows may take.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use dashmap::{DashMap, Entry};
use sparsemill_core::node::NodeId;
use sparsemill_core::orders::Piece;
use sparsemill_core::{Failure, Result};
use sparsemill_kernels::{SimdLevel, Updater};
use sparsemill_store::{KeyIndex, Table, TableSpec};
use tonic::Status;

use crate::counts::UpdateCounts;
use crate::limits;

/// The rows of one push or pull.
pub struct KeyList<'a> {
    pub table: &'a SharedTable,
    pub keys: &'a [u64],
    pub slots: &'a mut Vec<u32>,
    pub counts_updates: bool,
    /// If not, a key that has no row keeps the slot [`KeyIndex::ABSENT`].
    pub creates_rows: bool,
}

pub struct Tables {
    level: SimdLevel,
    by_name: DashMap<String, Arc<SharedTable>>,
    /// The most memory that the rows may take, and then what they take now.
    max_bytes: u64,
    bytes: AtomicU64,
    /// Held while a request's new rows are measured and created, so that two cannot take the same room.
    growing: Mutex<()>,
}

impl Tables {
    pub fn new(level: SimdLevel, max_bytes: u64) -> Self {
        let (by_name, bytes, growing) = Default::default();
        Self { level, by_name, max_bytes, bytes, growing }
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
        [self.bytes.load(Ordering::Relaxed), self.max_bytes]
    }

    /// Gives each key of a request its slot, or refuses it if its new rows would not fit. The rows
    /// are created now, as a request that waits for a step must not find its room gone.
    pub fn make_room<'a>(&self, lists: impl Iterator<Item = KeyList<'a>>) -> Result<(), Status> {
        let mut incomplete = Vec::new();
        for list in lists {
            let Contents { table, counts, .. } = &*lock(&list.table.contents)?;
            table.find(list.keys, list.slots);
            let known = if list.counts_updates { counts.rows() } else { table.row_count() };
            if list.creates_rows
                && list.slots.iter().max().is_some_and(|&slot| slot as usize >= known)
            {
                incomplete.push(list);
            }
        }
        if incomplete.is_empty() {
            return Ok(());
        }
        let _growing = lock(&self.growing)?;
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
        let room = self.max_bytes.saturating_sub(self.bytes.load(Ordering::Relaxed));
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
                self.max_bytes
            ))),
        }
    }

    pub fn save(&self, folder: &Path, node: NodeId) -> Result<Vec<Piece>> {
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
    pub contents: Mutex<Contents>,
}

pub struct Contents {
    pub table: Table,
    pub updater: Updater,
    pub counts: UpdateCounts,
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
}

fn bytes_of(spec: &TableSpec, rows: usize, counted_rows: usize) -> u64 {
    rows as u64 * Table::bytes_per_row(spec) as u64 + UpdateCounts::bytes_for(counted_rows)
}

pub fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>, Status> {
    mutex.lock().map_err(|_| Status::data_loss("an earlier request panicked"))
}

fn exhausted(failure: Failure) -> Status {
    Status::resource_exhausted(failure.message)
}
