//! The run folder: who may use it, and the files that the scheduler keeps in it.

pub mod checkpoints;
pub mod earlier;
mod live;
mod members;
pub mod merged;
mod metrics;
mod ownership;
mod privacy;
mod processes;
pub mod refit;
mod snapshot;
mod tensorboard;
pub mod tuning;
mod writer;

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde_json::Value;
use sparsemill_core::files::AtomicWrite;
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Result};
use sparsemill_family::folder;
pub use sparsemill_family::folder::CONFIG_FILE;
use sparsemill_store::checkpoint::CheckpointDir;

pub use self::live::{Progress, ProgressFile};
pub use self::members::{announce_members, settings_of_members};
use self::metrics::Metrics;
pub use self::metrics::{epoch_json, read_metrics, write_metrics};
pub use self::ownership::is_own_file;
pub use self::privacy::{inputs, restrict};
pub use self::processes::{
    check_shared, list_processes, not_shared, read_processes, wait_for_scheduler,
};
pub use self::snapshot::{save_snapshot, snapshot_of};
pub use self::writer::{RunWriter, write_report};
use crate::shutdown::Shutdown;
use crate::{logging, token};

pub const REPORT_FILE: &str = "report.html";
const LOCK_TRIES: u32 = 10;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// Creates a folder under `runs/`, named for the time in UTC.
pub fn create_new() -> Result<PathBuf> {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(':', "");
    let mut folder = Path::new("runs").join(&time);
    fs::create_dir_all("runs").map_err(|cause| unusable(&folder, cause))?;
    for attempt in 2.. {
        match fs::create_dir(&folder) {
            Ok(()) => break,
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                folder.set_file_name(format!("{time}-{attempt}"))
            }
            Err(cause) => return Err(unusable(&folder, cause)),
        }
    }
    Ok(folder)
}

/// Refuses a folder in which a job is running, and unless it is to be resumed, one that holds
/// anything that a run would replace.
pub fn check_free(run: &Path, resumes: bool) -> Result<()> {
    if is_in_use(run) { Err(in_use(run)) } else { check_contents(run, resumes) }
}

/// Refuses a folder that is neither empty nor a run's.
pub fn check_own(run: &Path, reads_token: bool) -> Result<()> {
    ownership::check(run, if reads_token { &[token::FILE] } else { &[] })
}

/// Makes `run` a run folder that is no more open than `inputs`, unless it is someone else's. Every
/// process does so before it writes there, and any number of them may do so at once.
pub fn create(run: &Path, reads_token: bool, inputs: &[PathBuf]) -> Result<()> {
    // A path such as `new/..` names a folder only once it has been created.
    fs::create_dir_all(run).map_err(|cause| unusable(run, cause))?;
    check_own(run, reads_token)?;
    restrict(run, inputs)?;
    ownership::mark(run)
}

/// As [`create`], with no inputs, since a daemon starts before any data has been read.
pub fn create_for_daemon(run: &Path) -> Result<()> {
    create(run, true, &[])
}

pub fn is_in_use(run: &Path) -> bool {
    is_locked(&run.join(metrics::FILE))
}

fn is_locked(path: &Path) -> bool {
    let file = path.is_file().then(|| File::open(path).ok()).flatten();
    file.is_some_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// A run that failed before its first epoch or checkpoint has left nothing to lose.
fn check_contents(run: &Path, resumes: bool) -> Result<()> {
    let (config, metrics) = (run.join(CONFIG_FILE), fs::metadata(run.join(metrics::FILE)));
    let holds_a_run = metrics.as_ref().is_ok_and(|metrics| metrics.len() > 0)
        || has_progress(run)?
        || tuning::has_trials(run);
    if holds_a_run && !resumes {
        return Err(Failure::input(format!(
            "{} holds an earlier run, which is never overwritten; add --resume to go on with it, or \
             choose another --out",
            run.display()
        )));
    }
    if !holds_a_run && metrics.is_err() && config.exists() {
        let config = config.display();
        return Err(Failure::input(format!(
            "the run would overwrite {config}; choose another --out"
        )));
    }
    Ok(())
}

/// Takes a folder from [`create`] for this job, until the process exits, however it does.
pub fn acquire(run: &Path, resumes: bool, shutdown: &Shutdown) -> Result<()> {
    check_free(run, resumes)?;
    let file = Metrics::open(run)?.file;
    lock_file(run, &file)?;
    check_contents(run, resumes)?;
    shutdown.before_exit(move || drop(file));
    // A `train` that was killed leaves its snapshot.
    for config in [run.join(CONFIG_FILE), logging::path(run, "train")] {
        let _ = fs::remove_file(snapshot_of(&config));
    }
    remove_transient_files(run);
    clean_up_before_exit(run, shutdown);
    Ok(())
}

/// Tries several times, since `is_in_use` holds the lock for an instant and is not a job.
fn lock_file(run: &Path, file: &File) -> Result<()> {
    for _ in 0..LOCK_TRIES {
        match file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(cause)) => {
                return Err(Failure::input(format!(
                    "cannot lock {}, so another job could not be kept out of it: {cause}; choose an \
                     --out on a file system with locks, or mount this one with them",
                    run.display()
                )));
            }
        }
        std::thread::sleep(LOCK_PAUSE);
    }
    Err(in_use(run))
}

fn in_use(run: &Path) -> Failure {
    let run = run.display();
    Failure::input(format!("another job is running in {run}; wait for it, or choose another --out"))
}

/// Removes the files that only a running job needs, and what a killed one left half written.
pub fn remove_transient_files(run: &Path) {
    for file in [processes::CLUSTER_FILE, live::FILE, live::PARTIAL_FILE] {
        // It may well be absent.
        let _ = fs::remove_file(run.join(file));
    }
    folder::discard_partial(run, &crate::families::model_files());
    CheckpointDir::of(run).remove_drafts();
}

pub fn clean_up_before_exit(run: &Path, shutdown: &Shutdown) {
    let run = run.to_owned();
    shutdown.before_exit(move || remove_transient_files(&run));
}

pub fn read_settings(run: &Path, config: &Path) -> Result<Settings> {
    if !config.is_file() {
        let run = run.display();
        return Err(Failure::input(format!(
            "{run} is not a run folder, as it has no {CONFIG_FILE}; give the --out of a job"
        )));
    }
    let mut raw = crate::families::blank_settings();
    raw.read_file(config).and_then(|()| raw.resolve())
}

/// The line of `metrics.jsonl` for the epoch that the run's model was measured at, if it has both.
pub fn line_of_model(run: &Path) -> Result<Option<Value>> {
    let Ok(model) = crate::families::open_model(run) else { return Ok(None) };
    Ok(read_metrics(run)?.into_iter().find(|line| line["epoch"] == model.kept_epoch()))
}

/// Whether the folder has anything that a job could go on from.
pub fn has_progress(run: &Path) -> Result<bool> {
    Ok(run.join(folder::FOLDER).exists() || !CheckpointDir::of(run).is_empty()?)
}

pub fn write_settings(file: &Path, settings: &Settings) -> Result<()> {
    let text = settings.to_yaml()?;
    match fs::read_to_string(file) {
        Ok(present) if present == text => Ok(()),
        _ => replace(file, &text),
    }
}

/// Neither a reader nor a full disk can leave the run with half of a file.
fn replace(path: &Path, text: &str) -> Result<()> {
    let write = AtomicWrite::to(path).via(path.with_extension("partial")).synced();
    write.write(text).map_err(|cause| Failure::writing(path, cause))
}

fn unusable(run: &Path, cause: std::io::Error) -> Failure {
    Failure::input(format!(
        "cannot use {} as the run folder: {cause}; choose another --out",
        run.display()
    ))
}
