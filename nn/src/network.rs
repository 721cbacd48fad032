//! A model's forward and backward pass, for any backend.

use sparsemill_core::Result;
use sparsemill_worker::Batch;

use crate::backend::{Backend, Tensor};
use crate::layers::LayerShape;

pub struct Inputs<'a, B> {
    pub batch: &'a B,
    /// For each table, the weights of the rows that the batch touches. A dense table is whole.
    pub rows: &'a [Tensor],
    /// For each table, where among those rows each of the batch's keys is.
    pub places: &'a [&'a [u32]],
}

impl<B> Clone for Inputs<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Copy for Inputs<'_, B> {}

pub trait Network: Sync {
    type Batch: Batch;

    /// Each layer with its table, in the order of the tables, so that the CPU's threads can share one copy.
    /// Such a table may be read only through `Layer::load` and `unflatten`.
    fn dense_layers(&self) -> Vec<(usize, LayerShape)> {
        Vec::new()
    }

    /// Adds the batch's summed loss to the backend's, and its summed gradients to `gradients`, which
    /// are shaped like the rows.
    fn backward(
        &self,
        backend: &mut dyn Backend,
        inputs: Inputs<Self::Batch>,
        gradients: &[Tensor],
    ) -> Result<()>;
}

/// A network whose activations pass through blocks, each with a dense table of its own. With these
/// parts of [`Network::backward`], a step needs only one block's weights at a time. Those tables
/// have no rows in the inputs.
pub trait BlockNetwork: Network {
    /// The first block's input.
    fn embed(&self, backend: &mut dyn Backend, inputs: Inputs<Self::Batch>) -> Result<Tensor>;

    /// Turns a block's input into its output, in place.
    fn block_forward(
        &self,
        backend: &mut dyn Backend,
        batch_and_table: (&Self::Batch, usize),
        weights: Tensor,
        activations: Tensor,
    ) -> Result<()>;

    /// Uses up the last block's output, and returns its gradient.
    fn loss(
        &self,
        backend: &mut dyn Backend,
        inputs: Inputs<Self::Batch>,
        activations: Tensor,
        gradients: &[Tensor],
    ) -> Result<Tensor>;

    /// Computes the block again from its input, which it uses up. It turns the output's gradient into
    /// the input's in place, and sets the weights' gradient.
    fn block_backward(
        &self,
        backend: &mut dyn Backend,
        batch_and_table: (&Self::Batch, usize),
        weights_and_gradient: [Tensor; 2],
        input_and_gradient: [Tensor; 2],
    ) -> Result<()>;

    fn embed_backward(
        &self,
        backend: &mut dyn Backend,
        inputs: Inputs<Self::Batch>,
        gradient: Tensor,
        gradients: &[Tensor],
    ) -> Result<()>;
}
