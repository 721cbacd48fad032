//! What the scheduler has members do, and what they answer. It gives the next order once all have
//! answered, so each order is also a barrier.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::metrics::Counts;
use crate::stream::{Reading, Segment};
use crate::traffic::Traffic;

/// Folders are named within the run's `checkpoints/`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// For a server: replace the rows of some tables with those of a checkpoint.
    Restore {
        checkpoint: String,
        tables: RestoredTables,
    },
    /// Give the tables that no server has restored a checkpoint's rows, or all tables their first
    /// rows.
    Load {
        checkpoint: Option<String>,
    },
    /// Share out an epoch that other workers have begun, or whose rows are a `segment`. `done` is as
    /// for [`share_of`](crate::division::share_of).
    Divide {
        epoch: u32,
        done: Vec<Vec<u64>>,
        segment: Option<Box<Segment>>,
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
    /// For servers too: write the rows that this process keeps. Unless the checkpoint `is_whole`,
    /// those that have changed since the last one will do.
    Save {
        folder: String,
        is_whole: bool,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RestoredTables {
    /// The workers have created them.
    Named(Vec<String>),
    /// For a server that replaces a lost one: [`Saved::specs`] of that one.
    Described(Vec<Value>),
}

impl Order {
    /// Completes "waiting for worker 1 to …".
    pub fn purpose(&self) -> &'static str {
        match self {
            Self::Restore { .. } | Self::Load { .. } => "load the tables",
            Self::Divide { .. } => "read its part of the data",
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
        /// The tables that the servers restore by themselves.
        on_servers: Vec<String>,
    },
    Read(Reading),
    /// Every update of the step range has been applied.
    Trained(EpochStats),
    /// The line to print, if one is due.
    Inspected(Option<String>),
    /// A worker whose evaluation was cut short answers `Done` instead.
    Evaluated(Counts),
    /// The pieces are written, and the member goes on to make them durable.
    Saved(Saved),
    Done,
}

/// One process's part of a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub pieces: Vec<Piece>,
    /// The tables of which it has written only the rows that changed.
    pub partial: Vec<String>,
    /// For each table whose rows expire, the step before which a last update is too old.
    pub expired_before: BTreeMap<String, u64>,
    /// A server's tables, as it describes them.
    pub specs: Vec<Value>,
}

impl Saved {
    pub fn absorb(&mut self, other: Self) {
        self.pieces.extend(other.pieces);
        self.partial.extend(other.partial);
        for (table, step) in other.expired_before {
            let latest = self.expired_before.entry(table).or_default();
            *latest = step.max(*latest);
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataIdentity {
    /// A hash of the ids and the split, in hexadecimal.
    pub fingerprint: String,
    /// Its counts, in words.
    pub size: String,
    /// For a followed folder: what its first file showed of the columns, since that file may go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Value>,
}

impl DataIdentity {
    pub fn new(fingerprint: impl Into<String>, size: impl Into<String>) -> Self {
        Self { fingerprint: fingerprint.into(), size: size.into(), columns: None }
    }

    pub fn difference_from(&self, other: &Self) -> Option<String> {
        let size = &self.size;
        (self.fingerprint != other.fingerprint).then(|| match *size == other.size {
            true => format!("both have {size}, but the ids or pairs differ"),
            false => format!("{size}, against {}", other.size),
        })
    }
}

/// One file of a checkpoint: some columns of some rows of a table. `docs/outputs.md` has the format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub file: String,
    pub table: String,
    pub columns: Range<usize>,
    pub rows: u64,
    pub bytes: u64,
    pub crc32: u32,
    /// Its first and its last key. The first release does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<[u64; 2]>,
    /// If its keys are all of one row group: that group, and how many there are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub row_group: Option<[usize; 2]>,
    /// Where it is, if not beside the manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// Of two records for one row, that of the higher layer counts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub layer: u64,
    /// Whether each record ends with the step of its row's last update.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_last_updates: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
