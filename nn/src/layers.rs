//! Fully connected layers, whose weights lie in a dense table.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_kernels::Dropout;
use sparsemill_store::tensors;

use crate::backend::{Backend, Tensor};

/// From `offset` on, the table has a weight of `outputs` rows of `inputs`, and then a bias.
#[derive(Clone, Copy, Debug)]
pub struct LayerShape {
    pub offset: usize,
    pub inputs: usize,
    pub outputs: usize,
}

impl LayerShape {
    /// Layers of these inputs and outputs, one after the other from the table's start.
    pub fn stack(sizes: impl IntoIterator<Item = [usize; 2]>) -> impl Iterator<Item = Self> {
        sizes.into_iter().scan(0, |offset, [inputs, outputs]| {
            let shape = Self { offset: *offset, inputs, outputs };
            *offset = shape.bias().end;
            Some(shape)
        })
    }

    /// `name.weight` and `name.bias`, as parts of the table `table`.
    pub fn tensors(&self, name: &str, table: usize) -> [tensors::Tensor; 2] {
        let parts = [
            ("weight", vec![self.outputs, self.inputs], self.weight()),
            ("bias", vec![self.outputs], self.bias()),
        ];
        parts.map(|(part, dimensions, columns)| tensors::Tensor {
            name: format!("{name}.{part}"),
            dimensions,
            table,
            rows: None,
            columns,
        })
    }

    /// Sets its weight, among a table's, to normal values of this deviation.
    pub fn randomize(&self, std: f32, stream: Stream, table: &mut [f32]) {
        self.weight().for_each(|at| table[at] = std * stream.normal_pair(at as u64)[0]);
    }

    pub fn weight(&self) -> Range<usize> {
        self.offset..self.offset + self.outputs * self.inputs
    }

    pub fn bias(&self) -> Range<usize> {
        self.weight().end..self.weight().end + self.outputs
    }
}

/// A layer during one step. Its gradients add up over any number of backward passes.
pub struct Layer {
    shape: LayerShape,
    weight: Tensor,
    /// The weight's transpose, and the bias.
    forward: [Tensor; 2],
    gradients: [Tensor; 2],
}

impl Layer {
    pub fn load(nn: &mut dyn Backend, dense: Tensor, shape: LayerShape) -> Result<Self> {
        let LayerShape { offset, inputs, outputs } = shape;
        let [weight, transposed] = nn.layer_weights(dense, offset, [outputs, inputs])?;
        let forward = [transposed, nn.unflatten(dense, shape.bias().start, [1, outputs])?];
        Ok(Self {
            shape,
            weight,
            forward,
            gradients: [nn.zeros(outputs, inputs)?, nn.zeros(1, outputs)?],
        })
    }

    pub fn forward(&self, nn: &mut dyn Backend, input: Tensor) -> Result<Tensor> {
        nn.linear(input, self.forward, false)
    }

    /// Through a ReLU.
    pub fn forward_rectified(&self, nn: &mut dyn Backend, input: Tensor) -> Result<Tensor> {
        nn.linear(input, self.forward, true)
    }

    /// Adds to its own gradients, for an input that needs none.
    pub fn accumulate(&self, nn: &mut dyn Backend, input: Tensor, gradient: Tensor) -> Result<()> {
        nn.accumulate(gradient, input, self.gradients)
    }

    /// As `backward`, for an input that came from a ReLU. Returns the gradient before that.
    pub fn backward_rectified(
        &self,
        nn: &mut dyn Backend,
        input: Tensor,
        gradient: Tensor,
    ) -> Result<Tensor> {
        self.accumulate(nn, input, gradient)?;
        nn.multiply([gradient, self.weight], Some(input))
    }

    /// Returns the input's gradient.
    pub fn backward(
        &self,
        nn: &mut dyn Backend,
        input: Tensor,
        gradient: Tensor,
    ) -> Result<Tensor> {
        nn.accumulate(gradient, input, self.gradients)?;
        nn.multiply([gradient, self.weight], None)
    }

    /// Puts its gradients in their place among the dense table's.
    pub fn store(&self, nn: &mut dyn Backend, of_dense: Tensor) -> Result<()> {
        nn.flatten(self.gradients[0], of_dense, self.shape.offset)?;
        nn.flatten(self.gradients[1], of_dense, self.shape.bias().start)
    }
}

/// The dropout of some samples, with each one's serial.
#[derive(Clone, Copy)]
pub struct Masks<'a>(pub Option<Dropout>, pub &'a [u64]);

impl Masks<'_> {
    /// Each `site` in a network has masks of its own.
    pub fn apply(self, nn: &mut dyn Backend, site: usize, tensor: Tensor) -> Result<()> {
        let Self(Some(dropout), serials) = self else { return Ok(()) };
        let stream = dropout.stream.fork(site as u64);
        nn.dropout(tensor, Dropout { stream, ..dropout }, serials)
    }
}

/// Layers that each end in a ReLU and dropout. It may have none.
pub struct Mlp(pub Vec<Layer>);

impl Mlp {
    /// Returns the input, and then each layer's output.
    pub fn forward(
        &self,
        nn: &mut dyn Backend,
        input: Tensor,
        masks: Masks,
    ) -> Result<Vec<Tensor>> {
        let mut activations = vec![input];
        for (at, layer) in self.0.iter().enumerate() {
            activations.push(nn.linear(activations[at], layer.forward, true)?);
            masks.apply(nn, layer.shape.offset, activations[at + 1])?;
        }
        Ok(activations)
    }

    /// Uses up the `gradient` of the last output. Returns the input's if it is `wanted`, and
    /// otherwise a tensor of no use.
    pub fn backward(
        &self,
        nn: &mut dyn Backend,
        (activations, masks): (&[Tensor], Masks),
        mut gradient: Tensor,
        wanted: bool,
    ) -> Result<Tensor> {
        if !self.0.is_empty() {
            nn.rectify_backward(activations[self.0.len()], gradient)?;
        }
        for (at, layer) in self.0.iter().enumerate().rev() {
            masks.apply(nn, layer.shape.offset, gradient)?;
            nn.accumulate(gradient, activations[at], layer.gradients)?;
            if at > 0 || wanted {
                gradient =
                    nn.multiply([gradient, layer.weight], (at > 0).then(|| activations[at]))?;
            }
        }
        Ok(gradient)
    }
}

/// Tensors of the same samples, side by side.
pub fn concatenate(nn: &mut dyn Backend, parts: &[Tensor]) -> Result<Tensor> {
    let whole = nn.zeros(parts[0].rows, parts.iter().map(|part| part.columns).sum())?;
    parts.iter().try_fold(0, |first, &part| {
        nn.add_columns(part, 0..part.columns, whole, first).map(|()| first + part.columns)
    })?;
    Ok(whole)
}

/// A copy of some columns.
pub fn slice_columns(nn: &mut dyn Backend, whole: Tensor, columns: Range<usize>) -> Result<Tensor> {
    let part = nn.zeros(whole.rows, columns.len())?;
    nn.add_columns(whole, columns, part, 0).map(|()| part)
}
