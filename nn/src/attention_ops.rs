//! What each operation of a transformer computes. A row of a tensor is a position, and the
//! sequences lie end to end.

use std::ops::Range;

use sparsemill_core::Result;

use crate::tensor::Tensor;

/// It is added to a row's mean square, so that a row of zeros can be normalized.
pub(crate) const NORM_EPSILON: f32 = 1e-6;

pub trait AttentionOps {
    /// Returns the rows divided by the root of their mean square, and a column of the factors.
    fn rms_norm(&mut self, input: Tensor) -> Result<[Tensor; 2]>;

    /// Adds the input's gradient to `of_input`.
    fn rms_norm_backward(
        &mut self,
        rows_and_factors: [Tensor; 2],
        gradient: Tensor,
        of_input: Tensor,
    ) -> Result<()>;

    /// Causal attention. Each row of `projections` is a query, a key and a value, and each of those is
    /// cut into the heads. `bias` has a row for each head. In one head of width `w`, position `i` gets
    ///
    /// ```text
    /// Σ over j ≤ i in its sequence of softmaxⱼ(queryᵢ · keyⱼ / √w + bias[i − j]) valueⱼ
    /// ```
    fn attend(&mut self, sequences: Sequences, projections_and_bias: [Tensor; 2])
    -> Result<Tensor>;

    /// Returns the projections' gradient, and adds to the bias's. It computes the scores again.
    fn attend_backward(
        &mut self,
        sequences: Sequences,
        projections_and_bias: [Tensor; 2],
        gradient: Tensor,
        of_bias: Tensor,
    ) -> Result<Tensor>;
}

/// Where each sequence starts, and then where the last one ends. The first is row 0 of the tensors,
/// whatever its number. None is longer than a row of the bias.
#[derive(Clone, Copy)]
pub struct Sequences<'a>(pub &'a [u32]);

impl Sequences<'_> {
    pub fn rows(self) -> impl Iterator<Item = Range<usize>> + Clone {
        let row = move |start: u32| (start - self.0[0]) as usize;
        self.0.windows(2).map(move |ends| row(ends[0])..row(ends[1]))
    }
}
