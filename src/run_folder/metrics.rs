//! `metrics.jsonl`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sparsemill_core::orders::EpochStats;
use sparsemill_core::traffic::Traffic;
use sparsemill_core::{Failure, Result};
use sparsemill_scheduler::EpochSummary;

use super::unusable;

pub const FILE: &str = "metrics.jsonl";

pub struct Metrics {
    path: PathBuf,
    pub file: File,
}

impl Metrics {
    pub fn open(run: &Path) -> Result<Self> {
        let path = run.join(FILE);
        let file = File::options().create(true).read(true).append(true).open(&path);
        Ok(Self { file: file.map_err(|cause| unusable(run, cause))?, path })
    }

    /// A full disk leaves no half of a line.
    pub fn append(&mut self, line: &Value) -> Result<()> {
        let line = format!("{line}\n");
        let written = self.file.metadata().and_then(|before| {
            self.file
                .write_all(line.as_bytes())
                .inspect_err(|_| _ = self.file.set_len(before.len()))
        });
        written.map_err(|cause| Failure::writing(&self.path, cause))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| Failure::writing(&self.path, cause))
    }

    /// Its end, up to a size that one request can carry. The first line may be cut.
    pub fn tail(&self) -> Result<Vec<u8>> {
        const MAX_BYTES: u64 = 8 << 20;
        let read = || {
            let end = self.file.metadata()?.len();
            let mut bytes = vec![0; end.min(MAX_BYTES) as usize];
            let start = end - bytes.len() as u64;
            self.file.read_exact_at(&mut bytes, start).map(|()| bytes)
        };
        read().map_err(|cause| Failure::reading(&self.path, cause))
    }

    /// Takes the lines of a [`Self::tail`] in place of its own from the same epoch on.
    pub fn catch_up_with(&mut self, tail: &[u8]) -> Result<()> {
        let lines =
            tail.split(|&byte| byte == b'\n').filter_map(|it| serde_json::from_slice(it).ok());
        let lines = Vec::from_iter(lines.filter(|line: &Value| line["epoch"].is_u64()));
        let Some(first) = lines.first().and_then(|line| line["epoch"].as_u64()) else {
            return Ok(());
        };
        self.cut_back_to((first as u32).saturating_sub(1))?;
        lines.iter().try_for_each(|line| self.append(line))
    }

    /// Removes what follows the line of `epoch`, and returns whether there was anything.
    pub fn cut_back_to(&mut self, epoch: u32) -> Result<bool> {
        let mut cut = || -> io::Result<bool> {
            self.file.rewind()?;
            let (mut reader, mut line, mut kept_bytes) =
                (BufReader::new(&self.file), Vec::new(), 0);
            while reader.read_until(b'\n', &mut line)? > 0 {
                let parsed = serde_json::from_slice::<Value>(&line).unwrap_or_default();
                if !line.ends_with(b"\n") || parsed["epoch"].as_u64() > Some(epoch.into()) {
                    return self.file.set_len(kept_bytes).map(|()| true);
                }
                kept_bytes += line.drain(..).len() as u64;
            }
            Ok(false)
        };
        cut().map_err(|cause| Failure::writing(&self.path, cause))
    }
}

/// Replaces the lines in place, since the job's lock is on this file.
pub fn write_metrics(run: &Path, lines: &[Value]) -> Result<()> {
    let mut metrics = Metrics::open(run)?;
    metrics.cut_back_to(0)?;
    lines.iter().try_for_each(|line| metrics.append(line)).and_then(|()| metrics.sync())
}

/// The whole lines, of a job that may be running.
pub fn read_metrics(run: &Path) -> Result<Vec<Value>> {
    match fs::read_to_string(run.join(FILE)) {
        Ok(text) => Ok(text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(cause) => Err(Failure::reading(&run.join(FILE), cause)),
    }
}

pub fn epoch_json(summary: &EpochSummary) -> Value {
    let traffic = summary.traffic();
    let mut line = json!({
        "epoch": summary.epoch,
        "loss": summary.loss(),
        "samples": summary.samples(),
        "train_seconds": summary.train_seconds,
        "samples_per_second": summary.samples_per_second(),
        "network_bytes": traffic.bytes,
        "checkpoint_seconds": summary.checkpoint_seconds,
    });
    if let Some(file) = &summary.file {
        line["file"] = file.clone().into();
    }
    if !summary.metrics.is_empty() {
        summary.metrics.iter().for_each(|(name, value)| line[name] = value.clone());
        line["eval_seconds"] = summary.eval_seconds.into();
    }
    if traffic.bytes > 0 {
        add_traffic(&mut line, &traffic);
        line["workers"] = summary.workers.iter().enumerate().map(worker_json).collect();
    }
    line
}

fn worker_json((rank, EpochStats { samples, traffic, .. }): (usize, &EpochStats)) -> Value {
    let mut object = json!({ "rank": rank, "samples": samples, "network_bytes": traffic.bytes });
    add_traffic(&mut object, traffic);
    object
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
