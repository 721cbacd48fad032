//! Keeps the cache private and small, and free of data whose source is gone.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use super::{format, key};
use crate::clicks::ClickLog;
use crate::graphs::Graph;
use crate::lock::FileLock;

const PRIVATE_FOLDER: u32 = 0o700;

/// The entry that was used last stays, whatever its size.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub bytes: u64,
    pub entries: usize,
}

impl Bounds {
    pub const DEFAULT: Self = Self { bytes: 2 << 30, entries: 64 };
}

/// Creates the folder for its owner alone, or closes the one that is there.
pub(crate) fn make_private(folder: &Path) -> io::Result<()> {
    folder.parent().map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(PRIVATE_FOLDER).create(folder)?;
    if fs::metadata(folder)?.permissions().mode() & 0o777 & !PRIVATE_FOLDER != 0 {
        fs::set_permissions(folder, Permissions::from_mode(PRIVATE_FOLDER))?;
    }
    Ok(())
}

/// Removes the entries whose source has changed or is gone, then the least recently used ones that
/// are beyond the bounds, and what killed processes have left. A process that has an entry mapped
/// keeps its data. What cannot be removed now is tried again next time.
pub(crate) fn prune(folder: &Path, bounds: Bounds) {
    let mut current = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (path, name) = (entry.path(), entry.file_name());
        let (name, Ok(metadata)) = (name.to_string_lossy(), entry.metadata()) else { continue };
        if let Some(source) = name.strip_suffix(".lock").filter(|stem| key::is_digest(stem)) {
            FileLock::clear_if_free(folder, source);
        } else if let Some(state) = key::state_in_name(&name).filter(|_| metadata.is_file()) {
            let of_log = || Some(ClickLog::at(&path)?.source_files().into());
            let of_graph = || Some(Graph::at(&path).ok()?.source_files().into());
            match format::source_files(&path)
                .or_else(of_log)
                .or_else(of_graph)
                .and_then(|files| key::state_of(&files).ok())
            {
                Some(now) if now == state => {
                    current.push((metadata.modified().ok(), metadata.len(), path));
                }
                _ => _ = fs::remove_file(path),
            }
        }
    }
    current.sort_by_key(|&(used, ..)| Reverse(used));
    let mut total_bytes = 0;
    for (newer, (_, bytes, path)) in current.into_iter().enumerate() {
        total_bytes += bytes;
        if newer > 0 && (newer >= bounds.entries || total_bytes > bounds.bytes) {
            let _ = fs::remove_file(path);
        }
    }
}
