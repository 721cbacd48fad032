//! One file of a table as a stream of bytes, whatever it is packed in. Content decides, not names.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use flate2::read::MultiGzDecoder;
use sparsemill_core::text::escape_controls;
use zip::ZipArchive;

use super::expansion::{ExpansionBudget, excess_bytes};
use super::locate::{TableFiles, file_name};
use super::selection::Selection;
use crate::DataError;

const ZIP_MAGICS: [&[u8]; 2] = [b"PK\x03\x04", b"PK\x05\x06"];
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const MAGIC_BYTES: usize = 8;

pub(super) struct Part {
    /// The file's path, for messages.
    pub place: String,
    /// Its short name, for the summary.
    pub name: String,
    /// For a format that packs its own content.
    pub decoded: ExpansionBudget,
    origin: Origin,
}

enum Origin {
    File(PathBuf, Rc<ExpansionBudget>),
    Entry { zip: ZipArchive<MeteredFile>, index: usize, meter: Rc<Meter> },
}

/// A table's files, with each zip replaced by its entries.
#[derive(Default)]
pub(super) struct Parts {
    pub tables: Vec<Part>,
    pub titles: Option<Part>,
    pub passed_over: Vec<String>,
}

impl Parts {
    pub fn of(files: &TableFiles) -> Result<Self, DataError> {
        let (mut parts, all) = (Self::default(), ExpansionBudget::default());
        parts.titles = files.titles.as_deref().map(Part::file);
        parts.passed_over.clone_from(&files.passed_over);
        for (name, path) in &files.parts {
            let budget = Rc::new(all.sibling());
            let file = MeteredFile::open(path, &budget)?;
            let part = Part { name: escape_controls(name), ..Part::file_within(path, budget) };
            let (magic, _) = peek(file.clone(), MAGIC_BYTES, &part.place)?;
            if ZIP_MAGICS.iter().any(|zip| magic.starts_with(zip)) {
                parts.add_zip(file, &part.place)?;
                continue;
            }
            // Unpacking is much quicker than parsing, and takes no memory. The declared size is not
            // enough to go by, since a file that is cut short ends in any number.
            if magic.starts_with(GZIP_MAGIC) && file.declares_excess() {
                part.with_bytes(|bytes| {
                    io::copy(bytes, &mut io::sink()).map_err(|cause| damaged(&part.place, &cause))
                })?;
            }
            parts.tables.push(part);
        }
        Ok(parts)
    }

    fn add_zip(&mut self, file: MeteredFile, place: &str) -> Result<(), DataError> {
        let (meter, packed_bytes) = (Rc::clone(&file.meter), file.length);
        let zip = ZipArchive::new(file).map_err(|cause| bad_zip(place, cause))?;
        let declared = u64::try_from(zip.decompressed_size().unwrap_or(0)).unwrap_or(u64::MAX);
        meter.budget.check(packed_bytes, declared).map_err(|cause| damaged(place, &cause))?;
        let names: Result<Vec<String>, _> =
            zip.file_names().map(|name| name.map(|name| name.replace('\\', "/"))).collect();
        let names = names.map_err(|cause| bad_zip(place, cause))?;
        let chosen = Selection::among(&names).map_err(|why| DataError::unusable(place, why))?;
        let entry = |index: usize| Part {
            place: escape_controls(&format!("{} in {place}", names[index])),
            name: escape_controls(&names[index]),
            decoded: meter.budget.sibling(),
            origin: Origin::Entry { zip: zip.clone(), index, meter: Rc::clone(&meter) },
        };
        self.tables.extend(chosen.parts.into_iter().map(entry));
        self.titles = self.titles.take().or(chosen.titles.map(entry));
        self.passed_over.extend(chosen.passed_over);
        Ok(())
    }
}

impl Part {
    pub fn file(path: &Path) -> Self {
        Self::file_within(path, Rc::default())
    }

    fn file_within(path: &Path, budget: Rc<ExpansionBudget>) -> Self {
        let [place, name] =
            [path.display().to_string(), file_name(path)].map(|n| escape_controls(&n));
        Self { place, name, decoded: budget.sibling(), origin: Origin::File(path.into(), budget) }
    }

    /// Takes a closure because a zip's entry borrows from the open zip.
    pub fn with_bytes<T>(
        &self,
        read: impl FnOnce(&mut dyn Read) -> Result<T, DataError>,
    ) -> Result<T, DataError> {
        let unpack = |stored: &mut dyn Read, meter: &Meter| {
            let (magic, stored) = peek(stored, MAGIC_BYTES, &self.place)?;
            if magic.starts_with(GZIP_MAGIC) {
                read(&mut Bounded { unpacked: MultiGzDecoder::new(stored), meter })
            } else {
                read(&mut Bounded { unpacked: stored, meter })
            }
        };
        match &self.origin {
            Origin::File(path, budget) => {
                let file = MeteredFile::open(path, budget)?;
                unpack(&mut file.clone(), &file.meter)
            }
            Origin::Entry { zip, index, meter } => {
                let mut zip = zip.clone();
                let mut entry =
                    zip.by_index(*index).map_err(|cause| bad_zip(&self.place, cause))?;
                unpack(&mut entry, meter)
            }
        }
    }

    /// The bytes as a file that can be read in any order: a temporary one, if they are packed.
    pub fn seekable(&self) -> Result<File, DataError> {
        if let Origin::File(path, _) = &self.origin {
            let file = File::open(path).map_err(|cause| DataError::unreadable(path, &cause))?;
            if !peek(&file, MAGIC_BYTES, &self.place)?.0.starts_with(GZIP_MAGIC) {
                return Ok(file);
            }
        }
        let fix = "set TMPDIR to a writable folder, or unpack the data";
        let unwritable = |cause| DataError::Write { path: std::env::temp_dir(), cause, fix };
        let mut copy = tempfile::tempfile().map_err(unwritable)?;
        self.with_bytes(|bytes| match io::copy(bytes, &mut copy) {
            Err(cause) if cause.kind() == io::ErrorKind::StorageFull => Err(unwritable(cause)),
            copied => copied.map_err(|cause| damaged(&self.place, &cause)),
        })?;
        Ok(copy)
    }
}

/// The first `count` bytes, and a reader that starts with them again.
pub(super) fn peek<R: Read>(
    mut reader: R,
    count: usize,
    place: &str,
) -> Result<(Vec<u8>, impl Read + use<R>), DataError> {
    let mut head = Vec::new();
    let read = reader.by_ref().take(count as u64).read_to_end(&mut head);
    read.map_err(|cause| damaged(place, &cause))?;
    Ok((head.clone(), Cursor::new(head).chain(reader)))
}

pub(super) fn damaged(place: &str, cause: &io::Error) -> DataError {
    if cause.kind() == io::ErrorKind::FileTooLarge {
        return DataError::unusable(place, cause.to_string());
    }
    let problem =
        format!("cannot be read to its end: {cause}; it is cut short or damaged, so get it again");
    DataError::unusable(place, problem)
}

fn bad_zip(place: &str, cause: zip::result::ZipError) -> DataError {
    let problem = format!("cannot be read as a zip: {cause}; get it again, or unpack it");
    DataError::unusable(place, problem)
}

/// What has been read from a file so far, and what that has expanded to.
#[derive(Default)]
struct Meter {
    packed_bytes: Cell<u64>,
    unpacked_bytes: Cell<u64>,
    budget: Rc<ExpansionBudget>,
}

/// Each clone has a position of its own, so two entries of a zip can be open at once.
#[derive(Clone)]
struct MeteredFile {
    file: Rc<File>,
    length: u64,
    position: u64,
    meter: Rc<Meter>,
}

impl MeteredFile {
    fn open(path: &Path, budget: &Rc<ExpansionBudget>) -> Result<Self, DataError> {
        let unreadable = |cause| DataError::unreadable(path, &cause);
        let file = File::open(path).map_err(unreadable)?;
        let length = file.metadata().map_err(unreadable)?.len();
        let meter = Meter { budget: Rc::clone(budget), ..Meter::default() };
        Ok(Self { file: file.into(), length, position: 0, meter: meter.into() })
    }

    /// A gzip file ends with its unpacked size.
    fn declares_excess(&self) -> bool {
        let mut size = [0; 4];
        self.file.read_exact_at(&mut size, self.length.saturating_sub(4)).is_ok()
            && excess_bytes(self.length, u32::from_le_bytes(size).into()) > 0
    }
}

impl Read for MeteredFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.position)?;
        self.position += count as u64;
        self.meter.packed_bytes.update(|bytes| bytes + count as u64);
        Ok(count)
    }
}

impl Seek for MeteredFile {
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

struct Bounded<'a, R> {
    unpacked: R,
    meter: &'a Meter,
}

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.unpacked.read(buffer)?;
        self.meter.unpacked_bytes.update(|bytes| bytes + count as u64);
        let Meter { packed_bytes, unpacked_bytes, budget } = self.meter;
        budget.check(packed_bytes.get(), unpacked_bytes.get())?;
        Ok(count)
    }
}
