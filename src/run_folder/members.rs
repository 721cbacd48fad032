//! The settings of a `train` that starts some of a job's processes, but not its scheduler. It
//! holds a lock on them, by which `status` knows that it is running.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use sparsemill_core::{Failure, Result};

use super::is_locked;
use crate::logging;
use crate::shutdown::Shutdown;

/// Holds the lock until the process exits. A failure to lock is ignored, since only `status`
/// needs the lock.
pub fn announce_members(config: &Path, shutdown: &Shutdown) -> Result<()> {
    let file = File::options().append(true).open(config);
    let file = file.map_err(|cause| Failure::writing(config, cause))?;
    let _ = file.try_lock();
    shutdown.before_exit(move || drop(file));
    Ok(())
}

/// The settings file of one such `train` that is running.
pub fn settings_of_members(run: &Path) -> Option<PathBuf> {
    let paths = fs::read_dir(run.join(logging::FOLDER)).ok()?.flatten().map(|entry| entry.path());
    paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "yaml"))
        .find(|path| is_locked(path))
}
