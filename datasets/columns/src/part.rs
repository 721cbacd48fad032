//! One stream of bytes: a file, a pipe, an entry of an archive, or a sheet of a workbook.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use percent_encoding::percent_decode_str;
use sparsemill_core::text::escape_controls;
use zip::ZipArchive;

use crate::bytes::{Budget, Bytes, MAX_EXPANSION, Pipe, Slice, Watched, decompressed, peek};
use crate::error::{Error, guarded};
use crate::workbook;

/// Enough to reach the mark in a tar's first header.
const MAGIC_BYTES: u64 = 265;
/// How far this much of a file expands shows whether all of it should be measured first.
const PROBED_BYTES: u64 = 4096;
/// What an .xlsx and an .ods file have inside.
const WORKBOOK_ENTRIES: [&str; 2] = ["[Content_Types].xml", "META-INF/manifest.xml"];

pub struct Part {
    /// Where it is, for messages.
    pub place: String,
    /// Its path within its folder or archive, or the name of the sheet.
    pub name: String,
    /// A sheet's bytes are its cells as text with tabs.
    pub is_sheet: bool,
    origin: Origin,
    /// How many bytes of the user's file one of its stored bytes stands for.
    density: f64,
    budget: Budget,
    /// For a format that packs its own content.
    content_budget: Budget,
}

enum Origin {
    /// It is opened late, since a folder may have more files than can be open at once.
    Path(PathBuf),
    Slice(Slice),
    Zip(ZipArchive<Slice>, usize),
}

pub(crate) type SizeCheck<'a> = Box<dyn Fn(u64) -> Result<(), Error> + 'a>;

pub enum Contents {
    Table(Part),
    Archive(Vec<Part>),
    Workbook(Vec<Part>),
}

impl Part {
    /// The parts of one table take their `budget` from one.
    pub fn file(path: &Path, name: &str, budget: &Budget) -> Self {
        Self::new(&path.display().to_string(), name, Origin::Path(path.into()), budget)
    }

    pub fn pipe(pipe: Arc<Pipe>, name: &str, budget: &Budget) -> Self {
        Self::new(name, name, Origin::Slice(Slice::of_pipe(pipe)), budget)
    }

    fn new(place: &str, name: &str, origin: Origin, budget: &Budget) -> Self {
        let [place, name] = [place, name].map(escape_controls);
        let (budget, content_budget) = (budget.sibling(), budget.sibling());
        Self { place, name, is_sheet: false, origin, density: 1.0, budget, content_budget }
    }

    fn inner(&self, name: &str, origin: Origin, density: f64) -> Self {
        let place = format!("{name} in {}", self.place);
        Self { density, ..Self::new(&place, name, origin, &self.budget) }
    }

    /// Looks inside an archive or a workbook.
    pub fn unpack(self) -> Result<Contents, Error> {
        let (start, is_suspect) = self.probe()?;
        if is_suspect {
            // Unpacking is much quicker than parsing, and takes no memory.
            self.drain()?;
        }
        match start[..] {
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => self.unzip(),
            [0xd0, 0xcf, 0x11, 0xe0, ..] => self.sheets(self.slice()?),
            _ if matches!(start.get(257..), Some(b"ustar\x0000" | b"ustar  \0")) => self.untar(),
            _ => Ok(Contents::Table(self)),
        }
    }

    /// The first unpacked bytes, and whether the start of the file expands beyond the limit.
    fn probe(&self) -> Result<(Vec<u8>, bool), Error> {
        let start =
            self.with_bytes(|bytes| self.checked(peek(bytes, MAGIC_BYTES)).map(|it| it.0))?;
        let is_suspect = self.with_stored(|stored| {
            let Ok((mut bytes, true)) = decompressed(Box::new(stored.take(PROBED_BYTES))) else {
                return Ok::<_, Error>(false);
            };
            let limit = PROBED_BYTES * MAX_EXPANSION;
            Ok(io::copy(&mut bytes.by_ref().take(limit), &mut io::sink()).is_ok_and(|n| n == limit))
        })?;
        Ok((start, is_suspect))
    }

    fn drain(&self) -> Result<u64, Error> {
        self.with_bytes(|mut bytes| self.checked(io::copy(&mut bytes, &mut io::sink())))
    }

    fn unzip(&self) -> Result<Contents, Error> {
        let (file, density) = self.slice()?;
        let (entries, declared) = guarded(&self.place, "a zip", || {
            let (zip, mut entries) = (ZipArchive::new(file.clone())?, Vec::new());
            for index in 0..zip.len() {
                let entry = zip.by_index_data(index)?;
                let share = entry.compressed_size() as f64 / entry.size().max(1) as f64;
                let (name, origin) =
                    (entry.name()?.replace('\\', "/"), Origin::Zip(zip.clone(), index));
                entries.push(self.inner(&name, origin, density * share.min(1.0)));
            }
            Ok::<_, zip::result::ZipError>((entries, zip.decompressed_size().unwrap_or(0)))
        })?;
        let packed_bytes = (file.length as f64 * density) as u64;
        self.checked(
            Budget::default().check(packed_bytes, declared.try_into().unwrap_or(u64::MAX)),
        )?;
        if !entries.iter().any(|entry| WORKBOOK_ENTRIES.contains(&entry.name.as_str())) {
            return Ok(Contents::Archive(entries));
        }
        // The library unpacks these with no limit of its own.
        entries.iter().try_for_each(|entry| entry.drain().map(drop))?;
        self.sheets((file, density))
    }

    fn untar(&self) -> Result<Contents, Error> {
        let (file, density) = self.slice()?;
        let (mut tar, mut entries) = (tar::Archive::new(file.clone()), Vec::new());
        for entry in self.checked(tar.entries_with_seek())? {
            let entry = self.checked(entry)?;
            if entry.header().entry_type().is_file() {
                let range = file.range(entry.raw_file_position(), entry.size());
                let range = self.checked(range.ok_or(io::ErrorKind::UnexpectedEof.into()))?;
                let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
                entries.push(self.inner(
                    name.trim_start_matches("./"),
                    Origin::Slice(range),
                    density,
                ));
            }
        }
        Ok(Contents::Archive(entries))
    }

    fn sheets(&self, (file, density): (Slice, f64)) -> Result<Contents, Error> {
        let packed_bytes = (file.length as f64 * density) as u64;
        let check = |bytes| self.content_budget.check(packed_bytes, bytes);
        let sheets = workbook::sheets(&self.place, file, &check)?.into_iter();
        let sheet = |(name, text): (String, Slice)| Self {
            is_sheet: true,
            ..self.inner(&name, Origin::Slice(text), 1.0)
        };
        Ok(Contents::Workbook(sheets.map(sheet).collect()))
    }

    /// The columns that Hive keeps in the names of folders, as in `date=2024-03-01/part-0.csv`.
    pub(crate) fn partitions(&self) -> Vec<(String, String)> {
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let folders = self.name.rsplit_once('/').map_or("", |(folders, _)| folders).split('/');
        let pairs = folders.filter_map(|folder| folder.split_once('='));
        let is_null = |value| value == "__HIVE_DEFAULT_PARTITION__";
        pairs
            .map(|(key, value)| (decoded(key), decoded(if is_null(value) { "" } else { value })))
            .collect()
    }

    /// Takes a closure because a zip's entry borrows from the open zip.
    fn with_stored<T, E: From<Error>>(
        &self,
        read: impl FnOnce(Bytes<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        match &self.origin {
            Origin::Path(path) => read(Box::new(self.open(path)?)),
            Origin::Slice(slice) => read(Box::new(slice.clone())),
            Origin::Zip(zip, index) => {
                let mut zip = zip.clone();
                let entry = zip.by_index(*index);
                read(Box::new(
                    entry.map_err(|cause| Error::malformed(&self.place, "a zip", cause))?,
                ))
            }
        }
    }

    /// Reads the unpacked bytes, within the limit on expansion.
    pub(crate) fn with_bytes<T, E: From<Error>>(
        &self,
        read: impl FnOnce(Bytes<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.with_stored(|stored| {
            let (stored_bytes, mut unpacked_bytes) = (AtomicU64::new(0), 0);
            let stored = Watched(stored, |piece: &mut [u8]| {
                stored_bytes.fetch_add(piece.len() as u64, Relaxed);
                Ok(())
            });
            let (unpacked, _) = self.checked(decompressed(Box::new(stored)))?;
            read(Box::new(Watched(unpacked, |piece: &mut [u8]| {
                unpacked_bytes += piece.len() as u64;
                let packed_bytes = stored_bytes.load(Relaxed) as f64 * self.density;
                self.budget.check(packed_bytes as u64, unpacked_bytes)
            })))
        })
    }

    /// The unpacked bytes as a file that can be read in any order, and their density.
    fn seekable(&self) -> Result<(File, f64), Error> {
        if let Origin::Path(path) = &self.origin
            && !self.checked(decompressed(Box::new(self.open(path)?)))?.1
        {
            return Ok((self.open(path)?, 1.0));
        }
        let mut copy = tempfile::tempfile().map_err(Error::Scratch)?;
        let length = self.with_bytes(|mut bytes| self.checked(io::copy(&mut bytes, &mut copy)))?;
        let stored = self.with_stored(|mut it| self.checked(io::copy(&mut it, &mut io::sink())))?;
        copy.rewind().map_err(Error::Scratch)?;
        Ok((copy, self.density * stored as f64 / length.max(1) as f64))
    }

    fn slice(&self) -> Result<(Slice, f64), Error> {
        let (file, density) = self.seekable()?;
        Ok((self.checked(Slice::of(file))?, density))
    }

    /// The file, and a check of the size that its format says its content unpacks to.
    pub(crate) fn container(&self) -> Result<(File, SizeCheck<'_>), Error> {
        let (file, density) = self.seekable()?;
        let packed_bytes = (self.checked(file.metadata())?.len() as f64 * density) as u64;
        Ok((
            file,
            Box::new(move |bytes| self.checked(self.content_budget.check(packed_bytes, bytes))),
        ))
    }

    fn open(&self, path: &Path) -> Result<File, Error> {
        File::open(path).map_err(|cause| Error::unreadable(&self.place, &cause))
    }

    pub(crate) fn checked<T>(&self, read: io::Result<T>) -> Result<T, Error> {
        read.map_err(|cause| Error::damaged(&self.place, cause))
    }
}
