//! The model's forward and backward pass.

use sparsemill_core::Result;
use sparsemill_kernels::Dropout;
use sparsemill_nn::{Backend, Contrast, Inputs, Network, Pooling, Run, Tensor};

pub const ITEMS: usize = 0;
pub const GATES: usize = 1;
/// Besides the mean of all items, a user is two sums in which older items count less: by this
/// factor for each item that came later.
pub const DECAYS: [f32; 2] = [0.8, 0.4];
pub const GATE_ROWS: usize = 1 + DECAYS.len();

#[derive(Clone, Default)]
pub struct Batch {
    /// The entries of the histories, and then the negatives.
    pub items: Vec<u32>,
    /// For each entry, its weight in the mean.
    pub weights: Vec<f32>,
    pub runs: Vec<Run>,
    /// For each run.
    pub users: Vec<u32>,
    /// For each target, its number among all positives, which fixes its dropout.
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

/// Predicts each positive from the user's other items, by the cosine between the two.
pub struct PooledNetwork {
    /// None for data that has no order.
    pub decays: &'static [f32],
}

impl Network for PooledNetwork {
    type Batch = Batch;

    fn backward(
        &self,
        nn: &mut dyn Backend,
        Inputs { batch, rows, places }: Inputs<Batch>,
        gradients: &[Tensor],
    ) -> Result<()> {
        let (entries, negatives) = places[ITEMS].split_at(batch.weights.len());
        let targets = &Vec::from_iter(
            batch.runs.iter().flat_map(|run| &entries[run.targets.clone()]).copied(),
        );
        let pooling = Pooling {
            runs: &batch.runs,
            rows: entries,
            weights: &batch.weights,
            decays: self.decays,
        };
        let dropout = |nn: &mut dyn Backend, tensor| {
            batch
                .dropout
                .iter()
                .try_for_each(|&dropout| nn.dropout(tensor, dropout, &batch.serials))
        };

        let users = nn.pool(pooling, rows[ITEMS], rows[GATES])?;
        dropout(nn, users)?;
        let vectors = [users, nn.gather(rows[ITEMS], targets)?, nn.gather(rows[ITEMS], negatives)?];
        let factors = vectors.map(|vector| nn.normalize(vector));
        let slopes @ [of_users, of_targets, of_negatives] =
            nn.contrast(&batch.contrast, vectors)?;

        for ((unit, factors), slope) in vectors.into_iter().zip(factors).zip(slopes) {
            nn.normalize_backward(unit, factors?, slope)?;
        }
        nn.scatter_add(of_targets, targets, gradients[ITEMS])?;
        nn.scatter_add(of_negatives, negatives, gradients[ITEMS])?;
        dropout(nn, of_users)?;
        nn.pool_backward(
            pooling,
            [rows[ITEMS], rows[GATES]],
            of_users,
            [gradients[ITEMS], gradients[GATES]],
        )
    }
}
