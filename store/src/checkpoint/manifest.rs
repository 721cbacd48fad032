//! What a checkpoint holds, and how far the job had come. These types are the format: a change to
//! them must still read every earlier version.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sparsemill_core::orders::{DataIdentity, EpochStats, Piece};
use sparsemill_core::stream::StreamPosition;
use sparsemill_core::{Failure, Result};

use super::{Fault, Storage, path_of};
use crate::TableSpec;

pub(super) const FILE: &str = "manifest.json";
const FORMAT_VERSION: u64 = 2;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub position: Position,
    pub data: DataIdentity,
    /// Those that all processes agreed on, as text.
    pub settings: BTreeMap<String, String>,
    pub global_batch_size: u64,
    pub pieces: Vec<Piece>,
    /// For each table whose rows expire: a record that was last updated before this step does not count.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub expired_before: BTreeMap<String, u64>,
    /// Those of a server on its own, which has no job to describe them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<TableSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// Those whose line is in `metrics.jsonl`.
    pub epochs_done: u32,
    /// The optimizer's steps before the next epoch's first.
    pub steps_before: u64,
    /// Each worker's part of the next epoch; empty if that has not begun.
    #[serde(rename = "tallies")]
    pub worker_stats: Vec<EpochStats>,
    /// The parts of the workers that had that epoch before, for each time that it was divided again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_stats: Vec<Vec<EpochStats>>,
    pub train_seconds: f64,
    pub best: Option<Best>,
    /// Under `data.follow`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stream: Option<StreamPosition>,
}

/// The epoch that has done best on validation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Best {
    pub epoch: u32,
    /// The value of the metric that the model is chosen by. Format 1 names it for the first such metric.
    #[serde(rename = "ndcg")]
    pub objective: f64,
    /// The one that has its weights; `None` within that checkpoint itself.
    pub checkpoint: Option<String>,
    pub evaluations_since: u32,
}

impl Position {
    /// The optimizer's steps that every worker has taken.
    pub fn least_steps(&self) -> u64 {
        self.steps_before + self.worker_stats.iter().map(|stats| stats.steps).min().unwrap_or(0)
    }

    /// The optimizer's steps that the worker who is furthest has taken.
    pub fn latest_step(&self) -> u64 {
        self.steps_before + self.most_steps()
    }

    /// The sum of `earlier_stats`.
    pub fn earlier_total(&self) -> EpochStats {
        let mut total = EpochStats::default();
        self.earlier_stats.iter().flatten().for_each(|stats| total.absorb(stats));
        total
    }

    /// The steps into the epoch of the worker that is furthest.
    pub fn most_steps(&self) -> u64 {
        self.worker_stats.iter().map(|stats| stats.steps).max().unwrap_or(0)
    }
}

impl std::fmt::Display for Position {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.most_steps() {
            0 => write!(f, "the end of epoch {}", self.epochs_done),
            steps => write!(f, "step {steps} of epoch {}", self.epochs_done + 1),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format_version: u64,
    /// Of the text of `checkpoint`.
    crc32: u32,
    #[serde(borrow)]
    checkpoint: &'a RawValue,
}

/// All that every version has.
#[derive(Deserialize)]
struct Version {
    format_version: u64,
}

impl Manifest {
    /// The lowest that can express it.
    fn format_version(&self) -> u64 {
        let is_plain = |it: &Piece| it.folder.is_none() && it.layer == 0 && !it.has_last_updates;
        let is_of_job = self.tables.is_empty() && self.position.stream.is_none();
        if is_of_job && self.pieces.iter().all(is_plain) { 1 } else { FORMAT_VERSION }
    }

    /// Returns once it is durable.
    pub(super) fn write(&self, storage: &dyn Storage, folder: &str) -> Result<()> {
        let text = || {
            let checkpoint = &RawValue::from_string(serde_json::to_string_pretty(self)?)?;
            let crc32 = crc32fast::hash(checkpoint.get().as_bytes());
            let format_version = self.format_version();
            serde_json::to_string_pretty(&Envelope { format_version, crc32, checkpoint })
        };
        let (path, text) = (path_of(folder, FILE)?, text().map_err(Failure::run)? + "\n");
        storage.stage(&path, text.as_bytes()).and_then(|()| storage.persist(&path))
    }

    pub(super) fn read(storage: &dyn Storage, folder: &str) -> Result<Self, Fault> {
        let path = path_of(folder, FILE)?;
        let text =
            storage.read(&path, None)?.ok_or(Fault::Damaged(format!("{FILE} is missing")))?;
        let damaged = |cause: serde_json::Error| Fault::Damaged(format!("in {FILE}, {cause}"));
        let Version { format_version } = serde_json::from_slice(&text).map_err(damaged)?;
        if format_version > FORMAT_VERSION {
            let problem =
                format!("its format_version, {format_version}, needs a newer sparsemill; upgrade");
            return Err(Fault::Unreadable(Failure::reading(
                storage.locate(&path).as_ref(),
                problem,
            )));
        }
        let Envelope { crc32, checkpoint, .. } = serde_json::from_slice(&text).map_err(damaged)?;
        if format_version == 0 || crc32fast::hash(checkpoint.get().as_bytes()) != crc32 {
            return Err(Fault::Damaged(format!("{FILE} does not match its checksum")));
        }
        serde_json::from_str(checkpoint.get()).map_err(damaged)
    }
}
