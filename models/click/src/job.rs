//! A job's settings, log and tables.

use sparsemill_core::Result;
use sparsemill_core::settings::Settings;
use sparsemill_datasets::clicks::{ClickLog, Split};
use sparsemill_store::{RowInit, TableSpec};
use sparsemill_worker::{Table, TableKind};

use crate::architecture::Architecture;
use crate::batch::Encoder;
use crate::saved::EMBEDDING_NAME;
use crate::settings::{self, Keys};

pub struct Job {
    pub settings: Settings,
    pub keys: Keys,
    pub log: ClickLog,
    pub architecture: Architecture,
    pub encoder: Encoder,
    pub tables: [Table; 2],
}

impl Job {
    pub fn new(settings: &Settings, log: ClickLog) -> Result<Self> {
        let (model, train, summary) = (settings::of(settings)?, &settings.train, log.summary());
        let architecture = Architecture::new(&model, log.schema())?;
        let (std, random_columns) = (model.1.init_std as f32, architecture.factors);
        let numeric = log.schema().numeric.len();
        let embedding = Table {
            spec: TableSpec {
                name: EMBEDDING_NAME.into(),
                width: architecture.row_width(),
                optimizer: train.optimizer.for_rows(),
                weight_decay: train.embedding_l2,
                init: match random_columns {
                    0 => RowInit::default(),
                    _ => RowInit { seed: train.seed, std, random_columns, first_column: 0 },
                },
            },
            rows: summary.keys + 2 * numeric as u64,
            kind: TableKind::Open,
            step_keys: (summary.keys_per_row * settings.groups_per_step() as f64) as usize
                + 2 * numeric,
        };
        let dense = sparsemill_nn::dense_table("dense", architecture.dense_size(), train);
        let (encoder, tables) = (Encoder::new(log.schema(), &architecture), [embedding, dense]);
        Ok(Self { settings: settings.clone(), keys: model.1, log, architecture, encoder, tables })
    }

    /// The share of the training rows that are positive, kept away from 0 and 1.
    pub fn base_rate(&self) -> f64 {
        let positives = self.log.summary().training_positives as f64;
        (positives + 0.5) / (self.log.rows(Split::Training) as f64 + 1.0)
    }
}
