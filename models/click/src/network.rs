//! The models' forward and backward passes. With `x` the fields' vectors side by side, a logit is:
//!
//! | Kind | Logit | From |
//! |---|---|---|
//! | `lr` | bias + the keys' weights | |
//! | `fm` | `lr` + the dot products of all pairs of fields | Rendle, 2010 |
//! | `wdl` | the keys' weights + head(deep(x)) | Cheng et al., 2016 |
//! | `deepfm` | `wdl` + the dot products of all pairs of fields | Guo et al., 2017 |
//! | `dcn` | head(cross(x), deep(x)), where a cross layer turns y into x ⊙ (W y + b) + y | Wang et al., 2021 |
//! | `dlrm` | head(deep(z, each pair's dot product among z and the fields)), z = bottom(numbers) | Naumov et al., 2019 |

use std::ops::Range;
use std::sync::PoisonError;

use sparsemill_core::Result;
use sparsemill_nn::{
    Backend, Bags, Inputs, Layer, LayerShape, Masks, Mlp, Network, Tensor, concatenate,
    slice_columns,
};

use crate::architecture::{Architecture, DENSE, EMBEDDING};
use crate::batch::Batch;
use crate::metrics::{self, TEST};
use crate::settings::Kind;

/// A model's weights during one step.
struct Weights {
    rows: Tensor,
    bottom: Mlp,
    cross: Vec<Layer>,
    deep: Mlp,
    /// `None` in `lr` and `fm`.
    head: Option<Layer>,
    /// The head's bias, which is all the dense weights of those two. It is made last.
    bias: Tensor,
}

/// Some samples of a batch, which go through the whole network together.
struct Tile<'a> {
    fields: Bags<'a>,
    /// One bag for each sample, with all its keys.
    keys: Bags<'a>,
    numbers: &'a [f32],
    labels: &'a [f32],
    masks: Masks<'a>,
}

/// What a forward pass leaves for the backward pass.
#[derive(Default)]
struct Trace {
    /// In `fm`, whatever the backend keeps of them.
    fields: Option<Tensor>,
    bottom: Vec<Tensor>,
    /// In `dlrm`, the vectors that are paired.
    paired: Option<Tensor>,
    /// Each cross layer's input, and its `W y + b`.
    cross: Vec<[Tensor; 2]>,
    deep: Vec<Tensor>,
    head_input: Option<Tensor>,
}

impl Network for Architecture {
    type Batch = Batch;

    fn dense_layers(&self) -> Vec<(usize, LayerShape)> {
        let layers = self.layers().filter(|_| self.kind.is_deep());
        layers.map(|(_, shape)| (DENSE, shape)).collect()
    }

    fn backward(
        &self,
        nn: &mut dyn Backend,
        inputs: Inputs<Batch>,
        gradients: &[Tensor],
    ) -> Result<()> {
        inputs.batch.fault.clone().map_or(Ok(()), Err)?;
        let weights = &self.load(nn, inputs.rows)?;
        let (Batch { scores, dropout, labels, .. }, mut scored) = (inputs.batch, Vec::new());
        for tile in self.tiles(&inputs, nn.tile_rows()) {
            let (logits, trace) = self.forward(nn, weights, &tile)?;
            if scores.is_some() {
                let undropped = Tile { masks: Masks(None, tile.masks.1), ..tile };
                let logits = if dropout.is_some() {
                    self.forward(nn, weights, &undropped)?.0
                } else {
                    logits
                };
                scored.extend(nn.download(logits)?);
            }
            let of_logits = nn.logistic_loss(logits, tile.labels)?;
            self.backward_from(nn, (weights, &tile, &trace), of_logits, gradients)?;
            nn.free_after(weights.bias);
        }
        if let Some((counts, rows)) = scores {
            metrics::count(
                &mut counts.lock().unwrap_or_else(PoisonError::into_inner),
                (TEST, *rows),
                &scored,
                labels,
            );
        }
        let mut layers = weights
            .bottom
            .0
            .iter()
            .chain(&weights.cross)
            .chain(&weights.deep.0)
            .chain(&weights.head);
        layers.try_for_each(|layer| layer.store(nn, gradients[DENSE]))
    }
}

impl Architecture {
    pub fn logits(&self, nn: &mut dyn Backend, inputs: Inputs<Batch>) -> Result<Vec<f64>> {
        let (weights, mut all) = (&self.load(nn, inputs.rows)?, Vec::new());
        for tile in self.tiles(&inputs, nn.tile_rows()) {
            let (logits, _) = self.forward(nn, weights, &tile)?;
            all.extend(nn.download(logits)?);
            nn.free_after(weights.bias);
        }
        Ok(all)
    }

    fn load(&self, nn: &mut dyn Backend, tables: &[Tensor]) -> Result<Weights> {
        let mut load = |shapes: &[LayerShape]| -> Result<Vec<Layer>> {
            shapes.iter().map(|&shape| Layer::load(nn, tables[DENSE], shape)).collect()
        };
        Ok(Weights {
            rows: tables[EMBEDDING],
            bottom: Mlp(load(&self.bottom)?),
            cross: load(&self.cross)?,
            deep: Mlp(load(&self.deep)?),
            head: load(self.kind.is_deep().then_some(self.head).as_slice())?.pop(),
            bias: nn.unflatten(tables[DENSE], self.head.bias().start, [1, 1])?,
        })
    }

    fn tiles<'a>(
        &self,
        inputs: &Inputs<'a, Batch>,
        most: usize,
    ) -> impl Iterator<Item = Tile<'a>> + use<'a> {
        let (batch, rows, fields, numbers) =
            (inputs.batch, inputs.places[EMBEDDING], self.fields, self.numbers);
        let tile = move |Range { start, end }: Range<usize>| {
            let bags = Bags {
                fields,
                starts: &batch.starts[start * fields..=end * fields],
                rows,
                weights: &batch.weights,
            };
            Tile {
                fields: bags,
                keys: Bags { fields: 1, starts: &batch.sample_starts[start..=end], ..bags },
                numbers: &batch.numbers[start * numbers..end * numbers],
                labels: &batch.labels[start..end],
                masks: Masks(batch.dropout, batch.serials.get(start..end).unwrap_or_default()),
            }
        };
        let samples = batch.labels.len();
        (0..samples)
            .step_by(most)
            .map(move |start| tile(start..samples.min(start.saturating_add(most))))
    }

    fn forward(
        &self,
        nn: &mut dyn Backend,
        weights: &Weights,
        tile: &Tile,
    ) -> Result<(Tensor, Trace)> {
        let (factors, mut trace) = (self.factors, Trace::default());
        let bias = |nn: &mut dyn Backend| nn.gather(weights.bias, &vec![0; tile.labels.len()]);
        if self.kind == Kind::Fm {
            let logits = bias(nn)?;
            trace.fields =
                Some(nn.factorization_machine([tile.fields, tile.keys], weights.rows, logits)?);
            return Ok((logits, trace));
        }
        trace.fields =
            (factors > 0).then(|| nn.embed(tile.fields, weights.rows, 0..factors)).transpose()?;
        let logits = match weights.head.as_ref().zip(trace.fields) {
            None => bias(nn)?,
            Some((head, fields)) => {
                let input = match self.kind {
                    Kind::Dlrm => self.pair(nn, (weights, tile), fields, &mut trace)?,
                    _ => fields,
                };
                trace.deep = weights.deep.forward(nn, input, tile.masks)?;
                let mut top = trace.deep[self.deep.len()];
                if self.kind == Kind::Dcn {
                    let crossed = cross(nn, &weights.cross, fields, &mut trace)?;
                    top = concatenate(nn, &[crossed, top])?;
                }
                head.forward(nn, *trace.head_input.insert(top))?
            }
        };
        if self.kind.is_wide() {
            let wide = nn.embed(tile.keys, weights.rows, factors..factors + 1)?;
            nn.add_columns(wide, 0..1, logits, 0)?;
        }
        if let Some(fields) = trace.fields.filter(|_| self.kind.factorizes()) {
            nn.factorize(fields, factors, logits)?;
        }
        Ok((logits, trace))
    }

    fn backward_from(
        &self,
        nn: &mut dyn Backend,
        (weights, tile, trace): (&Weights, &Tile, &Trace),
        of_logits: Tensor,
        gradients: &[Tensor],
    ) -> Result<()> {
        let (factors, of_rows) = (self.factors, gradients[EMBEDDING]);
        if weights.head.is_none() {
            nn.scatter_add(of_logits, &vec![0; of_logits.rows], gradients[DENSE])?;
        }
        if let Some(kept) = trace.fields.filter(|_| self.kind == Kind::Fm) {
            let tensors = [weights.rows, kept, of_logits];
            return nn.factorization_machine_backward([tile.fields, tile.keys], tensors, of_rows);
        }
        if self.kind.is_wide() {
            nn.embed_backward(tile.keys, of_logits, of_rows, factors..factors + 1)?;
        }
        let (Some(head), Some(fields), Some(top)) = (&weights.head, trace.fields, trace.head_input)
        else {
            return Ok(());
        };
        let of_top = head.backward(nn, top, of_logits)?;
        let deep = |nn: &mut dyn Backend, gradient| {
            weights.deep.backward(nn, (&trace.deep, tile.masks), gradient, true)
        };
        let of_fields = match self.kind {
            Kind::Dcn => {
                let of_deep = slice_columns(nn, of_top, fields.columns..top.columns)?;
                let of_crossed = slice_columns(nn, of_top, 0..fields.columns)?;
                let of_fields = deep(nn, of_deep)?;
                cross_backward(nn, (&weights.cross, trace), fields, [of_crossed, of_fields])?;
                of_fields
            }
            Kind::Dlrm => {
                let of_input = deep(nn, of_top)?;
                self.pair_backward(nn, (weights, tile, trace), fields, of_input)?
            }
            _ => deep(nn, of_top)?,
        };
        if self.kind.factorizes() {
            nn.factorize_backward(fields, factors, of_logits, of_fields)?;
        }
        nn.embed_backward(tile.fields, of_fields, of_rows, 0..factors)
    }

    /// The input of `dlrm`'s upper layers.
    fn pair(
        &self,
        nn: &mut dyn Backend,
        (weights, tile): (&Weights, &Tile),
        fields: Tensor,
        trace: &mut Trace,
    ) -> Result<Tensor> {
        if self.bottom.is_empty() {
            return nn.pair_products(fields, self.factors);
        }
        let numbers = nn.upload(tile.numbers, self.numbers)?;
        trace.bottom = weights.bottom.forward(nn, numbers, tile.masks)?;
        let bottom = trace.bottom[self.bottom.len()];
        let paired = *trace.paired.insert(concatenate(nn, &[bottom, fields])?);
        let products = nn.pair_products(paired, self.factors)?;
        concatenate(nn, &[bottom, products])
    }

    /// Returns the fields' gradients.
    fn pair_backward(
        &self,
        nn: &mut dyn Backend,
        (weights, tile, trace): (&Weights, &Tile, &Trace),
        fields: Tensor,
        of_input: Tensor,
    ) -> Result<Tensor> {
        let factors = self.factors;
        let Some(paired) = trace.paired else {
            return nn.pair_products_backward(fields, factors, of_input);
        };
        let of_products = slice_columns(nn, of_input, factors..of_input.columns)?;
        let of_paired = nn.pair_products_backward(paired, factors, of_products)?;
        let of_bottom = slice_columns(nn, of_input, 0..factors)?;
        nn.add_columns(of_paired, 0..factors, of_bottom, 0)?;
        weights.bottom.backward(nn, (&trace.bottom, tile.masks), of_bottom, false)?;
        slice_columns(nn, of_paired, factors..paired.columns)
    }
}

fn cross(
    nn: &mut dyn Backend,
    layers: &[Layer],
    fields: Tensor,
    trace: &mut Trace,
) -> Result<Tensor> {
    layers.iter().try_fold(fields, |input, layer| {
        let (projected, output) =
            (layer.forward(nn, input)?, slice_columns(nn, input, 0..input.columns)?);
        trace.cross.push([input, projected]);
        nn.add_products([fields, projected], output).map(|()| output)
    })
}

/// Uses up the `gradient` of the last layer's output, and adds to that of the fields.
fn cross_backward(
    nn: &mut dyn Backend,
    (layers, trace): (&[Layer], &Trace),
    fields: Tensor,
    [gradient, of_fields]: [Tensor; 2],
) -> Result<()> {
    for (layer, &[input, projected]) in layers.iter().zip(&trace.cross).rev() {
        let of_projected = nn.zeros(fields.rows, fields.columns)?;
        nn.add_products([gradient, fields], of_projected)?;
        nn.add_products([gradient, projected], of_fields)?;
        let through_layer = layer.backward(nn, input, of_projected)?;
        nn.add_columns(through_layer, 0..fields.columns, gradient, 0)?;
    }
    nn.add_columns(gradient, 0..fields.columns, of_fields, 0)
}
