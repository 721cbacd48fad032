//! The files that `tune` adds to a run folder.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sparsemill_core::{Failure, Result};

use super::{refit, replace};

pub const BEST_FILE: &str = "best.yaml";
pub const SEARCH_FILE: &str = "tune.json";
pub(super) const TRIALS_FILE: &str = "trials.jsonl";
/// Has a folder for each trial whose model may still be needed.
pub(super) const MODELS_FOLDER: &str = "trials";

/// What a search needs in order to go on, besides its trials.
#[derive(Serialize, Deserialize)]
pub struct Search {
    /// The keys that the user has set, dotted.
    pub fixed: Map<String, Value>,
    /// The first trial's settings, as a checkpoint has them.
    pub settings: BTreeMap<String, String>,
    pub split_fingerprint: String,
    pub budget: Duration,
    /// The trial that the run's model comes from, once there is one.
    pub winner: Option<u32>,
    pub is_finished: bool,
}

impl Search {
    /// `None` for a folder that is not a search's.
    pub fn read(run: &Path) -> Result<Option<Self>> {
        let path = run.join(SEARCH_FILE);
        let parse = |text: String| {
            serde_json::from_str(&text).map_err(|cause| Failure::reading(&path, cause))
        };
        read_if_present(&path)?.map(parse).transpose()
    }

    pub fn write(&self, run: &Path) -> Result<()> {
        replace(&run.join(SEARCH_FILE), &format!("{:#}\n", json!(self)))
    }
}

/// Keeps `train` out of a search's folder, which has no checkpoints to go on from.
pub fn refuse(run: &Path) -> Result<()> {
    if !matches!(Search::read(run), Ok(Some(_))) {
        return Ok(());
    }
    let (best, run) = (run.join(BEST_FILE), run.display());
    Err(Failure::input(format!(
        "{run} holds a search; `sparsemill tune --out {run} --resume` goes on with it, and `train -c \
         {}` with another --out trains its winner",
        best.display()
    )))
}

/// A search that could not make one trial leaves the folder free for any job.
pub fn abandon_if_empty(run: &Path) {
    if !has_trials(run) {
        let _ = fs::remove_file(run.join(SEARCH_FILE));
    }
}

pub fn has_trials(run: &Path) -> bool {
    run.join(TRIALS_FILE).exists()
}

pub fn read_trials<T: DeserializeOwned>(run: &Path) -> Result<Vec<T>> {
    let path = run.join(TRIALS_FILE);
    let parse = |line| serde_json::from_str(line).map_err(|cause| Failure::reading(&path, cause));
    read_if_present(&path)?.unwrap_or_default().lines().map(parse).collect()
}

/// The file is replaced whole, so that a kill leaves no half of a line.
pub fn write_trials(run: &Path, trials: &[impl Serialize]) -> Result<()> {
    let lines = trials.iter().map(|trial| format!("{}\n", json!(trial)));
    replace(&run.join(TRIALS_FILE), &String::from_iter(lines))
}

pub fn folder_of_trial(run: &Path, number: u32) -> PathBuf {
    run.join(MODELS_FOLDER).join(number.to_string())
}

/// Removes the models of the trials up to `last`, but for one that is `kept`.
pub fn remove_models(run: &Path, last: u32, kept: Option<u32>) {
    let others = (1..=last).filter(|&number| Some(number) != kept);
    others.for_each(|number| refit::remove_model(&folder_of_trial(run, number)));
    let _ = fs::remove_dir(run.join(MODELS_FOLDER));
}

fn read_if_present(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        read => read.map(Some).map_err(|cause| Failure::reading(path, cause)),
    }
}
