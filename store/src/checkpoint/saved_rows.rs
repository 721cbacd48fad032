//! Reads rows back from the pieces of a checkpoint, however its writers were sharded.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sparsemill_core::orders::Piece;
use sparsemill_core::{Failure, Result};
use sparsemill_kernels::Distinct;

use super::piece::{BUFFER_BYTES, open};
use super::{Fault, Manifest};
use crate::TableSpec;

const KEY_BYTES: usize = size_of::<u64>();
/// The most floats in a run of an open table's rows.
const RUN_FLOATS: u64 = 1 << 20;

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
        let stride = spec.stride();
        let mut columns_found = vec![0; rows.len() / stride];
        let keys = u128::from(first)..u128::from(first) + columns_found.len() as u128;
        for records in self.records_of(spec) {
            let records = records?;
            records.visit(&keys, |key, floats| {
                let at = (key - first) as usize;
                columns_found[at] += records.copy(floats, &mut rows[at * stride..][..stride], spec);
            })?;
        }
        let initialize = spec.initializer();
        for ((row, key), found) in rows.chunks_mut(stride).zip(first..).zip(columns_found) {
            if found == 0 {
                row.fill(0.0);
                initialize(key, row);
            } else {
                self.check_whole(spec, key, found)?;
            }
        }
        Ok(())
    }

    /// Gives `take` runs of keys with their whole rows: all those in one of `parts` equal ranges of
    /// the 64-bit keys.
    pub fn for_each_run(
        &self,
        spec: &TableSpec,
        (part, parts): (u32, u32),
        mut take: impl FnMut(&[u64], &[f32]) -> Result<()>,
    ) -> Result<()> {
        let pieces: Vec<Records> = self.records_of(spec).collect::<Result<_>>()?;
        let boundary = |part: u32| (u128::from(part) << u64::BITS) / u128::from(parts);
        let (mut ranges, stride) =
            (Vec::from_iter(std::iter::once(boundary(part)..boundary(part + 1))), spec.stride());
        let (mut distinct, mut rows) = (Distinct::<u64>::default(), Vec::new());
        while let Some(keys) = ranges.pop() {
            let count = |records: &Records| records.places(&keys).map(|it| it.end - it.start);
            let count = pieces.iter().map(count).sum::<Result<u64>>()?;
            if count * stride as u64 > RUN_FLOATS && keys.end - keys.start > 1 {
                let middle = keys.start.midpoint(keys.end);
                ranges.extend([middle..keys.end, keys.start..middle]);
                continue;
            }
            let mut columns_found = vec![0; count as usize];
            distinct.reset(columns_found.len());
            rows.resize(columns_found.len() * stride, 0.0);
            for records in &pieces {
                records.visit(&keys, |key, floats| {
                    let at = distinct.place(key) as usize;
                    let row = &mut rows[at * stride..][..stride];
                    columns_found[at] += records.copy(floats, row, spec);
                })?;
            }
            let found = distinct.values();
            let mut pairs = found.iter().zip(columns_found);
            pairs.try_for_each(|(&key, columns)| self.check_whole(spec, key, columns))?;
            take(found, &rows[..found.len() * stride])?;
        }
        Ok(())
    }

    fn records_of(&self, spec: &TableSpec) -> impl Iterator<Item = Result<Records>> {
        self.pieces.iter().filter(|piece| piece.table == spec.name).map(|piece| {
            let (path, file) = open(&self.folder, piece).map_err(|f| unusable(&self.folder, f))?;
            let (columns, count) = (piece.columns.clone(), piece.rows);
            let record_bytes = KEY_BYTES + spec.optimizer.stride(columns.len()) * size_of::<f32>();
            if columns.is_empty()
                || columns.end > spec.width
                || count.checked_mul(record_bytes as u64) != Some(piece.bytes)
            {
                return Err(Failure::reading(&path, "its rows are not those of this model"));
            }
            Ok(Records { path, file, columns, count, record_bytes })
        })
    }

    fn check_whole(&self, spec: &TableSpec, key: u64, found: usize) -> Result<()> {
        let TableSpec { name, width, .. } = spec;
        if found == *width {
            return Ok(());
        }
        let problem = format!("it has {found} of the {width} columns of {name} {key}");
        Err(Failure::reading(&self.folder, problem))
    }
}

fn unusable(folder: &Path, fault: Fault) -> Failure {
    match fault {
        Fault::Damaged(damage) => Failure::reading(folder, damage),
        Fault::Unreadable(failure) => failure,
    }
}

/// One piece. Its ranges of keys are wider than keys are, so that one can end after the last.
struct Records {
    path: PathBuf,
    file: File,
    columns: Range<usize>,
    count: u64,
    record_bytes: usize,
}

impl Records {
    fn count_below(&self, key: u128) -> io::Result<u64> {
        let (mut low, mut high, mut found) = (0, self.count, [0; KEY_BYTES]);
        while low < high {
            let middle = low.midpoint(high);
            self.file.read_exact_at(&mut found, middle * self.record_bytes as u64)?;
            let is_below = u128::from(u64::from_le_bytes(found)) < key;
            if is_below { low = middle + 1 } else { high = middle }
        }
        Ok(low)
    }

    fn places(&self, keys: &Range<u128>) -> Result<Range<u64>> {
        let place = |key| self.count_below(key).map_err(|cause| self.fault(cause));
        let start = place(keys.start)?;
        Ok(start..place(keys.end)?.max(start))
    }

    /// Calls `take` with the key and the floats of each record that has one of `keys`.
    fn visit(&self, keys: &Range<u128>, mut take: impl FnMut(u64, &[u8])) -> Result<()> {
        let Range { start, end } = self.places(keys)?;
        let (per_read, mut buffer) = (BUFFER_BYTES.div_ceil(self.record_bytes), Vec::new());
        for first in (start..end).step_by(per_read) {
            buffer.resize(per_read.min((end - first) as usize) * self.record_bytes, 0);
            let read = self.file.read_exact_at(&mut buffer, first * self.record_bytes as u64);
            read.map_err(|cause| self.fault(cause))?;
            for (key, floats) in
                buffer.chunks(self.record_bytes).flat_map(<[u8]>::split_first_chunk)
            {
                let key = Some(u64::from_le_bytes(*key)).filter(|&key| keys.contains(&key.into()));
                take(key.ok_or_else(|| self.fault("its keys are out of order"))?, floats);
            }
        }
        Ok(())
    }

    /// Puts a record's floats in their places in a whole row, and returns how many columns they are.
    fn copy(&self, floats: &[u8], row: &mut [f32], spec: &TableSpec) -> usize {
        let runs = row.chunks_mut(spec.width).zip(floats.chunks(self.columns.len() * 4));
        // The state of a row-wise optimizer is a short last run, and its rows are never cut.
        for (run, floats) in runs {
            let first = self.columns.start.min(run.len() - 1);
            bytemuck::cast_slice_mut(&mut run[first..])[..floats.len()].copy_from_slice(floats);
        }
        self.columns.len()
    }

    fn fault(&self, problem: impl std::fmt::Display) -> Failure {
        Failure::reading(&self.path, problem)
    }
}
