//! The last layer: from the rows' product and the tower's output to the logit.

use fearless_simd::prelude::*;
use sparsemill_kernels::matmul::Matrix;
use sparsemill_kernels::simd::{LANES, Vector, load};

use super::embedding::Side;
use super::tower::Tower;
use super::{Tile, unrolled_for};
use crate::shape::{Linear, Shape};

const WEIGHTS: usize = 0;
const GRADIENTS: usize = 1;

pub struct Head {
    layout: Linear,
    factors: usize,
    /// Each has a row of weights and a row of their gradients.
    over_product: Matrix,
    over_tower: Matrix,
    bias: f32,
    bias_gradient: f32,
}

impl Head {
    pub fn new(shape: &Shape) -> Self {
        let mut over_product = Matrix::zeros(2, shape.factors);
        // What `mf` keeps, having no weights here.
        over_product.row_mut(WEIGHTS).as_flattened_mut().fill(1.0);
        Self {
            layout: shape.head.clone(),
            factors: shape.factors,
            over_product,
            over_tower: Matrix::zeros(2, shape.head.inputs - shape.factors),
            bias: 0.0,
            bias_gradient: 0.0,
        }
    }

    pub fn load(&mut self, dense: &[f32]) {
        if let Some((product, tower)) =
            dense[self.layout.weights.clone()].split_at_checked(self.factors)
        {
            self.over_product.set_row(WEIGHTS, product);
            self.over_tower.set_row(WEIGHTS, tower);
        }
        self.bias = dense[self.layout.bias.clone()].first().copied().unwrap_or(0.0);
    }

    /// Where the head is a later stage's.
    pub fn load_product_weights(&mut self, weights: &[f32]) {
        self.over_product.set_row(WEIGHTS, weights);
    }

    #[inline(always)]
    pub fn product_weights(&self) -> &[[f32; LANES]] {
        self.over_product.row(WEIGHTS)
    }

    #[inline(always)]
    pub fn bias(&self) -> f32 {
        self.bias
    }

    pub fn take_gradients(&mut self, dense: &mut [f32]) {
        let weights = &mut dense[self.layout.weights.clone()];
        let (product, tower) = weights.split_at_mut(self.factors.min(weights.len()));
        self.over_product.take_row(GRADIENTS, product);
        self.over_tower.take_row(GRADIENTS, tower);
        dense[self.layout.bias.clone()].fill(std::mem::take(&mut self.bias_gradient));
    }

    #[inline(always)]
    pub fn forward<S: Simd>(
        &self,
        simd: S,
        tile: Tile,
        sides: &[Side; 2],
        tower: Option<&Tower>,
        logits: &mut [f32],
    ) {
        let actual = [&self.over_product, &self.over_tower].map(|of| of.row(WEIGHTS).len());
        unrolled_for!([1, 1], vectors = actual => self.forward_as(simd, (tile, vectors), sides, tower, logits));
    }

    #[inline(always)]
    fn forward_as<S: Simd>(
        &self,
        simd: S,
        (tile, [of_product, of_tower]): (Tile, [usize; 2]),
        [users, items]: &[Side; 2],
        tower: Option<&Tower>,
        logits: &mut [f32],
    ) {
        let (users, items) = (&users.values, &items.values);
        let over_product = &self.over_product.row(WEIGHTS)[..of_product];
        let over_tower = &self.over_tower.row(WEIGHTS)[..of_tower];
        let output = tower.map(Tower::output);
        for group in 0..tile.groups {
            let user = &users.product.row(group)[..of_product];
            let bias = self.bias + users.bias.get(group).unwrap_or(&0.0);
            for sample in tile.samples_of(group) {
                let mut sum = Vector::splat(simd, 0.0);
                for ((weights, user), item) in
                    over_product.iter().zip(user).zip(&items.product.row(sample)[..of_product])
                {
                    sum = (load(simd, user) * load(simd, item)).mul_add(load(simd, weights), sum);
                }
                if let Some(output) = output {
                    for (weights, output) in over_tower.iter().zip(&output.row(sample)[..of_tower])
                    {
                        sum = load(simd, output).mul_add(load(simd, weights), sum);
                    }
                }
                logits[sample] = sum.reduce_sum() + (bias + items.bias.get(sample).unwrap_or(&0.0));
            }
        }
    }

    #[inline(always)]
    pub fn backward<S: Simd>(
        &mut self,
        simd: S,
        tile: Tile,
        logit_gradients: &[f32],
        sides: &mut [Side; 2],
        tower: Option<&mut Tower>,
    ) {
        let logit_gradients = &logit_gradients[..tile.samples()];
        self.back_to_product(simd, tile, logit_gradients, sides);
        if let Some(tower) = tower {
            self.back_to_tower(simd, logit_gradients, tower);
        }
        let [users, items] = sides;
        for (group, logit_gradients) in logit_gradients.chunks_exact(tile.group_len).enumerate() {
            let sum: f32 = logit_gradients.iter().sum();
            self.bias_gradient += sum;
            if let Some(bias) = users.gradients.bias.get_mut(group) {
                *bias = sum;
                items.gradients.bias[tile.samples_of(group)].copy_from_slice(logit_gradients);
            }
        }
    }

    #[inline(always)]
    pub fn back_to_product<S: Simd>(
        &mut self,
        simd: S,
        tile: Tile,
        logit_gradients: &[f32],
        [users, items]: &mut [Side; 2],
    ) {
        for chunk in 0..self.over_product.row(WEIGHTS).len() {
            let weights = load(simd, &self.over_product.row(WEIGHTS)[chunk]);
            let mut gradient = load(simd, &self.over_product.row(GRADIENTS)[chunk]);
            for group in 0..tile.groups {
                let user = load(simd, &users.values.product.row(group)[chunk]);
                let mut weighted_items = Vector::splat(simd, 0.0);
                for sample in tile.samples_of(group) {
                    let item = load(simd, &items.values.product.row(sample)[chunk]);
                    weighted_items = item.mul_add(logit_gradients[sample], weighted_items);
                    (user * weights * logit_gradients[sample])
                        .store_array(&mut items.gradients.product.row_mut(sample)[chunk]);
                }
                (weighted_items * weights)
                    .store_array(&mut users.gradients.product.row_mut(group)[chunk]);
                gradient = weighted_items.mul_add(user, gradient);
            }
            gradient.store_array(&mut self.over_product.row_mut(GRADIENTS)[chunk]);
        }
    }

    /// With no tower: from a group's sum of items times their logit gradients, and of the logit gradients alone.
    #[inline(always)]
    pub fn back_to_user<S: Simd>(
        &mut self,
        simd: S,
        (items, logit_gradient): (&[[f32; LANES]], f32),
        users: &mut Side,
        group: usize,
    ) {
        for (chunk, items) in items.iter().enumerate() {
            let (items, user) =
                (load(simd, items), load(simd, &users.values.product.row(group)[chunk]));
            (items * load(simd, &self.product_weights()[chunk]))
                .store_array(&mut users.gradients.product.row_mut(group)[chunk]);
            let gradient = &mut self.over_product.row_mut(GRADIENTS)[chunk];
            items.mul_add(user, load(simd, gradient)).store_array(gradient);
        }
        self.bias_gradient += logit_gradient;
        if let Some(bias) = users.gradients.bias.get_mut(group) {
            *bias = logit_gradient;
        }
    }

    #[inline(always)]
    fn back_to_tower<S: Simd>(&mut self, simd: S, logit_gradients: &[f32], tower: &mut Tower) {
        let (floor, zero) = (tower.floor(), Vector::splat(simd, 0.0));
        let (output, output_gradients) = tower.output_and_gradients();
        for chunk in 0..self.over_tower.row(WEIGHTS).len() {
            let weights = load(simd, &self.over_tower.row(WEIGHTS)[chunk]);
            let mut gradient = load(simd, &self.over_tower.row(GRADIENTS)[chunk]);
            for (sample, &logit_gradient) in logit_gradients.iter().enumerate() {
                let output = load(simd, &output.row(sample)[chunk]);
                gradient = output.mul_add(logit_gradient, gradient);
                let output_gradient = output.simd_gt(floor).select(weights * logit_gradient, zero);
                output_gradient.store_array(&mut output_gradients.row_mut(sample)[chunk]);
            }
            gradient.store_array(&mut self.over_tower.row_mut(GRADIENTS)[chunk]);
        }
    }
}
