//! SASRec (Kang and McAuley, 2018): causal self-attention over a user's items, in which each position
//! predicts the next item. A logit is the cosine between a position's output and an item's row, over
//! a temperature, as in HSTU. The same rows are the input.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_kernels::Dropout;
use sparsemill_nn::{
    Backend, BlockNetwork, Contrast, Inputs, LayerShape, Masks, Network, Sequences, Tensor,
};

use crate::block::{Block, BlockShape, Tile, runs_of};

/// The blocks' tables come after it.
pub const ITEMS: usize = 0;
/// The input's dropout. A block's sites are numbered after its table.
const INPUT_SITE: usize = 0;
/// A tile has at least this many times the rows that the backend likes, so that laying out the
/// negatives again for each costs little.
const TILE_FACTOR: usize = 3;

/// Sequences lie end to end, with no padding.
#[derive(Clone, Default)]
pub struct Batch {
    /// Each position's item, then each one's target, and then the negatives.
    pub items: Vec<u32>,
    /// Where each sequence starts, and then where the last one ends.
    pub starts: Vec<u32>,
    /// For each position: its user in the high half, and its place among that user's events.
    pub serials: Vec<u64>,
    pub dropout: Option<Dropout>,
    pub contrast: Contrast,
}

impl sparsemill_worker::Batch for Batch {
    type Key = u32;

    fn samples(&self) -> u64 {
        self.serials.len() as u64
    }

    fn keys(&self, _: usize) -> &[u32] {
        &self.items
    }
}

/// Some of a batch's sequences, with their rows' places.
#[derive(Clone, Copy)]
struct Part<'a> {
    tile: Tile<'a>,
    positions: [usize; 2],
    items: &'a [u32],
    targets: &'a [u32],
    negatives: &'a [u32],
}

impl Batch {
    /// `starts` is a run of its own.
    fn tile<'a>(&'a self, starts: &'a [u32]) -> Tile<'a> {
        let positions = starts[0] as usize..starts[starts.len() - 1] as usize;
        Tile { sequences: Sequences(starts), masks: Masks(self.dropout, &self.serials[positions]) }
    }
}

impl<'a> Part<'a> {
    fn new(Inputs { batch, places, .. }: Inputs<'a, Batch>, starts: &'a [u32]) -> Self {
        let (all, places) = (batch.serials.len(), places[ITEMS]);
        let positions @ [start, end] = [starts[0], starts[starts.len() - 1]].map(|it| it as usize);
        let (items, targets) = (&places[start..end], &places[all + start..all + end]);
        Self { tile: batch.tile(starts), positions, items, targets, negatives: &places[2 * all..] }
    }

    fn whole(inputs: Inputs<'a, Batch>) -> Self {
        Self::new(inputs, &inputs.batch.starts)
    }

    /// Only a row's direction counts, here as in the logits. Gives the unit rows and their factors.
    fn unit_items(self, nn: &mut dyn Backend, rows: Tensor) -> Result<[Tensor; 2]> {
        let items = nn.gather(rows, self.items)?;
        Ok([items, nn.normalize(items)?])
    }

    fn embed(self, nn: &mut dyn Backend, rows: Tensor) -> Result<Tensor> {
        let [x, _] = self.unit_items(nn, rows).and_then(|[unit, _]| nn.rms_norm(unit))?;
        self.tile.masks.apply(nn, INPUT_SITE, x).map(|()| x)
    }

    fn embed_backward(
        self,
        nn: &mut dyn Backend,
        [rows, of_rows]: [Tensor; 2],
        gradient: Tensor,
    ) -> Result<()> {
        self.tile.masks.apply(nn, INPUT_SITE, gradient)?;
        let [unit, factors] = self.unit_items(nn, rows)?;
        let (normalized, of_items) = (nn.rms_norm(unit)?, nn.zeros(unit.rows, unit.columns)?);
        nn.rms_norm_backward(normalized, gradient, of_items)?;
        nn.normalize_backward(unit, factors, of_items)?;
        nn.scatter_add(of_items, self.items, of_rows)
    }

    /// Uses up the `outputs`, and returns their gradient.
    fn loss(
        self,
        nn: &mut dyn Backend,
        contrast: &Contrast,
        [rows, of_rows]: [Tensor; 2],
        outputs: Tensor,
    ) -> Result<Tensor> {
        let vectors = [outputs, nn.gather(rows, self.targets)?, nn.gather(rows, self.negatives)?];
        let factors = vectors.map(|vector| nn.normalize(vector));
        let gradients @ [of_outputs, of_targets, of_negatives] =
            nn.contrast(&contrast.part(self.positions[0]..self.positions[1]), vectors)?;
        for ((unit, factors), gradient) in vectors.into_iter().zip(factors).zip(gradients) {
            nn.normalize_backward(unit, factors?, gradient)?;
        }
        nn.scatter_add(of_targets, self.targets, of_rows)?;
        nn.scatter_add(of_negatives, self.negatives, of_rows).map(|()| of_outputs)
    }
}

pub struct SasRec {
    pub shape: BlockShape,
    /// Their tables.
    pub blocks: Range<usize>,
}

impl Network for SasRec {
    type Batch = Batch;

    fn dense_layers(&self) -> Vec<(usize, LayerShape)> {
        self.blocks.clone().flat_map(|table| self.shape.layers.map(|it| (table, it))).collect()
    }

    fn backward(
        &self,
        nn: &mut dyn Backend,
        inputs: Inputs<Batch>,
        gradients: &[Tensor],
    ) -> Result<()> {
        let (Inputs { batch, rows, .. }, items) = (inputs, [inputs.rows[ITEMS], gradients[ITEMS]]);
        let blocks =
            self.blocks.clone().map(|table| Block::load(nn, self.shape, table, rows[table]));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        for starts in runs_of(&batch.starts, nn.tile_rows().saturating_mul(TILE_FACTOR)) {
            let part = Part::new(inputs, starts);
            let x = part.embed(nn, rows[ITEMS])?;
            let kept = blocks
                .iter()
                .map(|block| block.forward(nn, part.tile, x))
                .collect::<Result<Vec<_>>>()?;
            let gradient = part.loss(nn, &batch.contrast, items, x)?;
            for (block, kept) in blocks.iter().zip(&kept).rev() {
                block.backward(nn, part.tile, kept, gradient)?;
            }
            part.embed_backward(nn, items, gradient)?;
            blocks.last().into_iter().for_each(|block| nn.free_after(block.last_tensor()));
        }
        blocks
            .iter()
            .zip(self.blocks.clone())
            .try_for_each(|(block, table)| block.store(nn, gradients[table]))
    }
}

impl BlockNetwork for SasRec {
    fn embed(&self, nn: &mut dyn Backend, inputs: Inputs<Batch>) -> Result<Tensor> {
        Part::whole(inputs).embed(nn, inputs.rows[ITEMS])
    }

    fn block_forward(
        &self,
        nn: &mut dyn Backend,
        (batch, table): (&Batch, usize),
        weights: Tensor,
        x: Tensor,
    ) -> Result<()> {
        Block::load(nn, self.shape, table, weights)?
            .forward(nn, batch.tile(&batch.starts), x)
            .map(drop)
    }

    fn loss(
        &self,
        nn: &mut dyn Backend,
        inputs: Inputs<Batch>,
        outputs: Tensor,
        gradients: &[Tensor],
    ) -> Result<Tensor> {
        let items = [inputs.rows[ITEMS], gradients[ITEMS]];
        Part::whole(inputs).loss(nn, &inputs.batch.contrast, items, outputs)
    }

    fn block_backward(
        &self,
        nn: &mut dyn Backend,
        (batch, table): (&Batch, usize),
        [weights, of_weights]: [Tensor; 2],
        [x, gradient]: [Tensor; 2],
    ) -> Result<()> {
        let (block, tile) =
            (Block::load(nn, self.shape, table, weights)?, batch.tile(&batch.starts));
        let kept = block.forward(nn, tile, x)?;
        block.backward(nn, tile, &kept, gradient)?;
        block.store(nn, of_weights)
    }

    fn embed_backward(
        &self,
        nn: &mut dyn Backend,
        inputs: Inputs<Batch>,
        gradient: Tensor,
        gradients: &[Tensor],
    ) -> Result<()> {
        Part::whole(inputs).embed_backward(nn, [inputs.rows[ITEMS], gradients[ITEMS]], gradient)
    }
}
