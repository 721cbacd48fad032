//! What a table is: its width, how its rows start, and how gradients change them.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use sparsemill_core::random::Stream;
use sparsemill_core::settings::{Lifetime, Optimizer};
use sparsemill_core::sharding::{Sharding, TablePlan};
use sparsemill_kernels::Rule;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableSpec {
    pub name: String,
    pub width: usize,
    pub optimizer: Optimizer,
    pub weight_decay: f64,
    pub init: RowInit,
    pub lifetime: Lifetime,
}

/// A new row's first `random_columns` are normal with deviation `std`, and the rest zero. A table
/// may hold a part of each row only, from `first_column` on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// Its rows start as zeros, take plain gradient steps, and stay.
    pub fn plain(name: impl Into<String>, width: usize) -> Self {
        let (optimizer, init, lifetime) = (Optimizer::Sgd, RowInit::default(), Lifetime::FOREVER);
        Self { name: name.into(), width, optimizer, weight_decay: 0.0, init, lifetime }
    }

    /// Which of a whole row's columns it has.
    pub fn columns(&self) -> Range<usize> {
        self.init.first_column..self.init.first_column + self.width
    }

    /// Whether its rows come and go. Reading one then never creates it.
    pub fn is_transient(&self) -> bool {
        self.lifetime != Lifetime::FOREVER
    }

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

    /// The shards of a job's table number `index`.
    pub fn plan(&self, sharding: Sharding, servers: usize, index: usize) -> TablePlan {
        self.sharding(sharding).plan(servers, index, self.width)
    }

    /// The row group that a server has of it, and how many there are.
    pub fn row_group(&self, sharding: Sharding, server: usize) -> [usize; 2] {
        match self.sharding(sharding) {
            Sharding::Table => [0, 1],
            Sharding::Grid { rows, columns } => [server / columns, rows],
        }
    }

    /// A row is never cut if its weights share their state, or if one server must decide whether it
    /// exists. A grid then spreads whole rows over all its servers.
    fn sharding(&self, of_job: Sharding) -> Sharding {
        let is_rowwise = matches!(self.optimizer, Optimizer::RowwiseAdagrad { .. });
        match of_job {
            Sharding::Grid { rows, columns } if is_rowwise || self.is_transient() => {
                Sharding::Grid { rows: rows * columns, columns: 1 }
            }
            _ => of_job,
        }
    }

    /// The table that holds these columns of this one.
    pub fn part(&self, columns: &Range<usize>) -> Self {
        let init = RowInit { first_column: self.init.first_column + columns.start, ..self.init };
        Self { width: columns.len(), init, ..self.clone() }
    }
}
