//! A job, as the commands and the training loop see it.

use std::ops::Range;
use std::path::Path;

use sparsemill_core::metrics::{Counts, Metrics};
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{Order, Settings};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_datasets::Dataset;
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Data, Host, Workload};
use sparsemill_kernels::Team;
use sparsemill_ranking::saved::{SavedRecommender, WithBiases, write_with_repeats};
use sparsemill_store::tensors::{ReadRows, Tensor};
use sparsemill_worker::{Assignment, Engine, MayGoOn, Model, RowSource, Share, Table, Worker};

use crate::job::{Job, most_positions};
use crate::network::ITEMS;
use crate::sample::Sampler;
use crate::saved::{SavedWeights, tensors};
use crate::{first_weights, lacks_times, scorer};

/// About the positions of a tile on the CPU, beyond its last window.
const TILE_ROWS: usize = 360;
/// The activations of a run of users in an evaluation.
const EVALUATION_FLOATS: usize = 1 << 23;

impl Job {
    /// The floats of the blocks' weights and activations, for one who has `positions` under way.
    fn block_floats(&self, positions: usize) -> usize {
        let (shape, blocks) = (self.network.shape, self.keys.blocks as usize);
        // The weights come as rows, as layers, transposed, and with two forms of gradients.
        let of_block = 6 * shape.weights() + positions * shape.position_floats();
        match self.settings.shards_dense_weights() {
            true => {
                of_block + 2 * shape.weights() + blocks * positions * self.keys.factors as usize
            }
            false => blocks * of_block,
        }
    }
}

impl Workload for Job {
    fn data(&self) -> &dyn Data {
        &self.data
    }

    fn with_data(&self, settings: &Settings, data: Dataset) -> Result<Box<dyn Workload>> {
        Ok(Box::new(Self::new(settings, data)?))
    }

    fn check(&self, resumes: bool) -> Result<Vec<Notice>> {
        let Self { settings, data, .. } = self;
        if (0..settings.workers()).all(|rank| self.positions_of(rank) == 0) {
            return Err(Failure::input(
                "no user has two events to train on, so model.kind sasrec has nothing to learn from; \
                 check that data.columns.user names the users, or set model.kind to mf",
            ));
        }
        if !data.has_order() {
            let cause = match settings.data.table.order {
                Order::None => "data.order is none",
                _ => "each user's times all tie, or are those of a single item",
            };
            return Err(Failure::input(format!(
                "{cause}, so model.kind sasrec has no order to learn; if the rows are in the order of \
                 events, set data.order to rows, and otherwise set model.kind to pooled"
            )));
        }
        if !resumes {
            first_weights::open_earlier(self)?;
        }
        let mut notices = sparsemill_ranking::check(settings, data, resumes)?;
        if lacks_times(settings, data) {
            notices.push(Notice::info(
                "There is no time column, so the order of the rows is taken as that of the events",
            ));
        }
        Ok(notices)
    }

    fn train(&self, worker: Worker, engine: Engine) -> Result<()> {
        let sampler = Sampler::new(self, worker.assignment.rank);
        sparsemill_nn::train_blocks(worker, engine, sampler, &self.network)
    }

    fn evaluate_saved(&self, model: &SavedModel, host: &dyn Host) -> Result<Metrics> {
        let model = &SavedRecommender::new(model)?;
        sparsemill_ranking::evaluate_saved_vectors(
            (&self.settings, &self.data),
            model,
            host,
            |data| SavedWeights::open(model, &self.keys)?.scorer(Some(data), host.level()),
        )
    }
}

impl Model for Job {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn tables(&self) -> &[Table] {
        &self.tables
    }

    fn blocks(&self) -> Range<usize> {
        self.network.blocks.clone()
    }

    fn data_identity(&self) -> DataIdentity {
        self.data.identity()
    }

    fn share(&self, rank: u32) -> Share {
        Share { groups: self.positions_of(rank), owned_keys: self.users_of(rank) }
    }

    fn host_bytes(&self, share: &Share, threads: usize) -> u64 {
        let Self { settings, keys, data, tables, .. } = self;
        let slice = settings.groups_per_step().min(share.groups as usize) / threads;
        let tile = if settings.shards_dense_weights() { slice } else { slice.min(TILE_ROWS) };
        let blocks = threads * self.block_floats(tile + keys.max_length as usize);
        // Evaluation has the items' rows as they are read, normalized, and laid out for a product.
        let evaluation = 3 * data.items() as usize * keys.factors as usize
            + EVALUATION_FLOATS
            + 4 * threads * self.network.shape.weights();
        ((blocks + evaluation) * size_of::<f32>()) as u64
            + Sampler::memory_bytes(share.owned_keys.len(), share.groups, keys.max_length)
            + sparsemill_nn::step_bytes(settings, &tables[..=ITEMS], threads)
    }

    fn gpu_bytes(&self) -> usize {
        let sizes = (
            self.data.summary().rows_read.max(self.data.summary().interactions) as usize,
            self.data.items(),
        );
        let blocks = self.block_floats(most_positions(&self.settings, &self.keys).min(sizes.0));
        sparsemill_nn::cuda::memory_bytes(
            (&self.settings, &self.tables[..=ITEMS]),
            sizes,
            |positions| 6 * positions,
        ) + sparsemill_nn::cuda::layer_bytes(&self.settings, blocks)
    }

    fn first_rows(&self, load: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()> {
        first_weights::load(self, load)
    }

    fn evaluate(
        &self,
        assignment: Assignment,
        weights: &mut dyn ReadRows,
        team: &mut Team,
        may_go_on: MayGoOn,
    ) -> Result<Option<Counts>> {
        scorer::evaluate((self, assignment), weights, team, may_go_on)
    }

    fn tensors(&self, _: Range<u32>) -> Vec<Tensor> {
        let all = tensors(&self.keys, self.data.items()).into_iter();
        all.filter(|tensor| tensor.table < self.tables.len()).collect()
    }

    fn save(&self, run: &Path, epoch: u32, trained: &mut dyn ReadRows, _: &mut Team) -> Result<()> {
        let weights = &mut WithBiases { trained, table: self.tables.len(), biases: self.biases() };
        let tensors = &tensors(&self.keys, self.data.items());
        write_with_repeats(run, (&self.settings, &self.data), epoch, (tensors, weights))
    }
}
