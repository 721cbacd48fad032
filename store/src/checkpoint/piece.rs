//! The files of rows. A record is a key and then a row with its optimizer state. Keys ascend, so a
//! reader finds any run of them without reading the rest, however the writers were sharded.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sparsemill_core::node::NodeId;
use sparsemill_core::orders::Piece;
use sparsemill_core::{Failure, Result};

use super::{Fault, Manifest, child};
use crate::TableSpec;

pub(super) const ENDING: &str = ".rows";
const KEY_BYTES: usize = size_of::<u64>();
const BUFFER_BYTES: usize = 1 << 20;
/// A few products of such weights overflow, so a model that has one is lost though still finite.
const MAX_WEIGHT: f32 = 1e9;

pub struct PieceWriter {
    path: PathBuf,
    file: File,
    buffer: Vec<u8>,
    checksum: crc32fast::Hasher,
    piece: Piece,
}

impl PieceWriter {
    pub fn create(folder: &Path, writer: NodeId, spec: &TableSpec) -> Result<Self> {
        let name = format!("{}.{}{ENDING}", spec.name, writer.label());
        let path = child(folder, &name)?;
        let file = fs::create_dir_all(folder).and_then(|()| File::create(&path));
        let file = file.map_err(|cause| Failure::writing(&path, cause))?;
        let (table, first) = (spec.name.clone(), spec.init.first_column);
        let columns = first..first + spec.width;
        let piece = Piece { file: name, table, columns, rows: 0, bytes: 0, crc32: 0 };
        Ok(Self { path, file, buffer: Vec::new(), checksum: crc32fast::Hasher::new(), piece })
    }

    /// `key` is above the last one. Fails on a row of a model that has diverged.
    pub fn write(&mut self, key: u64, row: &[f32]) -> Result<()> {
        let within = |floats: &[f32], limit: f32| {
            floats.iter().fold(true, |all, float| all & (float.abs() <= limit))
        };
        let (weights, state) = row.split_at(self.piece.columns.len());
        if !(within(weights, MAX_WEIGHT) && within(state, f32::MAX)) {
            return Err(Failure::diverged(format_args!(
                "the {} table holds NaN or infinity, or a weight beyond {MAX_WEIGHT:e}",
                self.piece.table
            )));
        }
        self.buffer.extend_from_slice(&key.to_le_bytes());
        self.buffer.extend_from_slice(bytemuck::cast_slice(row));
        self.piece.rows += 1;
        if self.buffer.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.checksum.update(&self.buffer);
        self.piece.bytes += self.buffer.len() as u64;
        self.file.write_all(&self.buffer).map_err(|cause| Failure::writing(&self.path, cause))?;
        self.buffer.clear();
        Ok(())
    }

    /// Returns once the file is on the disk.
    pub fn finish(mut self) -> Result<Piece> {
        self.flush()?;
        self.file.sync_all().map_err(|cause| Failure::writing(&self.path, cause))?;
        Ok(Piece { crc32: self.checksum.finalize(), ..self.piece })
    }
}

/// Opens a piece, if it has the length that was written.
pub(super) fn open(folder: &Path, piece: &Piece) -> Result<(PathBuf, File), Fault> {
    let path = child(folder, &piece.file).map_err(|failure| Fault::Damaged(failure.message))?;
    let reading = |cause| Fault::reading(&path, cause);
    let file = File::open(&path).map_err(reading)?;
    match file.metadata().map_err(reading)?.len() {
        bytes if bytes == piece.bytes => Ok((path, file)),
        bytes => {
            Err(Fault::Damaged(format!("{} has {bytes} bytes, not {}", piece.file, piece.bytes)))
        }
    }
}

pub(super) fn verify(folder: &Path, piece: &Piece) -> Result<(), Fault> {
    let (path, file) = open(folder, piece)?;
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, file);
    let mut checksum = crc32fast::Hasher::new();
    loop {
        let bytes = reader.fill_buf().map_err(|cause| Fault::reading(&path, cause))?;
        checksum.update(bytes);
        match bytes.len() {
            0 if checksum.clone().finalize() == piece.crc32 => return Ok(()),
            0 => return Err(Fault::Damaged(format!("{} does not match its checksum", piece.file))),
            len => reader.consume(len),
        }
    }
}

/// The rows of a checkpoint that has been verified.
pub struct SavedRows {
    folder: PathBuf,
    pieces: Vec<Piece>,
}

impl SavedRows {
    pub fn open(folder: PathBuf) -> Result<Self> {
        let manifest = Manifest::read(&folder).map_err(|fault| unusable(&folder, fault))?;
        Ok(Self { folder, pieces: manifest.pieces })
    }

    /// Sets `rows` to the whole rows from the key `first` on. One that no process had touched gets
    /// its first values.
    pub fn read(&self, spec: &TableSpec, first: u64, rows: &mut [f32]) -> Result<()> {
        let (width, stride) = (spec.width, spec.stride());
        let keys = first..first + (rows.len() / stride) as u64;
        let mut columns_found = vec![0; rows.len() / stride];
        for piece in self.pieces.iter().filter(|piece| piece.table == spec.name) {
            let (path, file) = open(&self.folder, piece).map_err(|f| unusable(&self.folder, f))?;
            let run_bytes = piece.columns.len() * size_of::<f32>();
            let record_bytes = KEY_BYTES + run_bytes * (stride / width);
            if piece.columns.is_empty()
                || piece.columns.end > width
                || piece.rows.checked_mul(record_bytes as u64) != Some(piece.bytes)
            {
                return Err(Failure::reading(&path, "its rows are not those of this model"));
            }
            let records = Records { file, count: piece.rows, record_bytes };
            let visited = records.visit(&keys, |at, floats| {
                let runs = rows[at * stride..][..stride].chunks_mut(width);
                for (run, floats) in runs.zip(floats.chunks(run_bytes)) {
                    bytemuck::cast_slice_mut(&mut run[piece.columns.clone()])
                        .copy_from_slice(floats);
                }
                columns_found[at] += piece.columns.len();
            });
            visited.map_err(|cause| Failure::reading(&path, cause))?;
        }
        let initialize = spec.initializer();
        for ((row, key), found) in rows.chunks_mut(stride).zip(keys).zip(columns_found) {
            if found == 0 {
                row.fill(0.0);
                initialize(key, row);
            } else if found != width {
                let problem =
                    format!("it has {found} of the {width} columns of {} {key}", spec.name);
                return Err(Failure::reading(&self.folder, problem));
            }
        }
        Ok(())
    }
}

fn unusable(folder: &Path, fault: Fault) -> Failure {
    match fault {
        Fault::Damaged(damage) => Failure::reading(folder, damage),
        Fault::Unreadable(failure) => failure,
    }
}

struct Records {
    file: File,
    count: u64,
    record_bytes: usize,
}

impl Records {
    fn count_below(&self, key: u64) -> io::Result<u64> {
        let (mut low, mut high, mut found) = (0, self.count, [0; KEY_BYTES]);
        while low < high {
            let middle = low.midpoint(high);
            self.file.read_exact_at(&mut found, middle * self.record_bytes as u64)?;
            if u64::from_le_bytes(found) < key { low = middle + 1 } else { high = middle }
        }
        Ok(low)
    }

    /// Calls `take` with the place among `keys`, and the floats, of each record that has one.
    fn visit(&self, keys: &Range<u64>, mut take: impl FnMut(usize, &[u8])) -> io::Result<()> {
        let (start, end) = (self.count_below(keys.start)?, self.count_below(keys.end)?);
        let (per_read, mut buffer) = (BUFFER_BYTES.div_ceil(self.record_bytes), Vec::new());
        for first in (start..end).step_by(per_read) {
            buffer.resize(per_read.min((end - first) as usize) * self.record_bytes, 0);
            self.file.read_exact_at(&mut buffer, first * self.record_bytes as u64)?;
            for (key, floats) in
                buffer.chunks(self.record_bytes).flat_map(<[u8]>::split_first_chunk)
            {
                let key = Some(u64::from_le_bytes(*key)).filter(|key| keys.contains(key));
                let key = key.ok_or_else(|| io::Error::other("its keys are out of order"))?;
                take((key - keys.start) as usize, floats);
            }
        }
        Ok(())
    }
}
