//! The sizes of a model's tensors, and where each dense one lies in the flat parameter vector.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use sparsemill_store::tensors::Tensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelKind {
    NeuMf,
    Gmf,
    Mlp,
    Mf,
}

impl ModelKind {
    pub fn has_product(self) -> bool {
        self != Self::Mlp
    }

    pub fn has_tower(self) -> bool {
        matches!(self, Self::NeuMf | Self::Mlp)
    }
}

/// The two embedding tables, in the order in which arrays of them are kept.
pub const TABLE_NAMES: [&str; 2] = ["user", "item"];
pub const USERS: usize = 0;
pub const ITEMS: usize = 1;
pub const DENSE: usize = 2;
pub const TABLES: usize = 3;
/// The dense vector is kept as a table, cut into rows of this width.
pub const DENSE_ROW_WIDTH: usize = 128;

/// Takes a list that the worker has made from NCF's tables, and so has an entry for each.
pub fn per_table<T>(list: impl IntoIterator<Item = T>) -> [T; TABLES] {
    let mut list = list.into_iter();
    std::array::from_fn(|_| list.next().expect("there is an entry for each table"))
}

/// A fully connected layer. Its weights are `outputs` × `inputs`, as in `torch.nn.Linear`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Linear {
    pub inputs: usize,
    pub outputs: usize,
    /// Empty for the head of `mf`, which only adds up.
    pub weights: Range<usize>,
    /// Empty if the model has no biases.
    pub bias: Range<usize>,
}

/// A row is `factors` columns for the product, then `tower_columns` for the tower, then a bias
/// if `row_bias`. The dense vector is each layer's weights and bias in turn, and last the head's.
/// Each layer starts a row of the dense table, so that a pipeline's stages share no row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub factors: usize,
    pub tower_columns: usize,
    pub row_bias: bool,
    pub layers: Vec<Linear>,
    pub head: Linear,
}

impl Shape {
    /// `factors` and `widths` are passed over where `kind` has no use for them.
    pub fn new(kind: ModelKind, factors: usize, widths: &[usize], bias: bool) -> Self {
        let factors = if kind.has_product() { factors } else { 0 };
        let widths = if kind.has_tower() { widths } else { &[] };
        let mut end = 0usize;
        let mut linear = |inputs: usize, outputs: usize| {
            let start = end.next_multiple_of(DENSE_ROW_WIDTH);
            let middle = start + if kind == ModelKind::Mf { 0 } else { inputs * outputs };
            end = middle + if bias { outputs } else { 0 };
            Linear { inputs, outputs, weights: start..middle, bias: middle..end }
        };
        Self {
            factors,
            tower_columns: widths.first().map_or(0, |width| width / 2),
            row_bias: bias && kind == ModelKind::Mf,
            layers: widths.windows(2).map(|pair| linear(pair[0], pair[1])).collect(),
            head: linear(factors + widths.last().unwrap_or(&0), 1),
        }
    }

    /// The columns of a row without its bias.
    pub fn embedding_width(&self) -> usize {
        self.factors + self.tower_columns
    }

    pub fn row_width(&self) -> usize {
        self.embedding_width() + usize::from(self.row_bias)
    }

    pub fn dense_len(&self) -> usize {
        self.head.bias.end
    }

    pub fn dense_rows(&self) -> usize {
        self.dense_len().div_ceil(DENSE_ROW_WIDTH)
    }

    /// The rows of the dense table that have a run of layers, and after the last layer the head.
    pub fn dense_rows_of(&self, layers: &Range<usize>) -> Range<usize> {
        let first_row = |layer: &Linear| layer.weights.start / DENSE_ROW_WIDTH;
        let boundary = |at: usize| self.layers.get(at).map_or(self.dense_rows(), first_row);
        boundary(layers.start)..boundary(layers.end)
    }

    /// As the weights file has them, with these rows of the users and of the items.
    pub fn tensors(&self, rows: [Range<u32>; 2]) -> Vec<Tensor> {
        let mut tensors = Vec::new();
        let mut add = |name: String, dimensions: &[usize], table: usize, columns: &Range<usize>| {
            if !columns.is_empty() {
                tensors.push(Tensor {
                    name,
                    dimensions: dimensions.into(),
                    table,
                    rows: rows.get(table).cloned(),
                    columns: columns.clone(),
                });
            }
        };
        let width = self.embedding_width();
        for (table, name) in TABLE_NAMES.iter().enumerate() {
            add(format!("{name}.weight"), &[rows[table].len(), width], table, &(0..width));
            add(format!("{name}.bias"), &[rows[table].len()], table, &(width..self.row_width()));
        }
        let layers = self.layers.iter().enumerate().map(|(n, layer)| (format!("mlp.{n}"), layer));
        for (name, layer) in layers.chain([("head".into(), &self.head)]) {
            add(format!("{name}.weight"), &[layer.outputs, layer.inputs], DENSE, &layer.weights);
            add(format!("{name}.bias"), &[layer.outputs], DENSE, &layer.bias);
        }
        tensors
    }
}
