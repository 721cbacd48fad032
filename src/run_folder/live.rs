//! `progress.json`: where a running job is within its epoch, for `sparsemill status`.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use sparsemill_core::files::AtomicWrite;
use sparsemill_scheduler::Event;

pub const FILE: &str = "progress.json";
pub const PARTIAL_FILE: &str = "progress.partial";
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    /// The epoch being trained, or last trained; 0 before the first step.
    pub epoch: u32,
    pub share_done: f64,
    /// What the job has said since it last trained, such as for whom it waits.
    pub note: Option<String>,
}

impl Progress {
    /// Also returns the file's age.
    pub fn read(run: &Path) -> Option<(Self, Duration)> {
        let age = fs::metadata(run.join(FILE)).ok()?.modified().ok()?.elapsed().unwrap_or_default();
        Some((serde_json::from_slice(&fs::read(run.join(FILE)).ok()?).ok()?, age))
    }

    pub fn take(&mut self, event: &Event) {
        let (epoch, share_done) = match *event {
            Event::Progress { epoch, samples, of } => (epoch, samples as f64 / of.max(1) as f64),
            Event::Epoch(ref summary) => (summary.epoch, 1.0),
            Event::Note(ref note) => return self.note = Some(note.to_string()),
            Event::Assembled(_) | Event::Lost(_) => return self.note = None,
            Event::Idle => return,
        };
        if (epoch, share_done) != (self.epoch, self.share_done) {
            *self = Self { epoch, share_done, note: None };
        }
    }
}

pub struct ProgressFile {
    path: PathBuf,
    progress: Progress,
    due: Instant,
}

impl ProgressFile {
    pub fn new(run: &Path) -> Self {
        Self { path: run.join(FILE), progress: Progress::default(), due: Instant::now() }
    }

    /// A failed write is ignored, since only `status` needs the file.
    pub fn take(&mut self, event: &Event) {
        self.progress.take(event);
        if Instant::now() >= self.due
            || matches!(event, Event::Note(_) | Event::Assembled(_) | Event::Lost(_))
        {
            self.due = Instant::now() + INTERVAL;
            let write = AtomicWrite::to(&self.path).via(self.path.with_file_name(PARTIAL_FILE));
            let _ = write.write(format!("{}\n", serde_json::json!(self.progress)));
        }
    }
}
