//! An NCF job's settings and data.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::settings::Settings;
use sparsemill_datasets::Dataset;
use sparsemill_family::is_own_table;
use sparsemill_nn::NegativeSampler;
use sparsemill_worker::{Table, TableKind};

use crate::settings::NcfSettings;
use crate::shape::TABLES;
use crate::tables::table_specs;

/// The published batch and rate are for a million rows. With these, a small table starts to learn
/// within the epochs that early stopping waits for.
const MIN_STEPS: usize = 128;
const BATCH_SIZES: Range<u32> = 32..1024;
const SMALL_TABLE_RATE: f64 = 0.003;

/// A benchmark, and a job that names its kind, keep the published settings.
pub fn fit_to_small_table(settings: &mut Settings, data: &Dataset) -> Result<()> {
    let is_automatic = settings.is_default("model.kind") && is_own_table(&settings.data);
    let was_automatic =
        ["train.batch_size", "train.lr"].iter().any(|key| settings.train.has_fitted(key));
    if (is_automatic || was_automatic)
        && sparsemill_ranking::fit_batch_size(settings, data, MIN_STEPS, BATCH_SIZES)?
    {
        settings.adopt("train.lr", settings.train.lr.max(SMALL_TABLE_RATE))?;
    }
    Ok(())
}

pub struct Job {
    pub settings: Settings,
    pub model: NcfSettings,
    pub data: Dataset,
    pub tables: [Table; TABLES],
}

impl Job {
    pub fn new(settings: &Settings, data: Dataset) -> Result<Self> {
        let model = NcfSettings::of(settings)?;
        let [users, items, dense] = table_specs(settings, &model);
        let groups = settings.groups_per_step();
        let item_keys = match model.shares_negatives {
            true => groups + NegativeSampler::count(settings, data.items()),
            false => groups * settings.group_len(),
        };
        let tables = [
            (users, data.users(), TableKind::Owned, groups),
            (items, data.items(), TableKind::Shared, item_keys),
            (dense, model.shape.dense_rows() as u32, TableKind::Dense, 0),
        ];
        let tables = tables.map(|(spec, rows, kind, step_keys)| Table {
            spec,
            rows: rows.into(),
            kind,
            step_keys,
        });
        Ok(Self { settings: settings.clone(), model, data, tables })
    }

    /// The users that a worker trains and evaluates.
    pub fn users_of(&self, rank: u32) -> Range<u32> {
        sparsemill_ranking::users_of(&self.settings, &self.data, rank)
    }
}
