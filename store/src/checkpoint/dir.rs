//! A run's checkpoints: finding the newest sound one, committing a draft, and pruning. Only the
//! process that has claimed the run folder changes anything here.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use sparsemill_core::orders::Piece;
use sparsemill_core::{Failure, Result};

use super::records::{self, PIECE_BYTES, PieceReader};
use super::{FOLDER, Fault, Listed, LocalFolder, Manifest, Storage, manifest, path_of};

const DRAFT_PREFIX: &str = "partial-";
/// For a folder that holds pieces alone, which checkpoints refer to.
pub(super) const ROWS_PREFIX: &str = "rows-";
const DAMAGED_SUFFIX: &str = ".damaged";
/// A remote checkpoint has a copy of the run's figures, since the run folder may be lost.
const METRICS_FILE: &str = "metrics.jsonl";

/// A process left from an earlier start of the job cannot write into a later one's draft. A bucket
/// cannot rename a folder, so there the pieces stay where they are written.
pub fn draft_name(is_remote: bool, incarnation: u64, number: u64) -> String {
    let prefix = if is_remote { ROWS_PREFIX } else { DRAFT_PREFIX };
    format!("{prefix}{incarnation:016x}-{number}")
}

#[derive(Clone)]
pub struct CheckpointDir {
    pub(super) storage: Arc<dyn Storage>,
}

impl CheckpointDir {
    pub fn new(storage: Arc<dyn Storage>) -> Self {
        Self { storage }
    }

    /// Those in a run folder.
    pub fn of(run: &Path) -> Self {
        Self::new(Arc::new(LocalFolder(run.join(FOLDER))))
    }

    pub fn is_remote(&self) -> bool {
        self.storage.is_remote()
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.committed()?.is_empty())
    }

    /// The newest manifest that is whole, whatever the state of its pieces.
    pub fn newest_manifest(&self) -> Result<Option<Manifest>> {
        for name in self.committed()? {
            match Manifest::read(&*self.storage, &name) {
                Ok(manifest) => return Ok(Some(manifest)),
                Err(Fault::Damaged(_)) => {}
                Err(Fault::Unreadable(failure)) => return Err(failure),
            }
        }
        Ok(None)
    }

    /// The run's figures as a remote checkpoint has them.
    pub fn metrics(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.storage.read(&path_of(name, METRICS_FILE)?, None)
    }

    /// The newest checkpoint that passes its checksums, and its name. Newer ones are reported to
    /// `warn` and set aside. If there are only damaged ones, that is a failure.
    pub fn newest_valid(&self, mut warn: impl FnMut(String)) -> Result<Option<(String, Manifest)>> {
        let mut damaged = Vec::<(String, String)>::new();
        for name in self.committed()? {
            match self.verify(&name) {
                Err(Fault::Damaged(damage)) => damaged.push((name, damage)),
                Err(Fault::Unreadable(failure)) => return Err(failure),
                Ok(mut manifest) => {
                    self.check_best(&name, &mut manifest, &mut warn)?;
                    for (name, damage) in damaged {
                        let aside = format!("{name}{DAMAGED_SUFFIX}");
                        self.storage.rename(&name, &aside)?;
                        warn(format!(
                            "the checkpoint {} is damaged ({damage}), so an earlier one is used; it is now {}",
                            self.storage.locate(&name),
                            self.storage.locate(&aside)
                        ));
                    }
                    return Ok(Some((name, manifest)));
                }
            }
        }
        damaged.first().map_or(Ok(None), |(name, damage)| {
            let other = if self.is_remote() { "checkpoint.url" } else { "--out" };
            Err(Failure::input(format!(
                "the checkpoint {} is damaged ({damage}), and no earlier one is sound; restore it from \
                 a copy, or start anew with another {other}",
                self.storage.locate(name)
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
        match (kept != name).then(|| self.verify(kept)) {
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

    fn verify(&self, name: &str) -> Result<Manifest, Fault> {
        let manifest = Manifest::read(&*self.storage, name)?;
        self.check_sizes(name, &manifest.pieces)?;
        for piece in &manifest.pieces {
            let mut reader = PieceReader::new(&*self.storage, name, piece)?;
            while reader.next_run(PIECE_BYTES)?.is_some() {}
        }
        Ok(manifest)
    }

    fn check_sizes(&self, home: &str, pieces: &[Piece]) -> Result<(), Fault> {
        let mut sizes = BTreeMap::new();
        for folder in BTreeSet::from_iter(pieces.iter().map(|piece| folder_of(piece, home))) {
            path_of(folder, manifest::FILE).map_err(|failure| Fault::Damaged(failure.message))?;
            sizes.extend(
                self.storage.list(folder)?.into_iter().map(|it| ((folder, it.name), it.bytes)),
            );
        }
        pieces.iter().try_for_each(|piece @ Piece { file, bytes, .. }| {
            let folder = folder_of(piece, home);
            match sizes.get(&(folder, file.clone())) {
                None => Err(Fault::Damaged(format!("{folder}/{file} is missing"))),
                Some(Some(found)) if found != bytes => {
                    Err(Fault::Damaged(format!("{folder}/{file} has {found} bytes, not {bytes}")))
                }
                Some(_) => Ok(()),
            }
        })
    }

    /// Makes a draft the newest checkpoint, and returns its name. The pieces that name no folder are
    /// the draft's.
    pub(super) fn commit(
        &self,
        draft: &str,
        manifest: &mut Manifest,
        metrics: &[u8],
    ) -> Result<String> {
        self.check_sizes(draft, &manifest.pieces).map_err(|fault| match fault {
            Fault::Unreadable(failure) => Failure::run(failure),
            Fault::Damaged(damage) => Failure::run(format!(
                "cannot commit a checkpoint: as the scheduler sees {}, {damage}; {}",
                self.storage.locate(draft),
                match self.is_remote() {
                    true =>
                        "give every process the same store, and each job its own checkpoint.url",
                    false =>
                        "give every process the same --out, on a file system that the hosts share",
                }
            )),
        })?;
        let folders = self.storage.folders()?;
        let serials = folders.iter().filter_map(|it| serial(it.trim_end_matches(DAMAGED_SUFFIX)));
        let name = format!("{:06}", serials.max().map_or(1, |last| last.saturating_add(1)));
        if self.is_remote() {
            manifest.pieces.iter_mut().for_each(|it| _ = it.folder.get_or_insert(draft.into()));
            // The manifest comes first, as a folder without one would count as a damaged checkpoint.
            manifest.write(&*self.storage, &name)?;
            let path = path_of(&name, METRICS_FILE)?;
            self.storage.stage(&path, metrics).and_then(|()| self.storage.persist(&path))?;
        } else {
            manifest.write(&*self.storage, draft)?;
            self.storage.rename(draft, &name)?;
        }
        Ok(name)
    }

    /// Removes every checkpoint but those with a file that was added.
    pub fn remove_all(&self) {
        // What cannot be removed only takes up room.
        let _ = self.prune(0, None).and_then(|()| self.storage.remove("", &[]));
    }

    /// Keeps the newest `keep` checkpoints, the best epochs that those name, any with a file that was
    /// added, and the folder `in_use`. Of the others, only the pieces stay that those refer to.
    pub(super) fn prune(&self, keep: usize, in_use: Option<&str>) -> Result<()> {
        let (mut kept, mut needed, mut others) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        for (at, name) in self.committed()?.into_iter().enumerate() {
            let files = self.storage.list(&name)?;
            if at >= keep && !kept.contains(&name) && files.iter().all(|file| self.is_own(file)) {
                others.push((name, files));
                continue;
            }
            match Manifest::read(&*self.storage, &name) {
                Ok(Manifest { position, pieces, .. }) => {
                    kept.extend(
                        position.best.and_then(|best| best.checkpoint).filter(|_| at < keep),
                    );
                    needed.extend(pieces.into_iter().filter_map(|it| Some((it.folder?, it.file))));
                }
                Err(Fault::Damaged(_)) => {}
                Err(Fault::Unreadable(failure)) => return Err(failure),
            }
        }
        let mut of_rows = self.storage.folders()?;
        of_rows.retain(|name| holds_rows(name) && Some(&**name) != in_use);
        for name in of_rows {
            let files = self.storage.list(&name)?;
            others.push((name, files));
        }
        for (name, mut files) in others {
            let count = files.len();
            files.retain(|file| {
                self.is_own(file) && !needed.contains(&(name.clone(), file.name.clone()))
            });
            if files.len() == count && !self.is_remote() {
                // Renamed first, so that a crash leaves no half of a checkpoint under a checkpoint's name.
                self.storage.rename(&name, &format!("{DRAFT_PREFIX}{name}"))?;
            } else {
                files.sort_by_key(|file| file.name != manifest::FILE);
                self.storage.remove(&name, &Vec::from_iter(files.into_iter().map(|it| it.name)))?;
            }
        }
        self.remove_drafts();
        Ok(())
    }

    /// What cannot be removed now does no harm, and is tried again later.
    pub fn remove_drafts(&self) {
        let folders = self.storage.folders().unwrap_or_default();
        for name in folders.iter().filter(|name| name.starts_with(DRAFT_PREFIX)) {
            let own_files = |name: &str| {
                let files = self
                    .storage
                    .list(name)
                    .ok()
                    .filter(|it| it.iter().all(|file| self.is_own(file)))?;
                Some(Vec::from_iter(files.into_iter().map(|file| file.name)))
            };
            // Renamed first, since a commit on another thread must get all of a draft or none.
            let renamed = format!("{}.removed", name.trim_end_matches(".removed"));
            if !self.is_remote()
                && own_files(name).is_some()
                && self.storage.rename(name, &renamed).is_ok()
            {
                let _ = self.storage.remove(&renamed, &own_files(&renamed).unwrap_or_default());
            }
        }
    }

    fn is_own(&self, Listed { name, bytes }: &Listed) -> bool {
        let is_copy = self.is_remote() && name == METRICS_FILE;
        bytes.is_some() && (name == manifest::FILE || name.ends_with(records::ENDING) || is_copy)
    }

    /// Newest first.
    fn committed(&self) -> Result<Vec<String>> {
        let mut names = self.storage.folders()?;
        names.retain(|name| serial(name).is_some());
        names.sort_by_key(|name| std::cmp::Reverse(serial(name)));
        Ok(names)
    }
}

fn folder_of<'a>(piece: &'a Piece, home: &'a str) -> &'a str {
    piece.folder.as_deref().unwrap_or(home)
}

/// Whether the program has named this folder for pieces alone.
fn holds_rows(name: &str) -> bool {
    let incarnation = name.strip_prefix(ROWS_PREFIX).and_then(|rest| rest.split_once('-'));
    incarnation.is_some_and(|(it, _)| it.len() == 16 && u64::from_str_radix(it, 16).is_ok())
}

fn serial(name: &str) -> Option<u64> {
    name.parse().ok()
}
