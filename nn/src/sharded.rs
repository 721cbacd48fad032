//! One slice's step when the blocks' weights come one block at a time.
//!
//! Only each block's input is kept, and the backward pass computes the block again. So all the
//! blocks use the same memory, and a rank's activations do not grow with the depth.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_worker::Slice;

use crate::backend::{Backend, Tensor};
use crate::network::{BlockNetwork, Inputs};

pub(crate) struct BlockStep<'a, N: BlockNetwork> {
    network: &'a N,
    slice: &'a Slice<N::Batch>,
    places: Vec<&'a [u32]>,
    /// For each table.
    rows: Vec<Tensor>,
    pub gradients: Vec<Tensor>,
    blocks: Range<usize>,
    /// Each block's input, and then the last one's output.
    activations: Vec<Tensor>,
    /// Of the latest activations that the backward pass has reached. Whatever is made after it lasts
    /// only for one call of those below.
    pub gradient: Tensor,
}

fn add(nn: &mut dyn Backend, from: Tensor, to: Tensor) -> Result<()> {
    nn.add_columns(from, 0..from.columns, to, 0)
}

impl<'a, N: BlockNetwork> BlockStep<'a, N> {
    /// The slice is not empty.
    pub fn begin(
        nn: &mut dyn Backend,
        (network, blocks): (&'a N, Range<usize>),
        slice: &'a Slice<N::Batch>,
        rows: Vec<Tensor>,
    ) -> Result<Self> {
        let gradients =
            rows.iter().map(|it| nn.zeros(it.rows, it.columns)).collect::<Result<_>>()?;
        let places = Vec::from_iter(slice.keys.iter().map(|keys| &keys.places[..]));
        let first =
            network.embed(nn, Inputs { batch: &slice.batch, rows: &rows, places: &places })?;
        let outputs = blocks.clone().map(|_| nn.zeros(first.rows, first.columns));
        let activations = [Ok(first)].into_iter().chain(outputs).collect::<Result<_>>()?;
        let gradient = nn.zeros(first.rows, first.columns)?;
        Ok(Self { network, slice, places, rows, gradients, blocks, activations, gradient })
    }

    fn inputs(&self) -> Inputs<'_, N::Batch> {
        Inputs { batch: &self.slice.batch, rows: &self.rows, places: &self.places }
    }

    pub fn forward(&self, nn: &mut dyn Backend, table: usize, weights: Tensor) -> Result<()> {
        let [input, output] =
            [0, 1].map(|later| self.activations[table - self.blocks.start + later]);
        add(nn, input, output)?;
        self.network.block_forward(nn, (&self.slice.batch, table), weights, output)
    }

    pub fn loss(&self, nn: &mut dyn Backend) -> Result<()> {
        let output = self.activations[self.blocks.len()];
        let gradient = self.network.loss(nn, self.inputs(), output, &self.gradients)?;
        add(nn, gradient, self.gradient)
    }

    /// Returns the weights' gradient.
    pub fn backward(&self, nn: &mut dyn Backend, table: usize, weights: Tensor) -> Result<Tensor> {
        let of_weights = nn.zeros(weights.rows, weights.columns)?;
        let ends = [self.activations[table - self.blocks.start], self.gradient];
        self.network.block_backward(nn, (&self.slice.batch, table), [weights, of_weights], ends)?;
        Ok(of_weights)
    }

    pub fn finish(&self, nn: &mut dyn Backend) -> Result<()> {
        self.network.embed_backward(nn, self.inputs(), self.gradient, &self.gradients)
    }
}
