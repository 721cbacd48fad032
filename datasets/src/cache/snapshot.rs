//! A job's own copy of its data, which neither a change to the source nor the cache's pruning reaches.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use sparsemill_core::files::PRIVATE_MODE;

use super::format;
use crate::{DataError, Dataset};

impl Dataset {
    /// Creates the file `path`. It takes no room if it can be a second name of the cache's entry.
    pub fn save_snapshot(&self, path: &Path) -> io::Result<()> {
        if self.cache_entry.as_ref().is_some_and(|entry| fs::hard_link(entry, path).is_ok()) {
            return Ok(());
        }
        let mut file =
            File::options().write(true).create_new(true).mode(PRIVATE_MODE).open(path)?;
        // Syncing lets other hosts read it, and reports a full disk.
        format::write(self, "", &mut file).and_then(|()| file.sync_data())
    }

    pub fn open_snapshot(path: &Path) -> Result<Self, DataError> {
        let problem = "is the job's copy of its data, and is missing or damaged; start the job \
                       again with --resume";
        format::load(path, None).ok_or_else(|| DataError::unusable(path.display(), problem))
    }
}
