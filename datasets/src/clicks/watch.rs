//! Finds the files of a followed folder that have new rows and are no longer being written.
//! `docs/long-runs.md` states these rules.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sparsemill_core::settings::{DataSettings, Source};
use sparsemill_core::stream::{FileState, Findings, Segment, StreamPosition, TakenFile};
use sparsemill_core::{Failure, Result};

use crate::read::sample::natural_order;

const POLL: Duration = Duration::from_millis(200);
/// How long a file must stay as it is; and a text whose last line has no end, which may be cut short.
const SETTLING: Duration = Duration::from_secs(1);
const SETTLING_WITHOUT_LINE_END: Duration = Duration::from_secs(15);
const HEAD_BYTES: u64 = 1 << 16;
const MAX_DEPTH: usize = 8;
/// So many files that have left the folder are remembered, in case it was only out of reach.
const REMEMBERED_ABSENT: usize = 10_000;
const UNFINISHED_ENDINGS: [&str; 7] =
    [".tmp", ".temp", ".part", ".partial", ".crdownload", ".inprogress", "._COPYING_"];
/// These formats show by themselves when they are cut short.
const SELF_CHECKING: [&str; 15] = [
    "gz", "tgz", "zst", "bz2", "xz", "zip", "parquet", "pq", "arrow", "arrows", "feather", "json",
    "xlsx", "xls", "ods",
];

pub struct FolderWatch {
    folder: PathBuf,
    /// A run folder that may lie within it.
    ignored: Option<PathBuf>,
    /// The files that differ from what was taken, each with the time since which it has been as it is.
    waiting: HashMap<String, (FileState, Instant)>,
    /// Those of them that have settled, in order.
    ready: VecDeque<String>,
}

impl FolderWatch {
    pub fn new(folder: &Path, ignored: Option<&Path>) -> Self {
        let ignored = ignored.and_then(|run| fs::canonicalize(run).ok());
        Self { folder: folder.into(), ignored, waiting: HashMap::new(), ready: VecDeque::new() }
    }

    /// If no file is ready, it returns after a short wait.
    pub fn look(&mut self, position: &StreamPosition) -> Result<Findings> {
        let mut forgotten = Vec::new();
        if self.ready.is_empty() {
            let start = Instant::now();
            forgotten = self.scan(position)?;
            if self.ready.is_empty() {
                std::thread::sleep(POLL.max(start.elapsed()));
            }
        }
        let next = std::iter::from_fn(|| self.ready.pop_front()).find_map(|file| {
            let (state, _) = self.waiting.remove(&file)?;
            segment_of(&self.folder, file, state, position)
        });
        Ok(Findings { next, forgotten })
    }

    /// Returns the taken files that can be forgotten.
    fn scan(&mut self, position: &StreamPosition) -> Result<Vec<String>> {
        let (mut found, now) = (HashMap::new(), Instant::now());
        self.list("", 0, &mut found).map_err(|cause| Failure::reading(&self.folder, cause))?;
        let mut absent =
            Vec::from_iter(position.files.iter().filter(|it| !found.contains_key(it.0)));
        absent.sort_by_key(|(_, taken)| std::cmp::Reverse(taken.state.modified));
        let forgotten = absent.into_iter().skip(REMEMBERED_ABSENT).filter(|_| !found.is_empty());
        let forgotten = forgotten.map(|(name, _)| name.clone()).collect();
        found.retain(|name, state| {
            position.files.get(name).is_none_or(|it| !is_same(&it.state, state))
        });
        let earlier = std::mem::take(&mut self.waiting);
        for (name, state) in found {
            let since =
                earlier.get(&name).filter(|(it, _)| is_same(it, &state)).map_or(now, |it| it.1);
            let is_whole = || ends_whole(&self.folder.join(&name), state.bytes);
            if now - since >= SETTLING_WITHOUT_LINE_END || (now - since >= SETTLING && is_whole()) {
                self.ready.push_back(name.clone());
            }
            self.waiting.insert(name, (state, since));
        }
        self.ready.make_contiguous().sort_by_cached_key(|name| natural_order(name));
        Ok(forgotten)
    }

    fn list(
        &self,
        within: &str,
        depth: usize,
        found: &mut HashMap<String, FileState>,
    ) -> io::Result<()> {
        for entry in fs::read_dir(self.folder.join(within))? {
            let (name, path) =
                entry.map(|it| (it.file_name().to_string_lossy().into_owned(), it.path()))?;
            if name.starts_with(['.', '_'])
                || UNFINISHED_ENDINGS.iter().any(|it| name.ends_with(it))
            {
                continue;
            }
            // What has gone since the folder was listed is passed over.
            match fs::metadata(&path) {
                Ok(file) if file.is_file() && file.len() > 0 => {
                    found.insert(format!("{within}{name}"), state_of(&file));
                }
                Ok(it)
                    if it.is_dir()
                        && depth < MAX_DEPTH
                        && fs::canonicalize(&path).ok() != self.ignored =>
                {
                    match self.list(&format!("{within}{name}/"), depth + 1, found) {
                        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                        listed => listed?,
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

pub(super) fn folder_of(settings: &DataSettings) -> Result<&Path> {
    match &settings.source {
        Source::Path(path) if path.is_dir() => Ok(path),
        source => Err(Failure::input(format!(
            "data.follow needs a folder as data.source, and {source} is none; create it, or correct the path"
        ))),
    }
}

/// Whether the file still begins as it did, and if it must be `unchanged`, still has its length.
pub(super) fn is_as_found(
    folder: &Path,
    Segment { file, state, .. }: &Segment,
    unchanged: bool,
) -> bool {
    let path = folder.join(file);
    let has_length =
        |now: Metadata| now.len() == state.bytes || (!unchanged && now.len() > state.bytes);
    // A file that cannot be opened is left for the reader to name.
    fs::metadata(&path).is_ok_and(has_length)
        && head_crc32(&path, state.bytes).ok().is_none_or(|it| it == state.head_crc32)
}

/// A file that has grown or been renamed goes on after the rows that were trained.
fn segment_of(
    folder: &Path,
    file: String,
    state: FileState,
    position: &StreamPosition,
) -> Option<Segment> {
    let path = folder.join(&file);
    fs::metadata(&path).ok().filter(|now| is_same(&state_of(now), &state))?;
    // The system gives a new file the inode of one that was removed, so that alone shows no renaming.
    let was_renamed = |it: &FileState| it.inode == state.inode && it.modified == state.modified;
    let was_rotated =
        |name: &String, it: &FileState| it.inode == state.inode && folder.join(name).exists();
    let is_earlier_form = |(name, TakenFile { state: then, .. }): &(&String, &TakenFile)| {
        (**name == file || was_renamed(then) || was_rotated(name, then))
            && then.bytes <= state.bytes
            && head_crc32(&path, then.bytes).is_ok_and(|now| now == then.head_crc32)
    };
    let skipped =
        position.files.iter().filter(is_earlier_form).map(|(_, it)| it.rows).max().unwrap_or(0);
    let head_crc32 = head_crc32(&path, state.bytes).unwrap_or(0);
    Some(Segment { file, state: FileState { head_crc32, ..state }, skipped, rows: None })
}

fn state_of(file: &Metadata) -> FileState {
    FileState {
        bytes: file.len(),
        modified: [file.mtime(), file.mtime_nsec()],
        inode: file.ino(),
        head_crc32: 0,
    }
}

/// The inode does not count, since another host may number the files differently.
fn is_same(one: &FileState, other: &FileState) -> bool {
    (one.bytes, one.modified) == (other.bytes, other.modified)
}

/// Of a file as it was when it had `bytes`.
fn head_crc32(path: &Path, bytes: u64) -> io::Result<u32> {
    let mut head = Vec::new();
    File::open(path)?.take(bytes.min(HEAD_BYTES)).read_to_end(&mut head)?;
    Ok(crc32fast::hash(&head))
}

fn ends_whole(path: &Path, bytes: u64) -> bool {
    let (extension, mut last) = (path.extension().unwrap_or_default(), [0]);
    // In UTF-16, a line ends with a zero byte.
    SELF_CHECKING.iter().any(|it| extension.eq_ignore_ascii_case(it))
        || File::open(path).and_then(|file| file.read_exact_at(&mut last, bytes - 1)).is_err()
        || b"\n\r\0".contains(&last[0])
}
