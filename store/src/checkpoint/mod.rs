//! Checkpoints; `docs/outputs.md` has the format. While training stands still, each process copies its
//! rows, or those that have changed, into pieces in a draft folder. While training goes on, it makes
//! them durable, and the scheduler commits them with a manifest.

mod chain;
mod cleanup;
mod dir;
mod draft;
mod fold;
mod local;
mod manifest;
mod records;
mod saved_rows;
mod storage;
#[cfg(test)]
mod tests;

use sparsemill_core::{Failure, Result};

pub use self::chain::{Chain, Committed};
pub use self::cleanup::OwnFiles;
pub use self::dir::{CheckpointDir, draft_name};
pub use self::draft::{Draft, TableWriter};
pub use self::local::LocalFolder;
pub use self::manifest::{Best, Manifest, Position};
pub use self::records::Record;
pub use self::saved_rows::SavedRows;
pub use self::storage::{Listed, Storage};

/// Within a run folder.
pub const FOLDER: &str = "checkpoints";

/// A file of a folder, as a [`Storage`] names it. Names come from other processes and from manifests,
/// and must not lead out of the folder.
fn path_of(folder: &str, file: &str) -> Result<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    let is_bad =
        |name: &&str| name.is_empty() || name.starts_with('.') || !name.chars().all(is_plain);
    match [folder, file].into_iter().find(is_bad) {
        None => Ok(format!("{folder}/{file}")),
        Some(name) => Err(Failure::run(format!("{name:?} cannot name a part of a checkpoint"))),
    }
}

/// Why a checkpoint cannot be used.
#[derive(Debug)]
enum Fault {
    /// It is not what was written, so an earlier one is better.
    Damaged(String),
    /// It may well be sound, so it must not be passed over.
    Unreadable(Failure),
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::Unreadable(failure)
    }
}

impl Fault {
    /// For a checkpoint that has no alternative.
    fn within(self, storage: &dyn Storage, folder: &str) -> Failure {
        match self {
            Self::Damaged(damage) => {
                Failure::input(format!("cannot read {}: {damage}", storage.locate(folder)))
            }
            Self::Unreadable(failure) => failure,
        }
    }
}
