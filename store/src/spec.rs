//! What a table is: its width, how its rows start, and how gradients change them.

use std::ops::Range;

use sparsemill_core::random::Stream;
use sparsemill_core::settings::Optimizer;
use sparsemill_core::sharding::{Sharding, TablePlan};
use sparsemill_kernels::Rule;

#[derive(Clone, Debug, PartialEq)]
pub struct TableSpec {
    pub name: String,
    pub width: usize,
    pub optimizer: Optimizer,
    pub weight_decay: f64,
    pub init: RowInit,
}

/// A new row's first `random_columns` are normal with deviation `std`, and the rest zero. A table
/// may hold a part of each row only, from `first_column` on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RowInit {
    pub seed: u64,
    pub std: f32,
    pub random_columns: usize,
    pub first_column: usize,
}

/// What an optimizer needs to know of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OptimizerStep {
    /// From 1.
    pub step: u64,
    pub lr: f64,
    /// How many samples the gradients are summed over.
    pub samples: u64,
}

impl TableSpec {
    /// The floats of a row with its optimizer state.
    pub fn stride(&self) -> usize {
        self.optimizer.stride(self.width)
    }

    pub fn rule(&self, optimizer_step: OptimizerStep) -> Rule {
        Rule::new(
            self.optimizer,
            self.weight_decay,
            optimizer_step.step,
            optimizer_step.lr,
            optimizer_step.samples,
        )
    }

    /// Gives zeroed rows their first values, which depend only on the seed, the table's name,
    /// the key and the column.
    pub fn initializer(&self) -> impl Fn(u64, &mut [f32]) + Sync + use<> {
        let RowInit { seed, std, random_columns, first_column } = self.init;
        let table = Stream::new(seed, "rows").fork_text(&self.name);
        let columns = first_column..random_columns.min(first_column + self.width);
        move |key, row| {
            let (stream, mut pair) = (table.fork(key), [0.0; 2]);
            for (column, weight) in columns.clone().zip(row) {
                if column % 2 == 0 || column == first_column {
                    pair = stream.normal_pair(column as u64 / 2);
                }
                *weight = pair[column % 2] * std;
            }
        }
    }

    /// The shards of a job's table number `index`. A row whose weights share their state is never
    /// cut, so a grid then spreads whole rows over all its servers.
    pub fn plan(&self, sharding: Sharding, servers: usize, index: usize) -> TablePlan {
        let sharding = match (sharding, self.optimizer) {
            (Sharding::Grid { rows, columns }, Optimizer::RowwiseAdagrad { .. }) => {
                Sharding::Grid { rows: rows * columns, columns: 1 }
            }
            _ => sharding,
        };
        sharding.plan(servers, index, self.width)
    }

    /// The table that holds these columns of this one.
    pub fn part(&self, columns: &Range<usize>) -> Self {
        let init = RowInit { first_column: self.init.first_column + columns.start, ..self.init };
        Self { width: columns.len(), init, ..self.clone() }
    }
}
