//! A lock among processes, so that only one of them produces a file in a shared folder.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sparsemill_core::files::AtomicWrite;

use crate::Observer;

const POLL: Duration = Duration::from_millis(20);
/// A shorter wait is not worth a note.
const QUIET_WAIT: Duration = Duration::from_secs(2);

/// Held until it is dropped or its process dies.
pub(crate) struct FileLock {
    _file: File,
    /// Where a file is while it is being written.
    pub partial: PathBuf,
}

impl FileLock {
    pub fn acquire(
        folder: &Path,
        name: &str,
        timeout: Duration,
        observer: &dyn Observer,
    ) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let start = Instant::now();
        if let Some(lock) = Self::acquire_by(folder, name, start + timeout.min(QUIET_WAIT))? {
            return Ok(lock);
        }
        observer.note("Waiting for another process that is preparing the same data.");
        Self::acquire_by(folder, name, start + timeout)?.ok_or_else(|| {
            let lock = lock_path(folder, name);
            let cause = format!("another process has held {} for {timeout:?}", lock.display());
            io::Error::new(io::ErrorKind::TimedOut, cause)
        })
    }

    /// Unless a process holds the lock, removes its file and any partial file that has been left.
    pub fn clear_if_free(folder: &Path, name: &str) {
        if let Ok(Some(lock)) = Self::acquire_by(folder, name, Instant::now()) {
            let _ = (fs::remove_file(&lock.partial), fs::remove_file(lock_path(folder, name)));
        }
    }

    fn acquire_by(folder: &Path, name: &str, deadline: Instant) -> io::Result<Option<Self>> {
        let (path, partial) = (lock_path(folder, name), folder.join(format!("{name}.partial")));
        loop {
            let file = File::options().create(true).append(true).open(&path)?;
            let inode = file.metadata()?.ino();
            match file.try_lock() {
                // A lock on a file that has since been cleared keeps nobody out.
                Ok(()) if fs::metadata(&path).is_ok_and(|now| now.ino() == inode) => {
                    return Ok(Some(Self { _file: file, partial }));
                }
                Err(TryLockError::Error(cause)) => return Err(cause),
                _ if Instant::now() >= deadline => return Ok(None),
                _ => std::thread::sleep(POLL),
            }
        }
    }

    /// The temporary name is the lock's own, so the next holder clears what a killed process left.
    pub fn write_to<'a>(&self, path: &'a Path) -> AtomicWrite<'a> {
        AtomicWrite::to(path).via(self.partial.clone())
    }
}

fn lock_path(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.lock"))
}
