//! A run of the tower's layers on its own, for a stage of a pipeline.
//!
//! Nothing is kept from the forward pass. The backward pass computes it again, a tile at a time and
//! in cache, so any number of micro-batches can be under way.

use std::ops::Range;

use fearless_simd::prelude::*;
use sparsemill_kernels::matmul::Matrix;
use sparsemill_kernels::simd::{LANES, copy_into, with_simd};
use sparsemill_kernels::{Rows, SimdLevel};

use super::{Embeddings, Network, Tile, embedding, loss};
use crate::batch::Batch;
use crate::regularizers::Regularizers;
use crate::shape::{ITEMS, Shape, USERS};

/// A micro-batch on its way to the loss.
#[derive(Clone, Default)]
pub struct Inputs {
    /// Its users and items are places in `rows`.
    pub batch: Batch,
    /// For the first layer: the distinct rows of each table.
    pub rows: [Vec<f32>; 2],
    /// For a later one: each sample's input, after dropout, and the product of its two rows.
    pub activations: Vec<f32>,
    pub products: Vec<f32>,
}

/// What comes back for some [`Inputs`].
#[derive(Clone, Default)]
pub struct Returns {
    pub loss: f64,
    /// The gradients of the `rows`.
    pub rows: [Vec<f32>; 2],
    /// The gradients of the `activations`. Where one of those is 0, this may be anything finite.
    pub input_gradients: Vec<f32>,
    /// Each logit's gradient, and the head's weights over the product. Together they give the
    /// gradients of the `products`, in a fraction of the bytes.
    pub logit_gradients: Vec<f32>,
    pub product_weights: Vec<f32>,
}

/// One thread's kernels for those layers.
pub struct Section {
    network: Network,
    shape: Shape,
    layers: Range<usize>,
    /// 0, 1, 2 and so on, since the inputs' rows have no slots.
    in_order: Vec<u32>,
}

/// How far a tile goes.
enum Pass<'a> {
    Forward(&'a mut Vec<f32>),
    /// With what the later stages have returned, if there are any.
    Backward(Option<&'a Returns>, &'a mut Returns),
}

impl Section {
    pub fn new(level: SimdLevel, shape: &Shape, group_len: usize, layers: Range<usize>) -> Self {
        let mut network = Network::new(level, shape, group_len);
        network.tower.iter_mut().for_each(|tower| tower.keep_only(layers.clone()));
        // A product that has been worked out passes for an item's row, times a user's of ones.
        let ones = vec![1.0; shape.factors];
        (0..network.tile_groups)
            .for_each(|group| network.sides[USERS].values.product.set_row(group, &ones));
        Self { network, shape: shape.clone(), layers, in_order: Vec::new() }
    }

    /// Of the whole dense vector, it uses only its own part.
    pub fn load(&mut self, dense: &[f32]) {
        self.network.load(dense);
    }

    /// Moves the summed gradients into its own part of the dense vector.
    pub fn take_gradients(&mut self, dense: &mut [f32]) {
        self.network.tower.iter_mut().for_each(|tower| tower.take_gradients(dense));
        if self.layers.end == self.shape.layers.len() {
            self.network.head.take_gradients(dense);
        }
    }

    /// The next stage's activations for these groups.
    pub fn forward(
        &mut self,
        inputs: &Inputs,
        groups: Range<usize>,
        regularizers: Regularizers,
    ) -> Vec<f32> {
        let width = self.shape.layers[self.layers.end - 1].outputs;
        let mut activations = Vec::with_capacity(groups.len() * inputs.batch.group_len * width);
        self.run(inputs, groups, regularizers, Pass::Forward(&mut activations));
        activations
    }

    /// Adds to the dense gradients. What it returns has only its own share of the loss, no product
    /// weights, and logit gradients only if it has the head and not the first layer.
    pub fn backward(
        &mut self,
        inputs: &Inputs,
        groups: Range<usize>,
        regularizers: Regularizers,
        later: Option<&Returns>,
    ) -> Returns {
        let mut returns = Returns {
            rows: inputs.rows.each_ref().map(|rows| vec![0.0; rows.len()]),
            ..Returns::default()
        };
        later
            .iter()
            .for_each(|later| self.network.head.load_product_weights(&later.product_weights));
        self.run(inputs, groups, regularizers, Pass::Backward(later, &mut returns));
        returns
    }

    fn run(
        &mut self,
        inputs: &Inputs,
        groups: Range<usize>,
        regularizers: Regularizers,
        mut pass: Pass,
    ) {
        let most_rows =
            inputs.rows[USERS].len().max(inputs.rows[ITEMS].len()) / self.shape.row_width();
        let mut in_order = std::mem::take(&mut self.in_order);
        in_order.extend(in_order.len() as u32..most_rows as u32);
        let (width, places) = (self.shape.row_width(), [&inputs.batch.users, &inputs.batch.items]);
        let tables = [USERS, ITEMS].map(|table| Embeddings {
            rows: Rows::new(&inputs.rows[table], width, width),
            slots: &in_order,
            places: places[table],
        });
        for first in groups.clone().step_by(self.network.tile_groups) {
            let groups = first..groups.end.min(first + self.network.tile_groups);
            with_simd!(self.network.level, simd => self.run_tile(simd, (inputs, tables), groups, regularizers, &mut pass));
        }
        self.in_order = in_order;
    }

    #[inline(always)]
    fn run_tile<S: Simd>(
        &mut self,
        simd: S,
        (Inputs { batch, activations, products, .. }, tables): (&Inputs, [Embeddings; 2]),
        groups: Range<usize>,
        Regularizers { dropout, embedding_l2 }: Regularizers,
        pass: &mut Pass,
    ) {
        self.network.set_signs(batch, groups.clone());
        let Network { tower: Some(tower), sides, head, signs, logits, queue, .. } =
            &mut self.network
        else {
            return;
        };
        let dropout = dropout.map(|dropout| (dropout, &batch.serials[groups.clone()]));
        let tile = Tile { groups: groups.len(), group_len: batch.group_len, dropout };
        let samples = groups.start * tile.group_len..groups.end * tile.group_len;
        let of_tile = |width: usize| samples.start * width..samples.end * width;
        let (layers, factors) = (&self.shape.layers[self.layers.clone()], self.shape.factors);
        let (inputs, outputs) = (layers[0].inputs, layers[layers.len() - 1].outputs);
        let (has_rows, entries) = (self.layers.start == 0, [groups.clone(), samples.clone()]);
        if has_rows {
            for ((side, table), entries) in sides.iter_mut().zip(&tables).zip(entries.clone()) {
                side.gather(simd, entries.map(|entry| table.rows.weights(table.slot(entry))));
            }
        } else {
            set_rows(simd, tower.input_and_gradients().0, &activations[of_tile(inputs)], inputs);
            set_rows(simd, &mut sides[ITEMS].values.product, &products[of_tile(factors)], factors);
        }
        tower.forward(simd, tile, sides, queue);
        let (later, returns) = match pass {
            Pass::Forward(next) => {
                return append_rows(tower.output(), samples.len(), outputs, next);
            }
            Pass::Backward(later, returns) => (*later, returns),
        };
        if let Some(Returns { input_gradients, logit_gradients, .. }) = later {
            tower.take_input_gradients(simd, tile, &input_gradients[of_tile(outputs)]);
            if has_rows {
                head.back_to_product(simd, tile, &logit_gradients[samples.clone()], sides);
            }
        } else {
            head.forward(simd, tile, sides, Some(tower), logits);
            let padded = samples.len().next_multiple_of(LANES);
            returns.loss += loss::cross_entropy(simd, &signs[..padded], &mut logits[..padded]);
            head.backward(simd, tile, logits, sides, Some(tower));
            returns.logit_gradients.extend(&logits[..if has_rows { 0 } else { samples.len() }]);
        }
        tower.backward(simd, tile, sides, queue);
        if !has_rows {
            return append_rows(
                tower.input_and_gradients().1,
                samples.len(),
                inputs,
                &mut returns.input_gradients,
            );
        }
        let mut gradients = returns.rows.each_mut().map(|rows| embedding::Sums::continued(rows));
        for table in [USERS, ITEMS] {
            sides[table].scatter(
                simd,
                &tables[table].places[entries[table].clone()],
                &mut gradients[table],
            );
            let (tile, rows) = ((batch, groups.clone()), (table, tables[table]));
            returns.loss +=
                embedding::penalize(simd, tile, rows, embedding_l2, &mut gradients[table]);
        }
    }
}

#[inline(always)]
fn set_rows<S: Simd>(simd: S, matrix: &mut Matrix, floats: &[f32], width: usize) {
    for (index, row) in floats.chunks_exact(width.max(1)).enumerate() {
        copy_into(simd, matrix.row_mut(index), row);
    }
}

fn append_rows(matrix: &Matrix, rows: usize, width: usize, floats: &mut Vec<f32>) {
    (0..rows).for_each(|row| floats.extend_from_slice(&matrix.row(row).as_flattened()[..width]));
}
