//! The ways of keeping a table.

use std::fmt;
use std::ops::Range;
use std::rc::Rc;

use sparsemill_core::settings::Dense;
use sparsemill_core::{Failure, Result};
use sparsemill_kernels::{SimdLevel, Team, Updater};
use sparsemill_store::TableSpec;

use super::cache::Cache;
use super::first_rows::first_rows;
use super::held::Held;
use super::keyed::Keyed;
use super::mirrored::Mirrored;
use super::placed::PlacedTable;
use super::pulled::Pulled;
use super::reduced::Reduced;
use super::sharded::Shard;
use super::{CacheRules, Collective, NOT_PLACED, RowSlab};

#[derive(Clone, Debug, PartialEq)]
pub enum Placement {
    /// In this worker, which is the only one to use these keys and uses no others.
    Held(Range<u64>),
    /// In this worker, for open keys, of which about `rows` will come.
    Keyed { rows: usize },
    /// On the servers, and pulled for each step, whose keys come in this many shards.
    Pulled { shards: usize },
    /// On the servers, behind a write-back cache.
    Cached(CacheRules),
    /// Whole in every rank. No rank's step touches more than `step_rows`.
    Mirrored { rows: usize, step_rows: usize },
    /// Among the ranks, for a table that every step touches whole and that starts from `load`.
    Reduced { rows: usize, dense: Dense },
    /// The same, but a rank has all its weights only while it computes that table.
    Sharded { rows: usize },
}

impl Placement {
    /// For a dense table on the servers, or one whose keys one thread lists.
    pub const PULLED_UNSHARDED: Self = Self::Pulled { shards: 1 };

    /// How many steps after the one being planned it wants to know.
    pub fn lookahead_steps(&self) -> usize {
        if let Self::Cached(rules) = self { rules.lookahead_steps() } else { 0 }
    }

    /// The keys whose weights are always in this worker, in order from slot 0.
    pub fn resident_keys(&self) -> Option<Range<u64>> {
        match *self {
            Self::Held(ref keys) => Some(keys.clone()),
            Self::Mirrored { rows, .. } | Self::Reduced { rows, .. } => Some(0..rows as u64),
            Self::Keyed { .. } | Self::Pulled { .. } | Self::Cached(_) | Self::Sharded { .. } => {
                None
            }
        }
    }

    /// For a held table, its first key. A held row's slot is its key minus that.
    pub fn held_from(&self) -> Option<u64> {
        if let Self::Held(keys) = self { Some(keys.start) } else { None }
    }

    pub fn is_on_servers(&self) -> bool {
        matches!(self, Self::Pulled { .. } | Self::Cached(_))
    }

    pub fn is_among_ranks(&self) -> bool {
        matches!(self, Self::Mirrored { .. } | Self::Reduced { .. } | Self::Sharded { .. })
    }

    pub(super) fn create<S: RowSlab>(
        &self,
        spec: TableSpec,
        (group, place): (Option<&Rc<dyn Collective<S>>>, &S::Place),
        level: SimdLevel,
        team: &mut Team,
    ) -> Result<Box<dyn PlacedTable<S>>> {
        let among = || group.map(|group| (Rc::clone(group), place)).ok_or(Failure::run(NOT_PLACED));
        Ok(match *self {
            Self::Held(ref keys) => Box::new(Held::new(spec, keys.clone(), place, team)?),
            Self::Keyed { rows } => Box::new(Keyed::new(spec, rows, place)?),
            Self::Pulled { shards } => Box::new(Pulled::new(spec, shards, level)),
            Self::Cached(rules) => Box::new(Cache::new(spec, rules, place)?),
            Self::Mirrored { rows, step_rows } => {
                let table = first_rows(&spec, &(0..rows as u64), place, team)?;
                Box::new(Mirrored::new(
                    spec,
                    (table, rows, step_rows),
                    among()?,
                    Updater::new(level),
                )?)
            }
            Self::Sharded { rows } => Box::new(Shard::new(&spec, rows, among()?)?),
            Self::Reduced { rows, dense } => {
                Box::new(Reduced::new(spec, (rows, dense), among()?, Updater::new(level))?)
            }
        })
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Held(keys) => write!(f, "held ({})", keys.end - keys.start),
            Self::Keyed { rows } => write!(f, "held by key (about {rows})"),
            Self::Pulled { .. } => f.write_str("pulled each step"),
            Self::Cached(rules) if rules.bound == 0 => {
                write!(f, "cached (steps in a round: {})", rules.round_steps)
            }
            Self::Cached(rules) => {
                write!(f, "cached (capacity {}, bound {})", rules.capacity, rules.bound)
            }
            Self::Mirrored { .. } => f.write_str("replicated, with touched rows exchanged"),
            Self::Reduced { dense: Dense::Replicated, .. } => {
                f.write_str("replicated, by all-reduce")
            }
            Self::Reduced { dense: Dense::Sharded, .. } => f.write_str("sharded among the ranks"),
            Self::Sharded { .. } => f.write_str("sharded, and gathered while they are computed"),
        }
    }
}
