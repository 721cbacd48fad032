//! Stored bytes, their decompression, and the limit on how far they may expand.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

pub(crate) const MAX_EXPANSION: u64 = 200;
/// Small input may expand as it likes.
pub(crate) const FREE_BYTES: u64 = 64 << 20;
/// `xz -9` needs 65 MiB.
const MAX_XZ_KIBIBYTES: u32 = 256 << 10;
const BUFFER_BYTES: usize = 32 << 10;

pub(crate) type Bytes<'a> = Box<dyn Read + Send + 'a>;

/// One file's share of the free bytes, which are for all the files of a table together. Reading
/// the file again adds nothing to it.
#[derive(Default)]
pub struct Budget {
    taken_by_all: Arc<AtomicU64>,
    taken: AtomicU64,
}

impl Budget {
    pub(crate) fn sibling(&self) -> Self {
        Self { taken_by_all: Arc::clone(&self.taken_by_all), taken: AtomicU64::new(0) }
    }

    pub(crate) fn check(&self, packed_bytes: u64, unpacked_bytes: u64) -> io::Result<()> {
        let excess = unpacked_bytes.saturating_sub(packed_bytes.saturating_mul(MAX_EXPANSION));
        let excess = excess.min(FREE_BYTES + 1);
        let more = excess.saturating_sub(self.taken.fetch_max(excess, Relaxed));
        if self.taken_by_all.fetch_add(more, Relaxed) + more <= FREE_BYTES {
            return Ok(());
        }
        let problem = format!(
            "expands to more than {MAX_EXPANSION} times its size, which real data does not; if you \
             trust it, pass it as uncompressed text"
        );
        Err(io::Error::new(io::ErrorKind::FileTooLarge, problem))
    }
}

/// The first `count` bytes, and a reader that starts with them again.
pub(crate) fn peek(mut bytes: Bytes<'_>, count: u64) -> io::Result<(Vec<u8>, Bytes<'_>)> {
    let mut start = Vec::new();
    bytes.by_ref().take(count).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(bytes))))
}

/// The bytes without their compression, and whether they had any.
pub(crate) fn decompressed(stored: Bytes<'_>) -> io::Result<(Bytes<'_>, bool)> {
    let (magic, stored) = peek(stored, 10)?;
    let stored = BufReader::with_capacity(BUFFER_BYTES, stored);
    let unpacked: Bytes = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(stored)),
        // The second is a frame to be skipped, with which `pzstd` starts.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(stored)?)
        }
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] | [b'B', b'Z', b'h', _, 0x17, ..] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(stored))
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(stored, true, MAX_XZ_KIBIBYTES))
        }
        _ => return Ok((Box::new(stored), false)),
    };
    Ok((unpacked, true))
}

/// Passes on what it reads, and shows each piece to a function, which may change or refuse it.
pub(crate) struct Watched<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(&mut [u8]) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1(&mut buffer[..count]).map(|()| count)
    }
}

/// Input that comes only once. What has come is kept in a temporary file, for a second pass.
pub struct Pipe {
    copy: Arc<File>,
    /// With the number of bytes that have come.
    input: Mutex<(Bytes<'static>, u64)>,
}

impl Pipe {
    pub fn new(input: impl Read + Send + 'static) -> io::Result<Self> {
        Ok(Self { copy: tempfile::tempfile()?.into(), input: Mutex::new((Box::new(input), 0)) })
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let mut input = self.input.lock().map_err(|_| io::ErrorKind::BrokenPipe)?;
        if position < input.1 {
            return self.copy.read_at(buffer, position);
        }
        let count = input.0.read(buffer)?;
        self.copy.write_all_at(&buffer[..count], position)?;
        input.1 += count as u64;
        Ok(count)
    }
}

/// A range of a file. Each clone has a position of its own, so several can be read at once.
#[derive(Clone)]
pub(crate) struct Slice {
    file: Arc<File>,
    /// What fills the file while it is read from its start.
    pipe: Option<Arc<Pipe>>,
    start: u64,
    pub length: u64,
    position: u64,
}

impl Slice {
    pub fn of(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        Ok(Self { file: file.into(), pipe: None, start: 0, length, position: 0 })
    }

    pub fn of_pipe(pipe: Arc<Pipe>) -> Self {
        let file = Arc::clone(&pipe.copy);
        Self { file, pipe: Some(pipe), start: 0, length: u64::MAX, position: 0 }
    }

    /// `None` if that reaches past the end.
    pub fn range(&self, start: u64, length: u64) -> Option<Self> {
        (start.checked_add(length)? <= self.length).then(|| Self {
            start: self.start + start,
            length,
            position: 0,
            ..self.clone()
        })
    }
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = self.length.saturating_sub(self.position).min(buffer.len() as u64);
        let (buffer, at) = (&mut buffer[..room as usize], self.start + self.position);
        let count = match &self.pipe {
            Some(pipe) => pipe.read_at(buffer, at),
            None => self.file.read_at(buffer, at),
        }?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Slice {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.length.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
