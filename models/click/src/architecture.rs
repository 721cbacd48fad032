//! A model's shape: its inputs, and where each layer lies among the dense weights.

use sparsemill_core::{Failure, Result};
use sparsemill_datasets::clicks::Schema;
use sparsemill_nn::{LayerShape, MAX_DENSE_WEIGHTS, dense_size, pair_count};
use sparsemill_store::tensors::Tensor;

use crate::settings::{Keys, Kind};

pub const EMBEDDING: usize = 0;
pub const DENSE: usize = 1;

pub struct Architecture {
    pub kind: Kind,
    /// 0 for `lr`.
    pub factors: usize,
    /// The features that have rows. In `dlrm` the numeric ones have none.
    pub fields: usize,
    /// What the bottom layers of `dlrm` take: the numbers, and a flag for each that may be missing.
    pub numbers: usize,
    pub bottom: Vec<LayerShape>,
    pub cross: Vec<LayerShape>,
    pub deep: Vec<LayerShape>,
    /// The layer that gives the logit. In `lr` and `fm` it has no inputs, and is only a bias.
    pub head: LayerShape,
}

impl Architecture {
    pub fn new((kind, keys): &(Kind, Keys), schema: &Schema) -> Result<Self> {
        let (keyed, numeric) =
            (schema.categorical.len() + schema.multi.len(), schema.numeric.len());
        if *kind != Kind::Dlrm {
            return Self::of_sizes(*kind, keys, keyed + numeric, 0);
        }
        if keyed == 0 || keyed == 1 && numeric == 0 {
            return Err(Failure::input(
                "model.kind dlrm pairs each categorical feature with the others and with the numbers, \
                 and this table has no such pair; set model.kind to deepfm",
            ));
        }
        let flags = schema.numeric.iter().filter(|numeric| numeric.scaling.has_gaps).count();
        Self::of_sizes(*kind, keys, keyed, numeric + flags)
    }

    pub fn of_sizes(kind: Kind, keys: &Keys, fields: usize, numbers: usize) -> Result<Self> {
        let factors = if kind == Kind::Lr { 0 } else { keys.factors as usize };
        let (embedded, mut offset) = (fields * factors, 0);
        let mut stack = |mut inputs: usize, widths: &[u32], is_present: bool| {
            let layers = widths.iter().filter(|_| is_present).map(|&width| {
                let layer = LayerShape { offset, inputs, outputs: width as usize };
                (offset, inputs) = (layer.bias().end, layer.outputs);
                layer
            });
            (Vec::from_iter(layers), inputs)
        };
        let (bottom, from_bottom) = stack(numbers, &keys.bottom_widths(), numbers > 0);
        let crossed = vec![embedded as u32; keys.cross_layers as usize];
        let (cross, _) = stack(embedded, &crossed, kind == Kind::Dcn);
        let deep_inputs = match kind {
            Kind::Lr | Kind::Fm => 0,
            Kind::Dlrm => from_bottom + pair_count(from_bottom + embedded, factors),
            _ => embedded,
        };
        let (deep, from_deep) = stack(deep_inputs, &keys.layers, kind.is_deep());
        let head = stack(from_deep + if kind == Kind::Dcn { embedded } else { 0 }, &[1], true).0[0];
        if head.bias().end > MAX_DENSE_WEIGHTS {
            return Err(Failure::input(format!(
                "the model would have {} dense weights, and the limit is {MAX_DENSE_WEIGHTS}; use \
                 fewer features, or lower model.factors",
                head.bias().end
            )));
        }
        Ok(Self { kind, factors, fields, numbers, bottom, cross, deep, head })
    }

    /// A key's factors, and then its weight if it has one.
    pub fn row_width(&self) -> usize {
        self.factors + usize::from(self.kind.is_wide())
    }

    /// The rows and the width of the dense table.
    pub fn dense_size(&self) -> [usize; 2] {
        dense_size(self.head.bias().end)
    }

    /// With their names, in the order of the dense weights.
    pub fn layers(&self) -> impl Iterator<Item = (String, LayerShape)> {
        let stacks = [("bottom", &self.bottom), ("cross", &self.cross), ("deep", &self.deep)];
        let named = stacks.into_iter().flat_map(|(name, layers)| {
            layers.iter().enumerate().map(move |(at, &layer)| (format!("{name}.{at}"), layer))
        });
        named.chain([("head".into(), self.head)])
    }

    /// The dense weights, in their order.
    pub fn tensors(&self) -> Vec<Tensor> {
        if self.kind.is_deep() {
            return self.layers().flat_map(|(name, layer)| layer.tensors(&name, DENSE)).collect();
        }
        let [_, bias] = self.head.tensors("", DENSE);
        vec![Tensor { name: "bias".into(), ..bias }]
    }

    /// About how many floats a sample has in a forward and a backward pass.
    pub fn sample_floats(&self) -> usize {
        let of_layers: usize = self.layers().map(|(_, it)| it.inputs + it.outputs).sum();
        3 * of_layers + 4 * self.fields * self.factors
    }
}
