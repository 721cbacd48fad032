//! What pushes, pulls and watches do to a table, once their keys have slots.

use std::sync::Arc;

use bytes::Bytes;
use sparsemill_kernels::{Gradients, Rule};
use sparsemill_proto::wire::{Notices, push::Kind};
use sparsemill_store::{KeyIndex, OptimizerStep};
use tonic::Status;

use crate::counts::MAX_NOTICES;
use crate::request::{Pull, Push, Watch};
use crate::tables::{Contents, SharedTable, lock};

const PREFETCH_ROWS_AHEAD: usize = 16;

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

impl Contents {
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
            if slot == KeyIndex::ABSENT {
                values.resize(values.len() + pull.reply_bytes() / pull.keys.len(), 0);
                continue;
            }
            let row = if pull.with_state { rows.with_state(slot) } else { rows.weights(slot) };
            values.extend_from_slice(bytemuck::cast_slice(row));
        }
        if pull.with_updates {
            counts.extend(pull.slots.iter().flat_map(|&slot| self.counts.of(slot).to_le_bytes()));
        }
    }
}
