//! How far a job has come in a folder that it follows. These types are part of the checkpoint format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A file as it was at some moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileState {
    pub bytes: u64,
    /// Seconds and nanoseconds.
    pub modified: [i64; 2],
    pub inode: u64,
    /// The checksum of its first bytes, by which a file that has grown is told from a new one.
    pub head_crc32: u32,
}

/// The rows of one file that are trained as an epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// Within the folder.
    pub file: String,
    pub state: FileState,
    /// The rows before them, which were trained before the file grew.
    pub skipped: u64,
    /// The file as it was then, perhaps under another name.
    pub earlier: Option<FileState>,
    /// `None` until the workers have counted them.
    pub rows: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamPosition {
    /// The files that are trained or set aside, by name. One whose name now has other content is
    /// kept under that name with a slash and a number after it, since it may turn up under another.
    pub files: BTreeMap<String, TakenFile>,
    pub current: Option<Segment>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TakenFile {
    /// As it was when it was last trained.
    pub state: FileState,
    /// Those that have been trained.
    pub rows: u64,
    /// As it was when it was found bad since then.
    pub set_aside: Option<FileState>,
}

impl StreamPosition {
    /// Counts the current segment's rows as trained. One whose rows were never counted is set aside.
    pub fn finish_segment(&mut self) {
        let Some(Segment { file, state, skipped, earlier, rows }) = self.current.take() else {
            return;
        };
        let is_displaced = |it: &TakenFile| it.rows > 0 && Some(&it.state) != earlier.as_ref();
        if let Some(displaced) = self.files.remove(&file).filter(is_displaced) {
            let FileState { modified: [seconds, nanos], .. } = displaced.state;
            self.files.insert(format!("{file}/{seconds}{nanos:09}"), displaced);
        }
        let taken = match rows {
            Some(rows) => TakenFile { state, rows: skipped + rows, set_aside: None },
            None => TakenFile {
                state: earlier.unwrap_or_default(),
                rows: skipped,
                set_aside: Some(state),
            },
        };
        self.files.insert(file, taken);
    }
}

/// What a look into the folder has shown.
#[derive(Debug, Default, PartialEq)]
pub struct Findings {
    pub next: Option<Segment>,
    /// Taken files that need not be remembered any more.
    pub forgotten: Vec<String>,
    pub warnings: Vec<String>,
}

/// What a worker has found in a segment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reading {
    Rows {
        count: u64,
        fingerprint: String,
        warnings: Vec<String>,
    },
    /// The file is not as it was found, so it is still being written.
    Changed,
    /// What is wrong with the file.
    Bad(String),
}
