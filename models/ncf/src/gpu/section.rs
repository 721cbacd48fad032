//! A run of the tower's layers on a GPU, for a stage of a pipeline. It does what
//! [`sparsemill_kernels::Section`] does, with the kernels of the whole model.

use std::ops::Range;

use bytemuck::Zeroable;
use sparsemill_core::{Failure, Result};
use sparsemill_cuda::{DeviceRows, Source, Target};
use sparsemill_kernels::Rule;

use super::arguments::{Plan, Step};
use super::batch::SlotBatch;
use super::network::{Network, Pass};
use crate::cpu::{Inputs, Returns};
use crate::regularizers::Regularizers;
use crate::shape::{DENSE_ROW_WIDTH, ITEMS, USERS};

const NOT_WIDE: &str = "the fused kernel cannot compute a part of the tower";

pub struct Section {
    network: Network,
    layers: Range<usize>,
    /// Of the whole dense table, as the kernels expect.
    weights: DeviceRows,
    gradients: DeviceRows,
    batch: SlotBatch,
}

impl Section {
    /// Unless these are all the layers, the network must be a wide one.
    pub fn new(network: Network, layers: Range<usize>) -> Result<Self> {
        let rows = network.config.shape.dense_rows();
        let table = || DeviceRows::zeros(&network.gpu, DENSE_ROW_WIDTH, DENSE_ROW_WIDTH, rows);
        Ok(Self {
            weights: table()?,
            gradients: table()?,
            network,
            layers,
            batch: SlotBatch::default(),
        })
    }

    fn own_rows(&self) -> Range<usize> {
        self.network.config.shape.dense_rows_of(&self.layers)
    }

    /// `dense` has whole rows.
    pub fn load(&mut self, dense: &[f32]) -> Result<()> {
        let Range { start, end } = self.own_rows();
        self.weights.write(start, &dense[start * DENSE_ROW_WIDTH..end * DENSE_ROW_WIDTH])
    }

    pub fn take_gradients(&mut self, dense: &mut [f32]) -> Result<()> {
        let (Range { start, end }, mut own) = (self.own_rows(), Vec::new());
        self.gradients.read(
            &Vec::from_iter(start as u32..end as u32),
            0..DENSE_ROW_WIDTH,
            &mut own,
        )?;
        dense[start * DENSE_ROW_WIDTH..][..own.len()].copy_from_slice(&own);
        self.gradients.clear(end)
    }

    pub fn forward(&mut self, inputs: &Inputs, regularizers: Regularizers) -> Result<Vec<f32>> {
        let step = self.send(inputs, regularizers)?;
        let Pass::Wide(wide) = &self.network.pass else { return Err(Failure::run(NOT_WIDE)) };
        wide.pass_on(&self.network.gpu, &step, &self.layers, inputs)
    }

    /// The loss is NaN if a gradient is, or is too large to sum.
    pub fn backward(
        &mut self,
        inputs: &Inputs,
        regularizers: Regularizers,
        later: Option<&Returns>,
    ) -> Result<Returns> {
        let (step, network, has_rows) =
            (self.send(inputs, regularizers)?, &mut self.network, self.layers.start == 0);
        let samples = inputs.batch.items.len();
        let mut returns = Returns {
            rows: inputs.rows.each_ref().map(|rows| vec![0.0; rows.len()]),
            input_gradients: vec![0.0; inputs.activations.len()],
            logit_gradients: vec![0.0; if has_rows || later.is_some() { 0 } else { samples }],
            ..Returns::default()
        };
        if has_rows {
            network.kernels.claim_rows.launch(samples, &step)?;
        }
        match &network.pass {
            Pass::Wide(wide) => {
                wide.pass_back(&network.gpu, &step, &self.layers, (inputs, later), &mut returns)?
            }
            _ if has_rows && later.is_none() => network.queue_gradients(&step)?,
            _ => return Err(Failure::run(NOT_WIDE)),
        }
        network.summed = step;
        let [users, items] = returns.rows.each_mut().map(|rows| Target::Host(rows));
        network.update([users, items, Target::Device(&mut self.gradients)], [Rule::ADD; 3])?;
        let outcome = network.take_outcome()?;
        returns.loss = outcome.diverged_at.map_or(outcome.loss_sum, |_| f64::NAN);
        Ok(returns)
    }

    /// A product that has been worked out passes for an item's row, times a user's of ones.
    fn send(&mut self, inputs: &Inputs, regularizers: Regularizers) -> Result<Step> {
        let (Inputs { batch, rows, products, .. }, shape) = (inputs, &self.network.config.shape);
        let (ones, factors) = (vec![1.0; shape.factors], shape.factors as u64);
        self.batch.clear();
        self.batch.dense_slots.extend(0..shape.dense_rows() as u32);
        let has_rows = self.layers.start == 0;
        let slots = [(USERS, &batch.users), (ITEMS, &batch.items)].map(|(table, places)| {
            places
                .iter()
                .zip(0..)
                .map(move |(&place, entry)| if has_rows { place } else { entry * table as u32 })
        });
        self.batch.extend(batch, slots);
        let [users, items] = if has_rows { rows.each_ref() } else { [&ones, products] };
        let sources = [Source::Host(users), Source::Host(items), Source::Device(&self.weights)];
        let plan = Plan { number: 1, penalties: regularizers.into(), ..Plan::zeroed() };
        let (mut step, rows) = self.network.send(&self.batch, sources, &plan)?;
        if !has_rows {
            step.tables[ITEMS].stride = factors;
        }
        self.network.with_sums(step, rows)
    }
}
