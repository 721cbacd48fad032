//! Tells a run folder from a folder of someone else's, in which nothing may be written or removed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;
use sparsemill_core::{Failure, Result, profile};
use sparsemill_family::folder::{self, FRAMES_FOLDER, is_name_of_frame};
use sparsemill_store::checkpoint::{self, CheckpointDir, OwnFiles};

use super::{
    CONFIG_FILE, REPORT_FILE, live, merged, metrics, processes, read_processes, refit, snapshot_of,
    tensorboard, tuning, unusable,
};
use crate::{families, logging, token};

/// An empty file among the logs, and the first that any process writes in a run folder. It stands in
/// for the results until there are some.
const MARKER_FILE: &str = "sparsemill.run";
/// The root of an empty volume has this folder.
const VOLUME_FOLDER: &str = "lost+found";
const MAX_METRICS_LINE_BYTES: u64 = 16 << 20;
/// The files of a run, and the folders of which all the contents are its own.
const OWN_NAMES: [&str; 20] = [
    FRAMES_FOLDER,
    CONFIG_FILE,
    REPORT_FILE,
    metrics::FILE,
    merged::FILE,
    live::FILE,
    token::FILE,
    processes::CLUSTER_FILE,
    tuning::BEST_FILE,
    tuning::SEARCH_FILE,
    tuning::TRIALS_FILE,
    tuning::MODELS_FOLDER,
    refit::FOLDER,
    folder::PARTIAL_FOLDER,
    checkpoint::FOLDER,
    logging::FOLDER,
    tensorboard::FOLDER,
    profile::FOLDER,
    profile::TRACE_FILE,
    sparsemill_worker::DUMP_FOLDER,
];

/// Refuses a folder that is neither absent, empty, nor a run's. An empty one may hold the files
/// named in `given`, which users put there for the job.
pub fn check(run: &Path, given: &[&str]) -> Result<()> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name());
    let names: Vec<OsString> = match fs::read_dir(run).and_then(|all| all.map(name).collect()) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
        names => names.map_err(|cause| unusable(run, cause))?,
    };
    let is_harmless = |name: &OsString| {
        name == VOLUME_FOLDER
            || given.iter().any(|given| name == given)
            || (name == logging::FOLDER && has_only_own_logs(run))
            || (name == FRAMES_FOLDER && OwnFiles(is_name_of_frame).are_all_of(&run.join(name)))
            || (name == processes::CLUSTER_FILE
                && run.join(name).is_file()
                && !read_processes(run).is_empty())
    };
    // The marker is looked for after the listing, which may have met another daemon's later files.
    match names.iter().filter(|name| !is_harmless(name)).min() {
        Some(name) if !marker_of(run).is_file() && !has_own_results(run) => {
            Err(Failure::input(format!(
                "{} is not empty and is not a sparsemill run: it holds {}, and a run would replace \
                 or remove files there; give --out a new or empty folder",
                run.display(),
                name.display()
            )))
        }
        _ => Ok(()),
    }
}

/// Whether `path`, which has no links in it, is one that some run writes, now or later.
pub fn is_own_file(path: &Path) -> bool {
    path.ancestors().skip(1).any(|run| {
        let is_of_model = |name: &&str| path == run.join(folder::FOLDER).join(name);
        let has_own_name = OWN_NAMES.iter().any(|name| path.starts_with(run.join(name)))
            || families::model_files().iter().any(is_of_model)
            || path == snapshot_of(&run.join(CONFIG_FILE));
        has_own_name && (marker_of(run).is_file() || has_own_results(run))
    })
}

/// Marks a folder that has passed [`check`] as a run's.
pub fn mark(run: &Path) -> Result<()> {
    if has_own_results(run) {
        return Ok(());
    }
    fs::create_dir_all(run.join(logging::FOLDER)).map_err(|cause| unusable(run, cause))?;
    match File::create_new(marker_of(run)) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => Err(unusable(run, cause)),
        _ => Ok(()),
    }
}

/// Removes the marker of a run that has recorded an epoch. A marker that stays does no harm.
pub fn unmark(run: &Path) {
    let _ = fs::remove_file(marker_of(run));
}

fn marker_of(run: &Path) -> PathBuf {
    run.join(logging::FOLDER).join(MARKER_FILE)
}

/// This holds on a machine that ran some of a job's processes without the scheduler's folder.
fn has_only_own_logs(run: &Path) -> bool {
    OwnFiles(logging::is_name_of_member).are_all_of(&run.join(logging::FOLDER))
}

/// Recognizes a run by what its files hold, since other tools use the same names.
fn has_own_results(run: &Path) -> bool {
    let config = run.join(CONFIG_FILE);
    let is_own_config = || {
        let mut raw = families::blank_settings();
        config.is_file()
            && raw.read_file(&config).is_ok()
            && ["model.kind", "checkpoint.every"].iter().all(|key| raw.is_set(key))
    };
    let has_own_metrics = first_line(&run.join(metrics::FILE)).is_some_and(|line| {
        if line.is_empty() {
            return is_own_config() && run.join(logging::FOLDER).is_dir();
        }
        let line: Value = serde_json::from_str(&line).unwrap_or_default();
        let fields = ["epoch", "samples_per_second", "network_bytes", "checkpoint_seconds"];
        fields.iter().all(|field| line.get(field).is_some())
            && (!config.exists() || is_own_config())
    });
    has_own_metrics || matches!(CheckpointDir::of(run).newest_manifest(), Ok(Some(_)))
}

fn first_line(path: &Path) -> Option<String> {
    let (file, mut line) = (path.is_file().then(|| File::open(path))?.ok()?, String::new());
    BufReader::new(file.take(MAX_METRICS_LINE_BYTES)).read_line(&mut line).ok().map(|_| line)
}
