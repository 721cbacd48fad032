//! Merges the newest layers of a table into one, on a thread of its own. It changes no checkpoint:
//! the next one refers to the result in place of those layers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{Builder, JoinHandle};

use sparsemill_core::orders::Piece;
use sparsemill_core::{Failure, Result};

use super::records::{PIECE_BYTES, PieceReader, PieceWriter, key_in};
use super::{Fault, Record, Storage, path_of};

/// What the buffers of all the pieces may take together.
const BUFFER_BYTES: usize = 64 << 20;

pub(super) struct Fold {
    inputs: Vec<Piece>,
    folder: String,
    is_cancelled: Arc<AtomicBool>,
    thread: JoinHandle<Result<Vec<Piece>>>,
}

impl Fold {
    /// `None` if the pieces are of different shardings, or no thread can be started.
    pub fn start(
        storage: &Arc<dyn Storage>,
        (inputs, expired_before): (Vec<Piece>, u64),
        folder: String,
    ) -> Option<Self> {
        let (shards, is_cancelled) = (shards_of(&inputs)?, Arc::new(AtomicBool::new(false)));
        let merge = Merge {
            storage: Arc::clone(storage),
            folder: folder.clone(),
            layer: inputs.iter().map(|piece| piece.layer).max()?,
            expired_before,
            is_cancelled: Arc::clone(&is_cancelled),
        };
        let work =
            move || merge.run(&shards).map_err(|it| it.within(&*merge.storage, &merge.folder));
        let thread = Builder::new().name("fold".into()).spawn(work).ok()?;
        Some(Self { inputs, folder, is_cancelled, thread })
    }

    pub fn folder(&self) -> &str {
        &self.folder
    }

    pub fn is_over(&self) -> bool {
        self.thread.is_finished()
    }

    /// A table's earlier pieces are dropped all at once, so one stands for all.
    pub fn is_part_of(&self, pieces: &[Piece]) -> bool {
        pieces.contains(&self.inputs[0])
    }

    /// Puts the result in the place of its inputs if they are still among `pieces`, and otherwise stops.
    pub fn apply_to(self, pieces: &mut Vec<Piece>) {
        let is_wanted = self.is_part_of(pieces);
        self.is_cancelled.store(!is_wanted, Relaxed);
        match self.thread.join().unwrap_or_else(|_| Err(Failure::run("it has panicked"))) {
            Ok(folded) if is_wanted => {
                let Piece { table, .. } = &self.inputs[0];
                let layers = self.inputs.iter().map(|piece| piece.layer);
                let layers = layers.clone().min().unwrap_or(0)..=layers.max().unwrap_or(0);
                pieces.retain(|piece| piece.table != *table || !layers.contains(&piece.layer));
                pieces.extend(folded);
            }
            Err(failure) if is_wanted => tracing::warn!("cannot fold a checkpoint: {failure}"),
            _ => {}
        }
    }
}

/// The pieces of each shard, or `None` if a row's column may be in two shards.
fn shards_of(pieces: &[Piece]) -> Option<Vec<Vec<Piece>>> {
    let mut shards = BTreeMap::<_, Vec<Piece>>::new();
    for piece in pieces.iter().filter(|piece| piece.rows > 0) {
        let shard = (piece.row_group, piece.columns.start, piece.columns.end);
        shards.entry((shard, piece.bytes / piece.rows)).or_default().push(piece.clone());
    }
    let in_order = shards.keys().zip(shards.keys().skip(1));
    let are_apart = in_order.into_iter().all(|(((group, _, end), _), ((next, start, _), _))| {
        group.map(|it| it[1]) == next.map(|it| it[1]) && (group != next || end <= start)
    });
    are_apart.then(|| shards.into_values().collect())
}

struct Merge {
    storage: Arc<dyn Storage>,
    folder: String,
    layer: u64,
    expired_before: u64,
    is_cancelled: Arc<AtomicBool>,
}

/// A piece's records from the next one on.
struct Cursor<'a> {
    reader: PieceReader<'a>,
    run: Vec<u8>,
    at: usize,
}

impl Merge {
    fn run(&self, shards: &[Vec<Piece>]) -> Result<Vec<Piece>, Fault> {
        let mut folded = Vec::new();
        let merged =
            shards.iter().enumerate().try_for_each(|(at, it)| self.merge(at, it, &mut folded));
        if merged.is_err() || self.is_cancelled.load(Relaxed) {
            // This lets go of what is staged. Pruning removes the rest.
            self.storage.remove(&self.folder, &[])?;
        }
        merged.map(|()| folded)
    }

    fn merge(&self, shard: usize, pieces: &[Piece], folded: &mut Vec<Piece>) -> Result<(), Fault> {
        let (storage, first) = (&*self.storage, folded.len());
        let template =
            Piece { folder: Some(self.folder.clone()), layer: self.layer, ..pieces[0].clone() };
        let names = (&*self.folder, format!("shard-{shard}"));
        let mut writer = PieceWriter::new(storage, names, template, folded);
        let cursor = |piece| {
            Ok(Cursor { reader: PieceReader::new(storage, "", piece)?, run: Vec::new(), at: 0 })
        };
        let mut cursors = pieces.iter().map(cursor).collect::<Result<Vec<_>, Fault>>()?;
        // A piece is first read when its keys begin. Of one key's records, the highest layer's comes first.
        let entry = |key: u64, at: usize| (Reverse(key), pieces[at].layer, at);
        let starts = (0..pieces.len()).map(|at| entry(pieces[at].keys.map_or(0, |it| it[0]), at));
        let (mut heap, mut last_key) = (BinaryHeap::from_iter(starts), None);
        while let Some((Reverse(key), _, at)) = heap.pop() {
            let cursor = &mut cursors[at];
            let len = cursor.reader.record_bytes;
            if let Some(record) = cursor.run.get(cursor.at..cursor.at + len) {
                let last_update = Record::new(record, &pieces[at], u64::MAX).last_update;
                if last_key.replace(key) != Some(key) && last_update >= self.expired_before {
                    writer.write(record)?;
                }
                cursor.at += len;
            }
            if cursor.at == cursor.run.len() {
                if self.is_cancelled.load(Relaxed) {
                    break;
                }
                let run =
                    cursor.reader.next_run(PIECE_BYTES.min(BUFFER_BYTES / pieces.len()).max(1))?;
                (cursor.run, cursor.at) = (run.unwrap_or_default(), 0);
            }
            heap.extend(
                (!cursor.run.is_empty()).then(|| entry(key_in(&cursor.run[cursor.at..]), at)),
            );
        }
        writer.flush()?;
        for piece in folded[first..].iter().take_while(|_| !self.is_cancelled.load(Relaxed)) {
            storage.persist(&path_of(&self.folder, &piece.file)?)?;
        }
        Ok(())
    }
}
