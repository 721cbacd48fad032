//! The sole right, among processes, to produce a file in a shared folder.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tempfile::{NamedTempFile, TempPath};

use crate::Observer;

const POLL: Duration = Duration::from_millis(20);
/// A shorter wait is not worth a note.
const QUIET_WAIT: Duration = Duration::from_secs(2);

/// Held until it is dropped or its process dies.
pub(crate) struct Claim {
    _lock: File,
    draft_path: PathBuf,
}

impl Claim {
    pub fn take(
        folder: &Path,
        name: &str,
        patience: Duration,
        observer: &dyn Observer,
    ) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let path = folder.join(format!("{name}.lock"));
        let lock = File::options().create(true).append(true).open(&path)?;
        if !lock_within(&lock, patience.min(QUIET_WAIT))? {
            observer.note("Waiting for another process that is preparing the same data.");
            if !lock_within(&lock, patience.saturating_sub(QUIET_WAIT))? {
                let cause = format!("another process has held {} for {patience:?}", path.display());
                return Err(io::Error::new(io::ErrorKind::TimedOut, cause));
            }
        }
        Ok(Self { _lock: lock, draft_path: folder.join(format!("{name}.partial")) })
    }

    /// A file that is removed unless it is persisted. Its name is fixed, so that what a killed
    /// process left behind is cleared by the next one.
    pub fn draft(&self) -> io::Result<NamedTempFile> {
        // If this fails for any reason but absence, so does the next line.
        let _ = fs::remove_file(&self.draft_path);
        let file = File::create_new(&self.draft_path)?;
        Ok(NamedTempFile::from_parts(file, TempPath::try_from_path(&self.draft_path)?))
    }
}

fn lock_within(file: &File, patience: Duration) -> io::Result<bool> {
    let deadline = Instant::now() + patience;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(true),
            Err(TryLockError::Error(cause)) => return Err(cause),
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return Ok(false),
            Err(TryLockError::WouldBlock) => std::thread::sleep(POLL),
        }
    }
}
