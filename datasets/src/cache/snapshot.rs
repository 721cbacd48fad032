//! A job's own copy of its data, which neither a change to the source nor the cache's pruning reaches.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use sparsemill_core::files::PRIVATE_MODE;

use super::format;
use crate::clicks::ClickLog;
use crate::{DataError, Dataset};

impl Dataset {
    pub fn save_snapshot(&self, path: &Path) -> io::Result<()> {
        save(self.cache_entry.as_deref(), path, |file| format::write(self, "", file))
    }

    pub fn open_snapshot(path: &Path) -> Result<Self, DataError> {
        format::load(path, None).ok_or_else(|| lost(path))
    }
}

impl ClickLog {
    pub fn save_snapshot(&self, path: &Path) -> io::Result<()> {
        // Every other read of the file gives its own position.
        let mut from = &self.file;
        save(self.path.as_deref(), path, |file| {
            from.rewind().and_then(|()| io::copy(&mut from, file)).map(drop)
        })
    }

    pub fn open_snapshot(path: &Path) -> Result<Self, DataError> {
        Self::at(path).ok_or_else(|| lost(path))
    }
}

/// Creates the file `path`. It takes no room if it can be a second name of the cache's `entry`.
pub(crate) fn save(
    entry: Option<&Path>,
    path: &Path,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    if entry.is_some_and(|entry| fs::hard_link(entry, path).is_ok()) {
        return Ok(());
    }
    let mut file = File::options().write(true).create_new(true).mode(PRIVATE_MODE).open(path)?;
    // Syncing lets other hosts read it, and reports a full disk.
    write(&mut file).and_then(|()| file.sync_data())
}

pub(crate) fn lost(path: &Path) -> DataError {
    let problem = "is the job's copy of its data, and is missing or damaged; start the job again \
                   with --resume";
    DataError::unusable(path.display(), problem)
}
