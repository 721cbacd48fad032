//! Parsed data on disk, so that one process parses and the others map the result.

mod format;
mod key;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sparsemill_core::settings::DataSettings;

use crate::claim::Claim;
use crate::{DataError, Dataset, Observer};
use key::Key;

/// How long another process's parse is waited for, before parsing here as well.
const PATIENCE: Duration = Duration::from_secs(300);

pub(crate) struct Request<'a> {
    pub files: &'a [PathBuf],
    /// The sum that parsing will check the files against, if any.
    pub checked_sum: Option<&'a str>,
    pub settings: &'a DataSettings,
}

impl Request<'_> {
    fn key(&self) -> Result<Key, DataError> {
        Key::new(self.files, self.checked_sum, self.settings)
    }

    /// Trouble with the cache itself is never an error: the data is then kept in memory.
    pub fn load_or_parse(
        &self,
        folder: &Path,
        observer: &dyn Observer,
        parse: impl FnOnce() -> Result<Dataset, DataError>,
    ) -> Result<Dataset, DataError> {
        let key = self.key()?;
        let name = key.entry_name();
        if let Some(cached) = format::load(folder, &name) {
            return Ok(cached);
        }
        let claim = Claim::take(folder, &key.source, PATIENCE, observer);
        if let Some(cached) = format::load(folder, &name) {
            return Ok(cached);
        }
        let parsed = parse()?;
        if self.key()? != key {
            let problem = "changed while it was being read; run again once it is complete";
            return Err(DataError::unusable(&self.settings.source, problem));
        }
        if let Err(cause) = claim.and_then(|claim| store(&claim, folder, &key, &parsed)) {
            observer.note(&format!(
                "Cannot cache the parsed data in {}: {cause}. It is kept in memory; set \
                 SPARSEMILL_CACHE to a writable folder to parse only once.",
                folder.display()
            ));
        }
        // The mapped form is shared between processes, and lets the parsed one be freed.
        Ok(format::load(folder, &name).unwrap_or(parsed))
    }
}

fn store(claim: &Claim, folder: &Path, key: &Key, data: &Dataset) -> io::Result<()> {
    for entry in fs::read_dir(folder)?.flatten() {
        if key.supersedes(&entry.file_name().to_string_lossy()) {
            // A stale entry that stays only wastes space.
            let _ = fs::remove_file(entry.path());
        }
    }
    let name = key.entry_name();
    let mut draft = claim.draft()?;
    format::write(data, &name, &mut draft)?;
    // No fsync: an entry torn by a crash fails its checksum and is rebuilt.
    draft.persist(folder.join(name))?;
    Ok(())
}
