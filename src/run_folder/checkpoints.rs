//! Where a run's checkpoints are: in its folder, or at its `checkpoint.url`.

use std::path::Path;
use std::sync::Arc;

use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Result};
use sparsemill_s3::Bucket;
use sparsemill_store::checkpoint::CheckpointDir;

use super::CONFIG_FILE;

/// Those of a job with these settings.
pub fn open(run: &Path, settings: &Settings) -> Result<CheckpointDir> {
    at(run, settings.checkpoint.url.as_deref())
}

/// Those that the run's own settings name.
pub fn of(run: &Path) -> Result<CheckpointDir> {
    at(run, stored_url(run).as_deref())
}

fn at(run: &Path, url: Option<&str>) -> Result<CheckpointDir> {
    match url {
        Some(url) => Ok(CheckpointDir::new(Arc::new(Bucket::open(url, run.into())?))),
        None => Ok(CheckpointDir::of(run)),
    }
}

pub fn stored_url(run: &Path) -> Option<String> {
    let (mut raw, config) = (crate::families::blank_settings(), run.join(CONFIG_FILE));
    config.is_file().then(|| raw.read_file(&config))?.ok()?;
    Some(raw.value("checkpoint.url")?.as_str()?.into())
}

/// Fails if the store cannot be used, or if a new job would mix its checkpoints with another's.
pub fn check_url(settings: &Settings, resumes: bool) -> Result<()> {
    let Some(url) = &settings.checkpoint.url else { return Ok(()) };
    match at(Path::new(""), Some(url))?.is_empty()? || resumes {
        true => Ok(()),
        false => Err(Failure::input(format!(
            "{url} holds the checkpoints of an earlier run, which are never overwritten; add --resume \
             to go on with it, or choose another checkpoint.url"
        ))),
    }
}
