//! What each operation of a feed-forward model computes. A row of a tensor is a sample.

use std::ops::Range;

use sparsemill_core::Result;

use crate::tensor::Tensor;

pub trait LayerOps {
    /// How many samples it is best to take through a whole network at once.
    fn tile_rows(&self) -> usize {
        usize::MAX
    }

    /// Lets the memory of the tensors that were made after `last` be used again.
    fn free_after(&mut self, _last: Tensor) {}

    /// A matrix made of the values of `flat` from `offset` on, row after row.
    fn unflatten(&mut self, flat: Tensor, offset: usize, size: [usize; 2]) -> Result<Tensor>;

    /// The reverse: sets those values of `flat`.
    fn flatten(&mut self, tensor: Tensor, flat: Tensor, offset: usize) -> Result<()>;

    fn transpose(&mut self, tensor: Tensor) -> Result<Tensor>;

    /// What `unflatten` gives, and its transpose. They may be used only as the weights of `linear` and
    /// `multiply`, so a backend may share them among its threads.
    fn layer_weights(
        &mut self,
        flat: Tensor,
        offset: usize,
        size: [usize; 2],
    ) -> Result<[Tensor; 2]> {
        let weight = self.unflatten(flat, offset, size)?;
        Ok([weight, self.transpose(weight)?])
    }

    /// `input · weight + bias`, through a ReLU if it `rectifies`.
    fn linear(
        &mut self,
        input: Tensor,
        weight_and_bias: [Tensor; 2],
        rectifies: bool,
    ) -> Result<Tensor>;

    /// `left · right`, with zeros where the `activations` of a ReLU are not above zero.
    fn multiply(&mut self, factors: [Tensor; 2], activations: Option<Tensor>) -> Result<Tensor>;

    /// Adds `gradientᵀ · input` to the first of `sums`, and the sum of the gradient's rows to the second.
    fn accumulate(&mut self, gradient: Tensor, input: Tensor, sums: [Tensor; 2]) -> Result<()>;

    /// Sets `gradient` to zero where `activations` are not above zero.
    fn rectify_backward(&mut self, activations: Tensor, gradient: Tensor) -> Result<()>;

    /// Adds some `columns` of `from` to those of `to` from `first` on.
    fn add_columns(
        &mut self,
        from: Tensor,
        columns: Range<usize>,
        to: Tensor,
        first: usize,
    ) -> Result<()>;

    /// `to += first ⊙ second`.
    fn add_products(&mut self, factors: [Tensor; 2], to: Tensor) -> Result<()>;

    /// For each sample and field, the weighted sum of some `columns` of its bag's rows. The fields
    /// lie side by side.
    fn embed(&mut self, bags: Bags, rows: Tensor, columns: Range<usize>) -> Result<Tensor>;

    /// Adds to those columns of the rows' gradients.
    fn embed_backward(
        &mut self,
        bags: Bags,
        gradient: Tensor,
        of_rows: Tensor,
        columns: Range<usize>,
    ) -> Result<()>;

    /// Adds to each sample's logit the dot products of all pairs of its `width`-wide vectors.
    fn factorize(&mut self, vectors: Tensor, width: usize, logits: Tensor) -> Result<()>;

    /// Adds to the vectors' gradients.
    fn factorize_backward(
        &mut self,
        vectors: Tensor,
        width: usize,
        of_logits: Tensor,
        of_vectors: Tensor,
    ) -> Result<()>;

    /// The same dot products, one to a column: those of the vectors 1 and 0, 2 and 0, 2 and 1, and so on.
    fn pair_products(&mut self, vectors: Tensor, width: usize) -> Result<Tensor>;

    /// Returns the vectors' gradients.
    fn pair_products_backward(
        &mut self,
        vectors: Tensor,
        width: usize,
        gradient: Tensor,
    ) -> Result<Tensor>;

    /// Adds the binary cross-entropy of each logit to the loss, and returns the logits' gradients.
    fn logistic_loss(&mut self, logits: Tensor, labels: &[f32]) -> Result<Tensor>;

    /// The same for the cross-entropy of a softmax over each row, whose class is one of its columns.
    fn class_loss(&mut self, logits: Tensor, classes: &[u32]) -> Result<Tensor>;
}

/// For each sample, `fields` bags of rows.
#[derive(Clone, Copy)]
pub struct Bags<'a> {
    pub fields: usize,
    /// Where each bag's entries start, and then where the last one's end. No bag is empty.
    pub starts: &'a [u32],
    /// For each entry.
    pub rows: &'a [u32],
    pub weights: &'a [f32],
}

impl Bags<'_> {
    pub fn samples(&self) -> usize {
        (self.starts.len() - 1) / self.fields
    }

    /// If each of a sample's bags has one entry, as is usual: their rows and weights.
    #[inline(always)]
    pub(crate) fn lone_entries(&self, sample: usize) -> Option<impl Iterator<Item = (&u32, &f32)>> {
        let start = |sample: usize| self.starts[sample * self.fields] as usize;
        let entries = start(sample)..start(sample + 1);
        (entries.len() == self.fields)
            .then(|| self.rows[entries.clone()].iter().zip(&self.weights[entries]))
    }

    #[inline(always)]
    pub(crate) fn entries(&self, bag: usize) -> Range<usize> {
        self.starts[bag] as usize..self.starts[bag + 1] as usize
    }
}

/// Among the `width`-wide vectors of a row.
pub fn pair_count(columns: usize, width: usize) -> usize {
    let vectors = columns / width;
    vectors * vectors.saturating_sub(1) / 2
}
