//! The rows of a table that do not fit in memory: a slab and an index, each in a file.
//!
//! The files are only an extension of memory. They are never synced or opened again, so they need no
//! log and no recovery; checkpoints are what lasts. They are read and written by position, which
//! `docs/long-runs.md` compares with a mapped file and with an embedded database.

mod file;
mod index;

use std::path::PathBuf;

use sparsemill_core::Result;

use self::file::ScratchFile;
use self::index::FileIndex;
use crate::checkpoint::OwnFiles;
use crate::{BitSet, KeyIndex};

const ENDING: &str = ".scratch";
/// A record begins with the key and the step of the last update.
const HEAD_WORDS: usize = 4;
const SCAN_BYTES: usize = 1 << 20;
/// A scan reads past this many bytes that it does not need, and does not make another call.
const SCAN_GAP_BYTES: usize = 4096;
const LOAD_ROWS: usize = 4096;
/// The system would cache a larger write as one unit, which makes each later small write to it slower.
const RUN_BYTES: usize = 16 << 10;

/// Where one process keeps such files.
#[derive(Clone)]
pub struct Folder {
    path: PathBuf,
    prefix: String,
}

impl Folder {
    /// Creates the folder, and removes what a killed process of the same name has left there.
    pub fn open(path: PathBuf, process: &str) -> Result<Self> {
        let folder = Self { path, prefix: format!("sparsemill-{process}.") };
        folder.remove_files();
        let created = std::fs::create_dir_all(&folder.path);
        created.map_err(|cause| file::unwritable(&folder.path, cause))?;
        ScratchFile::create(&folder).map(|_| folder)
    }

    /// A file that is in use stays readable until it is closed.
    pub fn remove_files(&self) {
        OwnFiles(|name: &str| name.starts_with(&self.prefix) && name.ends_with(ENDING))
            .remove_within(&self.path);
    }
}

pub(crate) struct DiskRow<'a> {
    pub key: u64,
    pub last_update: u64,
    pub floats: &'a [f32],
}

/// A row keeps its place while a copy of it is in memory, so that an eviction is one write.
pub(crate) struct DiskRows {
    index: FileIndex,
    records: ScratchFile,
    record_words: usize,
    /// By place.
    live: BitSet,
    in_memory: BitSet,
    /// Since the last checkpoint. A copy in memory takes this mark with it.
    changed: BitSet,
    /// Every place below this is live.
    first_free: u32,
    /// The rows that have no copy in memory.
    count: usize,
    buffer: Vec<u32>,
    /// Records for consecutive places from `run_start` on, which are written together. They stay
    /// until that has succeeded, which every read makes sure of first.
    run: Vec<u32>,
    run_start: u32,
}

impl DiskRows {
    pub fn new(folder: &Folder, stride: usize) -> Result<Self> {
        let (live, in_memory, changed, buffer) = Default::default();
        Ok(Self {
            index: FileIndex::new(folder)?,
            records: ScratchFile::create(folder)?,
            record_words: HEAD_WORDS + stride,
            live,
            in_memory,
            changed,
            first_free: 0,
            count: 0,
            buffer,
            run: Vec::new(),
            run_start: 0,
        })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn changed_count(&self) -> usize {
        self.changed.count()
    }

    /// What its three sets and its index take.
    pub fn memory_bytes(&self) -> u64 {
        3 * self.index.count() as u64 / 8 + self.index.memory_bytes()
    }

    /// Gives `take` the row of each of these distinct keys that has one, with its place and whether it
    /// has changed. Those rows then count as being in memory.
    pub fn load(&mut self, keys: &[u64], mut take: impl FnMut(DiskRow, u32, bool)) -> Result<()> {
        self.end_run()?;
        let len = self.record_words;
        for keys in keys.chunks(LOAD_ROWS.min(SCAN_BYTES.div_ceil(len))) {
            let mut places = self.index.find_all(keys)?;
            places.retain(|&place| place != KeyIndex::ABSENT);
            self.buffer.resize(places.len() * len, 0);
            let records = bytemuck::cast_slice_mut(&mut self.buffer);
            self.records.read_each(places.iter().map(|&place| place.into()), 4 * len, records)?;
            for (&place, record) in places.iter().zip(self.buffer.chunks(len)) {
                self.in_memory.insert(place);
                self.count -= 1;
                take(row_in(record), place, self.changed.remove(place));
            }
        }
        Ok(())
    }

    /// Gives `take` the row of each key that has one, with the key's index. None of them may be in memory.
    pub fn peek(&self, keys: &[u64], mut take: impl FnMut(usize, &[f32])) -> Result<()> {
        self.write_run()?;
        let (len, places) = (self.record_words, self.index.find_all(keys)?);
        let found = Vec::from_iter(
            places.into_iter().enumerate().filter(|&(_, place)| place != KeyIndex::ABSENT),
        );
        for found in found.chunks(LOAD_ROWS.min(SCAN_BYTES.div_ceil(len))) {
            let (mut words, places) =
                (vec![0; found.len() * len], found.iter().map(|&(_, place)| place.into()));
            self.records.read_each(places, 4 * len, bytemuck::cast_slice_mut(&mut words))?;
            found
                .iter()
                .zip(words.chunks(len))
                .for_each(|(&(at, _), record)| take(at, row_in(record).floats));
        }
        Ok(())
    }

    /// Takes a row that leaves memory. `place` is the one that it came from, if any.
    pub fn store(&mut self, row: DiskRow, place: Option<u32>, has_changed: bool) -> Result<()> {
        let to = place.unwrap_or_else(|| self.live.first_absent(self.first_free));
        self.buffer.clear();
        self.buffer.extend(bytemuck::cast::<_, [u32; HEAD_WORDS]>([row.key, row.last_update]));
        self.buffer.extend_from_slice(bytemuck::cast_slice(row.floats));
        let run_end = self.run_start + (self.run.len() / self.record_words) as u32;
        let extends_run =
            place.is_none() && to == run_end && size_of_val(&self.run[..]) < RUN_BYTES;
        if !extends_run && (place.is_none() || (self.run_start..run_end).contains(&to)) {
            self.end_run()?;
        }
        if place.is_some() {
            self.records.write(self.offset(to), bytemuck::cast_slice(&self.buffer))?;
        } else {
            self.index.insert(row.key, to)?;
            self.run_start = if self.run.is_empty() { to } else { self.run_start };
            self.run.extend(&self.buffer);
            self.live.insert(to);
            self.first_free = to;
        }
        self.release(to, has_changed);
        Ok(())
    }

    /// A row leaves memory, and the disk has it as it is.
    pub fn release(&mut self, place: u32, has_changed: bool) {
        self.in_memory.remove(place);
        self.count += 1;
        if has_changed {
            self.changed.insert(place);
        }
    }

    pub fn remove(&mut self, key: u64, place: u32) -> Result<()> {
        self.index.remove(key)?;
        self.count -= usize::from(!self.in_memory.remove(place));
        self.live.remove(place);
        self.changed.remove(place);
        self.first_free = self.first_free.min(place);
        Ok(())
    }

    /// Removes the rows that are only here, and were last updated before the step `before`.
    pub fn expire(&mut self, before: u64) -> Result<()> {
        let mut expired = Vec::new();
        self.for_each(true, |row, place| {
            expired.extend((row.last_update < before).then_some((row.key, place)));
            Ok(())
        })?;
        expired.into_iter().try_for_each(|(key, place)| self.remove(key, place))
    }

    /// Visits the rows that are only here, or those of them that have changed, in the file's order.
    pub fn for_each(
        &self,
        is_whole: bool,
        mut visit: impl FnMut(DiskRow, u32) -> Result<()>,
    ) -> Result<()> {
        self.write_run()?;
        let len = self.record_words;
        let [most, gap] = [SCAN_BYTES, SCAN_GAP_BYTES].map(|bytes| bytes.div_ceil(4 * len) as u32);
        let wanted = if is_whole { &self.live } else { &self.changed }.iter();
        let mut places = wanted.filter(|&place| !self.in_memory.contains(place)).peekable();
        let mut words = Vec::<u32>::new();
        while let Some(first) = places.next() {
            let (mut run, mut last) = (vec![first], first);
            while let Some(next) = places.next_if(|next| next - first < most && next - last <= gap)
            {
                run.push(next);
                last = next;
            }
            words.resize((last - first + 1) as usize * len, 0);
            self.records.read(self.offset(first), bytemuck::cast_slice_mut(&mut words))?;
            for place in run {
                visit(row_in(&words[(place - first) as usize * len..][..len]), place)?;
            }
        }
        Ok(())
    }

    pub fn note_saved(&mut self) {
        self.changed.clear();
    }

    /// As [`KeyIndex::part`], for the rows that are only here. It stops soon after `most`.
    pub fn part(&self, part: u64, parts: u64, most: usize) -> Result<Vec<u64>> {
        self.index.part((part, parts), most, |place| !self.in_memory.contains(place))
    }

    fn write_run(&self) -> Result<()> {
        self.records.write(self.offset(self.run_start), bytemuck::cast_slice(&self.run))
    }

    fn end_run(&mut self) -> Result<()> {
        self.write_run().map(|()| self.run.clear())
    }

    fn offset(&self, place: u32) -> u64 {
        u64::from(place) * 4 * self.record_words as u64
    }
}

fn row_in(record: &[u32]) -> DiskRow<'_> {
    let (head, floats) = record.split_at(HEAD_WORDS);
    let [key, last_update] = bytemuck::pod_read_unaligned(bytemuck::cast_slice(head));
    DiskRow { key, last_update, floats: bytemuck::cast_slice(floats) }
}
