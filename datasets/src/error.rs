//! What can go wrong with data. Each message names the cause and the fix.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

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
        let problem = match cause.kind() {
            io::ErrorKind::NotFound => "no such file or folder; check the path".into(),
            _ => format!("cannot be read: {cause}; check the path and its permissions"),
        };
        Self::unusable(path.display(), problem)
    }
}

/// Where a row starts.
#[derive(Debug)]
pub struct Location {
    pub(crate) place: String,
    /// `line`, or `row` in a format with no lines.
    pub(crate) unit: &'static str,
    /// From 1.
    pub(crate) number: u64,
}

impl Location {
    pub(crate) fn fault(self, problem: impl Into<String>) -> DataError {
        DataError::BadLine { location: self, problem: escape_controls(&problem.into()) }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} {}", self.place, self.unit, self.number)
    }
}

/// The first of some names from the user's files, as they may appear in a message.
pub(crate) fn listed(names: &[String]) -> String {
    const MAX_NAMES: usize = 20;
    let first = Vec::from_iter(names.iter().take(MAX_NAMES).map(|name| shown(name.as_bytes())));
    match names.len() - first.len() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// Part of a file as it may appear in a message: short, quoted, and free of control characters.
pub(crate) fn shown(bytes: &[u8]) -> String {
    const MAX_BYTES: usize = 60;
    let ellipsis = if bytes.len() > MAX_BYTES { "..." } else { "" };
    format!("{:?}{ellipsis}", String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_BYTES)]))
}

impl From<DataError> for sparsemill_core::Failure {
    fn from(error: DataError) -> Self {
        if error.is_bad_input() { Self::input(error) } else { Self::run(error) }
    }
}
