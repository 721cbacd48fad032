//! Takes histories through the blocks, one block at a time, and gives each one's vector.

use sparsemill_core::Result;
use sparsemill_kernels::SimdLevel;
use sparsemill_nn::{AttentionOps, Backend, Cpu, LayerOps, Masks, Sequences, Tensor};
use sparsemill_ranking::{ItemVectors, set_length};

use crate::block::{Block, BlockShape, Tile, runs_of};
use crate::settings::Keys;

/// One thread's buffers.
pub struct Encoder {
    backend: Cpu,
    shape: BlockShape,
    longest: usize,
    temperature: f32,
    /// Of the histories that are not empty.
    starts: Vec<u32>,
    has_items: Vec<bool>,
    /// The activations of each run of those.
    tiles: Vec<Tensor>,
}

impl Encoder {
    pub fn new(keys: &Keys, level: SimdLevel) -> Self {
        let (starts, has_items, tiles) = Default::default();
        let (longest, temperature) = (keys.max_length as usize, keys.temperature as f32);
        Self {
            backend: Cpu::new(level),
            shape: BlockShape::of(keys),
            longest,
            temperature,
            starts,
            has_items,
            tiles,
        }
    }

    /// Takes the latest items of each history.
    pub fn begin<'a>(
        &mut self,
        histories: impl Iterator<Item = &'a [u32]>,
        items: &ItemVectors,
    ) -> Result<()> {
        let Self { backend, starts, has_items, tiles, .. } = self;
        let mut all = Vec::new();
        (*starts, *has_items, *tiles) = (vec![0], Vec::new(), Vec::new());
        for history in histories {
            all.extend_from_slice(&history[history.len().saturating_sub(self.longest)..]);
            starts.extend((!history.is_empty()).then_some(all.len() as u32));
            has_items.push(!history.is_empty());
        }
        backend.begin_step();
        for run in runs_of(starts, backend.tile_rows()) {
            let own = &all[run[0] as usize..run[run.len() - 1] as usize];
            let x = backend.zeros(own.len(), items.width())?;
            let rows = backend.upload(
                &Vec::from_iter(own.iter().map(|&item| items.row(item))).concat(),
                x.columns,
            )?;
            let [normalized, _] = backend.rms_norm(rows)?;
            backend.add_columns(normalized, 0..x.columns, x, 0)?;
            backend.free_after(x);
            tiles.push(x);
        }
        Ok(())
    }

    pub fn apply_block(&mut self, table: usize, weights: &[f32]) -> Result<()> {
        let Self { backend, shape, starts, tiles, .. } = self;
        let Some(&last) = tiles.last() else { return Ok(()) };
        let weights = backend.upload(weights, shape.dense_size()[1])?;
        let block = Block::load(backend, *shape, table, weights)?;
        for (run, &x) in runs_of(starts, backend.tile_rows()).zip(&*tiles) {
            block.forward(
                backend,
                Tile { sequences: Sequences(run), masks: Masks(None, &[]) },
                x,
            )?;
            backend.free_after(block.last_tensor());
        }
        backend.free_after(last);
        Ok(())
    }

    /// Sets each history's vector, whose product with an item's unit row is their logit. That of an
    /// empty history stays as it is.
    pub fn finish(&mut self, vectors: &mut [f32]) -> Result<()> {
        let Self { backend, starts, has_items, tiles, .. } = self;
        let Some(&Tensor { columns, .. }) = tiles.first() else { return Ok(()) };
        let mut vectors = vectors.chunks_mut(columns).zip(&*has_items).filter(|(_, has)| **has);
        for (run, &x) in runs_of(starts, backend.tile_rows()).zip(&*tiles) {
            let latest =
                backend.gather(x, &Vec::from_iter(run[1..].iter().map(|end| end - run[0] - 1)))?;
            for (row, (vector, _)) in backend.download(latest)?.chunks(columns).zip(&mut vectors) {
                vector.iter_mut().zip(row).for_each(|(to, &from)| *to = from as f32);
                set_length(vector, self.temperature.recip());
            }
        }
        Ok(())
    }
}
