//! What the scheduler needs done in the run folder. It goes on only when that is done, and keeps
//! its heartbeats going meanwhile.

use sparsemill_core::Notice;
use sparsemill_core::orders::DataIdentity;
use sparsemill_store::checkpoint::Manifest;

use crate::EpochSummary;

#[derive(Debug, PartialEq)]
pub enum FolderTask {
    /// Find where to start, and forget the epochs that were recorded beyond there.
    Open(DataIdentity),
    Record(Box<EpochSummary>),
    Commit {
        draft: String,
        manifest: Box<Manifest>,
    },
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
    /// With the checkpoint's name.
    Committed(String),
    Done,
}
