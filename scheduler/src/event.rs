//! What the scheduler makes known about a job.

use serde::{Deserialize, Serialize};
use sparsemill_core::Notice;
use sparsemill_core::metrics::Metrics;
use sparsemill_core::node::NodeId;
use sparsemill_core::orders::EpochStats;
use sparsemill_core::traffic::Traffic;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// Every server and worker has joined, or one has taken the place of another.
    Assembled(Vec<Process>),
    /// It has died or frozen, and the job waits for another to take its place.
    Lost(Process),
    /// The epoch has begun, and this many of its samples are done.
    Progress {
        epoch: u32,
        samples: u64,
        of: u64,
    },
    /// Takes the place of `Progress` outside training, as a sign of life.
    Idle,
    Epoch(Box<EpochSummary>),
    Note(Notice),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    #[serde(flatten)]
    pub node: NodeId,
    pub pid: u32,
    /// Where it listens or, for a worker, where it connected from.
    pub address: String,
}

/// An epoch's figures for the whole job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EpochSummary {
    pub epoch: u32,
    /// Under `data.follow`, the one that its rows are from.
    pub file: Option<String>,
    pub workers: Vec<EpochStats>,
    /// What other workers had done of it, before it was divided again.
    pub earlier: EpochStats,
    pub train_seconds: f64,
    /// Empty if the epoch was not evaluated.
    pub metrics: Metrics,
    pub eval_seconds: f64,
    /// How long training has stood still for checkpoints, since the epoch before was recorded.
    pub checkpoint_seconds: f64,
}

impl EpochSummary {
    fn total(&self) -> EpochStats {
        let mut total = self.earlier;
        self.workers.iter().for_each(|stats| total.absorb(stats));
        total
    }

    pub fn samples(&self) -> u64 {
        self.total().samples
    }

    pub fn loss(&self) -> f64 {
        self.total().loss_sum / self.samples() as f64
    }

    pub fn samples_per_second(&self) -> f64 {
        self.samples() as f64 / self.train_seconds
    }

    pub fn traffic(&self) -> Traffic {
        self.total().traffic
    }
}
