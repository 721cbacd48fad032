//! The tables that a server holds, and what pushes and pulls do to them.

use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use dashmap::{DashMap, Entry};
use sparsemill_kernels::{Gradients, Rule, SimdLevel, Updater};
use sparsemill_proto::wire::push::Kind;
use sparsemill_store::{Table, TableSpec, Tick};
use tonic::Status;

use crate::request::{Pull, Push};

const PREFETCH_ROWS_AHEAD: usize = 16;

pub struct Tables {
    level: SimdLevel,
    by_name: DashMap<String, Arc<SharedTable>>,
}

impl Tables {
    pub fn new(level: SimdLevel) -> Self {
        Self { level, by_name: DashMap::new() }
    }

    pub fn create(&self, spec: TableSpec) -> Result<(), Status> {
        match self.by_name.entry(spec.name.clone()) {
            Entry::Occupied(existing) if existing.get().spec == spec => Ok(()),
            Entry::Occupied(existing) => Err(Status::already_exists(format!(
                "table {:?} exists with another description: {:?}",
                spec.name,
                existing.get().spec
            ))),
            Entry::Vacant(place) => {
                tracing::info!("created table {:?}, {} wide", spec.name, spec.width);
                let table = Table::new(spec.clone()).map_err(exhausted)?;
                let contents =
                    Contents { table, updater: Updater::new(self.level), slots: Vec::new() };
                place.insert(Arc::new(SharedTable { spec, contents: Mutex::new(contents) }));
                Ok(())
            }
        }
    }

    pub fn get(&self, name: &str) -> Result<Arc<SharedTable>, Status> {
        let missing =
            || Status::not_found(format!("no table is named {name:?}; call CreateTable first"));
        self.by_name.get(name).map(|table| Arc::clone(&table)).ok_or_else(missing)
    }
}

pub struct SharedTable {
    pub spec: TableSpec,
    contents: Mutex<Contents>,
}

struct Contents {
    table: Table,
    updater: Updater,
    slots: Vec<u32>,
}

impl SharedTable {
    /// Locks the table, with the slots of `keys` in `slots`.
    fn locate<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a Vec<u64>>,
    ) -> Result<MutexGuard<'_, Contents>, Status> {
        let mut contents =
            self.contents.lock().map_err(|_| Status::internal("an earlier request panicked"))?;
        let Contents { table, slots, .. } = &mut *contents;
        slots.clear();
        keys.into_iter().try_for_each(|keys| table.locate(keys, slots)).map_err(exhausted)?;
        Ok(contents)
    }

    fn assign(&self, push: &Push) -> Result<(), Status> {
        let Contents { table, slots, .. } = &mut *self.locate([&push.keys])?;
        let (mut rows, floats) = (table.rows_mut(), push.kind.floats_of(&self.spec));
        let row_bytes = floats.len() * size_of::<f32>();
        for (at, &slot) in slots.iter().enumerate() {
            bytemuck::cast_slice_mut(&mut rows.with_state(slot)[floats.clone()])
                .copy_from_slice(&push.values[at * row_bytes..][..row_bytes]);
        }
        Ok(())
    }

    fn update<'a>(
        &self,
        pushes: impl Iterator<Item = &'a Push> + Clone,
        rule: &Rule,
    ) -> Result<(), Status> {
        let Contents { table, updater, slots } =
            &mut *self.locate(pushes.clone().map(|push| &push.keys))?;
        let sources = pushes.scan(&slots[..], |rest, push| {
            Some(Gradients { slots: rest.split_off(..push.keys.len())?, values: &push.values })
        });
        updater.apply(&mut table.rows_mut(), rule, sources);
        Ok(())
    }
}

/// Applies the pushes of one step. `tick` is present if any of them holds gradients.
pub fn push(pushes: &[Push], tick: Option<Tick>) -> Result<(), Status> {
    let mut with_gradients: Vec<&Arc<SharedTable>> = Vec::new();
    for push in pushes {
        match push.kind {
            Kind::Assign | Kind::AssignState => push.table.assign(push)?,
            Kind::Add => push.table.update(std::iter::once(push), &Rule::ADD)?,
            Kind::Gradient
                if with_gradients.iter().any(|table| Arc::ptr_eq(table, &push.table)) => {}
            Kind::Gradient => with_gradients.push(&push.table),
        }
    }
    let Some(tick) = tick else { return Ok(()) };
    with_gradients.into_iter().try_for_each(|table| {
        let is_for_it =
            |push: &&Push| push.kind == Kind::Gradient && Arc::ptr_eq(table, &push.table);
        table.update(pushes.iter().filter(is_for_it), &table.spec.rule(tick))
    })
}

pub fn pull(pulls: &[Pull]) -> Result<Bytes, Status> {
    let (mut values, bytes) = (Vec::new(), pulls.iter().map(Pull::reply_bytes).sum());
    values.try_reserve_exact(bytes).map_err(|_| {
        Status::resource_exhausted(format!(
            "there is no memory for a reply of {bytes} bytes; pull fewer keys"
        ))
    })?;
    for pull in pulls {
        let Contents { table, slots, .. } = &*pull.table.locate([&pull.keys])?;
        let rows = table.rows();
        for (at, &slot) in slots.iter().enumerate() {
            if let Some(&ahead) = slots.get(at + PREFETCH_ROWS_AHEAD) {
                rows.prefetch(ahead);
            }
            let row = if pull.with_state { rows.with_state(slot) } else { rows.weights(slot) };
            values.extend_from_slice(bytemuck::cast_slice(row));
        }
    }
    Ok(values.into())
}

fn exhausted(failure: sparsemill_core::Failure) -> Status {
    Status::resource_exhausted(failure.message)
}
