//! What each operation computes.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::settings::Loss;
use sparsemill_kernels::Dropout;

use crate::attention_ops::AttentionOps;
use crate::layer_ops::{Bags, LayerOps};
pub use crate::tensor::Tensor;

/// A squared norm counts as at least this, so that a row of zeros can be normalized.
pub(crate) const MIN_SQUARED_NORM: f32 = 1e-12;

/// A backend may only queue its work. `download` and `take_loss` wait for it.
pub trait Backend: LayerOps + AttentionOps {
    /// Frees the tensors of the step before.
    fn begin_step(&mut self);

    fn upload(&mut self, values: &[f32], columns: usize) -> Result<Tensor>;

    fn download(&mut self, tensor: Tensor) -> Result<Vec<f64>>;

    /// The sum of what the operations have added to the loss since it was last taken.
    fn take_loss(&mut self) -> Result<f64>;

    fn zeros(&mut self, rows: usize, columns: usize) -> Result<Tensor>;

    fn gather(&mut self, from: Tensor, rows: &[u32]) -> Result<Tensor>;

    /// The backward pass of `gather`: adds each row of `from` to the listed row of `to`.
    fn scatter_add(&mut self, from: Tensor, rows: &[u32], to: Tensor) -> Result<()>;

    fn fill_column(&mut self, tensor: Tensor, column: usize, value: f32) -> Result<()>;

    /// In place, with the mask of each row's serial. It is its own backward pass.
    fn dropout(&mut self, tensor: Tensor, dropout: Dropout, serials: &[u64]) -> Result<()>;

    /// Scales each row to length 1 in place, and returns a column of the factors.
    fn normalize(&mut self, tensor: Tensor) -> Result<Tensor>;

    /// Turns the `gradient` of the normalized rows into that of the rows before, in place.
    fn normalize_backward(&mut self, unit: Tensor, factors: Tensor, gradient: Tensor)
    -> Result<()>;

    /// Adds `l2` / 2 times the sum of the squares to the loss, and that term's part to `gradient`.
    fn penalize(&mut self, tensor: Tensor, l2: f32, gradient: Tensor) -> Result<()>;

    /// Adds to each sample's logit the last column of its keys' rows, and the dot products of all pairs of
    /// its fields, which have the other columns. `keys` has one bag for each sample, with all its fields'
    /// entries. Returns what the backward pass needs.
    fn factorization_machine(
        &mut self,
        [fields, keys]: [Bags; 2],
        rows: Tensor,
        logits: Tensor,
    ) -> Result<Tensor> {
        let factors = rows.columns - 1;
        let (vectors, wide) =
            (self.embed(fields, rows, 0..factors)?, self.embed(keys, rows, factors..factors + 1)?);
        self.add_columns(wide, 0..1, logits, 0)?;
        self.factorize(vectors, factors, logits).map(|()| vectors)
    }

    /// Takes the rows, what the forward pass returned, and the logits' gradients. Adds to the rows'.
    fn factorization_machine_backward(
        &mut self,
        [fields, keys]: [Bags; 2],
        [rows, vectors, of_logits]: [Tensor; 3],
        of_rows: Tensor,
    ) -> Result<()> {
        let (factors, of_vectors) = (rows.columns - 1, self.zeros(vectors.rows, vectors.columns)?);
        self.embed_backward(keys, of_logits, of_rows, factors..factors + 1)?;
        self.factorize_backward(vectors, factors, of_logits, of_vectors)?;
        self.embed_backward(fields, of_vectors, of_rows, 0..factors)
    }

    /// Returns a row for each target. `gates` has a row for the mean, and then one for each decay.
    fn pool(&mut self, pooling: Pooling, rows: Tensor, gates: Tensor) -> Result<Tensor>;

    /// Adds to the gradients of the rows and of the gates.
    fn pool_backward(
        &mut self,
        pooling: Pooling,
        rows_and_gates: [Tensor; 2],
        gradient: Tensor,
        their_gradients: [Tensor; 2],
    ) -> Result<()>;

    /// Adds to the loss, and returns the gradients of the queries, the targets and the negatives.
    fn contrast(
        &mut self,
        contrast: &Contrast,
        queries_targets_negatives: [Tensor; 3],
    ) -> Result<[Tensor; 3]>;
}

/// Sums up histories, each without the item that is to be predicted. For the target at entry `t`:
///
/// ```text
/// gates[0] ⊙ (the weighted mean of the run's entries from targets.start on, but for t)
///   + Σ over k of gates[1 + k] ⊙ (1 − decays[k]) Σ over entries s < t of decays[k]^(t − 1 − s) row(s)
/// ```
#[derive(Clone, Copy)]
pub struct Pooling<'a> {
    pub runs: &'a [Run],
    /// For each entry, its row and its weight in the mean, which is above 0.
    pub rows: &'a [u32],
    pub weights: &'a [f32],
    pub decays: &'a [f32],
}

/// The entries of one history. From `start` to the last target they are in order of time. Those
/// before the targets count only as recent items, and those after them only in the mean, which has
/// two entries or more.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub start: usize,
    pub targets: Range<usize>,
    pub end: usize,
}

impl Pooling<'_> {
    pub fn targets(&self) -> usize {
        self.runs.iter().map(|run| run.targets.len()).sum()
    }

    /// What the sum of the others is multiplied by, for each target of `run`.
    pub(crate) fn mean_factors(&self, run: &Run) -> impl Fn(usize) -> f32 {
        let total: f64 =
            self.weights[run.targets.start..run.end].iter().copied().map(f64::from).sum();
        move |target| (1.0 / (total - f64::from(self.weights[target]))) as f32
    }
}

/// A loss on how each query scores its target against negatives that the whole batch shares. A
/// logit is `scale` times the product of two rows. With `p` the target's, and `n` a negative's:
///
/// | Loss | For one query |
/// |---|---|
/// | Softmax | log(eᵖ + Σ eⁿ) − p, with the offsets added, over the negatives that it does not list |
/// | Bpr | The sum of softplus(n − p) over the negatives that it lists |
/// | Bce | softplus(−p), and the sum of softplus(n) over the negatives that it lists |
#[derive(Clone, Debug, PartialEq)]
pub struct Contrast {
    pub loss: Loss,
    pub scale: f32,
    /// For each query, what its loss is multiplied by.
    pub weights: Vec<f32>,
    /// Of each target's logit, and of each negative's.
    pub offsets: [Vec<f32>; 2],
    /// For each query, a part of `listed`. Queries may share a part.
    pub lists: Vec<Range<u32>>,
    /// Negatives by their index. A list may repeat one.
    pub listed: Vec<u32>,
}

impl Default for Contrast {
    fn default() -> Self {
        let (weights, offsets, lists, listed) = Default::default();
        Self { loss: Loss::Softmax, scale: 1.0, weights, offsets, lists, listed }
    }
}

impl Contrast {
    /// The same for only some of the queries.
    pub fn part(&self, queries: Range<usize>) -> Self {
        let lists = &self.lists[queries.clone()];
        let first = lists.iter().map(|list| list.start).min().unwrap_or(0);
        let end = lists.iter().map(|list| list.end).max().unwrap_or(0);
        Self {
            weights: self.weights[queries.clone()].into(),
            offsets: [self.offsets[0][queries].into(), self.offsets[1].clone()],
            lists: lists.iter().map(|list| list.start - first..list.end - first).collect(),
            listed: self.listed[first as usize..end as usize].into(),
            ..*self
        }
    }

    pub(crate) fn list_of(&self, query: usize) -> impl Iterator<Item = usize> + Clone {
        let Range { start, end } = self.lists[query];
        self.listed[start as usize..end as usize].iter().map(|&negative| negative as usize)
    }
}
