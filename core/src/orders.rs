//! What the scheduler has members do, and what they answer. It gives the next order once all have
//! answered, so each order is also a barrier.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::metrics::Counts;
use crate::traffic::Traffic;

/// Folders are named within the run's `checkpoints/`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Give every table its first rows, or a checkpoint's. This worker has taken `steps` steps.
    Load {
        checkpoint: Option<String>,
        steps: u64,
    },
    /// Share out what is left of an epoch that other workers have begun. `done` is as for
    /// [`share_of`](crate::division::share_of).
    Divide {
        epoch: u32,
        done: Vec<Vec<u64>>,
    },
    Train(Box<StepRange>),
    /// Print or dump what is due at the job's step `step`, which the step range is about to take.
    Inspect {
        range: Box<StepRange>,
        step: u64,
    },
    Evaluate,
    /// Send the servers the optimizer state of cached rows.
    FlushState,
    /// Write the rows that this process keeps. It is the only order that servers get.
    Save {
        folder: String,
    },
    /// Send the servers the rows that this worker holds, for worker 0 to read.
    PushHeldRows,
    /// The weights are those of this epoch.
    WriteModel {
        epoch: u32,
    },
    /// The job is done.
    Exit,
}

impl Order {
    /// Completes "waiting for worker 1 to …".
    pub fn purpose(&self) -> &'static str {
        match self {
            Self::Load { .. } | Self::Divide { .. } => "load the tables",
            Self::Train(_) => "finish its steps",
            Self::Inspect { .. } => "print or dump its values",
            Self::Evaluate => "evaluate",
            Self::FlushState | Self::Save { .. } => "save its part of a checkpoint",
            Self::PushHeldRows | Self::WriteModel { .. } | Self::Exit => "save the model",
        }
    }
}

/// Steps that a worker takes without meeting the others: an epoch, or the part of one between two
/// checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepRange {
    pub epoch: u32,
    /// The optimizer's steps before this epoch's first.
    pub steps_before: u64,
    pub from: EpochStats,
    /// The worker stops when it has taken this many of the epoch's steps, unless it is paused.
    pub until: u64,
}

/// One worker's part of an epoch so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EpochStats {
    pub steps: u64,
    pub samples: u64,
    pub loss_sum: f64,
    pub traffic: Traffic,
}

impl EpochStats {
    /// Adds another worker's samples, loss and traffic.
    pub fn absorb(&mut self, other: &Self) {
        self.samples += other.samples;
        self.loss_sum += other.loss_sum;
        self.traffic.absorb(&other.traffic);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// Comes before any order, once the data is loaded. `samples` is this worker's share of an epoch.
    Ready {
        data: DataIdentity,
        samples: u64,
        steps_per_epoch: u64,
    },
    /// Every update of the step range has been applied.
    Trained(EpochStats),
    /// The line to print, if one is due.
    Inspected(Option<String>),
    /// A worker whose evaluation was cut short answers `Done` instead.
    Evaluated(Counts),
    Saved(Vec<Piece>),
    Done,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataIdentity {
    /// A hash of the ids and the split, in hexadecimal.
    pub fingerprint: String,
    /// Its counts, in words.
    pub size: String,
}

impl DataIdentity {
    pub fn difference_from(&self, other: &Self) -> Option<String> {
        let size = &self.size;
        (self.fingerprint != other.fingerprint).then(|| match *size == other.size {
            true => format!("both have {size}, but the ids or pairs differ"),
            false => format!("{size}, against {}", other.size),
        })
    }
}

/// One file of a checkpoint: some columns of some rows of a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub file: String,
    pub table: String,
    pub columns: Range<usize>,
    pub rows: u64,
    pub bytes: u64,
    pub crc32: u32,
}
