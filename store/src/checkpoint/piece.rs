//! The files of rows. A record is a key and then a row with its optimizer state. Keys ascend, so a
//! reader finds any run of them without reading the rest, however the writers were sharded.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use sparsemill_core::node::NodeId;
use sparsemill_core::orders::Piece;
use sparsemill_core::{Failure, Result};

use super::{Fault, child};
use crate::TableSpec;

pub(super) const ENDING: &str = ".rows";
pub(super) const BUFFER_BYTES: usize = 1 << 20;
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
