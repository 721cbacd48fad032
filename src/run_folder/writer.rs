//! Does the scheduler's tasks in the run folder.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{Settings, Source};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_datasets::clicks::FolderWatch;
use sparsemill_scheduler::{EpochSummary, FolderTask, TaskResult};
use sparsemill_store::checkpoint::{Chain, CheckpointDir};

use super::metrics::{Metrics, epoch_json};
use super::tensorboard::EventFile;
use super::{
    CONFIG_FILE, REPORT_FILE, checkpoints, earlier, ownership, read_metrics, replace,
    write_settings,
};
use crate::families;
use crate::report::Report;

/// Between the reports of a job that is still running, so that short epochs do not pay for one each.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

pub struct RunWriter {
    run: PathBuf,
    settings: Settings,
    metrics: Metrics,
    pub checkpoints: CheckpointDir,
    chain: Chain,
    /// Under `data.follow`.
    watch: Option<FolderWatch>,
    /// Made when the first epoch is recorded.
    events: Option<EventFile>,
    data_size: String,
    report_due: Instant,
}

impl RunWriter {
    pub fn new(run: &Path, settings: &Settings) -> Result<Self> {
        let checkpoints = checkpoints::open(run, settings)?;
        let watch = match &settings.data.source {
            Source::Path(folder) if settings.data.follow => {
                Some(FolderWatch::new(folder, Some(run)))
            }
            _ => None,
        };
        Ok(Self {
            run: run.into(),
            settings: settings.clone(),
            metrics: Metrics::open(run)?,
            chain: Chain::new(checkpoints.clone(), settings.checkpoint.keep),
            checkpoints,
            watch,
            events: None,
            data_size: String::new(),
            report_due: Instant::now(),
        })
    }

    pub fn run_task(&mut self, task: FolderTask) -> Result<TaskResult> {
        if let FolderTask::Stop | FolderTask::Close = task {
            self.chain.close()?;
        }
        match task {
            FolderTask::Open(data) => self.open(&data),
            FolderTask::Record(summary) => self.record(&summary).map(|()| TaskResult::Done),
            FolderTask::Commit { draft, partial, manifest } => {
                // The epochs before a checkpoint are never recorded again.
                self.metrics.sync()?;
                let lines =
                    if self.checkpoints.is_remote() { self.metrics.tail()? } else { Vec::new() };
                self.chain.commit((&draft, &partial), *manifest, &lines).map(TaskResult::Committed)
            }
            FolderTask::Look(position) => {
                let watch = self.watch.as_mut().ok_or(Failure::run("the job follows no folder"))?;
                Ok(TaskResult::Looked(watch.look(&position)))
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
        if let Some((name, manifest)) = &checkpoint {
            self.chain.start_from(name, manifest);
            // The job may have gone on in another run folder since this one was used.
            if let Some(lines) =
                self.checkpoints.metrics(name)?.filter(|_| self.checkpoints.is_remote())
            {
                self.metrics.catch_up_with(&lines)?;
            }
        }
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
