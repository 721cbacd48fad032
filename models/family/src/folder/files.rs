//! Opens all the files of one model at once, so that a reader never mixes two models, however the
//! folder or a link to it is replaced meanwhile.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};
use serde::de::DeserializeOwned;
use sparsemill_core::{Failure, Result};

/// How often in a row the folder may be replaced in the instant that opening it takes.
const MAX_REPLACEMENTS: u32 = 8;

pub struct ModelFiles {
    pub folder: PathBuf,
    /// A file that could not be opened is a fault only once it is needed.
    files: HashMap<&'static str, io::Result<File>>,
}

impl ModelFiles {
    pub fn open(folder: PathBuf, names: &[&'static str]) -> io::Result<Self> {
        let mut replacements = 0;
        loop {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let handle = File::from(rustix::fs::open(&folder, flags, Mode::empty())?);
            let files: HashMap<_, _> =
                HashMap::from_iter(names.iter().map(|&name| (name, open_within(&handle, name))));
            // A file may be missing because its model has just been replaced, and is being removed.
            let identity = |found: fs::Metadata| (found.dev(), found.ino());
            let is_whole = files.values().all(Result::is_ok)
                || identity(handle.metadata()?) == identity(fs::metadata(&folder)?);
            if is_whole || replacements == MAX_REPLACEMENTS {
                return Ok(Self { folder, files });
            }
            replacements += 1;
        }
    }

    pub fn has(&self, name: &str) -> bool {
        !matches!(&self.files[name], Err(cause) if cause.kind() == ErrorKind::NotFound)
    }

    /// Those of its files that the model has.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.files.keys().filter(|name| self.has(name)).map(|name| self.path(name)).collect()
    }

    /// It differs once any file has been replaced or changed.
    pub fn version(&self) -> Vec<[i64; 4]> {
        let found = self.files.values().flatten().flat_map(File::metadata);
        let mut all = Vec::from_iter(
            found.map(|it| [it.ino() as i64, it.size() as i64, it.mtime(), it.mtime_nsec()]),
        );
        all.sort_unstable();
        all
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// The handles of one file share a position, so read it only at given offsets.
    pub fn file(&self, name: &str) -> Result<File> {
        let file = self.files[name].as_ref().map_err(|cause| self.fault(name, cause))?;
        file.try_clone().map_err(|cause| self.fault(name, cause))
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let file = self.file(name)?;
        let bytes = file.metadata().and_then(|found| {
            let mut bytes = vec![0; found.len() as usize];
            file.read_exact_at(&mut bytes, 0).map(|()| bytes)
        });
        let bytes = bytes.map_err(|cause| self.fault(name, cause))?;
        serde_json::from_slice(&bytes).map_err(|cause| self.fault(name, cause))
    }

    pub fn fault(&self, name: &str, problem: impl std::fmt::Display) -> Failure {
        Failure::reading(&self.path(name), problem)
    }
}

/// Refuses pipes and devices, which might never end. Opening a pipe would otherwise block.
fn open_within(folder: &File, name: &str) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(folder, name, flags, Mode::empty())?);
    match file.metadata()?.is_file() {
        true => Ok(file),
        false => Err(io::Error::other("it is not a file")),
    }
}
