//! The run folder and the bucket of checkpoints, which outlast each start of the job.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use sparsemill_core::Result;
use sparsemill_scheduler::{FolderTask, TaskResult};
use sparsemill_store::checkpoint::{Chain, CheckpointDir, Listed, Storage};

use super::model::Weights;

/// By folder and name.
type Files = Mutex<BTreeMap<(String, String), Vec<u8>>>;

#[derive(Default)]
pub struct Disk {
    files: Arc<Files>,
    chain: Option<Chain>,
    /// The name of the newest checkpoint, and its steps into an epoch.
    pub newest: Option<(String, u64)>,
    /// Each epoch and its samples.
    pub metrics: Vec<(u32, u64)>,
    pub model: Rc<RefCell<Option<Weights>>>,
}

impl Disk {
    /// One process's view. What it has staged and not made durable is lost with it.
    pub fn checkpoints(&self) -> CheckpointDir {
        CheckpointDir::new(Arc::new(Bucket {
            files: Arc::clone(&self.files),
            staged: Files::default(),
        }))
    }

    pub fn run_task(&mut self, task: FolderTask) -> TaskResult {
        match task {
            FolderTask::Open(_) if self.model.borrow().is_some() => {
                return TaskResult::Finished("finished".into());
            }
            FolderTask::Open(_) => {
                let found = self.checkpoints().newest_valid(|warning| panic!("{warning}")).unwrap();
                let chain = self.chain.insert(Chain::new(self.checkpoints(), 1));
                found.iter().for_each(|(name, manifest)| chain.start_from(name, manifest));
                self.metrics
                    .truncate(found.as_ref().map_or(0, |it| it.1.position.epochs_done as usize));
                let checkpoint = found.map(|(name, manifest)| (name, manifest.into()));
                return TaskResult::Opened { checkpoint, notes: Vec::new() };
            }
            FolderTask::Record(summary) => self.metrics.push((summary.epoch, summary.samples())),
            FolderTask::Commit { draft, partial, manifest } => {
                let (chain, steps) = (self.chain.as_mut().unwrap(), manifest.position.most_steps());
                let committed = chain.commit((&draft, &partial), *manifest, &[]).unwrap();
                self.newest = Some((committed.name.clone(), steps));
                return TaskResult::Committed(committed);
            }
            FolderTask::Stop | FolderTask::Close => {}
            FolderTask::Look(_) => unreachable!(),
        }
        TaskResult::Done
    }
}

struct Bucket {
    files: Arc<Files>,
    staged: Files,
}

fn parts(path: &str) -> (String, String) {
    path.split_once('/').map(|(folder, name)| (folder.into(), name.into())).unwrap()
}

impl Storage for Bucket {
    fn is_remote(&self) -> bool {
        true
    }

    fn locate(&self, path: &str) -> String {
        path.into()
    }

    fn folders(&self) -> Result<Vec<String>> {
        let files = self.files.lock().unwrap();
        Ok(BTreeSet::from_iter(files.keys().map(|(folder, _)| folder))
            .into_iter()
            .cloned()
            .collect())
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let files = self.files.lock().unwrap();
        let own = files.iter().filter(|((own, _), _)| own == folder);
        Ok(own
            .map(|((_, name), it)| Listed { name: name.clone(), bytes: Some(it.len() as u64) })
            .collect())
    }

    fn read(&self, path: &str, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        let Range { start, end } = range.unwrap_or(0..u64::MAX);
        let part = |bytes: &Vec<u8>| bytes[start as usize..bytes.len().min(end as usize)].to_vec();
        Ok(self.files.lock().unwrap().get(&parts(path)).map(part))
    }

    fn stage(&self, path: &str, bytes: &[u8]) -> Result<()> {
        self.staged.lock().unwrap().insert(parts(path), bytes.into());
        Ok(())
    }

    fn persist(&self, path: &str) -> Result<()> {
        let (path, bytes) = self.staged.lock().unwrap().remove_entry(&parts(path)).unwrap();
        self.files.lock().unwrap().insert(path, bytes);
        Ok(())
    }

    fn rename(&self, _: &str, _: &str) -> Result<()> {
        unreachable!()
    }

    fn remove(&self, folder: &str, files: &[String]) -> Result<()> {
        self.files.lock().unwrap().retain(|(own, name), _| own != folder || !files.contains(name));
        Ok(())
    }
}
