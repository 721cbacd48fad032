//! A job's settings, log and tables.

use std::sync::{Arc, Mutex};

use sparsemill_core::Result;
use sparsemill_core::metrics::Counts;
use sparsemill_core::settings::Settings;
use sparsemill_datasets::clicks::{ClickLog, LogSummary};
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
    /// Under `data.follow`, the scores that rows had before they were trained on, until they are reported.
    pub scores: Arc<Mutex<Counts>>,
}

impl Job {
    pub fn new(settings: &Settings, log: ClickLog) -> Result<Self> {
        let (model, train, summary) = (settings::of(settings)?, &settings.train, log.summary());
        let architecture = Architecture::new(&model, log.schema())?;
        let (std, random_columns) = (model.1.init_std as f32, architecture.factors);
        let numeric = log.schema().numeric.len();
        let step_keys =
            (summary.keys_per_row * settings.groups_per_step() as f64) as usize + 2 * numeric;
        let embedding = Table {
            spec: TableSpec {
                name: EMBEDDING_NAME.into(),
                width: architecture.row_width(),
                optimizer: train.optimizer.for_rows(),
                weight_decay: train.embedding_l2,
                lifetime: settings.tables.lifetime(),
                init: match random_columns {
                    0 => RowInit::default(),
                    _ => RowInit { seed: train.seed, std, random_columns, first_column: 0 },
                },
            },
            rows: expected_rows(settings, summary, step_keys) + 2 * numeric as u64,
            kind: TableKind::Open,
            step_keys,
        };
        let dense = sparsemill_nn::dense_table("dense", architecture.dense_size(), train);
        let (encoder, tables) = (Encoder::new(log.schema(), &architecture), [embedding, dense]);
        let (settings, scores) = (settings.clone(), Arc::default());
        Ok(Self { settings, keys: model.1, log, architecture, encoder, tables, scores })
    }

    /// The share of the training rows that are positive, kept away from 0 and 1.
    pub fn base_rate(&self) -> f64 {
        let positives = self.log.summary().training_positives as f64;
        (positives + 0.5) / (self.log.summary().training_rows as f64 + 1.0)
    }
}

/// About how many keys will have rows at once.
fn expected_rows(settings: &Settings, summary: &LogSummary, step_keys: usize) -> u64 {
    /// A followed folder's first file may be a small one.
    const LEAST_IN_A_STREAM: u64 = 1 << 20;
    let lifetime = settings.tables.lifetime();
    let keys = summary.keys.max(if settings.data.follow { LEAST_IN_A_STREAM } else { 0 });
    let steps = u64::from(lifetime.expire_after) + lifetime.sweep_steps();
    let recent = steps.saturating_mul(step_keys as u64 * u64::from(settings.workers()));
    // By Zipf's law, about one key in n is seen n times or more.
    (keys / u64::from(lifetime.min_count)).min(if lifetime.expires() { recent } else { u64::MAX })
}
