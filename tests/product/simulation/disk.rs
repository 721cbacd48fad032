//! The run folder, which outlasts each start of the job.

use std::collections::BTreeMap;

use sparsemill_scheduler::{FolderTask, TaskResult};
use sparsemill_store::checkpoint::Manifest;

/// By key.
pub type Rows = BTreeMap<u64, f32>;

#[derive(Default)]
pub struct Disk {
    pub drafts: BTreeMap<String, Rows>,
    pub checkpoint: Option<(Manifest, Rows)>,
    /// Each epoch and its samples.
    pub metrics: Vec<(u32, u64)>,
    pub model: Option<Rows>,
}

impl Disk {
    pub fn run_task(&mut self, task: FolderTask) -> TaskResult {
        match task {
            FolderTask::Open(_) if self.model.is_some() => {
                return TaskResult::Finished("finished".into());
            }
            FolderTask::Open(_) => {
                let manifest = self.checkpoint.as_ref().map(|(manifest, _)| manifest.clone());
                self.metrics
                    .truncate(manifest.as_ref().map_or(0, |m| m.position.epochs_done as usize));
                let checkpoint = manifest.map(|manifest| ("newest".into(), manifest.into()));
                return TaskResult::Opened { checkpoint, notes: Vec::new() };
            }
            FolderTask::Record(summary) => self.metrics.push((summary.epoch, summary.samples())),
            FolderTask::Commit { draft, manifest } => {
                self.checkpoint = Some((*manifest, self.drafts.remove(&draft).unwrap()));
                return TaskResult::Committed("newest".into());
            }
            FolderTask::Stop | FolderTask::Close => {}
        }
        TaskResult::Done
    }
}
