//! Does the scheduler's tasks in the run folder.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::Settings;
use sparsemill_core::{Notice, Result};
use sparsemill_scheduler::{EpochSummary, FolderTask, TaskResult};
use sparsemill_store::checkpoint::CheckpointDir;

use super::metrics::{Metrics, epoch_json};
use super::tensorboard::EventFile;
use super::{CONFIG_FILE, REPORT_FILE, earlier, ownership, read_metrics, replace, write_settings};
use crate::families;
use crate::report::Report;

/// Between the reports of a job that is still running, so that short epochs do not pay for one each.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

pub struct RunWriter {
    run: PathBuf,
    settings: Settings,
    metrics: Metrics,
    checkpoints: CheckpointDir,
    /// Made when the first epoch is recorded.
    events: Option<EventFile>,
    data_size: String,
    report_due: Instant,
}

impl RunWriter {
    pub fn new(run: &Path, settings: &Settings) -> Result<Self> {
        Ok(Self {
            run: run.into(),
            settings: settings.clone(),
            metrics: Metrics::open(run)?,
            checkpoints: CheckpointDir::of(run),
            events: None,
            data_size: String::new(),
            report_due: Instant::now(),
        })
    }

    pub fn run_task(&mut self, task: FolderTask) -> Result<TaskResult> {
        match task {
            FolderTask::Open(data) => self.open(&data),
            FolderTask::Record(summary) => self.record(&summary).map(|()| TaskResult::Done),
            FolderTask::Commit { draft, manifest } => {
                // The epochs before a checkpoint are never recorded again.
                self.metrics.sync()?;
                let name =
                    self.checkpoints.commit(&draft, &manifest, self.settings.checkpoint.keep)?;
                Ok(TaskResult::Committed(name))
            }
            FolderTask::Stop if self.events.is_none() => Ok(TaskResult::Done),
            FolderTask::Stop => self.write_report(None).map(|()| TaskResult::Done),
            FolderTask::Close if self.settings.train.refit => {
                self.metrics.sync()?;
                self.write_report(None).map(|()| TaskResult::Done)
            }
            FolderTask::Close => {
                let kept_epoch = families::open_model(&self.run).map(|model| model.kept_epoch());
                self.write_report(kept_epoch.ok()).map(|()| TaskResult::Done)
            }
        }
    }

    fn record(&mut self, summary: &EpochSummary) -> Result<()> {
        let line = epoch_json(summary);
        self.metrics.append(&line)?;
        if self.events.is_none() {
            ownership::unmark(&self.run);
        }
        match &mut self.events {
            Some(events) => events.append(&line)?,
            none => none.insert(EventFile::create(&self.run, summary.epoch)?).append(&line)?,
        }
        if Instant::now() < self.report_due { Ok(()) } else { self.write_report(None) }
    }

    fn write_report(&mut self, kept_epoch: Option<u64>) -> Result<()> {
        self.report_due = Instant::now() + REPORT_INTERVAL;
        write_report(&self.run, &self.settings, &self.data_size, kept_epoch)
    }

    fn open(&mut self, data: &DataIdentity) -> Result<TaskResult> {
        self.data_size.clone_from(&data.size);
        if let Some(finished) = earlier::inspect(&self.run, &self.settings, data)? {
            return Ok(TaskResult::Finished(finished));
        }
        let mut notes = Vec::new();
        let checkpoint =
            self.checkpoints.newest_valid(|warning| notes.push(Notice::Warning(warning)))?;
        let epochs_done =
            checkpoint.as_ref().map_or(0, |(_, manifest)| manifest.position.epochs_done);
        if self.metrics.cut_back_to(epochs_done)? && checkpoint.is_none() {
            notes
                .push(Notice::info("There is no checkpoint, so the job starts from the beginning"));
        }
        self.checkpoints.remove_drafts();
        crate::profile::forget(&self.run);
        write_settings(&self.run.join(CONFIG_FILE), &self.settings)?;
        let checkpoint = checkpoint.map(|(name, manifest)| (name, Box::new(manifest)));
        Ok(TaskResult::Opened { checkpoint, notes })
    }
}

/// `data` is the data's counts in words, and `kept_epoch` is given once the run has its model.
pub fn write_report(
    run: &Path,
    settings: &Settings,
    data: &str,
    kept_epoch: Option<u64>,
) -> Result<()> {
    let report = Report { settings, data, lines: &read_metrics(run)?, kept_epoch };
    replace(&run.join(REPORT_FILE), &report.to_html()?)
}
