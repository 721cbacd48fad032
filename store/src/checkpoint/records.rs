//! The files of rows. A record is a key, a row with its optimizer state, and perhaps the step of its
//! last update. Within a piece the keys ascend, so a reader finds any run of them without the rest.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::orders::Piece;

use super::{Fault, Storage, path_of};
use crate::TableSpec;

pub(super) const ENDING: &str = ".rows";
pub(super) const KEY_BYTES: usize = size_of::<u64>();
/// A piece is sorted in memory, and goes to a bucket in one request.
pub(super) const PIECE_BYTES: usize = 8 << 20;
/// A search for a key stops once so few bytes are left, since reading them costs no more than a step.
const SEARCH_BYTES: u64 = 1 << 14;

/// Cuts records into sorted pieces.
pub(super) struct PieceWriter<'a> {
    storage: &'a dyn Storage,
    folder: &'a str,
    stem: String,
    template: Piece,
    pieces: &'a mut Vec<Piece>,
    count: usize,
    records: Vec<u8>,
    /// Each record's key and number.
    keys: Vec<(u64, u32)>,
    sorted: Vec<u8>,
}

impl<'a> PieceWriter<'a> {
    pub fn new(
        storage: &'a dyn Storage,
        (folder, stem): (&'a str, String),
        template: Piece,
        pieces: &'a mut Vec<Piece>,
    ) -> Self {
        let (count, records, keys, sorted) = Default::default();
        Self { storage, folder, stem, template, pieces, count, records, keys, sorted }
    }

    #[inline]
    pub fn write(&mut self, record: &[u8]) -> Result<()> {
        self.keys.push((key_in(record), self.keys.len() as u32));
        self.records.extend_from_slice(record);
        if self.records.len() + record.len() > PIECE_BYTES { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<()> {
        let Some(len) = self.records.len().checked_div(self.keys.len()) else { return Ok(()) };
        if !self.keys.is_sorted() {
            self.keys.sort_unstable_by_key(|&(key, _)| key);
            self.sorted.clear();
            for &(_, at) in &self.keys {
                self.sorted.extend_from_slice(&self.records[at as usize * len..][..len]);
            }
            std::mem::swap(&mut self.records, &mut self.sorted);
        }
        let file = match self.count {
            0 => format!("{}{ENDING}", self.stem),
            count => format!("{}.{count}{ENDING}", self.stem),
        };
        self.storage.stage(&path_of(self.folder, &file)?, &self.records)?;
        self.pieces.push(Piece {
            file,
            rows: self.keys.len() as u64,
            bytes: self.records.len() as u64,
            crc32: crc32fast::hash(&self.records),
            keys: Some([self.keys[0].0, self.keys[self.keys.len() - 1].0]),
            ..self.template.clone()
        });
        self.count += 1;
        self.records.clear();
        self.keys.clear();
        Ok(())
    }
}

#[inline]
pub(super) fn key_in(record: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(&record[..KEY_BYTES])
}

/// Reads a piece's records in order.
pub(super) struct PieceReader<'a> {
    storage: &'a dyn Storage,
    pub piece: &'a Piece,
    path: String,
    pub record_bytes: usize,
    /// The number of the next record.
    next: u64,
    /// `None` if some records are skipped.
    checksum: Option<crc32fast::Hasher>,
}

impl<'a> PieceReader<'a> {
    /// `home` is the folder of the manifest that lists it.
    pub fn new(storage: &'a dyn Storage, home: &str, piece: &'a Piece) -> Result<Self, Fault> {
        let path = path_of(piece.folder.as_deref().unwrap_or(home), &piece.file);
        let path = path.map_err(|failure| Fault::Damaged(failure.message))?;
        let record_bytes = piece.bytes.checked_div(piece.rows).unwrap_or(0) as usize;
        let least = KEY_BYTES * (1 + usize::from(piece.has_last_updates));
        if piece.rows * record_bytes as u64 != piece.bytes
            || (piece.rows > 0 && record_bytes < least)
        {
            return Err(Fault::Damaged(format!("{} does not hold whole records", piece.file)));
        }
        let checksum = Some(crc32fast::Hasher::new());
        Ok(Self { storage, piece, path, record_bytes, next: 0, checksum })
    }

    /// Skips most of the records whose keys are below `key`.
    pub fn seek(&mut self, key: u64) -> Result<(), Fault> {
        let (mut high, len) = (self.piece.rows, self.record_bytes as u64);
        while (high - self.next) * len > SEARCH_BYTES.max(len) {
            let middle = self.next.midpoint(high);
            match key_in(&self.read(middle * len..middle * len + KEY_BYTES as u64)?) <= key {
                true => (self.next, self.checksum) = (middle, None),
                false => high = middle,
            }
        }
        Ok(())
    }

    /// About `bytes` of records, or `None` at the end. A piece that is read whole is verified.
    pub fn next_run(&mut self, bytes: usize) -> Result<Option<Vec<u8>>, Fault> {
        if self.next == self.piece.rows {
            return Ok(None);
        }
        let end = self.piece.rows.min(self.next + bytes.div_ceil(self.record_bytes) as u64);
        let len = self.record_bytes as u64;
        let records = self.read(self.next * len..end * len)?;
        self.next = end;
        self.checksum.iter_mut().for_each(|checksum| checksum.update(&records));
        match self.checksum.take_if(|_| end == self.piece.rows).map(crc32fast::Hasher::finalize) {
            Some(crc32) if crc32 != self.piece.crc32 => {
                Err(Fault::Damaged(format!("{} does not match its checksum", self.path)))
            }
            _ => Ok(Some(records)),
        }
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Fault> {
        let (file, bytes) = (&self.path, self.piece.bytes);
        match self.storage.read(&self.path, Some(range.clone()))? {
            None => Err(Fault::Damaged(format!("{file} is missing"))),
            Some(read) if read.len() as u64 == range.end - range.start => Ok(read),
            Some(_) => Err(Fault::Damaged(format!("{file} has fewer than its {bytes} bytes"))),
        }
    }
}

/// Some columns of one row.
pub struct Record<'a> {
    pub key: u64,
    pub last_update: u64,
    columns: &'a Range<usize>,
    floats: &'a [u8],
}

impl<'a> Record<'a> {
    /// A record that does not say counts as updated at `step`.
    #[inline]
    pub(super) fn new(bytes: &'a [u8], piece: &'a Piece, step: u64) -> Self {
        let end = bytes.len() - usize::from(piece.has_last_updates) * KEY_BYTES;
        let last_update = if piece.has_last_updates { key_in(&bytes[end..]) } else { step };
        let (columns, floats) = (&piece.columns, &bytes[KEY_BYTES..end]);
        Self { key: key_in(bytes), last_update, columns, floats }
    }

    /// Sets the columns of a row of `spec` that it has. Those that it lacks get their first values if
    /// the row `is_new`.
    #[inline]
    pub fn restore(&self, row: &mut [f32], spec: &TableSpec, is_new: bool) {
        let own = spec.columns();
        if is_new && !(self.columns.start <= own.start && own.end <= self.columns.end) {
            row.fill(0.0);
            spec.initializer()(self.key, row);
        }
        self.copy_into(row, spec);
    }

    #[inline]
    pub(crate) fn copy_into(&self, row: &mut [f32], spec: &TableSpec) {
        let (own, row) = (spec.columns(), bytemuck::cast_slice_mut::<f32, u8>(row));
        if own == *self.columns {
            return row.copy_from_slice(self.floats);
        }
        // The weights and each part of the state are runs, cut alike.
        let shared = own.start.max(self.columns.start)..own.end.min(self.columns.end);
        let within =
            |all: &Range<usize>| 4 * (shared.start - all.start)..4 * (shared.end - all.start);
        let runs = row.chunks_exact_mut(4 * own.len());
        for (run, floats) in runs.zip(self.floats.chunks_exact(4 * self.columns.len())) {
            run[within(&own)].copy_from_slice(&floats[within(self.columns)]);
        }
    }
}
