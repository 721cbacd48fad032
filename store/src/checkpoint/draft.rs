//! One process's part of a checkpoint that is being written.

use std::sync::Arc;

use sparsemill_core::orders::{Piece, Saved};
use sparsemill_core::{Failure, Result};

use super::records::PieceWriter;
use super::{CheckpointDir, Storage};
use crate::TableSpec;

/// A few products of such weights overflow, so a model that has one is lost though still finite.
const MAX_WEIGHT: f32 = 1e9;
/// A smaller table is always written whole, which keeps its checkpoints independent of each other.
const MIN_PARTIAL_BYTES: usize = 1 << 20;

pub struct Draft {
    storage: Arc<dyn Storage>,
    folder: String,
    /// The process, as the names of its files have it.
    writer: String,
    is_whole: bool,
    /// Whether the tables are those of a model, whose names can name files and whose weights are bounded.
    is_of_model: bool,
    pub saved: Saved,
}

impl CheckpointDir {
    /// Unless the checkpoint `is_whole`, a table may write only the rows that have changed.
    pub fn draft(&self, folder: &str, writer: String, is_whole: bool) -> Draft {
        let (storage, folder) = (Arc::clone(&self.storage), folder.into());
        Draft { storage, folder, writer, is_whole, is_of_model: true, saved: Saved::default() }
    }
}

impl Draft {
    /// For tables that other programs have named and filled.
    pub fn of_any_tables(self) -> Self {
        Self { is_of_model: false, ..self }
    }

    /// Whether to write all of a table's `rows`, of which so many have `changed`.
    pub fn takes_whole(&self, spec: &TableSpec, rows: usize, changed: usize) -> bool {
        let is_small = rows * spec.stride() * size_of::<f32>() < MIN_PARTIAL_BYTES;
        self.is_whole || 2 * changed >= rows || is_small
    }

    /// `row_group` is the one that all the keys are of, and how many there are.
    pub fn table<'a>(
        &'a mut self,
        spec: &'a TableSpec,
        row_group: [usize; 2],
        is_whole: bool,
    ) -> TableWriter<'a> {
        self.saved.partial.extend((!is_whole).then(|| spec.name.clone()));
        let name = match self.is_of_model {
            true => spec.name.clone(),
            false => format!("table-{}", self.saved.pieces.len()),
        };
        let template = Piece {
            table: spec.name.clone(),
            columns: spec.columns(),
            row_group: (row_group[1] > 1).then_some(row_group),
            has_last_updates: spec.lifetime.expires(),
            ..Piece::default()
        };
        let (stem, saved) = (format!("{name}.{}", self.writer), &mut self.saved.pieces);
        TableWriter {
            pieces: PieceWriter::new(&*self.storage, (&self.folder, stem), template, saved),
            spec,
            max_weight: if self.is_of_model { MAX_WEIGHT } else { f32::INFINITY },
            record: Vec::new(),
        }
    }

    /// Says that a table is saved as it is once `step` is done.
    pub fn note_step(&mut self, spec: &TableSpec, step: u64) {
        if spec.lifetime.expires() {
            self.saved.expired_before.insert(spec.name.clone(), spec.lifetime.expired_before(step));
        }
    }

    /// Returns once every piece is durable. It takes long, and training need not wait for it.
    pub fn persist(self) -> Result<()> {
        let mut paths = self.saved.pieces.iter().map(|it| super::path_of(&self.folder, &it.file));
        paths.try_for_each(|path| self.storage.persist(&path?))
    }
}

pub struct TableWriter<'a> {
    pieces: PieceWriter<'a>,
    spec: &'a TableSpec,
    max_weight: f32,
    record: Vec<u8>,
}

impl TableWriter<'_> {
    /// Rows come in any order, each once. Fails on a row of a model that has diverged.
    pub fn write(&mut self, key: u64, row: &[f32], last_update: u64) -> Result<()> {
        let within = |floats: &[f32], limit: f32| {
            floats.iter().fold(true, |all, float| all & (float.abs() <= limit))
        };
        let (weights, state) = row.split_at(self.spec.width);
        if self.max_weight.is_finite()
            && !(within(weights, self.max_weight) && within(state, f32::MAX))
        {
            return Err(Failure::diverged(format_args!(
                "the {} table holds NaN or infinity, or a weight beyond {MAX_WEIGHT:e}",
                self.spec.name
            )));
        }
        self.record.clear();
        self.record.extend_from_slice(&key.to_le_bytes());
        self.record.extend_from_slice(bytemuck::cast_slice(row));
        if self.spec.lifetime.expires() {
            self.record.extend_from_slice(&last_update.to_le_bytes());
        }
        self.pieces.write(&self.record)
    }

    pub fn finish(mut self) -> Result<()> {
        self.pieces.flush()
    }
}
