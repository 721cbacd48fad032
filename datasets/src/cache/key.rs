//! Names a cache entry after all that its content depends on.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use sha2::{Digest, Sha256};
use sparsemill_core::settings::DataSettings;

use super::format::VERSION;
use crate::DataError;
use crate::archive::hex;

/// Longer than a tick of the clock that stamps files.
const CLOCK_TICK: Duration = Duration::from_millis(20);
const DIGEST_BYTES: usize = 8;

#[derive(PartialEq)]
pub(super) struct Key {
    /// Which files are read.
    pub source: String,
    /// Which state of those files, and which version of this code.
    state: String,
    settings: String,
}

impl Key {
    /// `variant` keeps a zip that was checked apart from the same zip passed as a path.
    pub fn new(
        files: &[PathBuf],
        variant: Option<&str>,
        settings: &DataSettings,
    ) -> Result<Self, DataError> {
        // A file that cannot be read is reported just below.
        files.iter().flat_map(fs::metadata).for_each(|meta| wait_for_clock_tick(&meta));
        let state = state_of(files)?;
        // Spelled out so that a new setting does not compile until it is placed.
        let DataSettings {
            source: _,
            negatives: _,
            min_rating,
            holdout,
            validation,
            seed,
            on_bad_row,
            table,
            features,
            nodes: _,
            follow: _,
            known_columns: _,
            adds_to_history,
        } = settings;
        Ok(Self {
            source: digest(&format!("{files:?}")),
            state,
            settings: digest(&format!(
                "{:?}",
                (
                    min_rating,
                    holdout,
                    validation,
                    seed,
                    on_bad_row,
                    table,
                    features,
                    adds_to_history,
                    variant
                )
            )),
        })
    }

    pub fn entry_name(&self) -> String {
        format!("{}-{}-{}.bin", self.source, self.state, self.settings)
    }
}

pub(super) fn state_of(files: &[PathBuf]) -> Result<String, DataError> {
    let mut state = format!("{VERSION} {}", env!("CARGO_PKG_VERSION"));
    for path in files {
        let meta = fs::metadata(path).map_err(|cause| DataError::unreadable(path, &cause))?;
        let times = [meta.mtime(), meta.mtime_nsec(), meta.ctime(), meta.ctime_nsec()];
        state += &format!(" {} {} {times:?}", meta.size(), meta.ino());
    }
    Ok(digest(&state))
}

/// `None` unless `name` is that of an entry.
pub(super) fn state_in_name(name: &str) -> Option<&str> {
    let parts = Vec::from_iter(name.strip_suffix(".bin")?.split('-'));
    (parts.len() == 3 && parts.iter().all(|part| is_digest(part))).then(|| parts[1])
}

pub(super) fn is_digest(text: &str) -> bool {
    text.len() == 2 * DIGEST_BYTES && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A file written twice in one tick has the same times after both writes. Once the tick is over,
/// any further write shows in the key.
fn wait_for_clock_tick(meta: &Metadata) {
    let changed = Duration::new(meta.ctime().unsigned_abs(), meta.ctime_nsec() as u32);
    if let Some(Ok(age)) = UNIX_EPOCH.checked_add(changed).map(|time| time.elapsed()) {
        std::thread::sleep(CLOCK_TICK.saturating_sub(age));
    }
}

fn digest(text: &str) -> String {
    hex(&Sha256::digest(text)[..DIGEST_BYTES])
}
