//! A job's settings, data and tables.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::settings::{Lifetime, Settings};
use sparsemill_datasets::Dataset;
use sparsemill_nn::{NegativeSampler, log_count};
use sparsemill_store::{RowInit, TableSpec};
use sparsemill_worker::{Table, TableKind};

use crate::chunks::{most_entries, trained_len};
use crate::network::{DECAYS, GATE_ROWS, PooledNetwork};
use crate::settings::PooledSettings;

pub struct Job {
    pub settings: Settings,
    pub model: PooledSettings,
    pub data: Dataset,
    pub network: PooledNetwork,
    pub tables: [Table; 2],
}

impl Job {
    pub fn new(settings: &Settings, data: Dataset) -> Result<Self> {
        let (model, train) = (settings.section::<PooledSettings>()?, &settings.train);
        let width = model.factors as usize;
        let init = RowInit {
            seed: train.seed,
            std: model.init_std as f32,
            random_columns: width,
            first_column: 0,
        };
        let items = Table {
            spec: TableSpec {
                name: "item".into(),
                width,
                optimizer: train.optimizer.for_rows(),
                weight_decay: 0.0,
                init,
                lifetime: Lifetime::FOREVER,
            },
            rows: data.items().into(),
            kind: TableKind::Shared,
            step_keys: most_entries(settings.groups_per_step())
                + NegativeSampler::count(settings, data.items()),
        };
        let gates = sparsemill_nn::dense_table("dense", [GATE_ROWS, width], train);
        let network = PooledNetwork { decays: if data.has_order() { &DECAYS } else { &[] } };
        Ok(Self { settings: settings.clone(), model, data, network, tables: [items, gates] })
    }

    pub fn width(&self) -> usize {
        self.model.factors as usize
    }

    /// The users that a worker trains and evaluates.
    pub fn users_of(&self, rank: u32) -> Range<u32> {
        sparsemill_ranking::users_of(&self.settings, &self.data, rank)
    }

    /// Those that a worker trains on in an epoch.
    pub fn positives_of(&self, rank: u32) -> u64 {
        self.users_of(rank).map(|user| trained_len(self.data.history_of(user)) as u64).sum()
    }

    /// Training compares items as if they were equally popular, so scoring adds popularity back.
    pub fn biases(&self) -> Vec<f32> {
        let bias = |&count: &u32| (self.model.popularity * log_count(count)) as f32;
        self.data.item_counts().iter().map(bias).collect()
    }
}
