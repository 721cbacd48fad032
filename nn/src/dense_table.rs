//! Dense weights as a table: one long array, cut into rows.

use sparsemill_core::settings::{Lifetime, TrainSettings};
use sparsemill_store::{RowInit, TableSpec};
use sparsemill_worker::{Table, TableKind};

const WIDTH: usize = 128;
/// The most that one table may have.
pub const MAX_DENSE_WEIGHTS: usize = 1 << 30;

/// The rows and the width of a table of `len` weights.
pub fn dense_size(len: usize) -> [usize; 2] {
    [len.div_ceil(WIDTH), len.min(WIDTH)]
}

pub fn dense_table(name: &str, [rows, width]: [usize; 2], train: &TrainSettings) -> Table {
    let (optimizer, weight_decay) = (train.optimizer.for_dense(), train.weight_decay);
    Table {
        spec: TableSpec {
            name: name.into(),
            width,
            optimizer,
            weight_decay,
            init: RowInit::default(),
            lifetime: Lifetime::FOREVER,
        },
        rows: rows as u64,
        kind: TableKind::Dense,
        step_keys: 0,
    }
}

/// For a `RowSource`: gives `rows`, which are the table's from `first` on, their part of `weights`.
pub fn copy_weights(spec: &TableSpec, weights: &[f32], first: u64, rows: &mut [f32]) {
    let pairs = rows.chunks_mut(spec.stride()).zip(weights.chunks(spec.width).skip(first as usize));
    pairs.for_each(|(row, weights)| row[..spec.width].copy_from_slice(weights));
}
