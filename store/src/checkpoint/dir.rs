//! A run's checkpoints: finding the newest sound one, committing a draft, and pruning. Only the
//! process that has claimed the run folder changes anything here.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use sparsemill_core::{Failure, Result};

use super::{FOLDER, Fault, Manifest, OwnFiles, child, manifest, piece};

const DRAFT_PREFIX: &str = "partial-";
const DAMAGED_SUFFIX: &str = ".damaged";
const CHECKPOINT_FILES: OwnFiles =
    OwnFiles(|name| name == manifest::FILE || name.ends_with(piece::ENDING));

/// A process left from an earlier start of the job cannot write into a later one's draft.
pub fn draft_name(incarnation: u64, number: u64) -> String {
    format!("{DRAFT_PREFIX}{incarnation:016x}-{number}")
}

pub struct CheckpointDir {
    folder: PathBuf,
}

impl CheckpointDir {
    pub fn of(run: &Path) -> Self {
        Self { folder: run.join(FOLDER) }
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.committed()?.is_empty())
    }

    /// The newest manifest that is whole, whatever the state of its pieces.
    pub fn newest_manifest(&self) -> Result<Option<Manifest>> {
        for name in self.committed()? {
            match Manifest::read(&self.folder.join(name)) {
                Ok(manifest) => return Ok(Some(manifest)),
                Err(Fault::Damaged(_)) => {}
                Err(Fault::Unreadable(failure)) => return Err(failure),
            }
        }
        Ok(None)
    }

    /// The newest checkpoint that passes its checksums, and its name. Newer ones are reported to
    /// `warn` and set aside. If there are only damaged ones, that is a failure.
    pub fn newest_valid(&self, mut warn: impl FnMut(String)) -> Result<Option<(String, Manifest)>> {
        let mut damaged = Vec::<(PathBuf, String)>::new();
        for name in self.committed()? {
            let folder = self.folder.join(&name);
            match verify(&folder) {
                Err(Fault::Damaged(damage)) => damaged.push((folder, damage)),
                Err(Fault::Unreadable(failure)) => return Err(failure),
                Ok(mut manifest) => {
                    self.check_best(&name, &mut manifest, &mut warn)?;
                    for (folder, damage) in damaged {
                        let aside = folder.with_extension(&DAMAGED_SUFFIX[1..]);
                        fs::rename(&folder, &aside)
                            .map_err(|cause| Failure::writing(&aside, cause))?;
                        warn(format!(
                            "the checkpoint {} is damaged ({damage}), so an earlier one is used; it is now {}",
                            folder.display(),
                            aside.display()
                        ));
                    }
                    return Ok(Some((name, manifest)));
                }
            }
        }
        damaged.first().map_or(Ok(None), |(folder, damage)| {
            Err(Failure::input(format!(
                "the checkpoint {} is damaged ({damage}), and no earlier one is sound; restore it from \
                 a copy, or start anew with another --out",
                folder.display()
            )))
        })
    }

    /// Gives the best epoch's checkpoint its name, or forgets it if it is damaged.
    fn check_best(
        &self,
        name: &str,
        manifest: &mut Manifest,
        warn: impl FnOnce(String),
    ) -> Result<()> {
        let Some(best) = &mut manifest.position.best else { return Ok(()) };
        let kept = best.checkpoint.get_or_insert(name.into());
        match (kept != name).then_some(child(&self.folder, kept)?).map(|folder| verify(&folder)) {
            Some(Err(Fault::Unreadable(failure))) => return Err(failure),
            Some(Err(Fault::Damaged(damage))) => {
                warn(format!(
                    "the checkpoint of epoch {}, the best so far, is damaged ({damage}); the best of \
                     the coming epochs is kept instead",
                    best.epoch
                ));
                manifest.position.best = None;
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes a draft the newest checkpoint, and returns its name. Only then does it remove all but
    /// the newest `keep`, the best epochs that those name, and any with a file that was added.
    pub fn commit(&self, draft: &str, manifest: &Manifest, keep: u32) -> Result<String> {
        let draft = child(&self.folder, draft)?;
        for piece in &manifest.pieces {
            piece::open(&draft, piece).map_err(|fault| match fault {
                Fault::Unreadable(failure) => Failure::run(failure),
                Fault::Damaged(damage) => Failure::run(format!(
                    "cannot commit a checkpoint: as the scheduler sees {}, {damage}; give every process \
                     the same --out, on a file system that the hosts share",
                    draft.display()
                )),
            })?;
        }
        manifest.write(&draft)?;
        let serials = self
            .names()?
            .into_iter()
            .filter_map(|name| serial(name.trim_end_matches(DAMAGED_SUFFIX)));
        let name = format!("{:06}", serials.max().map_or(1, |last| last.saturating_add(1)));
        let folder = self.folder.join(&name);
        let sync = |folder: &Path| File::open(folder)?.sync_all();
        sync(&draft)
            .and_then(|()| fs::rename(&draft, &folder))
            .and_then(|()| sync(&self.folder))
            .and_then(|()| sync(&self.folder.join("..")))
            .map_err(|cause| Failure::writing(&folder, cause))?;
        self.prune(keep as usize).map(|()| name)
    }

    /// Removes every checkpoint but those with a file that was added.
    pub fn remove_all(&self) {
        // What cannot be removed only takes up room.
        let _ = self.prune(0).map(|()| fs::remove_dir(&self.folder));
    }

    fn prune(&self, keep: usize) -> Result<()> {
        let committed = self.committed()?;
        let (kept, older) = committed.split_at(keep.min(committed.len()));
        let best_of =
            |name| Manifest::read(&self.folder.join(name)).ok()?.position.best?.checkpoint;
        let is_removable = |&old: &&String| {
            kept.iter().all(|name| best_of(name).as_ref() != Some(old))
                && CHECKPOINT_FILES.are_all_of(&self.folder.join(old))
        };
        // Renamed first, so that a crash leaves no half of a checkpoint under a checkpoint's name.
        for old in older.iter().filter(is_removable) {
            let (old, renamed) = (self.folder.join(old), format!("{DRAFT_PREFIX}{old}"));
            fs::rename(&old, self.folder.join(renamed))
                .map_err(|cause| Failure::writing(&old, cause))?;
        }
        self.remove_drafts();
        Ok(())
    }

    /// What cannot be removed now does no harm, and is tried again later.
    pub fn remove_drafts(&self) {
        for name in self.names().iter().flatten().filter(|name| name.starts_with(DRAFT_PREFIX)) {
            // Renamed first, since a commit on another thread must get all of a draft or none.
            let draft = self.folder.join(name);
            let renamed = draft.with_extension("removed");
            if CHECKPOINT_FILES.are_all_of(&draft) && fs::rename(draft, &renamed).is_ok() {
                CHECKPOINT_FILES.remove_from(&renamed);
            }
        }
    }

    /// Newest first.
    fn committed(&self) -> Result<Vec<String>> {
        let mut names = self.names()?;
        names.retain(|name| serial(name).is_some());
        names.sort_by_key(|name| std::cmp::Reverse(serial(name)));
        Ok(names)
    }

    fn names(&self) -> Result<Vec<String>> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
        match fs::read_dir(&self.folder).and_then(|entries| entries.map(name).collect()) {
            Err(cause)
                if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(Vec::new())
            }
            names => names.map_err(|cause| Failure::reading(&self.folder, cause)),
        }
    }
}

fn serial(name: &str) -> Option<u64> {
    name.parse().ok()
}

fn verify(folder: &Path) -> Result<Manifest, Fault> {
    let manifest = Manifest::read(folder)?;
    manifest.pieces.iter().try_for_each(|piece| piece::verify(folder, piece)).map(|()| manifest)
}
