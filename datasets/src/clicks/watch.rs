//! Finds the files of a followed folder that have new rows and are no longer being written.
//! `docs/long-runs.md` states these rules.

use std::collections::{BTreeSet, HashMap, VecDeque};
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
    /// What the last scan could not read. Each is told once.
    problems: BTreeSet<String>,
}

impl FolderWatch {
    pub fn new(folder: &Path, ignored: Option<&Path>) -> Self {
        let ignored = ignored.and_then(|run| fs::canonicalize(run).ok());
        Self {
            folder: folder.into(),
            ignored,
            waiting: HashMap::new(),
            ready: VecDeque::new(),
            problems: BTreeSet::new(),
        }
    }

    /// If no file is ready, it returns after a short wait.
    pub fn look(&mut self, position: &StreamPosition) -> Findings {
        let mut findings = Findings::default();
        if self.ready.is_empty() {
            let start = Instant::now();
            findings = self.scan(position);
            if self.ready.is_empty() {
                std::thread::sleep(POLL.max(start.elapsed()));
            }
        }
        let next = std::iter::from_fn(|| self.ready.pop_front()).find_map(|file| {
            let (state, _) = self.waiting.remove(&file)?;
            segment_of(&self.folder, file, state, position)
        });
        Findings { next, ..findings }
    }

    fn scan(&mut self, position: &StreamPosition) -> Findings {
        let (mut found, mut problems, now) = (HashMap::new(), BTreeSet::new(), Instant::now());
        self.list("", 0, &mut found, &mut problems);
        let warnings = problems.difference(&self.problems).cloned().collect();
        self.problems = problems;
        let mut absent =
            Vec::from_iter(position.files.iter().filter(|it| !found.contains_key(it.0)));
        absent.sort_by_key(|(_, taken)| std::cmp::Reverse(taken.state.modified));
        let forgotten = absent.into_iter().skip(REMEMBERED_ABSENT).filter(|_| !found.is_empty());
        let forgotten = forgotten.map(|(name, _)| name.clone()).collect();
        found.retain(|name, state| {
            position
                .files
                .get(name)
                .is_none_or(|it| !is_same(it.set_aside.as_ref().unwrap_or(&it.state), state))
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
        Findings { next: None, forgotten, warnings }
    }

    fn list(
        &self,
        within: &str,
        depth: usize,
        found: &mut HashMap<String, FileState>,
        problems: &mut BTreeSet<String>,
    ) {
        let folder = self.folder.join(within);
        let entries = match fs::read_dir(&folder).and_then(Iterator::collect::<io::Result<Vec<_>>>)
        {
            Ok(entries) => entries,
            Err(cause) if depth > 0 && cause.kind() == io::ErrorKind::NotFound => return,
            Err(cause) => {
                problems.insert(format!(
                    "{} is passed over until it can be read: {cause}",
                    folder.display()
                ));
                return;
            }
        };
        for entry in entries {
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            if name.starts_with(['.', '_'])
                || UNFINISHED_ENDINGS.iter().any(|it| name.ends_with(it))
            {
                continue;
            }
            let mut pass_over = |cause| {
                _ = problems.insert(format!("{} is passed over, as {cause}", path.display()))
            };
            // What has gone since the folder was listed is passed over too.
            match fs::metadata(&path) {
                Ok(_) if entry.file_name() != *name => {
                    pass_over("its name is not UTF-8; rename it")
                }
                Ok(file) if file.is_file() && file.len() > 0 => {
                    _ = found.insert(format!("{within}{name}"), state_of(&file))
                }
                Ok(it) if it.is_dir() && depth == MAX_DEPTH => {
                    pass_over("it lies too deep; move it up")
                }
                Ok(it) if it.is_dir() && fs::canonicalize(&path).ok() != self.ignored => {
                    self.list(&format!("{within}{name}/"), depth + 1, found, problems);
                }
                _ => {}
            }
        }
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
pub(super) fn is_as_found(path: &Path, state: &FileState, unchanged: bool) -> bool {
    let has_length =
        |now: Metadata| now.len() == state.bytes || (!unchanged && now.len() > state.bytes);
    // A file that cannot be opened is left for the reader to name.
    fs::metadata(path).is_ok_and(has_length)
        && Head::of(path).ok().is_none_or(|mut it| it.continues(state))
}

/// Where the file of a segment that has been begun is now.
pub(super) fn locate(folder: &Path, Segment { file, state, .. }: &Segment) -> PathBuf {
    let (own, mut found) = (folder.join(file), HashMap::new());
    if !is_as_found(&own, state, false) {
        FolderWatch::new(folder, None).list("", 0, &mut found, &mut BTreeSet::new());
    }
    let paths = found.into_iter().map(|(name, now)| (folder.join(name), now));
    let moved = paths
        .filter(|(path, now)| was_moved((&own, state), now) && is_as_found(path, state, false));
    moved.map(|(path, _)| path).min().unwrap_or(own)
}

/// A file that has grown or been moved goes on after the rows that were trained.
fn segment_of(
    folder: &Path,
    file: String,
    state: FileState,
    position: &StreamPosition,
) -> Option<Segment> {
    let path = folder.join(&file);
    fs::metadata(&path).ok().filter(|now| is_same(&state_of(now), &state))?;
    let mut head = Head::of(&path).unwrap_or_default();
    let is_earlier_form = |(name, TakenFile { state: then, rows, .. }): &(&String, &TakenFile)| {
        let was_here = Path::new(name).parent() == Some(Path::new(&file));
        (*rows > 0 && then.bytes <= state.bytes && head.continues(then))
            && (**name == file || (!was_here && was_moved((&folder.join(name), then), &state)))
    };
    let earlier = position
        .files
        .iter()
        .filter(is_earlier_form)
        .max_by_key(|(name, it)| (it.rows, **name == file));
    let (skipped, earlier) = earlier.map_or((0, None), |(_, it)| (it.rows, Some(it.state.clone())));
    let state = FileState { head_crc32: head.crc32(state.bytes), ..state };
    Some(Segment { file, state, skipped, earlier, rows: None })
}

/// Whether a file that begins as the one at `place` did is that one, and not a new one of the same rows.
fn was_moved((place, then): (&Path, &FileState), now: &FileState) -> bool {
    match fs::metadata(place) {
        // The system gives a new file the inode of one that was removed, so that alone shows nothing.
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            is_same(then, now) || (then.inode == now.inode && then.bytes < now.bytes)
        }
        // The name has other content now, as after a log is rotated.
        _ => then.inode == now.inode || !is_as_found(place, then, false),
    }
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

/// A file's first bytes, with the checksum of all of them once that is known.
#[derive(Default)]
struct Head(Vec<u8>, Option<u32>);

impl Head {
    fn of(path: &Path) -> io::Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(HEAD_BYTES).read_to_end(&mut bytes).map(|_| Self(bytes, None))
    }

    /// Of the file as it was when it had `bytes`.
    fn crc32(&mut self, bytes: u64) -> u32 {
        match self.0.get(..bytes as usize) {
            Some(start) => crc32fast::hash(start),
            None => *self.1.get_or_insert_with(|| crc32fast::hash(&self.0)),
        }
    }

    fn continues(&mut self, earlier: &FileState) -> bool {
        self.crc32(earlier.bytes) == earlier.head_crc32
    }
}

fn ends_whole(path: &Path, bytes: u64) -> bool {
    let (extension, mut last) = (path.extension().unwrap_or_default(), [0]);
    // In UTF-16, a line ends with a zero byte.
    SELF_CHECKING.iter().any(|it| extension.eq_ignore_ascii_case(it))
        || File::open(path).and_then(|file| file.read_exact_at(&mut last, bytes - 1)).is_err()
        || b"\n\r\0".contains(&last[0])
}
