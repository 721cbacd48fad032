//! The run folder: claiming it, and recording a job's events in it.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};
use sparsemill_core::Failure;
use sparsemill_core::job::{Evaluation, Seat, Traffic};
use sparsemill_core::settings::Settings;
use sparsemill_model::folder;
use sparsemill_scheduler::{EpochSummary, Event, Process};

use crate::addresses;
use crate::ending::Ending;

pub const CONFIG_FILE: &str = "config.yaml";
const METRICS_FILE: &str = "metrics.jsonl";
const CLUSTER_FILE: &str = "cluster.json";
/// How long a network file system gets to show a file that has been written.
const SHARING_DELAY: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(50);

/// Creates a folder under `runs/`, named for the time in UTC.
pub fn create_new() -> Result<PathBuf, Failure> {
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

/// Refuses a folder that holds anything that a run would replace. A run that failed before its
/// first epoch ended has left nothing to lose.
pub fn check_free(run: &Path) -> Result<(), Failure> {
    let config = run.join(CONFIG_FILE);
    match fs::metadata(run.join(METRICS_FILE)) {
        Ok(metrics) if metrics.len() > 0 => Err(holds_a_run(run)),
        Err(_) if config.exists() => Err(Failure::input(format!(
            "the run would overwrite {}; choose another --out",
            config.display()
        ))),
        _ => check_no_model(run),
    }
}

pub fn check_no_model(run: &Path) -> Result<(), Failure> {
    if run.join(folder::FOLDER).exists() { Err(holds_a_run(run)) } else { Ok(()) }
}

fn holds_a_run(run: &Path) -> Failure {
    Failure::input(format!(
        "{} holds an earlier run, which is never overwritten; choose another --out",
        run.display()
    ))
}

/// Finds a scheduler that has picked its own port. One that does not answer is an earlier run's.
pub fn wait_for_scheduler(run: &Path, timeout: Duration) -> Result<String, Failure> {
    let answers = |process: &Process| {
        let found = addresses::resolve(&process.address, Duration::ZERO).unwrap_or_default();
        found.iter().any(|address| TcpStream::connect_timeout(address, SHARING_DELAY).is_ok())
    };
    let scheduler = wait_for_process(run, timeout, |process| {
        process.seat == Seat::SCHEDULER && answers(process)
    });
    scheduler.map(|process| process.address).ok_or_else(|| {
        Failure::peer(format!(
            "no scheduler that answers has appeared in {} within cluster.timeout; put the run folder \
             on a file system that all hosts share, or give cluster.scheduler a port",
            run.join(CLUSTER_FILE).display()
        ))
    })
}

/// Fails unless this process, which has joined as `seat`, sees the folder that the scheduler writes.
pub fn check_shared(run: &Path, seat: Seat) -> Result<(), Failure> {
    let is_own = |process: &Process| (process.seat, process.pid) == (seat, std::process::id());
    wait_for_process(run, SHARING_DELAY, is_own).map(drop).ok_or_else(|| not_shared(run))
}

pub fn not_shared(run: &Path) -> Failure {
    Failure::input(format!(
        "on this host {} is not the job's run folder; give the same --out, on a file system that the \
         hosts share",
        run.display()
    ))
}

fn wait_for_process(
    run: &Path,
    timeout: Duration,
    is_wanted: impl Fn(&Process) -> bool,
) -> Option<Process> {
    let deadline = Instant::now() + timeout;
    while Instant::now() < deadline {
        // Opening the folder makes NFS forget that a file was absent.
        let listed =
            fs::read_dir(run).and_then(|_| fs::read(run.join(CLUSTER_FILE))).unwrap_or_default();
        let processes: Vec<Process> = serde_json::from_slice(&listed).unwrap_or_default();
        if let Some(found) = processes.into_iter().find(&is_wanted) {
            return Some(found);
        }
        std::thread::sleep(POLL);
    }
    None
}

/// Removes what only a running job has.
pub fn tidy_before_exit(run: &Path, ending: &Ending) {
    let run = run.to_owned();
    ending.before_exit(move || {
        // Either may well be absent.
        let _ = fs::remove_file(run.join(CLUSTER_FILE));
        let _ = fs::remove_dir_all(run.join(folder::PARTIAL_FOLDER));
    });
}

/// Takes the folder for this job until the process exits, and writes the settings into it.
pub fn claim(run: &Path, settings: &Settings, ending: &Ending) -> Result<(), Failure> {
    check_free(run)?;
    fs::create_dir_all(run).map_err(|cause| unusable(run, cause))?;
    let lock = open_metrics(run)?;
    // Where the file system has no locks, the job goes on without one.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        return Err(Failure::input(format!(
            "another job is running in {}; choose another --out",
            run.display()
        )));
    }
    ending.before_exit(move || drop(lock));
    tidy_before_exit(run, ending);
    write_settings(&run.join(CONFIG_FILE), settings)
}

pub fn write_settings(file: &Path, settings: &Settings) -> Result<(), Failure> {
    fs::write(file, settings.to_yaml()?).map_err(|cause| Failure::writing(file, cause))
}

fn open_metrics(run: &Path) -> Result<File, Failure> {
    File::options()
        .create(true)
        .append(true)
        .open(run.join(METRICS_FILE))
        .map_err(|cause| unusable(run, cause))
}

fn unusable(run: &Path, cause: std::io::Error) -> Failure {
    Failure::input(format!(
        "cannot use {} as the run folder: {cause}; choose another --out",
        run.display()
    ))
}

/// Writes `metrics.jsonl` and `cluster.json`.
pub struct Recorder<'a> {
    run: &'a Path,
    metrics: File,
    /// Listed first in `cluster.json`.
    scheduler: Option<Process>,
}

impl<'a> Recorder<'a> {
    pub fn new(run: &'a Path, scheduler: Option<Process>) -> Result<Self, Failure> {
        let recorder = Self { run, metrics: open_metrics(run)?, scheduler };
        if recorder.scheduler.is_some() {
            recorder.list_processes(&[])?;
        }
        Ok(recorder)
    }

    pub fn record(&mut self, event: &Event) -> Result<(), Failure> {
        match event {
            Event::Assembled(members) => self.list_processes(members),
            Event::Progress { .. } | Event::Idle => Ok(()),
            Event::Epoch(summary) => {
                let written =
                    self.metrics.write_all(format!("{}\n", epoch_json(summary)).as_bytes());
                written.map_err(|cause| Failure::writing(&self.run.join(METRICS_FILE), cause))
            }
        }
    }

    /// Replaces the file in one move, so that a reader never sees half of it.
    fn list_processes(&self, members: &[Process]) -> Result<(), Failure> {
        let list = json!(self.scheduler.iter().chain(members).collect::<Vec<_>>());
        let path = self.run.join(CLUSTER_FILE);
        let partial = path.with_extension("partial");
        let written =
            fs::write(&partial, format!("{list:#}\n")).and_then(|()| fs::rename(&partial, &path));
        written.map_err(|cause| Failure::writing(&path, cause))
    }
}

fn epoch_json(summary: &EpochSummary) -> Value {
    let mut line = json!({
        "epoch": summary.epoch,
        "loss": summary.loss(),
        "samples": summary.work.samples,
        "train_seconds": summary.train_seconds,
        "samples_per_second": summary.samples_per_second(),
        "network_bytes": summary.work.traffic.bytes,
    });
    if summary.work.traffic.bytes > 0 {
        add_traffic(&mut line, &summary.work.traffic);
    }
    if let Some(evaluation) = &summary.evaluation {
        add_evaluation(&mut line, evaluation);
        line["eval_seconds"] = summary.eval_seconds.into();
    }
    line
}

fn add_traffic(line: &mut Value, traffic: &Traffic) {
    line["requests"] = traffic.requests.into();
    line["rows_pulled"] = traffic.rows_pulled.into();
    line["rows_pushed"] = traffic.rows_pushed.into();
    line["wait_seconds"] = traffic.wait_seconds.into();
    line["staleness_mean"] = traffic.staleness.mean().into();
    line["staleness_max"] = traffic.staleness.max.into();
    if let Some(hit_rate) = traffic.cache_hit_rate() {
        line["cache_hit_rate"] = hit_rate.into();
        line["cache_age_mean"] = traffic.cache_age.mean().into();
        line["cache_age_max"] = traffic.cache_age.max.into();
    }
}

/// The fields that `metrics.jsonl` and `eval --json` share.
pub fn add_evaluation(object: &mut Value, evaluation: &Evaluation) {
    object["hr"] = evaluation.model.hit_rate().into();
    object["ndcg"] = evaluation.model.ndcg().into();
    object["k"] = evaluation.k.into();
    object["eval_negatives"] = evaluation.negatives.into();
    object["users"] = evaluation.model.users.into();
    object["popularity_hr"] = evaluation.popularity.hit_rate().into();
    object["popularity_ndcg"] = evaluation.popularity.ndcg().into();
}
