//! The roles of a job, and the figures that its workers report.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Role {
    Scheduler,
    Server,
    Worker,
    /// A worker of a pipeline's later stage, which has this number.
    Stage(u8),
}

impl Role {
    pub const DAEMONS: [Self; 3] = [Self::Scheduler, Self::Server, Self::Worker];
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scheduler => f.write_str("scheduler"),
            Self::Server => f.write_str("server"),
            Self::Worker => f.write_str("worker"),
            Self::Stage(number) => write!(f, "stage {number} worker"),
        }
    }
}

/// As one word, for files and their names.
impl From<Role> for String {
    fn from(role: Role) -> Self {
        if let Role::Stage(number) = role { format!("stage-{number}") } else { role.to_string() }
    }
}

impl TryFrom<String> for Role {
    type Error = String;

    fn try_from(word: String) -> Result<Self, String> {
        let stage = word.strip_prefix("stage-").and_then(|number| number.parse().ok());
        let daemon = Self::DAEMONS.into_iter().find(|role| role.to_string() == word);
        daemon.or(stage.map(Self::Stage)).ok_or(word)
    }
}

/// One process of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId {
    pub role: Role,
    pub rank: u32,
}

impl NodeId {
    pub const SCHEDULER: Self = Self { role: Role::Scheduler, rank: 0 };

    /// For the names of its files.
    pub fn label(self) -> String {
        match self.role {
            Role::Scheduler => self.role.to_string(),
            role => format!("{}-{}", String::from(role), self.rank),
        }
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.role {
            Role::Scheduler => f.write_str("the scheduler"),
            role => write!(f, "{role} {}", self.rank),
        }
    }
}

/// How held-out items ranked. Counts, unlike means, add up to the same bits however the users
/// are divided.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankCounts {
    pub users: u64,
    /// Users by rank, for the ranks below k.
    pub hits: Vec<u64>,
    /// A bit for each item that is in some user's top k. Empty unless the whole catalogue is ranked.
    pub covered: Vec<u64>,
}

impl RankCounts {
    pub fn record(&mut self, rank: usize, k: usize) {
        self.users += 1;
        if rank < k {
            self.hits.resize(self.hits.len().max(rank + 1), 0);
            self.hits[rank] += 1;
        }
    }

    pub fn cover(&mut self, item: u32) {
        let word = item as usize / 64;
        self.covered.resize(self.covered.len().max(word + 1), 0);
        self.covered[word] |= 1 << (item % 64);
    }

    pub fn absorb(&mut self, other: &Self) {
        self.covered.resize(self.covered.len().max(other.covered.len()), 0);
        self.covered.iter_mut().zip(&other.covered).for_each(|(all, bits)| *all |= bits);
        self.users += other.users;
        self.hits.resize(self.hits.len().max(other.hits.len()), 0);
        self.hits.iter_mut().zip(&other.hits).for_each(|(sum, count)| *sum += count);
    }

    pub fn hit_rate(&self) -> f64 {
        self.hits.iter().sum::<u64>() as f64 / self.users as f64
    }

    pub fn ndcg(&self) -> f64 {
        self.mean_gain(|rank| (rank + 2.0).log2())
    }

    pub fn mrr(&self) -> f64 {
        self.mean_gain(|rank| rank + 1.0)
    }

    fn mean_gain(&self, discount: fn(f64) -> f64) -> f64 {
        let gains = self.hits.iter().zip(0u32..).map(|(&n, rank)| n as f64 / discount(rank.into()));
        gains.fold(0.0, |sum, gain| sum + gain) / self.users as f64
    }
}

/// The model's ranks and the popularity baseline's, on the same candidates.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evaluation {
    pub k: u32,
    pub negatives: u32,
    /// In the catalogue.
    pub items: u32,
    pub model: RankCounts,
    pub popularity: RankCounts,
}

impl Evaluation {
    pub fn absorb(&mut self, other: &Self) {
        (self.k, self.negatives, self.items) = (other.k, other.negatives, other.items);
        self.model.absorb(&other.model);
        self.popularity.absorb(&other.popularity);
    }

    /// For the model and for popularity, the share of the catalogue that is in some user's top k.
    /// Among sampled negatives that would only measure the sampling.
    pub fn coverage(&self) -> Option<[f64; 2]> {
        let share = |counts: &RankCounts| {
            f64::from(counts.covered.iter().map(|bits| bits.count_ones()).sum::<u32>())
                / f64::from(self.items)
        };
        (self.negatives == crate::settings::ALL_NEGATIVES)
            .then(|| [&self.model, &self.popularity].map(share))
    }
}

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
    pub staleness: Spread,
    /// For each use of a cached embedding row in a step, the steps since it was fetched.
    pub cache_age: Spread,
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
pub struct Spread {
    pub count: u64,
    pub sum: u64,
    pub max: u64,
}

impl Spread {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_follow_the_ranks_below_k() {
        let (mut first, mut second) = (RankCounts::default(), RankCounts::default());
        [0, 10].into_iter().for_each(|rank| first.record(rank, 10));
        [2, 99].into_iter().for_each(|rank| second.record(rank, 10));
        first.absorb(&second);
        assert_eq!(first.hit_rate(), 0.5);
        assert_eq!(first.ndcg(), (1.0 + 0.5) / 4.0);
        assert_eq!(first.mrr(), (1.0 + 1.0 / 3.0) / 4.0);
    }
}
