//! The GPU's kernels behind the interface of the reference model, so that the two can be compared.

use ndarray::Array2;
use sparsemill_core::Result;
use sparsemill_core::settings::Optimizer;
use sparsemill_cuda::{DeviceRows, Source, Target};
use sparsemill_kernels::Rule;

use super::batch::SlotBatch;
use super::network::Network;
use crate::batch::Batch;
use crate::reference::Tensors;
use crate::regularizers::Regularizers;
use crate::shape::DENSE;

/// Room for the weights and any optimizer's state.
const RUNS: usize = 3;

/// For each table, what the reference does with these arguments.
pub(crate) fn rules(
    (optimizer, weight_decay): (Optimizer, f64),
    (step, lr): (u64, f64),
    samples: usize,
) -> [Rule; 3] {
    let mut rules = [Rule::new(optimizer.for_rows(), 0.0, step, lr, samples as u64); 3];
    rules[DENSE] = Rule::new(optimizer, weight_decay, step, lr, samples as u64);
    rules
}

pub struct GpuModel {
    pub network: Network,
    pub(crate) tables: [DeviceRows; 3],
    sizes: [(usize, usize); 3],
}

impl GpuModel {
    pub fn new(network: Network, weights: &Tensors) -> Result<Self> {
        let [users, items, dense] = [0, 1, 2].map(|table| {
            let width = network.widths()[table];
            let weights = Vec::from_iter(weights[table].iter().map(|&weight| weight as f32));
            let mut floats = vec![0.0; weights.len().div_ceil(width) * RUNS * width];
            for (row, weights) in floats.chunks_mut(RUNS * width).zip(weights.chunks(width)) {
                row[..weights.len()].copy_from_slice(weights);
            }
            let mut rows = DeviceRows::zeros(
                &network.gpu,
                width,
                RUNS * width,
                floats.len() / (RUNS * width),
            )?;
            rows.write(0, &floats).map(|()| rows)
        });
        Ok(Self {
            tables: [users?, items?, dense?],
            sizes: weights.each_ref().map(Array2::dim),
            network,
        })
    }

    pub fn weights(&self) -> Result<Tensors> {
        let mut floats: [Vec<f32>; 3] = Default::default();
        for ((rows, width), floats) in
            self.tables.iter().zip(self.network.widths()).zip(&mut floats)
        {
            rows.read(&Vec::from_iter(0..rows.slots() as u32), 0..width, floats)?;
        }
        Ok(self.tensors(&floats))
    }

    pub fn score(&mut self, user: u32, items: &[u32]) -> Result<Vec<f64>> {
        let batch = self.list(user, items);
        let logits = self.network.logits(&batch, self.tables.each_ref().map(Source::Device))?;
        Ok(logits.into_iter().take(items.len()).map(f64::from).collect())
    }

    /// Of the first of `items`.
    pub fn rank(&mut self, user: u32, items: &[u32]) -> Result<u32> {
        let batch = self.list(user, items);
        Ok(self.network.ranks(&batch, self.tables.each_ref().map(Source::Device))?[0])
    }

    /// The summed loss, which is NaN if the step diverged, and the summed gradients.
    pub fn gradients(
        &mut self,
        batch: &Batch,
        regularizers: Regularizers,
    ) -> Result<(f64, Tensors)> {
        self.sum_gradients(batch, regularizers)?;
        let mut floats =
            self.tables.each_ref().map(|rows| vec![0.0; rows.slots() * rows.stride() / RUNS]);
        self.network
            .update(floats.each_mut().map(|floats| Target::Host(floats)), [Rule::ADD; 3])?;
        Ok((self.take_loss()?, self.tensors(&floats)))
    }

    pub fn train(
        &mut self,
        batch: &Batch,
        regularizers: Regularizers,
        rule: (Optimizer, f64),
        optimizer_step: (u64, f64),
    ) -> Result<f64> {
        let rules = rules(rule, optimizer_step, batch.items.len());
        self.sum_gradients(batch, regularizers)?;
        self.network.update(self.tables.each_mut().map(Target::Device), rules)?;
        self.take_loss()
    }

    fn sum_gradients(&mut self, batch: &Batch, regularizers: Regularizers) -> Result<()> {
        let mut slots = self.empty_batch();
        slots.extend(batch, [&batch.users, &batch.items].map(|ids| ids.iter().copied()));
        self.network.sum_gradients(
            &slots,
            self.tables.each_ref().map(Source::Device),
            regularizers,
            1,
        )
    }

    pub(crate) fn take_loss(&mut self) -> Result<f64> {
        let outcome = self.network.take_outcome()?;
        Ok(outcome.diverged_at.map_or(outcome.loss_sum, |_| f64::NAN))
    }

    fn list(&self, user: u32, items: &[u32]) -> SlotBatch {
        let mut batch = self.empty_batch();
        batch.push_list(self.network.config.group_len, user, items);
        batch
    }

    fn empty_batch(&self) -> SlotBatch {
        SlotBatch {
            dense_slots: (0..self.tables[DENSE].slots() as u32).collect(),
            ..SlotBatch::default()
        }
    }

    fn tensors(&self, floats: &[Vec<f32>; 3]) -> Tensors {
        [0, 1, 2].map(|table| {
            let size = self.sizes[table];
            Array2::from_shape_fn(size, |(row, column)| floats[table][row * size.1 + column].into())
        })
    }
}
