//! The model's tensors in a model folder.

use sparsemill_core::Result;
use sparsemill_ranking::saved::{self, SavedRecommender};
use sparsemill_store::tensors::Tensor;

use crate::network::{GATE_ROWS, GATES, ITEMS};
use crate::settings::{PooledSettings, TENSOR_NAMES};

/// The items' biases follow from their counts, so they are saved like a table but never trained.
pub const BIASES: usize = 2;

pub fn tensors(items: u32, width: usize) -> Vec<Tensor> {
    let tensor = |name: &str, table, rows: u32, dimensions: Vec<usize>| Tensor {
        name: name.into(),
        table,
        rows: Some(0..rows),
        columns: 0..dimensions.get(1).copied().unwrap_or(1),
        dimensions,
    };
    vec![
        tensor(TENSOR_NAMES[ITEMS], ITEMS, items, vec![items as usize, width]),
        tensor(TENSOR_NAMES[GATES], GATES, GATE_ROWS as u32, vec![GATE_ROWS, width]),
        tensor("item.bias", BIASES, items, vec![items as usize]),
    ]
}

/// The rows, the gates and the biases, in the model's own order.
pub fn read_tables(model: &SavedRecommender, settings: &PooledSettings) -> Result<[Vec<f32>; 3]> {
    let (items, width) = (model.rows()[saved::ITEMS], settings.factors as usize);
    // Scoring keeps two more copies of the rows.
    model.check_fits(2 * items as usize * width * size_of::<f32>())?;
    let sizes = [(items as usize, width), (GATE_ROWS, width), (items as usize, 1)];
    let tables = model.tables(tensors(items, width), sizes)?;
    model.check_finite(&tables).map(|()| tables)
}
