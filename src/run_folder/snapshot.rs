//! The parsed data that `train` keeps for the workers that it starts.

use std::fs;
use std::path::{Path, PathBuf};

use sparsemill_core::{Failure, Result};
use sparsemill_family::Workload;

use crate::shutdown::Shutdown;

/// Where the workers that `train` starts with the settings in `config` find their data.
pub fn snapshot_of(config: &Path) -> PathBuf {
    config.with_extension("dataset")
}

/// Keeps the data until the process exits, so that a restart does not depend on its source.
pub fn save_snapshot(config: &Path, workload: &dyn Workload, shutdown: &Shutdown) -> Result<()> {
    let path = snapshot_of(config);
    let remove = {
        let path = path.clone();
        move || _ = fs::remove_file(&path)
    };
    remove();
    shutdown.before_exit(remove);
    workload.data().save_snapshot(&path).map_err(|cause| Failure::writing(&path, cause))
}
