//! Which server holds which part of which row.

use std::fmt;
use std::ops::Range;

use crate::random::{mix, scale_below};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharding {
    /// Each table whole on one server.
    Table,
    /// Rows are hashed into `rows` groups, and each row is cut into `columns` parts. Row-wise and
    /// column-wise sharding are the grids with one of them 1.
    Grid { rows: usize, columns: usize },
}

/// Some columns of one group of a table's rows, and the server that holds them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub server: usize,
    pub row_group: usize,
    pub columns: Range<usize>,
}

/// No server has more than one shard of a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TablePlan {
    pub row_groups: usize,
    pub shards: Vec<Shard>,
}

impl Sharding {
    /// The plan for a job's table number `table`. Columns are cut as evenly as they can be, and
    /// a server that would get none has no shard.
    pub fn plan(self, servers: usize, table: usize, width: usize) -> TablePlan {
        let (row_groups, parts, first_server) = match self {
            Self::Table => (1, 1, table % servers),
            Self::Grid { rows, columns } => (rows, columns, 0),
        };
        let shards = (0..row_groups * parts).map(|cell| {
            let part = cell % parts;
            let columns = width * part / parts..width * (part + 1) / parts;
            Shard { server: first_server + cell, row_group: cell / parts, columns }
        });
        TablePlan { row_groups, shards: shards.filter(|shard| !shard.columns.is_empty()).collect() }
    }
}

impl fmt::Display for Sharding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Table => f.write_str("table-wise"),
            Self::Grid { columns: 1, .. } => f.write_str("row-wise"),
            Self::Grid { rows: 1, .. } => f.write_str("column-wise"),
            Self::Grid { rows, columns } => write!(f, "{rows} × {columns} grid"),
        }
    }
}

impl TablePlan {
    #[inline]
    pub fn row_group_of(&self, key: u64) -> usize {
        row_group_of(key, self.row_groups)
    }
}

/// Hashed, so that runs of small ids spread over all groups.
#[inline]
pub fn row_group_of(key: u64, groups: usize) -> usize {
    scale_below(mix(key ^ 0x5348_4152_4449_4E47), groups as u64) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_and_strided_keys_spread_evenly() {
        for (rows, stride) in [(2, 1), (3, 3), (7, 1 << 32)] {
            let (plan, mut held) =
                (Sharding::Grid { rows, columns: 1 }.plan(rows, 0, 1), vec![0; rows]);
            (0..7000 * rows as u64).for_each(|n| held[plan.row_group_of(n * stride)] += 1);
            assert!(held.iter().all(|rows| (6700..7300).contains(rows)), "{held:?}");
        }
    }

    #[test]
    fn every_column_of_every_row_group_is_on_one_server() {
        for (rows, columns, width) in
            (0..4 * 9 * 12).map(|n| (1 + n % 4, 1 + n / 4 % 9, 1 + n / 36))
        {
            let plan = Sharding::Grid { rows, columns }.plan(rows * columns, 1, width);
            assert!(plan.shards.is_sorted_by(|first, second| first.server < second.server));
            assert!(plan.shards.iter().all(|shard| shard.server < rows * columns));
            assert!(plan.shards.iter().all(|shard| shard.columns.len() <= width.div_ceil(columns)));
            for group in 0..rows {
                let shards = plan.shards.iter().filter(|shard| shard.row_group == group);
                assert!(shards.flat_map(|shard| shard.columns.clone()).eq(0..width));
            }
        }
    }
}
