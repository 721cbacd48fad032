//! What a worker has sent and received, and how stale its rows were.

use serde::{Deserialize, Serialize};

/// Between workers and servers, during training.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    pub bytes: u64,
    pub requests: u64,
    pub rows_pulled: u64,
    pub rows_pushed: u64,
    pub wait_seconds: f64,
    /// For each pull, the earlier steps of the slowest worker that had not reached the server.
    pub staleness: MeanAndMax,
    /// For each use of a cached embedding row in a step, the steps since it was fetched.
    pub cache_age: MeanAndMax,
    pub cache_fetches: u64,
}

impl Traffic {
    pub fn absorb(&mut self, other: &Self) {
        self.bytes += other.bytes;
        self.requests += other.requests;
        self.rows_pulled += other.rows_pulled;
        self.rows_pushed += other.rows_pushed;
        self.wait_seconds += other.wait_seconds;
        self.staleness.absorb(other.staleness);
        self.cache_age.absorb(other.cache_age);
        self.cache_fetches += other.cache_fetches;
    }

    /// The share of uses that needed no fetch; `None` with no cache.
    pub fn cache_hit_rate(&self) -> Option<f64> {
        let uses = self.cache_age.count;
        (uses > 0).then(|| uses.saturating_sub(self.cache_fetches) as f64 / uses as f64)
    }
}

/// The mean and the largest of some whole numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeanAndMax {
    pub count: u64,
    pub sum: u64,
    pub max: u64,
}

impl MeanAndMax {
    #[inline]
    pub fn record(&mut self, value: u64) {
        self.absorb(Self { count: 1, sum: value, max: value });
    }

    #[inline]
    pub fn absorb(&mut self, other: Self) {
        *self = Self {
            count: self.count + other.count,
            sum: self.sum + other.sum,
            max: self.max.max(other.max),
        };
    }

    pub fn mean(&self) -> f64 {
        self.sum as f64 / self.count.max(1) as f64
    }
}
