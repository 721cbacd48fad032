//! GraphSAGE with the mean aggregator (Hamilton, Ying and Leskovec, 2017). Each layer is
//!
//! ```text
//! hᵥ ← W · [hᵥ, the mean of hᵤ over v's neighbours u] + b
//! ```
//!
//! with a ReLU and dropout after all but the last. A layer is computed only for the nodes that the
//! later layers read, and the mean is taken before the product.

use sparsemill_core::{Failure, Result};
use sparsemill_nn::{
    Backend, Bags, Inputs, Layer, LayerShape, MAX_DENSE_WEIGHTS, Masks, Network, Tensor, dense_size,
};
use sparsemill_store::tensors;

use crate::batch::Batch;
use crate::settings::Keys;

pub const DENSE: usize = 0;
/// Only a graph with no features has this table.
pub const NODES: usize = 1;

pub struct Sage {
    /// From the input to the classes.
    pub layers: Vec<LayerShape>,
    pub learns_rows: bool,
}

impl Sage {
    pub fn new(keys: &Keys, features: usize, classes: usize) -> Result<Self> {
        let first = if features == 0 { keys.factors as usize } else { features };
        let hidden = keys.layers.iter().map(|&width| width as usize);
        let widths = Vec::from_iter([first].into_iter().chain(hidden).chain([classes]));
        let layers = LayerShape::stack(widths.windows(2).map(|ends| [2 * ends[0], ends[1]]));
        let network = Self { layers: layers.collect(), learns_rows: features == 0 };
        match network.weights() {
            ..=MAX_DENSE_WEIGHTS => Ok(network),
            count => Err(Failure::input(format!(
                "the model would have {count} dense weights, and the limit is {MAX_DENSE_WEIGHTS}; \
                 lower model.layers, or check that the label is a class"
            ))),
        }
    }

    pub fn weights(&self) -> usize {
        self.layers.last().map_or(0, |layer| layer.bias().end)
    }

    pub fn dense_size(&self) -> [usize; 2] {
        dense_size(self.weights())
    }

    /// Of a node's features, or of its learned row.
    pub fn input_width(&self) -> usize {
        self.layers[0].inputs / 2
    }

    /// The dense weights, in their order.
    pub fn tensors(&self) -> Vec<tensors::Tensor> {
        let layers = self.layers.iter().enumerate();
        layers.flat_map(|(at, layer)| layer.tensors(&format!("layer.{at}"), DENSE)).collect()
    }

    fn load(&self, nn: &mut dyn Backend, dense: Tensor) -> Result<Vec<Layer>> {
        self.layers.iter().map(|&shape| Layer::load(nn, dense, shape)).collect()
    }

    /// Returns each layer's input and output. The last output has the logits.
    fn forward(
        &self,
        nn: &mut dyn Backend,
        layers: &[Layer],
        Inputs { batch, rows, places }: Inputs<Batch>,
    ) -> Result<Vec<[Tensor; 2]>> {
        batch.fault.clone().map_or(Ok(()), Err)?;
        let mut passes: Vec<[Tensor; 2]> = Vec::new();
        for (at, (layer, hop)) in layers.iter().zip(batch.hops.iter().rev()).enumerate() {
            let (shape, is_last) = (self.layers[at], at + 1 == layers.len());
            let columns = 0..shape.inputs / 2;
            let input = match passes.last() {
                Some(&[_, earlier]) => nn.embed(hop.bags(), earlier, columns)?,
                None if self.learns_rows => {
                    nn.embed(Bags { rows: places[NODES], ..hop.bags() }, rows[NODES], columns)?
                }
                None => nn.upload(&batch.inputs, shape.inputs)?,
            };
            let output = if is_last {
                layer.forward(nn, input)
            } else {
                layer.forward_rectified(nn, input)
            }?;
            Masks(batch.dropout.filter(|_| !is_last), &hop.serials).apply(nn, at, output)?;
            passes.push([input, output]);
        }
        Ok(passes)
    }

    /// Row after row.
    pub fn logits(&self, nn: &mut dyn Backend, inputs: Inputs<Batch>) -> Result<Vec<f64>> {
        let layers = self.load(nn, inputs.rows[DENSE])?;
        let passes = self.forward(nn, &layers, inputs)?;
        nn.download(passes[passes.len() - 1][1])
    }
}

impl Network for Sage {
    type Batch = Batch;

    fn dense_layers(&self) -> Vec<(usize, LayerShape)> {
        self.layers.iter().map(|&shape| (DENSE, shape)).collect()
    }

    fn backward(
        &self,
        nn: &mut dyn Backend,
        inputs: Inputs<Batch>,
        gradients: &[Tensor],
    ) -> Result<()> {
        let (Inputs { batch, places, .. }, layers) = (inputs, self.load(nn, inputs.rows[DENSE])?);
        let passes = self.forward(nn, &layers, inputs)?;
        let mut gradient = nn.class_loss(passes[passes.len() - 1][1], &batch.classes)?;
        // An output that is still above zero was kept by the dropout too, so only its scale is left
        // to apply, and the bags' weights take that.
        let scale = batch.dropout.map_or(1.0, |dropout| dropout.scale);
        for (at, hop) in (1..layers.len()).rev().zip(&batch.hops) {
            let ([input, _], [_, earlier]) = (passes[at], passes[at - 1]);
            let of_input = layers[at].backward(nn, input, gradient)?;
            let weights = &Vec::from_iter(hop.weights.iter().map(|weight| weight * scale));
            gradient = nn.zeros(earlier.rows, earlier.columns)?;
            nn.embed_backward(
                Bags { weights, ..hop.bags() },
                of_input,
                gradient,
                0..earlier.columns,
            )?;
            nn.rectify_backward(earlier, gradient)?;
        }
        if self.learns_rows {
            let bags = Bags { rows: places[NODES], ..batch.hops[layers.len() - 1].bags() };
            let of_input = layers[0].backward(nn, passes[0][0], gradient)?;
            nn.embed_backward(bags, of_input, gradients[NODES], 0..self.input_width())?;
        } else {
            layers[0].accumulate(nn, passes[0][0], gradient)?;
        }
        layers.iter().try_for_each(|layer| layer.store(nn, gradients[DENSE]))
    }
}

/// The place of each row's largest logit, or of the first of those.
pub fn best_classes(logits: &[f64], classes: usize) -> Result<Vec<u32>> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return Err(Failure::diverged("a score is NaN or infinite"));
    }
    let best =
        |row: &[f64]| (1..classes).fold(0, |best, at| if row[at] > row[best] { at } else { best });
    Ok(logits.chunks(classes).map(|row| best(row) as u32).collect())
}
