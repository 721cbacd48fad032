//! A model as three tables: users, items, and the dense weights cut into rows. Servers, threads
//! and optimizers then treat all weights alike.

use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::{Lifetime, Settings};
use sparsemill_store::{RowInit, TableSpec};

use crate::settings::NcfSettings;
use crate::shape::{DENSE, DENSE_ROW_WIDTH, Shape, TABLE_NAMES, TABLES};

pub fn table_specs(Settings { train, .. }: &Settings, model: &NcfSettings) -> [TableSpec; TABLES] {
    let [users, items] = TABLE_NAMES.map(|name| TableSpec {
        name: name.into(),
        width: model.shape.row_width(),
        optimizer: train.optimizer.for_rows(),
        weight_decay: 0.0,
        lifetime: Lifetime::FOREVER,
        init: RowInit {
            seed: train.seed,
            std: model.init_std as f32,
            random_columns: model.shape.embedding_width(),
            first_column: 0,
        },
    });
    let dense = TableSpec {
        name: "dense".into(),
        width: DENSE_ROW_WIDTH,
        optimizer: train.optimizer.for_dense(),
        weight_decay: train.weight_decay,
        init: RowInit::default(),
        lifetime: Lifetime::FOREVER,
    };
    [users, items, dense]
}

/// Glorot-uniform weights and zero biases, padded to whole rows.
pub fn initial_dense(shape: &Shape, seed: u64) -> Vec<f32> {
    let stream = Stream::new(seed, "dense");
    let mut dense = vec![0.0; shape.dense_rows() * DENSE_ROW_WIDTH];
    for layer in shape.layers.iter().chain([&shape.head]) {
        let limit = (6.0 / (layer.inputs + layer.outputs) as f64).sqrt();
        for at in layer.weights.clone() {
            dense[at] = ((2.0 * stream.unit(at as u64) - 1.0) * limit) as f32;
        }
    }
    dense
}

/// Sets zeroed rows of the dense table, from a key on, to their first weights.
pub fn initial_dense_rows(
    settings: &Settings,
    model: &NcfSettings,
) -> impl Fn(u64, &mut [f32]) -> Result<()> {
    let weights = initial_dense(&model.shape, settings.train.seed);
    let stride = table_specs(settings, model)[DENSE].stride();
    move |first, rows| {
        let pairs =
            rows.chunks_mut(stride).zip(weights.chunks(DENSE_ROW_WIDTH).skip(first as usize));
        pairs.for_each(|(row, weights)| row[..DENSE_ROW_WIDTH].copy_from_slice(weights));
        Ok(())
    }
}
