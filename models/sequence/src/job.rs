//! A job's settings, data and tables.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::settings::{Lifetime, Settings};
use sparsemill_datasets::Dataset;
use sparsemill_nn::{NegativeSampler, dense_table, log_count};
use sparsemill_store::{RowInit, TableSpec};
use sparsemill_worker::{Table, TableKind};

use crate::block::BlockShape;
use crate::network::{ITEMS, SasRec};
use crate::settings::Keys;

pub struct Job {
    pub settings: Settings,
    pub keys: Keys,
    pub data: Dataset,
    pub network: SasRec,
    pub tables: Vec<Table>,
}

impl SasRec {
    pub fn of(keys: &Keys) -> Self {
        Self { shape: BlockShape::of(keys), blocks: ITEMS + 1..ITEMS + 1 + keys.blocks as usize }
    }
}

impl Job {
    pub fn new(settings: &Settings, data: Dataset) -> Result<Self> {
        let (keys, train) = (settings.section::<Keys>()?, &settings.train);
        let (network, width) = (SasRec::of(&keys), keys.factors as usize);
        let init = RowInit {
            seed: train.seed,
            std: keys.init_std as f32,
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
            step_keys: 2 * most_positions(settings, &keys)
                + NegativeSampler::count(settings, data.items()),
        };
        let block = |at| dense_table(&format!("block{at}"), network.shape.dense_size(), train);
        let tables = [items].into_iter().chain((0..keys.blocks).map(block)).collect();
        Ok(Self { settings: settings.clone(), keys, data, network, tables })
    }

    /// The users that a worker trains and evaluates.
    pub fn users_of(&self, rank: u32) -> Range<u32> {
        sparsemill_ranking::users_of(&self.settings, &self.data, rank)
    }

    /// A user's events that are trained on, oldest first.
    pub fn sequence_of(&self, user: u32) -> &[u32] {
        self.data.sequence_of(user, self.data.history_of(user).len())
    }

    /// Those that a worker predicts in an epoch: all but each user's first.
    pub fn positions_of(&self, rank: u32) -> u64 {
        self.users_of(rank).map(|user| self.sequence_of(user).len().saturating_sub(1) as u64).sum()
    }

    /// What each item's logit has beside the cosine.
    pub fn biases(&self) -> Vec<f32> {
        self.data
            .item_counts()
            .iter()
            .map(|&count| (self.keys.popularity * log_count(count)) as f32)
            .collect()
    }
}

/// A step takes each window whole, so its last may reach beyond the batch size.
pub fn most_positions(settings: &Settings, keys: &Keys) -> usize {
    settings.groups_per_step() + keys.max_length as usize
}
