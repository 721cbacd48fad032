//! What a cache may hold, and how stale its copies may be. `docs/server.md` states these rules.

use sparsemill_core::settings::CachePolicy;
use sparsemill_proto::wire::Staleness;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheRules {
    pub policy: CachePolicy,
    /// How many of the job's updates a copy may lack.
    pub bound: u32,
    /// How many workers update the same rows, this one included.
    pub writers: u32,
    /// With no cache, how many workers' gradients one update of a row would sum, on average.
    pub writers_per_update: f64,
    /// If more workers than that use a row at once, its changes are divided by this power of the
    /// ratio.
    pub damping_power: f32,
    /// Whether every step uses every row. A whole round then counts as one update.
    pub is_dense: bool,
    /// In rows, beside those of the steps under way. If those counted, a cache smaller than two
    /// batches would leave the policy nothing to decide.
    pub capacity: usize,
    /// Whether every row that the worker could ask for fits, so that none is ever evicted.
    pub holds_all: bool,
    /// How many steps `lookahead` knows when it evicts.
    pub horizon: usize,
    /// One message serves up to this many steps, if their rows fit with ease. At least 1.
    pub round_steps: usize,
    /// How many threads may plan it at once. It is a power of two, and each has that share of the capacity.
    pub shards: usize,
    /// Whether it counts towards the hit rate.
    pub is_measured: bool,
}

impl CacheRules {
    pub(super) fn evicts_by_lookahead(&self) -> bool {
        self.policy == CachePolicy::Lookahead && !self.holds_all
    }

    /// The slots that it starts with. Hashed keys fill its shards unevenly, and all take as many slots as
    /// the fullest, so each has room for five standard deviations more.
    pub fn slots(&self) -> usize {
        let share = self.capacity.div_ceil(self.shards);
        if self.shards == 1 { share } else { self.shards * (share + 5 * share.isqrt()) }
    }

    pub fn lookahead_steps(&self) -> usize {
        (self.round_steps - 1).max(if self.evicts_by_lookahead() { self.horizon } else { 0 })
    }

    /// `None` where no other worker can make a copy stale.
    #[inline]
    pub(super) fn staleness(&self) -> Option<Staleness> {
        (self.writers > 1).then_some(Staleness { bound: self.bound, writers: self.writers })
    }

    /// Whether a worker has used up its share of what may be held back of a row with `updates`.
    #[inline]
    pub(super) fn must_send(&self, unsent: u32, updates: u32) -> bool {
        let limit = self.staleness().map_or(self.bound, |staleness| staleness.limit(updates));
        u64::from(unsent) * u64::from(self.writers) >= limit.into()
    }

    /// What a copy's change is multiplied by, if the job has made `updates` to its row in `steps`.
    /// Each copy takes a whole step of Adam, where a shared row would take one for all its writers.
    pub(super) fn damping(&self, updates: u32, steps: u64) -> f32 {
        if self.damping_power == 0.0 {
            return 1.0;
        }
        let writers = self.writers as f32;
        let chance_of_use = match self.is_dense {
            true => 1.0,
            false => (updates as f32 / steps.max(1) as f32 / writers).min(1.0),
        };
        let share = self.writers_per_update as f32 / (1.0 + (writers - 1.0) * chance_of_use);
        libm::powf(share.min(1.0), self.damping_power)
    }

    /// The most steps of a round that begins with step `first`, after `taken` steps of this
    /// process. Rounds start short, as all rows are
    /// young then, and end at multiples of `round_steps`, so that the tables' rounds share a message.
    pub(super) fn round_from(&self, first: u64, taken: u64) -> usize {
        let (done, longest) = (first - 1, self.round_steps as u64);
        let while_young = match self.writers {
            1 => longest,
            _ => 1 + taken / u64::from(Staleness::UPDATES_PER_MISSING_UPDATE),
        };
        while_young.min(longest - done % longest) as usize
    }
}
