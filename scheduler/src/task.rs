//! What the scheduler needs done in the run folder. It keeps its heartbeats going meanwhile, and but
//! for a commit, goes on only when the task is done.

use sparsemill_core::Notice;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::stream::{Findings, StreamPosition};
use sparsemill_store::checkpoint::{Committed, Manifest};

use crate::EpochSummary;

#[derive(Debug, PartialEq)]
pub enum FolderTask {
    /// Find where to start, and forget the epochs that were recorded beyond there.
    Open(DataIdentity),
    Record(Box<EpochSummary>),
    /// As [`Chain::commit`](sparsemill_store::checkpoint::Chain::commit).
    Commit {
        draft: String,
        partial: Vec<String>,
        manifest: Box<Manifest>,
    },
    /// Wait a moment for a file that has new rows.
    Look(Box<StreamPosition>),
    /// A signal ends the job, and all is saved.
    Stop,
    /// The model is written.
    Close,
}

#[derive(Debug)]
pub enum TaskResult {
    /// With the checkpoint's name.
    Opened {
        checkpoint: Option<(String, Box<Manifest>)>,
        notes: Vec<Notice>,
    },
    /// The folder holds the finished run already, as the line says.
    Finished(String),
    Committed(Committed),
    Looked(Findings),
    Done,
}
