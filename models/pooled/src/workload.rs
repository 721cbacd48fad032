//! A job, as the commands and the training loop see it.

use std::ops::Range;
use std::path::Path;

use sparsemill_core::metrics::{Counts, Metrics};
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_datasets::Dataset;
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Data, Host, Workload};
use sparsemill_kernels::Team;
use sparsemill_ranking::saved::{self, SavedRecommender, WithBiases};
use sparsemill_store::tensors::{ReadRows, Tensor};
use sparsemill_worker::{Assignment, Engine, MayGoOn, Model, RowSource, Share, Table, Worker};

use crate::chunks::most_entries;
use crate::first_weights;
use crate::job::Job;
use crate::network::{GATES, ITEMS};
use crate::sample::Sampler;
use crate::saved::{BIASES, read_tables, tensors};
use crate::scorer::PooledScorer;

impl Workload for Job {
    fn data(&self) -> &dyn Data {
        &self.data
    }

    fn with_data(&self, settings: &Settings, data: Dataset) -> Result<Box<dyn Workload>> {
        Ok(Box::new(Self::new(settings, data)?))
    }

    fn check(&self, resumes: bool) -> Result<Vec<Notice>> {
        if (0..self.settings.workers()).all(|rank| self.positives_of(rank) == 0) {
            return Err(Failure::input(
                "no user has two items to train on, so model.kind pooled has nothing to learn from; \
                 check that data.columns.user names the users, or set model.kind to mf",
            ));
        }
        if !resumes {
            first_weights::open_earlier(self)?;
        }
        sparsemill_ranking::check(&self.settings, &self.data, resumes)
    }

    fn train(&self, worker: Worker, engine: Engine) -> Result<()> {
        let sampler = Sampler::new(self, worker.assignment.rank);
        sparsemill_nn::train(worker, engine, sampler, &self.network)
    }

    fn evaluate_saved(&self, model: &SavedModel, host: &dyn Host) -> Result<Metrics> {
        let model = &SavedRecommender::new(model)?;
        sparsemill_ranking::evaluate_saved_vectors(
            (&self.settings, &self.data),
            model,
            host,
            |data| {
                let mut tables = read_tables(model, &self.model)?;
                for table in [ITEMS, BIASES] {
                    tables[table] = model.rows_for((data, saved::ITEMS), &tables[table])?;
                }
                Ok(PooledScorer::new(tables, self.width(), self.model.temperature))
            },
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

    fn data_identity(&self) -> DataIdentity {
        self.data.identity()
    }

    fn share(&self, rank: u32) -> Share {
        Share { groups: self.positives_of(rank), owned_keys: self.users_of(rank) }
    }

    fn host_bytes(&self, share: &Share, threads: usize) -> u64 {
        // Evaluation has the items' rows as they are read, normalized, and laid out for a product.
        let evaluation = 3 * self.data.items() as usize * self.width() * size_of::<f32>();
        evaluation as u64
            + Sampler::memory_bytes(share.owned_keys.len(), share.groups)
            + sparsemill_nn::step_bytes(&self.settings, &self.tables, threads)
    }

    fn gpu_bytes(&self) -> usize {
        sparsemill_nn::cuda::memory_bytes(
            (&self.settings, &self.tables),
            (self.data.train_items().len(), self.data.items()),
            most_entries,
        )
    }

    fn first_rows(&self, load: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()> {
        first_weights::load(self, load)
    }

    fn evaluate(
        &self,
        Assignment { rank, level, .. }: Assignment,
        weights: &mut dyn ReadRows,
        team: &mut Team,
        may_go_on: MayGoOn,
    ) -> Result<Option<Counts>> {
        let [rows, gates] =
            [ITEMS, GATES].map(|table| weights.read(table, 0..self.tables[table].rows as u32));
        let scorer = &PooledScorer::new(
            [rows?, gates?, self.biases()],
            self.width(),
            self.model.temperature,
        );
        sparsemill_ranking::evaluate(
            &self.settings,
            &self.data,
            scorer,
            self.users_of(rank),
            level,
            team,
            may_go_on,
        )
    }

    fn tensors(&self, _: Range<u32>) -> Vec<Tensor> {
        tensors(self.data.items(), self.width()).into_iter().take(BIASES).collect()
    }

    fn save(&self, run: &Path, epoch: u32, trained: &mut dyn ReadRows, _: &mut Team) -> Result<()> {
        let (tensors, weights) = (
            tensors(self.data.items(), self.width()),
            &mut WithBiases { trained, table: BIASES, biases: self.biases() },
        );
        saved::write(run, (&self.settings, &self.data), epoch, (&tensors, weights))
    }
}
