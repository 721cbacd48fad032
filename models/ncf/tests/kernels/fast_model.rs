//! The SIMD kernels behind the reference's interface.

use ndarray::Array2;
use sparsemill_core::settings::Optimizer;
use sparsemill_kernels::{Distinct, Gradients, Rows, RowsMut, Rule, SimdLevel, Updater};
use sparsemill_ncf::batch::Batch;
use sparsemill_ncf::cpu::{Embeddings, Network};
use sparsemill_ncf::reference::Tensors;
use sparsemill_ncf::regularizers::Regularizers;
use sparsemill_ncf::shape::{DENSE, Shape};

use crate::subject::Subject;

/// Room for the weights and any optimizer's state.
const RUNS: usize = 3;

pub struct FastModel {
    network: Network,
    updater: Updater,
    sizes: [(usize, usize); 3],
    slabs: [Vec<f32>; 3],
}

impl FastModel {
    pub fn new(level: SimdLevel, shape: &Shape, group_len: usize, weights: &Tensors) -> Self {
        let slab = |tensor: &Array2<f64>| {
            let padded = |row: Vec<f32>| [row, vec![0.0; (RUNS - 1) * tensor.ncols()]].concat();
            tensor
                .rows()
                .into_iter()
                .flat_map(|row| padded(row.mapv(|w| w as f32).to_vec()))
                .collect()
        };
        Self {
            network: Network::new(level, shape, group_len),
            updater: Updater::new(level),
            sizes: weights.each_ref().map(Array2::dim),
            slabs: weights.each_ref().map(slab),
        }
    }

    fn compute(
        &mut self,
        batch: &Batch,
        regularizers: Regularizers,
    ) -> (f64, [Vec<u32>; 3], [Vec<f32>; 3]) {
        let [(users, user_places), (items, item_places)] =
            [&batch.users, &batch.items].map(|ids| {
                let (mut distinct, mut places) = (Distinct::default(), Vec::new());
                distinct.index(ids, &mut places);
                (distinct.values().to_vec(), places)
            });
        let (slots, places) = ([users, items, vec![0]], [user_places, item_places]);
        let tables = [0, 1].map(|table| Embeddings {
            rows: Rows::new(&self.slabs[table], self.sizes[table].1, RUNS * self.sizes[table].1),
            slots: &slots[table],
            places: &places[table],
        });
        // NaN shows up any gradient that is added to instead of being written.
        let mut values =
            [0, 1, 2].map(|table| vec![f32::NAN; slots[table].len() * self.sizes[table].1]);
        self.network.load(&self.slabs[DENSE]);
        let loss = self.network.train(
            batch,
            tables,
            regularizers,
            values.each_mut().map(Vec::as_mut_slice),
        );
        (loss, slots, values)
    }
}

impl Subject for FastModel {
    fn weights(&self) -> Tensors {
        [0, 1, 2].map(|table| {
            let stride = RUNS * self.sizes[table].1;
            Array2::from_shape_fn(self.sizes[table], |(r, c)| {
                self.slabs[table][r * stride + c].into()
            })
        })
    }

    fn score(&mut self, user: u32, items: &[u32]) -> Vec<f64> {
        let [users, rows] =
            [0, 1].map(|t| Rows::new(&self.slabs[t], self.sizes[t].1, RUNS * self.sizes[t].1));
        let mut logits = vec![0.0; items.len()];
        self.network.load(&self.slabs[DENSE]);
        self.network.score(users.weights(user), rows, items, &mut logits);
        logits.into_iter().map(f64::from).collect()
    }

    fn gradients(&mut self, batch: &Batch, regularizers: Regularizers) -> (f64, Tensors) {
        let (loss, slots, values) = self.compute(batch, regularizers);
        let mut tensors = self.sizes.map(Array2::zeros);
        for ((tensor, slots), values) in tensors.iter_mut().zip(slots).zip(values) {
            let width = tensor.ncols();
            for (at, value) in values.into_iter().enumerate() {
                tensor[(slots[at / width] as usize, at % width)] = value.into();
            }
        }
        (loss, tensors)
    }

    fn train(
        &mut self,
        batch: &Batch,
        regularizers: Regularizers,
        (optimizer, weight_decay): (Optimizer, f64),
        (step, lr): (u64, f64),
    ) -> f64 {
        let (loss, slots, values) = self.compute(batch, regularizers);
        for table in (0..3).filter(|&table| self.sizes[table].1 > 0) {
            let (optimizer, decay) = if table == DENSE {
                (optimizer, weight_decay)
            } else {
                (optimizer.for_rows(), 0.0)
            };
            let width = self.sizes[table].1;
            let gradients =
                Gradients { slots: &slots[table], values: bytemuck::cast_slice(&values[table]) };
            let rule = Rule::new(optimizer, decay, step, lr, batch.items.len() as u64);
            let mut rows = RowsMut::new(&mut self.slabs[table], width, RUNS * width);
            self.updater.apply(&mut rows, &rule, std::iter::once(gradients));
        }
        loss
    }
}
