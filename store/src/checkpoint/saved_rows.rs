//! Reads rows back from the pieces of a checkpoint, however its writers were sharded.

use std::sync::Arc;

use sparsemill_core::Result;
use sparsemill_core::orders::Piece;
use sparsemill_core::sharding::row_group_of;

use super::records::{KEY_BYTES, PIECE_BYTES, PieceReader, key_in};
use super::{CheckpointDir, Fault, Manifest, Record, Storage};
use crate::TableSpec;

/// What a read of a run of keys takes from a piece at first. Each further one takes twice as much.
const FIRST_READ_BYTES: usize = 1 << 16;
const REPLAYED_AT_ONCE: usize = 4096;

pub struct SavedRows {
    storage: Arc<dyn Storage>,
    name: String,
    /// Its pieces ascend by layer.
    pub manifest: Manifest,
}

impl CheckpointDir {
    pub fn rows(&self, name: &str) -> Result<SavedRows> {
        let manifest = Manifest::read(&*self.storage, name);
        let mut manifest = manifest.map_err(|fault| fault.within(&*self.storage, name))?;
        manifest.pieces.sort_by_key(|piece| piece.layer);
        Ok(SavedRows { storage: Arc::clone(&self.storage), name: name.into(), manifest })
    }
}

impl SavedRows {
    /// The latest step that any worker had taken.
    pub fn step(&self) -> u64 {
        self.manifest.position.latest_step()
    }

    /// Sets `rows` to the whole rows from the key `first` on. One that no process had touched gets
    /// its first values.
    pub fn read(&self, spec: &TableSpec, first: u64, rows: &mut [f32]) -> Result<()> {
        let stride = spec.stride();
        let mut is_new = vec![true; rows.len() / stride];
        let end = first + is_new.len() as u64;
        let may_have =
            |piece: &Piece| piece.keys.is_none_or(|[low, high]| low < end && first <= high);
        self.for_each_piece(spec, may_have, |mut reader| {
            reader.seek(first)?;
            let mut bytes = FIRST_READ_BYTES;
            while let Some(run) = reader.next_run(bytes)? {
                for record in run.chunks(reader.record_bytes).filter(|it| key_in(it) >= first) {
                    let record = Record::new(record, reader.piece, 0);
                    let at = (record.key - first) as usize;
                    let Some(is_new) = is_new.get_mut(at) else { return Ok(()) };
                    record.restore(
                        &mut rows[at * stride..][..stride],
                        spec,
                        std::mem::take(is_new),
                    );
                }
                bytes = PIECE_BYTES.min(2 * bytes);
            }
            Ok(())
        })?;
        let (initialize, rows) = (spec.initializer(), rows.chunks_mut(stride).zip(first..));
        for ((row, key), _) in rows.zip(is_new).filter(|(_, is_new)| *is_new) {
            row.fill(0.0);
            initialize(key, row);
        }
        Ok(())
    }

    /// Gives `take` every record of a row group that has not expired, in runs that have no key twice.
    /// A later record of a key replaces the columns that it has.
    pub fn replay(
        &self,
        spec: &TableSpec,
        [group, groups]: [usize; 2],
        mut take: impl FnMut(&[Record]) -> Result<()>,
    ) -> Result<()> {
        let may_have =
            |piece: &Piece| piece.row_group.is_none_or(|it| it[1] != groups || it[0] == group);
        let expired_before = self.manifest.expired_before.get(&spec.name).copied().unwrap_or(0);
        let is_wanted = |record: &Record| {
            record.last_update >= expired_before && row_group_of(record.key, groups) == group
        };
        self.for_each_piece(spec, may_have, |mut reader| {
            while let Some(run) = reader.next_run(PIECE_BYTES)? {
                for run in run.chunks(REPLAYED_AT_ONCE * reader.record_bytes) {
                    let records = run.chunks(reader.record_bytes);
                    let records = records.map(|it| Record::new(it, reader.piece, self.step()));
                    take(&Vec::from_iter(records.filter(is_wanted)))?;
                }
            }
            Ok(())
        })
    }

    /// Of those that have some columns of `spec`.
    fn for_each_piece(
        &self,
        spec: &TableSpec,
        is_wanted: impl Fn(&Piece) -> bool,
        mut visit: impl FnMut(PieceReader) -> Result<(), Fault>,
    ) -> Result<()> {
        let own = spec.columns();
        let overlaps =
            |piece: &Piece| piece.columns.start < own.end && own.start < piece.columns.end;
        let pieces = self.manifest.pieces.iter().filter(|it| it.table == spec.name && it.rows > 0);
        let visited = pieces.filter(|it| overlaps(it) && is_wanted(it)).try_for_each(|piece| {
            let reader = PieceReader::new(&*self.storage, &self.name, piece)?;
            let floats = spec.optimizer.stride(piece.columns.len());
            let words = 1 + usize::from(piece.has_last_updates);
            if reader.record_bytes != words * KEY_BYTES + floats * size_of::<f32>() {
                let file = &piece.file;
                return Err(Fault::Damaged(format!(
                    "the rows of {file} are not those of this model"
                )));
            }
            visit(reader)
        });
        visited.map_err(|fault| fault.within(&*self.storage, &self.name))
    }
}
