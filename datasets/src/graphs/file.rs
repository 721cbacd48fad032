//! A file of named arrays: each on a cache line's boundary, and then a list of them in JSON.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::Mmap;
use serde::{Deserialize, Serialize};

use super::summary::Description;
use crate::DataError;
use crate::column::{Column, map_file};

/// Its last byte is the version of the layout.
const MAGIC: [u8; 8] = *b"SPMLGRF1";
const ALIGNMENT: usize = 64;

#[derive(Serialize, Deserialize)]
struct Contents {
    description: Description,
    /// The bytes of each, and their CRC-32.
    sections: BTreeMap<String, (Range<usize>, u32)>,
}

pub(super) struct SectionWriter<'a> {
    out: BufWriter<&'a File>,
    written: usize,
    sections: BTreeMap<String, (Range<usize>, u32)>,
}

impl<'a> SectionWriter<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { out: BufWriter::with_capacity(1 << 20, file), written: 0, sections: BTreeMap::new() }
    }

    /// The section is the `pieces`, end to end.
    pub fn add<'p, T: Pod>(
        &mut self,
        name: &str,
        pieces: impl IntoIterator<Item = &'p [T]>,
    ) -> io::Result<()> {
        let (start, mut sum) = (self.written.next_multiple_of(ALIGNMENT), crc32fast::Hasher::new());
        self.out.write_all(&[0; ALIGNMENT][..start - self.written])?;
        self.written = start;
        for bytes in pieces.into_iter().map(bytemuck::cast_slice) {
            sum.update(bytes);
            self.out.write_all(bytes)?;
            self.written += bytes.len();
        }
        self.sections.insert(name.into(), (start..self.written, sum.finalize()));
        Ok(())
    }

    pub fn checksums(&self) -> impl Iterator<Item = u32> {
        self.sections.values().map(|(_, sum)| *sum)
    }

    pub fn finish(mut self, description: &Description) -> io::Result<()> {
        let contents = Contents { description: description.clone(), sections: self.sections };
        let json = serde_json::to_vec(&contents)?;
        let (sum, len) = (crc32fast::hash(&json).to_le_bytes(), (json.len() as u32).to_le_bytes());
        self.out.write_all(&[&json[..], &sum, &len, &MAGIC].concat())?;
        self.out.flush()
    }
}

pub(super) struct SectionFile {
    pub path: PathBuf,
    map: Arc<Mmap>,
    contents: Contents,
}

impl SectionFile {
    pub fn open(path: &Path) -> Result<Self, DataError> {
        let file = File::open(crate::read::locate::regular_file(path)?);
        Self::of(&file.map_err(|cause| DataError::unreadable(path, &cause))?, path)
    }

    pub fn of(file: &File, path: &Path) -> Result<Self, DataError> {
        let map = map_file(file).map_err(|cause| DataError::unreadable(path, &cause))?;
        let read = || {
            let (rest, len) = map.strip_suffix(&MAGIC)?.split_last_chunk()?;
            let (rest, sum) = rest.split_last_chunk()?;
            let json = &rest[rest.len().checked_sub(u32::from_le_bytes(*len) as usize)?..];
            (crc32fast::hash(json).to_le_bytes() == *sum)
                .then(|| serde_json::from_slice(json).ok())?
        };
        let contents = read().ok_or_else(|| damaged(path))?;
        Ok(Self { path: path.into(), map: Arc::new(map), contents })
    }

    pub fn description(&self) -> &Description {
        &self.contents.description
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// It reads the whole section, to check its sum.
    pub fn column<T: Pod>(&self, name: &str) -> Result<Column<T>, DataError> {
        let section = self.contents.sections.get(name);
        let is_sound = |(range, sum): &&(Range<usize>, u32)| {
            self.map.get(range.clone()).is_some_and(|bytes| crc32fast::hash(bytes) == *sum)
        };
        let column = section
            .filter(is_sound)
            .and_then(|(range, _)| Column::mapped(&self.map, range.clone()));
        column.ok_or_else(|| damaged(&self.path))
    }
}

fn damaged(path: &Path) -> DataError {
    let problem =
        "is damaged, or is of another version; delete it, and make it again from the graph";
    DataError::unusable(path.display(), problem)
}
