//! Short whole jobs, each run by `sparsemill train` on the GPU and on the CPU. Every one of them
//! repeats exactly on either device, so the two differ only by rounding.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{env, fs};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use sparsemill_core::random::Stream;
use sparsemill_core::{Failure, Result};
use sparsemill_cuda::check::{Differences, difference};

use super::check::{Check, cache_folder, send_differences};
use super::subprocess::{lines_of, relay, spawn_with_output};
use super::survey::CUBLAS;
use crate::families;
use crate::run_folder::read_metrics;

/// Adam's `eps` is large, so that rounding does not grow.
const TRAINING: &str = "train={epochs: 3, batch_size: 150, lr: 0.005, eps: 1e-3, weight_decay: 0.01, embedding_l2: 0.01, threads: 1}";
const RATINGS: Subject = Subject {
    files: &[("data.csv", ratings)],
    settings: &[
        "data={holdout: last, min_rating: none}",
        "model={kind: neumf, dropout: 0.1, init_std: 0.3}",
        "eval.negatives=20",
    ],
    metric: ("ndcg", "NDCGs"),
};
const CLICKS: Subject = Subject {
    files: &[("data.csv", clicks)],
    settings: &[
        "data={holdout: 25%, validation: none}",
        "model={factors: 6, layers: [12], dropout: 0.1, init_std: 0.3}",
    ],
    metric: ("auc", "AUCs"),
};
const GRAPH: Subject = Subject {
    files: &[("graph/edges.csv", edges), ("graph/nodes.csv", nodes)],
    settings: &[
        "model={kind: sage, layers: [9], fanout: [3, 2], dropout: 0.1}",
        "train={batch_size: 40, embedding_l2: null}",
    ],
    metric: ("accuracy", "accuracies"),
};
/// TF32 rounds coarsely, and plain SGD does not magnify that.
const SGD: &str = "train={optimizer: sgd, lr: 0.05, eps: null, epochs: 2}";
/// A restart would hide a crash.
const NO_RESTARTS: &str = "cluster.max_restarts=0";
const CUDA: &str = "train.device=cuda";
const CPU: &str = "train.device=cpu";
const USERS: u64 = 24;
const ITEMS: u32 = 48;
const CLICK_ROWS: u64 = 500;
const NODES: u32 = 120;
const LOG_LINES: usize = 10;

/// A path, and what makes the file's text.
type DataFile = (&'static str, fn() -> String);

/// What the jobs on one kind of data have in common.
struct Subject {
    /// The data is the one file, or else their folder.
    files: &'static [DataFile],
    settings: &'static [&'static str],
    /// Its field, and its name in the findings.
    metric: (&'static str, &'static str),
}

/// On the [`difference`] between two runs.
#[derive(Clone, Copy)]
struct Tolerance {
    losses: f64,
    weights: f64,
    /// Rounding may reorder two items for a user, which a few users' mean shows clearly.
    metric: f64,
}

const FLOAT32: Tolerance = Tolerance { losses: 1e-5, weights: 1e-3, metric: 0.05 };
const TF32: Tolerance = Tolerance { losses: 2e-3, weights: 1e-3, metric: 0.1 };
/// A resumed epoch adds up its loss in another order.
const EXACT: Tolerance = Tolerance { losses: 1e-12, weights: 0.0, metric: 0.0 };

pub fn checks() -> Vec<Check> {
    const WIDE: &str = "model.layers=[16,1200,4]";
    const PS: &str = "cluster={servers: 2, workers: 2, consistency: bsp, user_rows: servers}";
    // With one worker, `asp` repeats. The cache is small, so that rows are evicted.
    const CACHED: &str =
        "cluster={workers: 1, user_rows: servers, cache: {policy: lru, bound: 3, capacity: 50%}}";
    const PIPELINE: &str =
        "cluster={mode: pipeline, consistency: bsp, micro_batches: 2, stages: [{}, {}]}";
    const POOLED: &str = "model={kind: pooled, factors: 16}";
    const SASREC: &str =
        "model={kind: sasrec, factors: 8, blocks: 1, max_length: 3, temperature: 0.3}";
    const DLRM: &str = "model={kind: dlrm, bottom_layers: [8]}";
    const ROWWISE: &str = "train.optimizer=rowwise_adagrad";
    const CACHED_KEYS: &str = "cluster={workers: 1, cache: {policy: lru, bound: 3, capacity: 50%}}";
    vec![
        job("jobs/local", &[CUDA], FLOAT32),
        job("jobs/auto", &["train.device=auto", "model={kind: gmf, dropout: null}"], FLOAT32),
        job("jobs/wide", &[CUDA, WIDE, SGD], TF32).needing(CUBLAS),
        job(
            "jobs/pooled",
            &[CUDA, POOLED, "data.negatives=20", "train.embedding_l2=null"],
            FLOAT32,
        ),
        job("jobs/ps", &[CUDA, PS, NO_RESTARTS], FLOAT32),
        job("jobs/cached", &[CUDA, CACHED, NO_RESTARTS], FLOAT32),
        job("jobs/pipeline", &[CUDA, PIPELINE, NO_RESTARTS, SGD], TF32).needing(CUBLAS),
        job_on(&CLICKS, "jobs/deepfm", &[CUDA, "model.kind=deepfm"], FLOAT32),
        job_on(&CLICKS, "jobs/dlrm", &[CUDA, DLRM, ROWWISE, CACHED_KEYS, NO_RESTARTS], FLOAT32),
        job(
            "jobs/sasrec",
            &[CUDA, SASREC, "data.negatives=20", "train={epochs: 2, embedding_l2: null}"],
            FLOAT32,
        ),
        job_on(&GRAPH, "jobs/sage", &[CUDA], FLOAT32),
        Check::new("jobs/resume", |folder| {
            stop_and_resume(&Job::new(folder, "jobs/resume", (&RATINGS, &[CUDA]))?)
        }),
    ]
}

fn job(name: &'static str, settings: &'static [&str], tolerance: Tolerance) -> Check {
    job_on(&RATINGS, name, settings, tolerance)
}

fn job_on(
    subject: &'static Subject,
    name: &'static str,
    settings: &'static [&str],
    tolerance: Tolerance,
) -> Check {
    Check::new(name, move |folder| {
        let job = Job::new(folder, name, (subject, settings))?;
        let (on_gpu, on_cpu) = (job.train("gpu", &[])?, job.train("cpu", &[CPU])?);
        compare("the CPU's run", on_gpu.differences(&on_cpu), tolerance)
    })
}

/// Where the signal lands is a matter of timing, so the whole run is held to an unbroken one on the
/// GPU, whose bits it must have, and its first epochs to the CPU's.
fn stop_and_resume(job: &Job) -> Result<()> {
    job.run("resumed", &["train.epochs=1000000"], Some(Signal::TERM))?;
    let epochs = format!("train.epochs={}", read_metrics(&job.folder.join("resumed"))?.len() + 2);
    let (resumed, unbroken) =
        (job.train("resumed", &[&epochs])?, job.train("unbroken", &[&epochs])?);
    if !resumed.output.contains("Resuming from") {
        return Err(Failure::run("the job that was stopped left no checkpoint to resume from"));
    }
    compare("an unbroken run", resumed.differences(&unbroken), EXACT)?;
    let on_cpu = job.train("cpu", &[CPU])?;
    let losses = difference(resumed.losses.iter().take(on_cpu.losses.len()), &on_cpu.losses);
    compare("the CPU's run", [("losses", losses)].into(), FLOAT32)
}

fn compare(other: &str, differences: Differences, tolerance: Tolerance) -> Result<()> {
    send_differences(&format!("against {other}"), &differences)?;
    let Tolerance { losses, weights, metric } = tolerance;
    [
        ("losses", losses),
        ("weights", weights),
        ("NDCGs", metric),
        ("AUCs", metric),
        ("accuracies", 2.0 * metric),
    ]
    .into_iter()
    .try_for_each(|(what, tolerance)| match differences.get(what) {
        Some(&found) if found > tolerance || found.is_nan() => Err(Failure::run(format!(
            "the {what} differ from those of {other} by {found:.1e} of their size, and only \
                 {tolerance:.0e} is allowed"
        ))),
        _ => Ok(()),
    })
}

struct Job {
    /// It holds the data, and a folder for each run.
    folder: PathBuf,
    cache: PathBuf,
    subject: &'static Subject,
    settings: &'static [&'static str],
}

/// A run that has finished.
struct Run {
    output: String,
    losses: Vec<f64>,
    metrics: (&'static str, Vec<f64>),
    weights: Vec<f64>,
}

impl Run {
    fn differences(&self, expected: &Self) -> Differences {
        Differences::from([
            ("losses", difference(&self.losses, &expected.losses)),
            ("weights", difference(&self.weights, &expected.weights)),
            (self.metrics.0, difference(&self.metrics.1, &expected.metrics.1)),
        ])
    }
}

impl Job {
    fn new(
        scratch: &Path,
        name: &str,
        (subject, settings): (&'static Subject, &'static [&str]),
    ) -> Result<Self> {
        let job =
            Self { folder: scratch.join(name), cache: cache_folder(scratch), subject, settings };
        for (name, text) in subject.files {
            let path = job.folder.join(name);
            let written = path
                .parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::write(&path, text()));
            written.map_err(|cause| Failure::writing(&path, cause))?;
        }
        Ok(job)
    }

    fn data(&self) -> PathBuf {
        let first = self.subject.files[0].0;
        self.folder.join(first.split_once('/').map_or(first, |(folder, _)| folder))
    }

    fn train(&self, run: &str, changes: &[&str]) -> Result<Run> {
        let (output, folder) = (self.run(run, changes, None)?, self.folder.join(run));
        let (metrics, model) = (read_metrics(&folder)?, families::open_model(&folder)?);
        let column = |field: &str| {
            metrics.iter().map(|line: &Value| line[field].as_f64().unwrap_or(f64::NAN)).collect()
        };
        let weights = model.all_weights()?.into_iter().map(f64::from).collect();
        let (field, name) = self.subject.metric;
        Ok(Run { output, losses: column("loss"), metrics: (name, column(field)), weights })
    }

    /// Starts or resumes `run`, and returns what it printed. It gets `stop` after its first epoch.
    fn run(&self, run: &str, changes: &[&str], mut stop: Option<Signal>) -> Result<String> {
        let (mut command, folder) = (crate::program::command(), self.folder.join(run));
        command.args(["train", "--resume", "--data"]).arg(self.data()).arg("--out").arg(&folder);
        let settings =
            [TRAINING].iter().chain(self.subject.settings).chain(self.settings).chain(changes);
        command.args(settings.flat_map(|setting| ["--set", setting])).stdin(Stdio::null());
        // These would make it a part of some other job, or change what it prints.
        for (name, _) in
            env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("DMLC_"))
        {
            command.env_remove(name);
        }
        command.env_remove("SPARSEMILL_LOG_FORMAT").env("SPARSEMILL_CACHE", &self.cache);

        let cannot = |cause| Failure::run(format!("cannot run `sparsemill train`: {cause}"));
        let expected_status = stop.map_or(0, |signal| 128 + signal.as_raw());
        let ((mut child, lines), mut output) =
            (spawn_with_output(&mut command).map_err(cannot)?, String::new());
        for line in lines_of(lines) {
            if let Some(signal) =
                stop.take_if(|_| line.starts_with("epoch") && line.contains("loss"))
            {
                kill_process(Pid::from_child(&child), signal)
                    .map_err(|cause| cannot(cause.into()))?;
            }
            relay(&format!("{run}: {line}"));
            output += &(line + "\n");
        }
        let status = child.wait().map_err(cannot)?;
        let line_with = |start: &str| output.lines().find_map(|line| line.strip_prefix(start));
        if status.code() != Some(expected_status) {
            let cause = line_with("error: ").map_or(format!("it crashed ({status})"), String::from);
            return Err(Failure::run(format!("the run `{run}` failed: {cause}")));
        }
        if !changes.contains(&CPU) && !output.contains("Device: cuda") {
            let cause =
                line_with("warning: a GPU is present but not used: ").unwrap_or("none was found");
            return Err(Failure::run(format!("the run `{run}` did not use the GPU: {cause}")));
        }
        Ok(output)
    }
}

/// The end of each log of a check's latest run. The logs themselves go with the scratch folder.
pub fn log_ends(scratch: &Path, check: &str) -> Vec<String> {
    let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let logs = list(scratch.join(check)).map(|run| run.path().join("logs"));
    let latest = logs.max_by_key(|logs| logs.metadata().and_then(|found| found.modified()).ok());
    let end_of = |file: fs::DirEntry| {
        let text = fs::read_to_string(file.path()).unwrap_or_default();
        let lines = text.lines().skip(text.lines().count().saturating_sub(LOG_LINES));
        Vec::from_iter(lines.map(|line| format!("{}: {line}", file.file_name().display())))
    };
    latest.into_iter().flat_map(list).flat_map(end_of).collect()
}

/// Users of uneven lengths, so that an epoch's last batch is short. User 0 has seen nearly every item.
fn ratings() -> String {
    let rows = (0..USERS).flat_map(|user| {
        let stream = Stream::new(user, "doctor");
        let seen = if user == 0 { ITEMS - 2 } else { 6 + stream.below(0, 8) };
        let mut items = Vec::from_iter(0..ITEMS);
        items.sort_by_key(|&item| stream.fork(1).bits(item.into()));
        items.into_iter().zip(0..seen).map(move |(item, time)| format!("{user},{item},{time}\n"))
    });
    "user,item,timestamp\n".to_owned() + &String::from_iter(rows)
}

/// With a number that is sometimes missing, and a list of tags.
fn clicks() -> String {
    let rows = (0..CLICK_ROWS).map(|row| {
        let draw = |column, values| Stream::new(row, "doctor").below(column, values);
        let (site, price, tags) =
            (draw(0, 30), draw(1, 90), ["a", "a|b", "b|c|d"][draw(2, 3) as usize]);
        let price = if price < 9 { String::new() } else { format!("{price}.5") };
        format!("{},s{site},{price},{tags}\n", u8::from(draw(3, 30) < site))
    });
    "label,site,price,tags\n".to_owned() + &String::from_iter(rows)
}

fn nodes() -> String {
    let rows = (0..NODES).map(|node| {
        let [first, second] = Stream::new(node.into(), "doctor").normal_pair(0);
        let split = ["train", "test"][usize::from(node >= 2 * NODES / 3)];
        format!("{node},{},{split},{:.3},{second:.3}\n", node % 3, first + (node % 3) as f32)
    });
    "node,label,split,first,second\n".to_owned() + &String::from_iter(rows)
}

/// Each joins two nodes of one class.
fn edges() -> String {
    let other =
        |edge: u32| (edge + 3 * Stream::new(edge.into(), "doctor").below(0, NODES / 3)) % NODES;
    let rows = (0..2 * NODES).map(|edge| format!("{},{}\n", edge % NODES, other(edge)));
    "source,target\n".to_owned() + &String::from_iter(rows)
}
