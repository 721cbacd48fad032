//! Parsed data on disk, so that one process parses and the others map the result.

mod format;
mod key;
mod prune;
mod snapshot;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sparsemill_core::settings::DataSettings;

use crate::lock::FileLock;
use crate::{DataError, Dataset, Observer};
use key::Key;
pub(crate) use prune::{Bounds, make_private, prune};
pub(crate) use snapshot::{lost as lost_snapshot, save as save_snapshot};

/// How long another process's parse is waited for, before parsing here as well.
const LOCK_TIMEOUT: Duration = Duration::from_secs(300);
const LOG_LOCK_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

pub(crate) struct Request<'a> {
    pub files: &'a [PathBuf],
    /// What else the entry depends on, such as a sum that parsing checks the files against.
    pub variant: Option<&'a str>,
    pub settings: &'a DataSettings,
}

impl Request<'_> {
    fn key(&self) -> Result<Key, DataError> {
        Key::new(self.files, self.variant, self.settings)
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
        let load =
            || is_usable.then(|| format::load(&path, Some(&name)))?.inspect(|_| mark_used(&path));
        if let Some(cached) = load() {
            return Ok(cached);
        }
        let lock =
            private.and_then(|()| FileLock::acquire(folder, &key.source, LOCK_TIMEOUT, observer));
        if let Some(cached) = load() {
            return Ok(cached);
        }
        let parsed = parse()?;
        self.check_unchanged(&key)?;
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

    /// The entry, if it is there already.
    pub fn load<T>(&self, folder: &Path, open: impl Fn(&Path) -> Option<T>) -> Option<T> {
        let path = folder.join(self.key().ok()?.entry_name());
        open(&path).inspect(|_| mark_used(&path))
    }

    /// For data that `build` writes straight into the entry, and that `open` reads from there.
    /// `None` if the folder cannot be locked.
    pub fn load_or_build<T>(
        &self,
        folder: &Path,
        observer: &dyn Observer,
        open: impl Fn(&Path) -> Option<T>,
        build: impl FnOnce(&File) -> Result<(), DataError>,
    ) -> Result<Option<T>, DataError> {
        let key = self.key()?;
        let path = folder.join(key.entry_name());
        let load = || open(&path).inspect(|_| mark_used(&path));
        if let Some(cached) = load() {
            return Ok(Some(cached));
        }
        let lock = FileLock::acquire(folder, &key.source, LOG_LOCK_TIMEOUT, observer);
        let (None, Ok(lock)) = (load(), lock) else { return Ok(load()) };
        // It is synced, since no worker reads enough of it to check a sum.
        let written = lock.write_to(&path).private().synced().write_with(|file| {
            build(file).and_then(|()| self.check_unchanged(&key)).map_err(io::Error::other)
        });
        let fix = "set SPARSEMILL_CACHE to a writable folder with room";
        let unwritable = |cause| DataError::Write { path: path.clone(), cause, fix };
        written.map(|()| load()).map_err(|cause| cause.downcast().unwrap_or_else(unwritable))
    }

    fn check_unchanged(&self, key: &Key) -> Result<(), DataError> {
        if self.key()? == *key {
            return Ok(());
        }
        let problem = "changed while it was being read; run again once it is complete";
        Err(DataError::unusable(&self.settings.source, problem))
    }
}

/// The time of an entry's last use decides when it is dropped. The cache may be read-only.
fn mark_used(path: &Path) {
    let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
}
