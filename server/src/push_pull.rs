//! What pushes, pulls and watches do to a table.

use std::sync::Arc;

use bytes::Bytes;
use sparsemill_core::Result;
use sparsemill_kernels::{Gradients, Rule};
use sparsemill_proto::wire::{Notices, push::Kind};
use sparsemill_store::{KeyIndex, OptimizerStep};
use tonic::Status;

use crate::counts::MAX_NOTICES;
use crate::request::{Pull, Push, Watch};
use crate::tables::{Contents, Tables, lock};

const PREFETCH_ROWS_AHEAD: usize = 16;
/// The table is let go between such parts, so that a request need not wait for all of them.
const READ_AHEAD_KEYS: usize = 4096;

impl Tables {
    /// Applies the pushes of one step. `optimizer_step` is present if any of them holds gradients.
    pub fn push(&self, mut pushes: Vec<Push>, step: Option<OptimizerStep>) -> Result<(), Status> {
        let _applying = self.begin_step(step.map_or(0, |step| step.step))?;
        // The sort is stable, so each table's pushes keep their order.
        pushes.sort_by_key(|push| (Arc::as_ptr(&push.table), push.kind != Kind::Sight));
        for pushes in pushes.chunk_by_mut(|one, other| Arc::ptr_eq(&one.table, &other.table)) {
            let shared = Arc::clone(&pushes[0].table);
            let rule = step.map(|step| shared.spec.rule(step));
            self.using(&shared, |contents| contents.push(pushes, rule, shared.has_fixed_slots))?;
        }
        self.expire()
    }

    pub fn pull(&self, pulls: &mut [Pull]) -> Result<Bytes, Status> {
        let (mut values, bytes) = (Vec::new(), pulls.iter().map(Pull::reply_bytes).sum());
        values.try_reserve_exact(bytes).map_err(|_| {
            Status::resource_exhausted(format!(
                "there is no memory for a reply of {bytes} bytes; pull fewer keys"
            ))
        })?;
        let mut counts = Vec::new();
        for pull in pulls {
            self.using(&Arc::clone(&pull.table), |contents| {
                match (pull.table.has_fixed_slots, pull.gives_zeros) {
                    (true, _) => {}
                    (false, true) => contents.table.find(&pull.keys, &mut pull.slots),
                    (false, false) => {
                        contents.fetch(&pull.keys, &mut pull.slots, pull.creates_rows)?
                    }
                }
                contents.read(pull, &mut values, &mut counts)
            })?;
        }
        values.append(&mut counts);
        Ok(values.into())
    }

    /// A failure shows again when the rows are needed.
    pub fn read_ahead(&self, pulls: &[Pull]) {
        let mut slots = Vec::new();
        for Pull { table, keys, .. } in pulls {
            for keys in keys.chunks(READ_AHEAD_KEYS) {
                let _ = self.using(table, |contents| contents.fetch(keys, &mut slots, false));
            }
        }
    }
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
    /// Every row is in memory before any changes, so a failure of the disk changes no weight.
    fn push(&mut self, pushes: &mut [Push], rule: Option<Rule>, has_slots: bool) -> Result<()> {
        for push in pushes.iter_mut().filter(|_| !has_slots) {
            if push.kind == Kind::Sight {
                self.table.sight(&push.keys, &push.updates)?;
                continue;
            }
            let creates = push.creates_rows();
            self.fetch(&push.keys, &mut push.slots, creates)?;
            push.drop_absent();
            self.grow_counts(push.counts_updates())?;
        }
        for push in &*pushes {
            match push.kind {
                Kind::Assign | Kind::AssignState => self.assign(push),
                Kind::Add => self.update(std::iter::once(push), &Rule::ADD),
                Kind::Gradient | Kind::Sight => {}
            }
        }
        let gradients = pushes.iter().filter(|push| push.kind == Kind::Gradient);
        rule.iter().for_each(|rule| self.update(gradients.clone(), rule));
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
        // A cache sends its state long after the update, which must not keep the row from expiring.
        self.table.note_changes(&push.slots, push.kind != Kind::AssignState);
        for (&updates, (&key, &slot)) in push.updates.iter().zip(push.keys.iter().zip(&push.slots))
        {
            self.counts.add(key, slot, updates, push.staleness);
        }
    }

    fn read(&self, pull: &Pull, values: &mut Vec<u8>, counts: &mut Vec<u8>) -> Result<()> {
        let (rows, spec, start) = (self.table.rows(), &pull.table.spec, values.len());
        let (floats, mut first) = (if pull.with_state { spec.stride() } else { spec.width }, None);
        for (at, &slot) in pull.slots.iter().enumerate() {
            if let Some(&ahead) = pull.slots.get(at + PREFETCH_ROWS_AHEAD) {
                rows.prefetch(ahead);
            }
            let row = if slot == KeyIndex::ABSENT {
                let (row, initialize) =
                    first.get_or_insert_with(|| (vec![0.0; floats], spec.initializer()));
                if !pull.gives_zeros {
                    initialize(pull.keys[at], row);
                }
                row
            } else {
                &rows.with_state(slot)[..floats]
            };
            values.extend_from_slice(bytemuck::cast_slice(row));
        }
        if pull.with_updates {
            counts.extend(pull.slots.iter().flat_map(|&slot| self.counts.of(slot).to_le_bytes()));
        }
        let row_bytes = floats * size_of::<f32>();
        let put = |at: usize, row: &[f32]| {
            values[start + at * row_bytes..][..row_bytes]
                .copy_from_slice(bytemuck::cast_slice(&row[..floats]))
        };
        if pull.gives_zeros { self.table.peek(&pull.keys, &pull.slots, put) } else { Ok(()) }
    }
}

impl Push {
    /// Leaves out the keys that have no row.
    fn drop_absent(&mut self) {
        if !self.slots.contains(&KeyIndex::ABSENT) {
            return;
        }
        let (row_bytes, mut values) = (self.values.len() / self.keys.len(), Vec::new());
        let kept =
            Vec::from_iter((0..self.keys.len()).filter(|&at| self.slots[at] != KeyIndex::ABSENT));
        kept.iter()
            .for_each(|at| values.extend_from_slice(&self.values[at * row_bytes..][..row_bytes]));
        self.values = values.into();
        self.keys = kept.iter().map(|&at| self.keys[at]).collect();
        self.updates = kept.iter().filter_map(|&at| self.updates.get(at).copied()).collect();
        self.slots.retain(|&slot| slot != KeyIndex::ABSENT);
    }
}
