//! One transformer block, with its normalization first:
//!
//! ```text
//! x ← x + dropout(output(attention(projections(norm(x)))))
//! x ← x + dropout(down(relu(up(norm(x)))))
//! ```
//!
//! The norm has no weights, since the layer after it could learn the same. Attention learns a bias
//! for each distance, as in T5 and HSTU, and that is all that the model knows of positions.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_nn::{Backend, Layer, LayerShape, Masks, Sequences, Tensor, dense_size};
use sparsemill_store::tensors;

use crate::settings::Keys;

const LAYER_NAMES: [&str; 4] = ["projections", "output", "up", "down"];

/// Its table has the layers, and then the bias.
#[derive(Clone, Copy)]
pub struct BlockShape {
    pub layers: [LayerShape; 4],
    /// The heads, and the longest sequence.
    bias_size: [usize; 2],
}

impl BlockShape {
    pub fn of(keys: &Keys) -> Self {
        let (width, inner) = (keys.factors as usize, (keys.factors * keys.expansion) as usize);
        let layers = Vec::from_iter(LayerShape::stack([
            [width, 3 * width],
            [width, width],
            [width, inner],
            [inner, width],
        ]));
        Self {
            layers: std::array::from_fn(|at| layers[at]),
            bias_size: [keys.heads as usize, keys.max_length as usize],
        }
    }

    fn bias(&self) -> Range<usize> {
        let start = self.layers[3].bias().end;
        start..start + self.bias_size[0] * self.bias_size[1]
    }

    pub fn weights(&self) -> usize {
        self.bias().end
    }

    /// The rows and the width of its table.
    pub fn dense_size(&self) -> [usize; 2] {
        dense_size(self.weights())
    }

    /// About the floats that a position has in a forward and a backward pass.
    pub fn position_floats(&self) -> usize {
        3 * self.layers.iter().map(|layer| layer.inputs + layer.outputs).sum::<usize>()
    }

    /// The weights of the block in `table`, in their order. The first block's table is 1.
    pub fn tensors(&self, table: usize) -> Vec<tensors::Tensor> {
        let name = |part: &str| format!("block.{}.{part}", table - 1);
        let layers = self
            .layers
            .iter()
            .zip(LAYER_NAMES)
            .flat_map(|(layer, part)| layer.tensors(&name(part), table));
        let (dimensions, columns) = (self.bias_size.into(), self.bias());
        let bias =
            tensors::Tensor { name: name("distance_bias"), dimensions, table, rows: None, columns };
        layers.chain([bias]).collect()
    }

    /// The layers that add to the activations start small, so that a deep model starts near its input.
    /// Each head starts with attention that falls as a power of the distance, the first most steeply.
    pub fn first_weights(&self, blocks: u32, stream: Stream) -> Vec<f32> {
        let mut weights = vec![0.0; self.dense_size().iter().product()];
        let small = 0.5 / (blocks as f32).sqrt();
        for (layer, gain) in self.layers.iter().zip([0.5, small, 1.0, small]) {
            layer.randomize(gain / (layer.inputs as f32).sqrt(), stream, &mut weights);
        }
        let [heads, longest] = self.bias_size;
        for (head, row) in weights[self.bias()].chunks_mut(longest).enumerate() {
            let power = 2.0 * (heads - head) as f32 / (heads + 1) as f32;
            (0..)
                .zip(row)
                .for_each(|(distance, bias)| *bias = -power * libm::log1pf(distance as f32));
        }
        weights
    }
}

/// Some sequences that go through the network together, with their dropout.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub sequences: Sequences<'a>,
    pub masks: Masks<'a>,
}

/// A block during one step. Its gradients add up over any number of tiles.
pub struct Block {
    shape: BlockShape,
    /// It names the block's dropout.
    table: usize,
    layers: [Layer; 4],
    /// With its gradient.
    bias: [Tensor; 2],
}

/// What a tile's forward pass leaves for its backward pass.
pub struct Activations {
    /// The rows and the factors of each norm.
    norms: [[Tensor; 2]; 2],
    projections: Tensor,
    attended: Tensor,
    inner: Tensor,
}

impl Block {
    pub fn load(
        nn: &mut dyn Backend,
        shape: BlockShape,
        table: usize,
        weights: Tensor,
    ) -> Result<Self> {
        let [projections, output, up, down] =
            shape.layers.map(|layer| Layer::load(nn, weights, layer));
        let [heads, longest] = shape.bias_size;
        let bias = [
            nn.unflatten(weights, shape.bias().start, shape.bias_size)?,
            nn.zeros(heads, longest)?,
        ];
        Ok(Self { shape, table, layers: [projections?, output?, up?, down?], bias })
    }

    /// Turns its input `x` into its output.
    pub fn forward(&self, nn: &mut dyn Backend, tile: Tile, x: Tensor) -> Result<Activations> {
        let [to_projections, output, up, down] = &self.layers;
        let add = |nn: &mut dyn Backend, half: usize, change: Tensor| {
            tile.masks.apply(nn, 2 * self.table + half, change)?;
            nn.add_columns(change, 0..change.columns, x, 0)
        };
        let first_norm = nn.rms_norm(x)?;
        let projections = to_projections.forward(nn, first_norm[0])?;
        let attended = nn.attend(tile.sequences, [projections, self.bias[0]])?;
        output.forward(nn, attended).and_then(|change| add(nn, 0, change))?;
        let second_norm = nn.rms_norm(x)?;
        let inner = up.forward_rectified(nn, second_norm[0])?;
        down.forward(nn, inner).and_then(|change| add(nn, 1, change))?;
        Ok(Activations { norms: [first_norm, second_norm], projections, attended, inner })
    }

    /// Turns its output's `gradient` into its input's.
    pub fn backward(
        &self,
        nn: &mut dyn Backend,
        tile: Tile,
        kept: &Activations,
        gradient: Tensor,
    ) -> Result<()> {
        let ([to_projections, output, up, down], [bias, of_bias]) = (&self.layers, self.bias);
        let Activations { norms, projections, attended, inner } = *kept;
        let of_change = |nn: &mut dyn Backend, half: usize| {
            if tile.masks.0.is_none() {
                return Ok(gradient);
            }
            let copy = nn.gather(gradient, &Vec::from_iter(0..gradient.rows as u32))?;
            tile.masks.apply(nn, 2 * self.table + half, copy).map(|()| copy)
        };
        let of_inner = of_change(nn, 1).and_then(|it| down.backward_rectified(nn, inner, it))?;
        let of_norm = up.backward(nn, norms[1][0], of_inner)?;
        nn.rms_norm_backward(norms[1], of_norm, gradient)?;
        let of_attended = of_change(nn, 0).and_then(|it| output.backward(nn, attended, it))?;
        let of_projections =
            nn.attend_backward(tile.sequences, [projections, bias], of_attended, of_bias)?;
        let of_norm = to_projections.backward(nn, norms[0][0], of_projections)?;
        nn.rms_norm_backward(norms[0], of_norm, gradient)
    }

    /// Puts its gradients in their place among its table's.
    pub fn store(&self, nn: &mut dyn Backend, of_weights: Tensor) -> Result<()> {
        self.layers.iter().try_for_each(|layer| layer.store(nn, of_weights))?;
        // The softmax cancels the keys' bias. Adam would turn its gradient's rounding into whole steps.
        let LayerShape { inputs: width, .. } = self.shape.layers[0];
        let zeros = nn.zeros(1, width)?;
        nn.flatten(zeros, of_weights, self.shape.layers[0].bias().start + width)?;
        nn.flatten(self.bias[1], of_weights, self.shape.bias().start)
    }

    /// The latest of its own tensors.
    pub fn last_tensor(&self) -> Tensor {
        self.bias[1]
    }
}

/// Cuts sequences that start at `starts` into runs, each of which has `rows` or more, but for the last.
/// Each run is again a list of starts with the end.
pub fn runs_of(mut starts: &[u32], rows: usize) -> impl Iterator<Item = &[u32]> {
    std::iter::from_fn(move || {
        let &[first, _, ..] = starts else { return None };
        let len = starts
            .partition_point(|&start| ((start - first) as usize) < rows)
            .min(starts.len() - 1);
        let run = &starts[..=len];
        starts = &starts[len..];
        Some(run)
    })
}
