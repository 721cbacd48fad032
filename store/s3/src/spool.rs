//! Holds staged files on the local disk until they are uploaded, so that training waits for no network.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sparsemill_core::{Failure, Result};

pub struct Spool {
    scratch: PathBuf,
    /// By the folder that the files are for.
    folders: Mutex<HashMap<String, Staged>>,
}

/// They share one temporary file, which has no name and so cannot be left behind.
struct Staged {
    file: Arc<File>,
    end: u64,
    places: HashMap<String, Range<u64>>,
}

impl Spool {
    pub fn new(scratch: PathBuf) -> Self {
        Self { scratch, folders: Mutex::default() }
    }

    pub fn add(&self, path: &str, bytes: &[u8]) -> Result<()> {
        let (mut folders, unwritable) =
            (self.lock(), |cause| Failure::writing(&self.scratch, cause));
        let mut staged = match folders.remove(folder_of(path)) {
            Some(staged) => staged,
            None => {
                let file = tempfile::tempfile_in(&self.scratch).map_err(unwritable)?;
                Staged { file: Arc::new(file), end: 0, places: HashMap::new() }
            }
        };
        let (file, start) = (Arc::clone(&staged.file), staged.end);
        staged.end += bytes.len() as u64;
        staged.places.insert(path.into(), start..staged.end);
        folders.insert(folder_of(path).into(), staged);
        drop(folders);
        file.write_all_at(bytes, start).map_err(unwritable)
    }

    pub fn take(&self, path: &str) -> Result<Vec<u8>> {
        let mut folders = self.lock();
        let staged = folders.get_mut(folder_of(path));
        let found = staged.and_then(|it| Some((Arc::clone(&it.file), it.places.remove(path)?)));
        folders.retain(|_, staged| !staged.places.is_empty());
        drop(folders);
        let (file, place) =
            found.ok_or_else(|| Failure::run(format!("{path} was never written")))?;
        let mut bytes = vec![0; (place.end - place.start) as usize];
        let read = file.read_exact_at(&mut bytes, place.start);
        read.map(|()| bytes).map_err(|cause| Failure::run(Failure::reading(&self.scratch, cause)))
    }

    pub fn discard(&self, folder: &str) {
        self.lock().remove(folder);
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Staged>> {
        self.folders.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn folder_of(path: &str) -> &str {
    path.split('/').next().unwrap_or(path)
}
