//! The items' side of a model with no tower. It has so little arithmetic for each float that
//! copying rows would cost more, so they are read where they are, and their gradients written there.

use std::ops::Range;

use fearless_simd::prelude::*;
use sparsemill_kernels::simd::{LANES, Vector, load};

use super::Embeddings;
use super::embedding::{Side, Sums};
use super::head::Head;
use crate::batch::Batch;

/// A tile's items. Their factors must be whole vectors, with at most a bias after them.
pub struct ItemsInPlace<'a> {
    pub batch: &'a Batch,
    pub groups: Range<usize>,
    pub table: Embeddings<'a>,
}

impl ItemsInPlace<'_> {
    /// Leaves each user's factors times the head's weights in the place of its gradient.
    #[inline(always)]
    pub fn forward<S: Simd>(&self, simd: S, head: &Head, users: &mut Side, logits: &mut [f32]) {
        let group_len = self.batch.group_len;
        for (index, group) in self.groups.clone().enumerate() {
            let weighted = users.gradients.product.row_mut(index);
            let factors = users.values.product.row(index).iter().zip(head.product_weights());
            for (weighted, (user, weights)) in weighted.iter_mut().zip(factors) {
                (load(simd, user) * load(simd, weights)).store_array(weighted);
            }
            let bias = head.bias() + users.values.bias.get(index).unwrap_or(&0.0);
            for member in 0..group_len {
                let row = self.table.rows.weights(self.table.slot(group * group_len + member));
                let ((item, item_bias), mut sum) = (row.as_chunks(), Vector::splat(simd, 0.0));
                for (weighted, item) in weighted.iter().zip(item) {
                    sum = load(simd, weighted).mul_add(load(simd, item), sum);
                }
                logits[index * group_len + member] =
                    sum.reduce_sum() + (bias + item_bias.first().unwrap_or(&0.0));
            }
        }
    }

    /// Adds to the items' `sums` and the head's gradients, and sets the users'. `scratch` has a row
    /// of factors. Returns the items' L2 term.
    #[inline(always)]
    pub fn backward<S: Simd>(
        &self,
        simd: S,
        (logit_gradients, l2): (&[f32], f32),
        (head, users): (&mut Head, &mut Side),
        scratch: &mut [[f32; LANES]],
        sums: &mut Sums,
    ) -> f64 {
        let (group_len, width) = (self.batch.group_len, self.table.rows.width());
        let (zero, mut penalty) = (Vector::splat(simd, 0.0), 0.0);
        for (index, group) in self.groups.clone().enumerate() {
            let logit_gradients =
                &logit_gradients[index * group_len..][..self.batch.samples_in(group)];
            scratch.fill([0.0; LANES]);
            for (entry, &logit_gradient) in (group * group_len..).zip(logit_gradients) {
                let (item, bias) = self.table.rows.weights(self.table.slot(entry)).as_chunks();
                if let Some(&place) = self.table.places.get(entry + self.groups.len() * group_len) {
                    self.table.rows.prefetch_for_later(self.table.slots[place as usize]);
                }
                let (row, is_new) = sums.row(self.table.places[entry], width);
                let ((gradient, bias_gradient), mut squares) = (row.as_chunks_mut(), zero);
                let of_user = users.gradients.product.row(index).iter().zip(&mut *scratch);
                for ((gradient, item), (weighted, items)) in
                    gradient.iter_mut().zip(item).zip(of_user)
                {
                    let (item, before) =
                        (load(simd, item), if is_new { zero } else { load(simd, gradient) });
                    load(simd, weighted)
                        .mul_add(logit_gradient, item.mul_add(l2, before))
                        .store_array(gradient);
                    item.mul_add(logit_gradient, load(simd, items)).store_array(items);
                    squares = item.mul_add(item, squares);
                }
                penalty += squares.reduce_sum();
                if let ([gradient], [bias]) = (bias_gradient, bias) {
                    *gradient = logit_gradient + l2 * bias + if is_new { 0.0 } else { *gradient };
                    penalty += bias * bias;
                }
            }
            head.back_to_user(simd, (scratch, logit_gradients.iter().sum()), users, index);
        }
        if l2 == 0.0 { 0.0 } else { f64::from(l2 * penalty) / 2.0 }
    }
}
