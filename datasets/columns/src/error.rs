//! What can go wrong with a file. Each message names the cause and the fix.

use std::fmt;
use std::io::{self, ErrorKind};

#[derive(Debug)]
pub enum Error {
    /// The file cannot be used as a whole. `problem` completes a sentence about it.
    Unusable { place: String, problem: String },
    /// A fault that skipping a row would not mend.
    BadLine { location: Location, problem: String },
    /// A temporary file cannot be written.
    Scratch(io::Error),
}

impl Error {
    pub fn unusable(place: &str, problem: impl Into<String>) -> Self {
        Self::Unusable { place: place.into(), problem: problem.into() }
    }

    pub fn unreadable(place: &str, cause: &io::Error) -> Self {
        let problem = match cause.kind() {
            ErrorKind::NotFound => "no such file or folder; check the path".into(),
            _ => format!("cannot be read: {cause}; check the path and its permissions"),
        };
        Self::unusable(place, problem)
    }

    pub(crate) fn damaged(place: &str, cause: io::Error) -> Self {
        let problem = match cause.kind() {
            ErrorKind::StorageFull => return Self::Scratch(cause),
            ErrorKind::FileTooLarge => cause.to_string(),
            _ => format!(
                "cannot be read to its end: {cause}; it is cut short or damaged, so get it again"
            ),
        };
        Self::unusable(place, problem)
    }

    pub(crate) fn malformed(place: &str, format: &str, cause: impl fmt::Display) -> Self {
        let problem = format!("cannot be read as {format} ({cause}); get it again, or use CSV");
        Self::unusable(place, problem)
    }
}

/// Where a row starts.
#[derive(Debug)]
pub struct Location {
    pub place: String,
    /// `line`, or `row` in a format with no lines.
    pub unit: &'static str,
    /// From 1.
    pub number: u64,
}

impl Location {
    pub fn fault(self, problem: impl Into<String>) -> Error {
        Error::BadLine { location: self, problem: problem.into() }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} {}", self.place, self.unit, self.number)
    }
}

/// Some libraries panic on a damaged file.
pub(crate) fn guarded<T, E: fmt::Display>(
    place: &str,
    format: &str,
    read: impl FnOnce() -> Result<T, E>,
) -> Result<T, Error> {
    match std::panic::catch_unwind(std::panic::AssertUnwindSafe(read)) {
        Ok(result) => result.map_err(|cause| Error::malformed(place, format, cause)),
        Err(_) => Err(Error::malformed(place, format, "its contents do not add up")),
    }
}

/// The first of some names from the user's files, as they may appear in a message.
pub fn listed(names: &[String]) -> String {
    const MAX_NAMES: usize = 20;
    let first = Vec::from_iter(names.iter().take(MAX_NAMES).map(|name| shown(name.as_bytes())));
    match names.len() - first.len() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// Part of a file as it may appear in a message: short, quoted, and free of control characters.
pub fn shown(bytes: &[u8]) -> String {
    const MAX_BYTES: usize = 60;
    let ellipsis = if bytes.len() > MAX_BYTES { "..." } else { "" };
    format!("{:?}{ellipsis}", String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_BYTES)]))
}
