//! A click log that has been parsed, split and shuffled. It stays on disk, and is read by position.
//!
//! The file has the blocks, their index, a description in JSON, and a trailer that says where the
//! last two start.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::{Failure, Result};

use super::blocks::{BLOCK_ROWS, Row, Section, rows_in};
use super::schema::Schema;
use super::summary::LogSummary;
use crate::summary::counted;

/// Its last byte is the version of the layout, and of how a file is parsed, split and shuffled.
const MAGIC: u64 = u64::from_le_bytes(*b"SPMLLOG1");
const MAX_DESCRIPTION_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Split {
    Training,
    Validation,
    Test,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Description {
    pub summary: LogSummary,
    /// By [`Split`].
    pub sections: [Section; 3],
    /// Which of the two classes in the rows' heads that is.
    pub positive_class: bool,
    /// Of the source's rows, and of those and the split.
    pub source_fingerprint: u64,
    pub fingerprint: u64,
    pub source_files: Vec<PathBuf>,
    /// Whether it has no rows, and only describes the first file of a followed folder.
    #[serde(default)]
    pub is_followed: bool,
}

pub struct ClickLog {
    pub(crate) file: File,
    /// `None` if the file has no name.
    pub(crate) path: Option<PathBuf>,
    pub(super) description: Description,
}

impl ClickLog {
    /// Completes a file that has all its blocks.
    pub(super) fn finish(
        mut file: &File,
        mut index: &File,
        mut description: Description,
    ) -> io::Result<()> {
        let index_start = file.stream_position()?;
        description.sections.iter_mut().for_each(|section| section.index_start += index_start);
        index.rewind().and_then(|()| io::copy(&mut index, &mut file))?;
        let trailer = [file.stream_position()?, MAGIC];
        file.write_all(&serde_json::to_vec(&description)?)?;
        file.write_all(bytemuck::bytes_of(&trailer))
    }

    /// `None` unless the file is a whole log of this version.
    pub(crate) fn of_file(file: File, path: Option<PathBuf>) -> Option<Self> {
        let mut trailer = [0u64; 2];
        let end = file.metadata().ok()?.len().checked_sub(size_of_val(&trailer) as u64)?;
        file.read_exact_at(bytemuck::bytes_of_mut(&mut trailer), end).ok()?;
        let [start, MAGIC] = trailer else { return None };
        let mut text =
            vec![0; end.checked_sub(start).filter(|&it| it <= MAX_DESCRIPTION_BYTES)? as usize];
        file.read_exact_at(&mut text, start).ok()?;
        Some(Self { file, path, description: serde_json::from_slice(&text).ok()? })
    }

    pub(crate) fn at(path: &Path) -> Option<Self> {
        Self::of_file(path.is_file().then(|| File::open(path))?.ok()?, Some(path.into()))
    }

    pub fn summary(&self) -> &LogSummary {
        &self.description.summary
    }

    pub fn schema(&self) -> &Schema {
        &self.summary().schema
    }

    pub fn source_files(&self) -> &[PathBuf] {
        &self.description.source_files
    }

    pub fn identity(&self) -> DataIdentity {
        let fingerprint = format!("{:016x}", self.description.fingerprint);
        if !self.description.is_followed {
            return DataIdentity::new(fingerprint, self.summary().size());
        }
        let size =
            counted(self.schema().features().count() as u64, "feature") + " in a followed folder";
        DataIdentity { fingerprint, size, columns: serde_json::to_value(self.summary()).ok() }
    }

    /// Of the source's rows, however they are split.
    pub fn source_fingerprint(&self) -> String {
        format!("{:016x}", self.description.source_fingerprint)
    }

    pub fn rows(&self, split: Split) -> u64 {
        self.description.sections[split as usize].rows
    }

    /// Calls `visit` for the rows at `positions`, when block `order(n)` is taken as the n-th.
    /// `buffer` is only room for a block.
    pub fn for_each_row(
        &self,
        (split, positions): (Split, Range<u64>),
        order: impl Fn(u64) -> u64,
        buffer: &mut Vec<u64>,
        mut visit: impl FnMut(Row),
    ) -> Result<()> {
        let Description { sections, positive_class, summary, .. } = &self.description;
        let sizes = [summary.schema.numeric.len(), summary.schema.categorical.len()];
        let least_words = 1 + sizes[0] + sizes[1];
        let mut position = positions.start;
        while position < positions.end {
            let (block, skipped) = (position / BLOCK_ROWS, position % BLOCK_ROWS);
            let end = positions.end.min((block + 1) * BLOCK_ROWS);
            buffer.clear();
            let read = sections[split as usize].read([&self.file; 2], order(block), buffer);
            read.map_err(|cause| self.damaged(cause))?;
            let rows = rows_in(buffer).skip(skipped as usize).take((end - position) as usize);
            for words in rows.take_while(|words| words.len() >= least_words) {
                visit(Row::new(words, sizes, *positive_class));
                position += 1;
            }
            if position < end {
                return Err(self.damaged(io::ErrorKind::InvalidData.into()));
            }
        }
        Ok(())
    }

    fn damaged(&self, cause: io::Error) -> Failure {
        let place = self.path.as_deref().unwrap_or(Path::new("a temporary file")).display();
        Failure::run(format!(
            "cannot read the parsed rows in {place}: {cause}; empty the cache folder, and start \
             the job again with --resume"
        ))
    }
}
