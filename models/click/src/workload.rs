//! A job, as the commands and the training loop see it.

use std::ops::Range;
use std::path::Path;

use sparsemill_core::metrics::{Counts, Metrics};
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{Holdout, Settings, Source};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_datasets::clicks::Split;
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Data, Host, Workload};
use sparsemill_kernels::Team;
use sparsemill_store::tensors::{ReadRows, Tensor};
use sparsemill_worker::{
    Assignment, Engine, LoadOpenRows, MayGoOn, Model, RowSource, Sampler as _, Share, Table, Worker,
};

use crate::architecture::EMBEDDING;
use crate::evaluation::{CHUNK_ROWS, Measured, evaluate};
use crate::first_weights;
use crate::job::Job;
use crate::metrics::{METRICS, TEST, VALIDATION, empty_counts, loss_of_one_class};
use crate::predictor::LoadedModel;
use crate::sample::Sampler;
use crate::saved::{self, Description, Saved};

/// What a key takes of a batch, with its weight, its place and its slot.
const KEY_BYTES: usize = 32;
/// The steps that are sampled and not yet taken, but for those that a cache looks ahead to.
const QUEUED_STEPS: usize = 8;

impl Job {
    /// A worker's part of the held-out rows.
    fn held_out(&self, rank: u32, workers: u32) -> Vec<Measured> {
        let splits = [(VALIDATION, Split::Validation), (TEST, Split::Test)];
        let splits = &splits[..if self.settings.eval.validation_only { 1 } else { 2 }];
        let part = |&(prefix, split): &(_, Split)| {
            let all_rows = self.log.rows(split);
            let boundary = |rank: u32| all_rows * u64::from(rank) / u64::from(workers);
            Measured { prefix, split, positions: boundary(rank)..boundary(rank + 1), all_rows }
        };
        splits.iter().map(part).collect()
    }

    /// What the tensors of a step take, when `threads` each take `samples` at once.
    fn tensor_bytes(&self, threads: usize, samples: usize) -> usize {
        let (architecture, rows) = (&self.architecture, &self.tables[EMBEDDING]);
        // The dense weights come as rows, as layers, transposed, and with two forms of gradients.
        let dense = 6 * architecture.dense_size().iter().product::<usize>();
        let touched = 2 * rows.step_keys.min(rows.rows as usize) * (rows.spec.width + 8);
        (threads * (dense + samples * architecture.sample_floats()) + touched) * size_of::<f32>()
    }
}

impl Workload for Job {
    fn data(&self) -> &dyn Data {
        &self.log
    }

    fn check(&self, resumes: bool) -> Result<Vec<Notice>> {
        let (summary, mut notices) = (self.log.summary(), Vec::new());
        if summary.training_rows == 0 {
            return Err(Failure::input("no row is left to train on; set data.holdout to none"));
        }
        let is_evaluated = self.settings.eval.every != 0;
        if is_evaluated && self.settings.data.has_validation() && !self.log.can_validate() {
            notices.push(Notice::warning(
                "the validation rows do not have both classes, so the last epoch is kept",
            ));
        }
        if is_evaluated
            && self.log.can_test()
            && !(1..summary.test_rows).contains(&summary.test_positives)
        {
            notices.push(Notice::warning("the test rows have only one class, so they have no AUC"));
        }
        let earlier = if resumes { None } else { first_weights::open_earlier(&self.settings)? };
        if let Some(Saved { description, .. }) = earlier
            && description.source_fingerprint == self.log.source_fingerprint()
            && description.split_fingerprint != self.log.identity().fingerprint
            && [&self.settings.data.holdout, &self.settings.data.validation]
                .iter()
                .any(|it| matches!(it, Holdout::Share(_)))
        {
            return Err(Failure::input(
                "the model of train.init_from was trained on rows that this job holds out; split \
                 them as its job did, or set data.holdout to none",
            ));
        }
        Ok(notices)
    }

    fn train(&self, worker: Worker, engine: Engine) -> Result<()> {
        let sampler = Sampler::new(self, worker.assignment.rank);
        sparsemill_nn::train(worker, engine, sampler, &self.architecture)
    }

    fn evaluate_saved(&self, model: &SavedModel, host: &dyn Host) -> Result<Metrics> {
        let model = &mut LoadedModel::new(Saved::open(model)?)?;
        let (description, log) = (&model.saved.description, &self.log);
        let is_own_split = description.split_fingerprint == log.identity().fingerprint;
        let is_from_followed_folder = description.followed
            && matches!((&model.saved.settings.data.source, &self.settings.data.source), (Source::Path(folder), Source::Path(path)) if path.starts_with(folder));
        let parts = if is_own_split && log.rows(Split::Test) + log.rows(Split::Validation) > 0 {
            self.held_out(0, 1)
        } else if description.source_fingerprint == log.source_fingerprint()
            || is_from_followed_folder
        {
            return Err(Failure::input(
                "the model was trained on these rows, and none that it held out are among them; \
                 --data scores it on rows that it has not seen",
            ));
        } else {
            let (splits, all_rows) =
                ([Split::Training, Split::Validation, Split::Test], log.summary().rows);
            host.qualify("These are other rows than the model's own, so all of them are scored")?;
            splits
                .map(|split| Measured {
                    prefix: TEST,
                    split,
                    positions: 0..log.rows(split),
                    all_rows,
                })
                .into()
        };
        let (counts, team) = (
            empty_counts(description.base_rate),
            &mut Team::new(self.settings.train.threads_among(1))?,
        );
        let counts =
            evaluate(self, (parts, counts), model, (host.level(), team), &mut || Ok(true))?;
        let metrics = (METRICS.compute)(&counts.unwrap_or_default());
        if let Some(loss) = loss_of_one_class(&metrics) {
            host.qualify(&format!(
                "The rows have only one class, so they have no AUC; their log loss is {loss:.4}"
            ))?;
        }
        Ok(metrics)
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
        self.log.identity()
    }

    fn share(&self, rank: u32) -> Share {
        // A followed folder has no rows yet, but its steps will be full.
        let least = if self.settings.data.follow { self.settings.groups_per_step() } else { 0 };
        Share { groups: Sampler::new(self, rank).samples().max(least as u64), owned_keys: 0..0 }
    }

    fn host_bytes(&self, _: &Share, threads: usize) -> u64 {
        const TILE_ROWS: usize = 128;
        let evaluated = threads * CHUNK_ROWS as usize * self.architecture.fields;
        let keys = QUEUED_STEPS * self.tables[EMBEDDING].step_keys + 4 * evaluated;
        (keys * KEY_BYTES + 2 * self.tensor_bytes(threads, TILE_ROWS)) as u64
    }

    fn gpu_bytes(&self) -> usize {
        let lists = 4 * self.tables[EMBEDDING].step_keys * KEY_BYTES;
        let floats = self.tensor_bytes(1, self.settings.groups_per_step()) / size_of::<f32>();
        lists / 4 * 5 + sparsemill_nn::cuda::layer_bytes(&self.settings, floats)
    }

    fn first_rows(&self, load: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()> {
        first_weights::load_dense(self, load)
    }

    fn first_open_rows(&self, rank: u32, load: LoadOpenRows) -> Result<()> {
        first_weights::load_rows(self, rank, load)
    }

    fn evaluate(
        &self,
        Assignment { rank, level, .. }: Assignment,
        weights: &mut dyn ReadRows,
        team: &mut Team,
        may_go_on: MayGoOn,
    ) -> Result<Option<Counts>> {
        if self.settings.data.follow {
            let mut counts = empty_counts(self.base_rate());
            counts.absorb(&std::mem::take(&mut *self.scores.lock().map_err(Failure::run)?));
            return Ok(Some(counts));
        }
        let parts = (self.held_out(rank, self.settings.workers()), empty_counts(self.base_rate()));
        evaluate(self, parts, weights, (level, team), may_go_on)
    }

    fn tensors(&self, _: Range<u32>) -> Vec<Tensor> {
        self.architecture.tensors()
    }

    fn save(
        &self,
        run: &Path,
        epoch: u32,
        weights: &mut dyn ReadRows,
        team: &mut Team,
    ) -> Result<()> {
        let DataIdentity { fingerprint, size, .. } = self.log.identity();
        let description = Description {
            keys: weights.count_keys(EMBEDDING)?,
            synthetic_data: self.log.summary().synthetic,
            data_size: size,
            base_rate: self.base_rate(),
            split_fingerprint: fingerprint,
            source_fingerprint: self.log.source_fingerprint(),
            features: self.log.schema().clone(),
            followed: self.settings.data.follow,
        };
        saved::write(
            run,
            (&self.settings, &self.architecture),
            (&description, epoch),
            weights,
            team,
        )
    }
}
