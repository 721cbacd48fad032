//! A model's forward and backward pass, for any backend.

use sparsemill_core::Result;
use sparsemill_worker::Batch;

use crate::backend::{Backend, Tensor};

pub struct Inputs<'a, B> {
    pub batch: &'a B,
    /// For each table, the weights of the rows that the batch touches. A dense table is whole.
    pub rows: &'a [Tensor],
    /// For each table, where among those rows each of the batch's keys is.
    pub places: &'a [&'a [u32]],
}

pub trait Network: Sync {
    type Batch: Batch;

    /// Adds the batch's summed loss to the backend's, and its summed gradients to `gradients`, which
    /// are shaped like the rows.
    fn backward(
        &self,
        backend: &mut dyn Backend,
        inputs: Inputs<Self::Batch>,
        gradients: &[Tensor],
    ) -> Result<()>;
}
