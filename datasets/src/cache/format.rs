//! The cache file: a header, then each array on an 8-byte boundary, in this machine's byte order.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use memmap2::Mmap;

use crate::Dataset;
use crate::column::{Column, Lists, map_file};
use crate::ids::IdList;

/// Raise this when the layout changes, or when the same file would parse or split differently.
pub(super) const VERSION: u64 = 8;
const MAGIC: [u8; 8] = *b"SPMLDATA";
const SECTIONS: usize = 22;
const ALIGNMENT: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    /// CRC-32 of all that follows this field.
    checksum: u64,
    magic: [u8; 8],
    version: u64,
    /// Of the entry's name, so that a file copied over another entry is not believed.
    name_checksum: u64,
    fingerprint: u64,
    source_fingerprint: u64,
    section_bytes: [u64; SECTIONS],
}

const CHECKED_FROM: usize = size_of::<u64>();

pub(super) fn write(data: &Dataset, name: &str, out: &mut impl Write) -> io::Result<()> {
    let summary = serde_json::to_vec(&data.summary)?;
    let unlisted_dislikes = serde_json::to_vec(&data.unlisted_dislikes)?;
    let paths = data.source_files.iter().map(|path| path.as_os_str().as_bytes());
    let paths = Vec::from_iter(paths).join(&0);
    let sections: [&[u8]; SECTIONS] = [
        &paths,
        &summary,
        data.user_ids.text.as_bytes(),
        data.user_ids.offsets.as_bytes(),
        data.item_ids.text.as_bytes(),
        data.item_ids.offsets.as_bytes(),
        data.titles.text.as_bytes(),
        data.titles.offsets.as_bytes(),
        data.train.offsets.as_bytes(),
        data.train.items.as_bytes(),
        data.negatives.offsets.as_bytes(),
        data.negatives.items.as_bytes(),
        data.positives.offsets.as_bytes(),
        data.positives.items.as_bytes(),
        data.weights.as_bytes(),
        data.validation_counts.as_bytes(),
        data.dislikes.offsets.as_bytes(),
        data.dislikes.items.as_bytes(),
        &unlisted_dislikes,
        data.item_counts.as_bytes(),
        data.sequences.offsets.as_bytes(),
        data.sequences.items.as_bytes(),
    ];
    let mut header = Header {
        checksum: 0,
        magic: MAGIC,
        version: VERSION,
        name_checksum: crc32fast::hash(name.as_bytes()).into(),
        fingerprint: data.fingerprint,
        source_fingerprint: data.source_fingerprint,
        section_bytes: sections.map(|section| section.len() as u64),
    };
    let mut body = sections.into_iter().flat_map(|section| [section, padding(section.len())]);
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(&bytemuck::bytes_of(&header)[CHECKED_FROM..]);
    body.clone().for_each(|part| checksum.update(part));
    header.checksum = checksum.finalize().into();
    out.write_all(bytemuck::bytes_of(&header))?;
    body.try_for_each(|part| out.write_all(part))
}

fn padding(length: usize) -> &'static [u8] {
    &[0; ALIGNMENT][..length.next_multiple_of(ALIGNMENT) - length]
}

/// What an entry of this version says that it was read from. It reads only the start of the file.
pub(super) fn source_files(path: &Path) -> Option<Vec<PathBuf>> {
    Sections::of(path)?.1.paths()
}

/// `None` unless the file is there, whole, of this version, and was written under `name` if that
/// is given.
pub(super) fn load(path: &Path, name: Option<&str>) -> Option<Dataset> {
    let (header, mut sections) = Sections::of(path)?;
    let checksum = |bytes: &[u8]| u64::from(crc32fast::hash(bytes));
    let sound = name.is_none_or(|name| header.name_checksum == checksum(name.as_bytes()))
        && header.checksum == checksum(&sections.map[CHECKED_FROM..]);
    if !sound {
        return None;
    }
    // Fields are evaluated as written, which is the order of `write`.
    Some(Dataset {
        source_files: sections.paths()?,
        summary: serde_json::from_slice(&sections.column::<u8>()?).ok()?,
        user_ids: sections.ids()?,
        item_ids: sections.ids()?,
        titles: sections.ids()?,
        train: sections.lists()?,
        negatives: sections.lists()?,
        positives: sections.lists()?,
        weights: sections.column()?,
        validation_counts: sections.column()?,
        dislikes: sections.lists()?,
        unlisted_dislikes: serde_json::from_slice(&sections.column::<u8>()?).ok()?,
        item_counts: sections.column()?,
        sequences: sections.lists()?,
        fingerprint: header.fingerprint,
        source_fingerprint: header.source_fingerprint,
        cache_entry: Some(path.into()),
    })
}

struct Sections {
    map: Arc<Mmap>,
    lengths: std::array::IntoIter<u64, SECTIONS>,
    start: usize,
}

impl Sections {
    fn of(path: &Path) -> Option<(Header, Self)> {
        let map =
            Arc::new(map_file(&path.is_file().then(|| std::fs::File::open(path))?.ok()?).ok()?);
        let header: Header = bytemuck::pod_read_unaligned(map.get(..size_of::<Header>())?);
        let lengths = header.section_bytes.into_iter();
        ((header.magic, header.version) == (MAGIC, VERSION))
            .then(|| (header, Self { map, lengths, start: size_of::<Header>() }))
    }

    fn paths(&mut self) -> Option<Vec<PathBuf>> {
        let bytes = self.column::<u8>()?;
        let paths = bytes.split(|&byte| byte == 0).filter(|path| !path.is_empty());
        Some(paths.map(|path| OsStr::from_bytes(path).into()).collect())
    }

    fn next_range(&mut self) -> Option<Range<usize>> {
        let length = usize::try_from(self.lengths.next()?).ok()?;
        let range = self.start..self.start.checked_add(length)?;
        self.start = range.end.checked_next_multiple_of(ALIGNMENT)?;
        Some(range)
    }

    fn column<T: Pod>(&mut self) -> Option<Column<T>> {
        let range = self.next_range()?;
        Column::mapped(&self.map, range)
    }

    fn ids(&mut self) -> Option<IdList> {
        let text = String::from_utf8(self.column::<u8>()?.to_vec()).ok()?;
        Some(IdList { text, offsets: self.column()? })
    }

    fn lists(&mut self) -> Option<Lists> {
        Some(Lists { offsets: self.column()?, items: self.column()? })
    }
}
