//! Parsed data on disk, so that one process parses and the others map the result.

mod format;
mod key;
mod prune;
mod snapshot;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sparsemill_core::settings::DataSettings;

use crate::lock::FileLock;
use crate::{DataError, Dataset, Observer};
use key::Key;
pub(crate) use prune::{Bounds, prune};

/// How long another process's parse is waited for, before parsing here as well.
const LOCK_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct Request<'a> {
    pub files: &'a [PathBuf],
    /// The sum that parsing will check the files against, if any.
    pub checked_sum: Option<&'a str>,
    pub settings: &'a DataSettings,
}

impl Request<'_> {
    fn key(&self) -> Result<Key, DataError> {
        Key::new(self.files, self.checked_sum, self.settings)
    }

    /// Trouble with the cache itself is never an error: the data is then kept in memory.
    pub fn load_or_parse(
        &self,
        folder: &Path,
        observer: &dyn Observer,
        parse: impl FnOnce() -> Result<Dataset, DataError>,
    ) -> Result<Dataset, DataError> {
        let key = self.key()?;
        let name = key.entry_name();
        let path = folder.join(&name);
        // A folder that cannot be made private is another user's, and is not read either.
        let private = prune::make_private(folder);
        let is_usable = private.is_ok();
        let load = || {
            let cached = is_usable.then(|| format::load(&path, Some(&name)))??;
            // The time of its last use decides when it is dropped. The cache may be read-only.
            let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
            Some(cached)
        };
        if let Some(cached) = load() {
            return Ok(cached);
        }
        let lock =
            private.and_then(|()| FileLock::acquire(folder, &key.source, LOCK_TIMEOUT, observer));
        if let Some(cached) = load() {
            return Ok(cached);
        }
        let parsed = parse()?;
        if self.key()? != key {
            let problem = "changed while it was being read; run again once it is complete";
            return Err(DataError::unusable(&self.settings.source, problem));
        }
        // It is not synced: an entry that a crash has torn fails its checksum and is rebuilt.
        let stored = lock.and_then(|lock| {
            lock.write_to(&path).private().write_with(|file| format::write(&parsed, &name, file))
        });
        if let Err(cause) = stored {
            observer.note(&format!(
                "Cannot cache the parsed data in {}: {cause}. It is kept in memory; set \
                 SPARSEMILL_CACHE to a writable folder to parse only once.",
                folder.display()
            ));
        }
        // The mapped form is shared between processes, and lets the parsed one be freed.
        Ok(load().unwrap_or(parsed))
    }
}
