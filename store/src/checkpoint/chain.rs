//! Commits checkpoints that build on each other. The changed rows of each are a new layer over the
//! pieces of the one before, and a thread folds the layers together so that they stay few.

use std::collections::{BTreeMap, BTreeSet};

use sparsemill_core::Result;
use sparsemill_core::orders::Piece;
use sparsemill_core::random::unique_number;

use super::dir::ROWS_PREFIX;
use super::fold::Fold;
use super::{CheckpointDir, Manifest};

/// With more layers than this, a fold begins.
const USUAL_LAYERS: usize = 8;
/// With this many, folding has fallen behind or cannot work, so the next checkpoint is whole.
const MAX_LAYERS: usize = 64;

pub struct Chain {
    dir: CheckpointDir,
    keep: usize,
    /// Those of the newest checkpoint, each with its folder.
    pieces: Vec<Piece>,
    fold: Option<Fold>,
}

#[derive(Debug)]
pub struct Committed {
    pub name: String,
    /// Whether the next checkpoint must be whole.
    pub needs_whole: bool,
}

impl Chain {
    /// It keeps the newest `keep` checkpoints.
    pub fn new(dir: CheckpointDir, keep: u32) -> Self {
        Self { dir, keep: keep as usize, pieces: Vec::new(), fold: None }
    }

    /// The next checkpoint builds on this one.
    pub fn start_from(&mut self, name: &str, manifest: &Manifest) {
        self.pieces.clone_from(&manifest.pieces);
        self.pieces.iter_mut().for_each(|piece| _ = piece.folder.get_or_insert(name.into()));
    }

    /// `manifest` has the draft's pieces, which for the `partial` tables are only what has changed.
    /// A remote checkpoint gets a copy of `metrics`. Older checkpoints are removed only afterwards.
    pub fn commit(
        &mut self,
        (draft, partial): (&str, &[String]),
        mut manifest: Manifest,
        metrics: &[u8],
    ) -> Result<Committed> {
        self.pieces.retain(|piece| partial.contains(&piece.table));
        if let Some(fold) =
            self.fold.take_if(|fold| fold.is_over() || !fold.is_part_of(&self.pieces))
        {
            fold.apply_to(&mut self.pieces);
        }
        let mut next_layers = BTreeMap::new();
        for Piece { table, layer, .. } in &self.pieces {
            let next = next_layers.entry(table).or_insert(0);
            *next = (layer + 1).max(*next);
        }
        for piece in &mut manifest.pieces {
            piece.layer = next_layers.get(&piece.table).copied().unwrap_or(0);
        }
        manifest.pieces.splice(0..0, self.pieces.iter().cloned());
        let name = self.dir.commit(draft, &mut manifest, metrics)?;
        self.start_from(&name, &manifest);
        self.dir.prune(self.keep, self.fold.as_ref().map(Fold::folder))?;
        let (mut most_layers, tables) = (0, self.pieces.iter().map(|piece| &piece.table));
        for table in BTreeSet::from_iter(tables) {
            let pieces = self.pieces.iter().filter(|piece| piece.table == *table);
            let mut layers = BTreeMap::<u64, u64>::new();
            pieces.clone().for_each(|piece| *layers.entry(piece.layer).or_default() += piece.bytes);
            most_layers = most_layers.max(layers.len());
            if let Some(first) = first_layer_to_fold(&layers).filter(|_| self.fold.is_none()) {
                let inputs = pieces.filter(|piece| piece.layer >= first).cloned().collect();
                let folder = format!("{ROWS_PREFIX}{:016x}-folded", unique_number());
                let expired_before = manifest.expired_before.get(table).copied().unwrap_or(0);
                self.fold = Fold::start(&self.dir.storage, (inputs, expired_before), folder);
            }
        }
        Ok(Committed { name, needs_whole: most_layers >= MAX_LAYERS })
    }

    /// Gives up a fold that no checkpoint refers to yet.
    pub fn close(&mut self) -> Result<()> {
        let Some(fold) = self.fold.take() else { return Ok(()) };
        fold.apply_to(&mut Vec::new());
        self.dir.prune(self.keep, None)
    }

    #[cfg(test)]
    pub(super) fn is_folding(&self) -> bool {
        self.fold.as_ref().is_some_and(|fold| !fold.is_over())
    }
}

/// `layers` has the bytes of each. A layer is rewritten only together with newer ones that are about
/// as large, so a row is rewritten a logarithmic number of times.
fn first_layer_to_fold(layers: &BTreeMap<u64, u64>) -> Option<u64> {
    let above = |layer: u64| layers.range(layer + 1..).map(|(_, bytes)| bytes).sum::<u64>();
    let (&base, &base_bytes) = layers.first_key_value()?;
    if above(base) >= base_bytes {
        return Some(base);
    }
    let outgrown = layers.iter().skip(1).find(|&(&layer, &bytes)| above(layer) >= bytes);
    let last_but_one = layers.keys().rev().nth(1).copied();
    outgrown.map(|(&layer, _)| layer).or(last_but_one).filter(|_| layers.len() > USUAL_LAYERS)
}
