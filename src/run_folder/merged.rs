//! A warm start's data, joined with what the earlier model knows. The run keeps it, so that it can
//! be resumed after that model has been replaced or removed.

use std::fs;
use std::path::Path;

use crate::families;
use sparsemill_core::{Failure, Result};
use sparsemill_datasets::Dataset;
use sparsemill_family::Workload;

pub(super) const FILE: &str = "merged.dataset";

/// It does nothing for data that is just as it was read.
pub fn save(run: &Path, workload: &dyn Workload) -> Result<()> {
    let (Some(data), path) = (workload.data().interactions(), run.join(FILE)) else {
        return Ok(());
    };
    let is_saved = || open(run).is_some_and(|saved| saved.fingerprint() == data.fingerprint());
    if !data.summary().merged || is_saved() {
        return Ok(());
    }
    // A file that is cut short fails its checksum, and is then written again.
    let _ = fs::remove_file(&path);
    data.save_snapshot(&path).map_err(|cause| Failure::writing(&path, cause))
}

/// The fingerprint of the split that `run` has been trained on, if it has anything to go on from.
pub fn trained_split(run: &Path) -> Result<Option<String>> {
    let of_model = || families::open_model(run).ok()?.measured_split().map(String::from);
    let manifest = super::checkpoints::of(run)?.newest_manifest()?;
    Ok(manifest.map(|manifest| manifest.data.fingerprint).or_else(of_model))
}

/// `None` if there is none, or it is damaged or of another version.
pub fn open(run: &Path) -> Option<Dataset> {
    Dataset::open_snapshot(&run.join(FILE)).ok()
}
