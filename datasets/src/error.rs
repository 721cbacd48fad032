//! What can go wrong with data. Each message names the cause and the fix.

use std::io;
use std::path::{Path, PathBuf};

use sparsemill_columns::{Error, Location};
use sparsemill_core::text::escape_controls;

#[derive(Debug, thiserror::Error)]
pub enum DataError {
    #[error("{name:?} is not a known {kind}; choose from {choices}")]
    UnknownName { kind: &'static str, name: String, choices: String },

    /// A file or folder that cannot be used as a whole.
    #[error("{place}: {problem}")]
    Unusable { place: String, problem: String },

    #[error("{location}: {problem}; correct the row, or set data.on_bad_row to skip")]
    BadRow { location: Location, problem: String },

    /// A fault that skipping a row would not mend.
    #[error("{location}: {problem}")]
    BadLine { location: Location, problem: String },

    #[error(
        "cannot download {url}: {cause}. Try again, or download it elsewhere and save it as {}",
        path.display()
    )]
    Download { url: String, path: PathBuf, cause: String },

    #[error(
        "the download from {url} has sha256 {found}, not {expected}, and was discarded. Try \
         again. GroupLens may have replaced the archive, as it does ml-latest-small: if so, \
         download the zip yourself and pass its path as the data source"
    )]
    WrongDownload { url: String, expected: &'static str, found: String },

    #[error(
        "{} has sha256 {found}, not {expected}. Delete it to download it again. GroupLens may \
         have replaced the archive, as it does ml-latest-small: to use this zip as it is, pass \
         its path as the data source",
        path.display()
    )]
    WrongArchive { path: PathBuf, expected: &'static str, found: String },

    #[error("cannot write {}: {cause}; {fix}", path.display())]
    Write { path: PathBuf, cause: io::Error, fix: &'static str },

    #[error("there is no folder to download into; set SPARSEMILL_CACHE to one")]
    NoCacheFolder,
}

impl DataError {
    /// Whether the fault is in what the user gave, and not in the machine or the network.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::UnknownName { .. }
            | Self::Unusable { .. }
            | Self::BadRow { .. }
            | Self::BadLine { .. }
            | Self::WrongArchive { .. } => true,
            Self::Download { .. }
            | Self::WrongDownload { .. }
            | Self::Write { .. }
            | Self::NoCacheFolder => false,
        }
    }

    pub(crate) fn unusable(place: impl ToString, problem: impl Into<String>) -> Self {
        Self::Unusable {
            place: escape_controls(&place.to_string()),
            problem: escape_controls(&problem.into()),
        }
    }

    pub(crate) fn unreadable(path: &Path, cause: &io::Error) -> Self {
        Error::unreadable(&path.display().to_string(), cause).into()
    }
}

impl From<Error> for DataError {
    fn from(error: Error) -> Self {
        match error {
            Error::Unusable { place, problem } => Self::unusable(place, problem),
            Error::BadLine { location, problem } => {
                Self::BadLine { location, problem: escape_controls(&problem) }
            }
            Error::Scratch(cause) => {
                let fix = "set TMPDIR to a writable folder with room, or pass a plain file";
                Self::Write { path: std::env::temp_dir(), cause, fix }
            }
        }
    }
}

impl From<DataError> for sparsemill_core::Failure {
    fn from(error: DataError) -> Self {
        if error.is_bad_input() { Self::input(error) } else { Self::run(error) }
    }
}
