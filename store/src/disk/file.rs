//! A file that lasts as long as its table.

use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{Advice, fadvise};
use rustix::io::{ReadWriteFlags, preadv2};
use sparsemill_core::{Failure, Result};
use tempfile::{Builder, NamedTempFile};

use super::{ENDING, Folder};

pub struct ScratchFile(NamedTempFile);

impl ScratchFile {
    pub fn create(Folder { path, prefix }: &Folder) -> Result<Self> {
        let file = Builder::new().prefix(prefix).suffix(ENDING).tempfile_in(path);
        let file = file.map_err(|cause| unwritable(path, cause))?;
        // Only a hint: the pages after a row's are no likelier to be needed than any others.
        let _ = fadvise(&file, 0, None, Advice::Random);
        Ok(Self(file))
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let read = self.0.as_file().read_exact_at(bytes, offset);
        read.map_err(|cause| Failure::run(Failure::reading(self.0.path(), cause)))
    }

    /// Fills `bytes` with the records of `len` bytes that have these numbers. The first pass takes what
    /// the system has cached and starts it reading the rest, so the disk gets all the requests at once.
    pub fn read_each(
        &self,
        numbers: impl Iterator<Item = u64>,
        len: usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        let mut uncached = Vec::new();
        for (offset, record) in numbers.map(|it| it * len as u64).zip(bytes.chunks_mut(len)) {
            let flags = ReadWriteFlags::NOWAIT;
            if preadv2(&self.0, &mut [IoSliceMut::new(record)], offset, flags) != Ok(len) {
                uncached.push((offset, record));
            }
        }
        uncached.into_iter().try_for_each(|(offset, record)| self.read(offset, record))
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.0.as_file().write_all_at(bytes, offset).map_err(|it| unwritable(self.0.path(), it))
    }
}

pub fn unwritable(path: &Path, cause: io::Error) -> Failure {
    let fix = "give tables.disk (for `serve`, --dir) a writable folder with room for the rows";
    Failure::writing(path, format_args!("{cause}; {fix}"))
}
