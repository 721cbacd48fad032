//! Where one worker keeps each table.

mod cache;
mod memory;

use std::fmt;

use sparsemill_core::machine;
use sparsemill_core::settings::{Mode, OwnedRows};

use self::cache::place_on_servers;
use crate::model::{Assignment, Model, Share, Table, TableKind};
use crate::parameters::Placement;

pub struct Layout<'a> {
    model: &'a dyn Model,
    pub share: Share,
    pub threads: usize,
    pub placements: Vec<Placement>,
    /// At most, the groups of one step.
    pub step_groups: usize,
    /// At most, the rows of each table that one step touches.
    pub step_rows: Vec<u64>,
}

impl<'a> Layout<'a> {
    pub fn of(assignment @ Assignment { model, rank, workers_here, .. }: Assignment<'a>) -> Self {
        let (settings, share) = (model.settings(), model.share(rank));
        let groups = share.groups.min(settings.groups_per_step() as u64);
        let step_rows = |table: &Table| match table.kind {
            TableKind::Dense => table.rows,
            _ => rows_used(table, &share).min(table.step_keys as u64),
        };
        Self {
            model,
            threads: settings.training_threads(workers_here),
            placements: place(assignment, &share),
            step_groups: groups as usize,
            step_rows: model.tables().iter().map(step_rows).collect(),
            share,
        }
    }
}

impl fmt::Display for Layout<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables = self.model.tables().iter().zip(&self.placements);
        let parts =
            tables.map(|(table, placement)| format!("{} rows {placement}", table.spec.name));
        f.write_str(&Vec::from_iter(parts).join("; "))
    }
}

/// How many of a table's rows a worker ever uses.
fn rows_used(table: &Table, share: &Share) -> u64 {
    if table.kind == TableKind::Owned { share.owned_keys.len() as u64 } else { table.rows }
}

fn place(Assignment { model, workers_here, .. }: Assignment, share: &Share) -> Vec<Placement> {
    let (settings, tables) = (model.settings(), model.tables());
    let Some(cluster) = &settings.cluster else {
        let place = |table: &Table| match table.kind {
            TableKind::Open => Placement::Keyed { rows: table.rows as usize },
            _ => Placement::Held(0..table.rows),
        };
        return tables.iter().map(place).collect();
    };
    let owned = tables.iter().filter(|table| table.kind == TableKind::Owned);
    let owned_floats: usize = owned.map(|table| share.owned_keys.len() * table.spec.stride()).sum();
    let bytes = (owned_floats * size_of::<f32>()) as u64;
    let holds = holds_owned_rows(cluster.owned_rows, bytes, machine::memory_bytes(), workers_here);
    let is_held = |table: &Table| holds && table.kind == TableKind::Owned;
    let pulled_rows =
        |table: &Table| if is_held(table) { 0 } else { rows_used(table, share) as usize };
    let place = |(at, table): (usize, &Table)| {
        let rows = table.rows as usize;
        match (table.kind, cluster.mode) {
            _ if settings.shards_dense_weights() && model.blocks().contains(&at) => {
                Placement::Sharded { rows }
            }
            (TableKind::Dense, Mode::Hybrid(dense) | Mode::AllReduce(dense)) => {
                Placement::Reduced { rows, dense }
            }
            // The later stages train them, and the first reads them only to evaluate.
            (TableKind::Dense, Mode::Pipeline) => Placement::PULLED_UNSHARDED,
            (_, Mode::AllReduce(_)) => {
                let step_rows = rows.min(table.step_keys);
                Placement::Mirrored { rows, step_rows }
            }
            _ if is_held(table) => {
                Placement::Held(share.owned_keys.start.into()..share.owned_keys.end.into())
            }
            _ => place_on_servers(
                model,
                cluster,
                (table, settings.training_threads(workers_here)),
                &pulled_rows,
            ),
        }
    };
    tables.iter().enumerate().map(place).collect()
}

/// Rows fit if they take at most a quarter of this worker's share of the machine. A server on the
/// same machine gets another copy at the end, and the other tables need room too.
fn holds_owned_rows(
    choice: OwnedRows,
    bytes: u64,
    machine_bytes: Option<u64>,
    workers_here: usize,
) -> bool {
    match choice {
        OwnedRows::Auto => {
            machine_bytes.is_none_or(|memory| bytes <= memory / 4 / workers_here.max(1) as u64)
        }
        choice => choice == OwnedRows::Worker,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owned_rows_too_large_for_a_worker_go_to_the_servers() {
        assert!(holds_owned_rows(OwnedRows::Auto, 100, Some(1600), 4));
        assert!(!holds_owned_rows(OwnedRows::Auto, 101, Some(1600), 4));
        assert!(holds_owned_rows(OwnedRows::Worker, 101, Some(1600), 4));
        assert!(!holds_owned_rows(OwnedRows::Servers, 1, Some(1600), 4));
    }
}
