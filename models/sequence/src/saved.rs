//! The model's tensors in a model folder.

use sparsemill_core::Result;
use sparsemill_datasets::Dataset;
use sparsemill_family::folder::{TensorFile, WEIGHTS_FILE};
use sparsemill_kernels::SimdLevel;
use sparsemill_ranking::saved::{self, SavedRecommender};
use sparsemill_store::tensors::Tensor;

use crate::network::{ITEMS, SasRec};
use crate::scorer::{Scorer, item_vectors};
use crate::settings::{ITEM_TENSOR, Keys};

const BIAS_TENSOR: &str = "item.bias";

/// The items' biases come last, as a table after the blocks'.
pub fn tensors(keys: &Keys, items: u32) -> Vec<Tensor> {
    let (SasRec { shape, blocks }, width) = (SasRec::of(keys), keys.factors as usize);
    let of_items = |name: &str, table, dimensions: Vec<usize>| {
        let columns = 0..dimensions.get(1).copied().unwrap_or(1);
        Tensor { name: name.into(), dimensions, table, rows: Some(0..items), columns }
    };
    let mut all = vec![of_items(ITEM_TENSOR, ITEMS, vec![items as usize, width])];
    all.extend(blocks.clone().flat_map(|table| shape.tensors(table)));
    all.push(of_items(BIAS_TENSOR, blocks.end, vec![items as usize]));
    all
}

pub struct SavedWeights<'a> {
    model: &'a SavedRecommender<'a>,
    keys: &'a Keys,
    file: TensorFile,
}

impl<'a> SavedWeights<'a> {
    pub fn open(model: &'a SavedRecommender, keys: &'a Keys) -> Result<Self> {
        let file = TensorFile::open(&model.model.files, WEIGHTS_FILE)?;
        match file.names().len() == tensors(keys, 0).len() {
            true => Ok(Self { model, keys, file }),
            false => {
                Err(file
                    .fault("it does not have the tensors of the blocks that model.json describes"))
            }
        }
    }

    /// In the model's own order.
    pub fn item_rows(&self) -> Result<Vec<f32>> {
        self.file.read_weights(
            ITEM_TENSOR,
            &[self.model.rows()[saved::ITEMS] as usize, self.keys.factors as usize],
        )
    }

    pub fn block(&self, table: usize) -> Result<Vec<f32>> {
        let shape = SasRec::of(self.keys).shape;
        self.file.read_dense(&shape.tensors(table), shape.dense_size())
    }

    /// With the items in the order of `data`, or else in the model's own.
    pub fn scorer(&self, data: Option<&Dataset>, level: SimdLevel) -> Result<Scorer> {
        let (Self { model, keys, file }, items) = (self, self.model.rows()[saved::ITEMS] as usize);
        // Scoring keeps two more copies of the rows.
        model.check_fits(2 * items * keys.factors as usize * size_of::<f32>())?;
        let in_order = |rows: Vec<f32>| {
            data.map_or(Ok(rows.clone()), |data| model.rows_for((data, saved::ITEMS), &rows))
        };
        let (rows, biases) =
            (in_order(self.item_rows()?)?, in_order(file.read_weights(BIAS_TENSOR, &[items])?)?);
        let blocks =
            SasRec::of(keys).blocks.map(|table| self.block(table)).collect::<Result<_>>()?;
        let (items, keys) = (item_vectors(rows, &biases), (*keys).clone());
        Ok(Scorer { items, blocks, keys, level, encoders: Default::default() })
    }
}
