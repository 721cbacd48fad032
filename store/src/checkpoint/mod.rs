//! Checkpoints on disk; `docs/outputs.md` has the format. Each process writes the rows that it
//! keeps as pieces, into a draft folder. The scheduler adds a manifest, and commits by renaming.

mod cleanup;
mod dir;
mod manifest;
mod piece;
mod saved_rows;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use sparsemill_core::{Failure, Result};

pub use self::cleanup::OwnFiles;
pub use self::dir::{CheckpointDir, draft_name};
pub use self::manifest::{Best, Manifest, Position};
pub use self::piece::PieceWriter;
pub use self::saved_rows::SavedRows;

/// Within a run folder.
pub const FOLDER: &str = "checkpoints";

/// The checkpoint, or draft, that an order names.
pub fn folder_of(run: &Path, name: &str) -> Result<PathBuf> {
    child(&run.join(FOLDER), name)
}

/// Names come from other processes and from manifests, and must not lead out of the folder.
fn child(folder: &Path, name: &str) -> Result<PathBuf> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    match !name.is_empty() && !name.starts_with('.') && name.chars().all(is_plain) {
        true => Ok(folder.join(name)),
        false => Err(Failure::run(format!("{name:?} cannot name a part of a checkpoint"))),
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

impl Fault {
    fn reading(path: &Path, cause: std::io::Error) -> Self {
        match (cause.kind(), path.file_name()) {
            (std::io::ErrorKind::NotFound, Some(name)) => {
                Self::Damaged(format!("{} is missing", name.display()))
            }
            _ => Self::Unreadable(Failure::reading(path, cause)),
        }
    }
}
