//! An NCF job, as the worker's training loop sees it.

use std::ops::Range;
use std::path::Path;

use sparsemill_core::Result;
use sparsemill_core::metrics::Counts;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{ALL_NEGATIVES, Settings};
use sparsemill_kernels::Team;
use sparsemill_ranking::{Evaluation, interactions_of, saved};
use sparsemill_store::tensors::{ReadRows, Tensor};
use sparsemill_worker::{Assignment, MayGoOn, Model, RowSource, Share, Table};

use crate::gpu::Replay;
use crate::job::Job;
use crate::sample::Sampler;
use crate::scorer::NcfScorer;
use crate::shape::{DENSE, ITEMS, TABLES, USERS};
use crate::tables::initial_dense_rows;
use crate::warm_start::WarmStart;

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
        let owned_keys = self.users_of(rank);
        let Range { start, end } = interactions_of(&self.data, &owned_keys);
        Share { groups: end - start, owned_keys }
    }

    fn host_bytes(&self, share: &Share, threads: usize) -> u64 {
        // Each thread has the dense weights in three layouts, and their gradient in two. Evaluation
        // has the items' weights, the messages that bring them, and two layouts for a product.
        let shape = &self.model.shape;
        let has_product = shape.tower_columns == 0 && self.settings.eval.negatives == ALL_NEGATIVES;
        let copies = if has_product { 4 } else { 2 };
        let floats = threads * 5 * shape.dense_len()
            + copies * self.data.items() as usize * shape.row_width();
        let sampler = match self.model.shares_negatives {
            true => sparsemill_nn::step_bytes(&self.settings, &self.tables, threads),
            false => {
                Sampler::memory_bytes(&self.data, &share.owned_keys, self.settings.data.negatives)
            }
        };
        (floats * size_of::<f32>()) as u64 + sampler
    }

    fn gpu_bytes(&self) -> usize {
        match self.settings.cluster {
            _ if self.model.shares_negatives => sparsemill_nn::cuda::memory_bytes(
                (&self.settings, &self.tables),
                (self.data.train_items().len(), self.data.items()),
                |_| 0,
            ),
            None => Replay::memory_bytes(self.data.users() as usize, self.data.train_items().len()),
            // Evaluation copies the items' weights.
            Some(_) => self.data.items() as usize * self.model.shape.row_width() * size_of::<f32>(),
        }
    }

    fn first_rows(&self, load: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()> {
        let Some(start) = WarmStart::open(self)? else {
            return load(DENSE, &initial_dense_rows(&self.settings, &self.model));
        };
        let set_rows = start.rows()?;
        (0..TABLES).try_for_each(|table| {
            load(table, &|first, rows| {
                set_rows(table, first, rows);
                Ok(())
            })
        })
    }

    fn evaluate(
        &self,
        Assignment { rank, level, .. }: Assignment,
        weights: &mut dyn ReadRows,
        team: &mut Team,
        may_go_on: MayGoOn,
    ) -> Result<Option<Counts>> {
        let [items, dense] =
            [ITEMS, DENSE].map(|table| weights.read(table, 0..self.tables[table].rows as u32));
        let (shape, job) = (&self.model.shape, (&self.settings, &self.data));
        let mut scorer = NcfScorer::new(shape, [Vec::new(), items?, dense?]);
        Evaluation::in_chunks(
            job,
            self.users_of(rank),
            shape.row_width(),
            may_go_on,
            |split, chunk| {
                scorer.set_users(chunk.start, weights.read(USERS, chunk.clone())?);
                Ok(split.score(&scorer, chunk, level, team))
            },
        )
    }

    fn tensors(&self, users: Range<u32>) -> Vec<Tensor> {
        self.model.shape.tensors([users, 0..self.data.items()])
    }

    fn save(&self, run: &Path, epoch: u32, weights: &mut dyn ReadRows, _: &mut Team) -> Result<()> {
        let tensors = self.tensors(0..self.data.users());
        saved::write(run, (&self.settings, &self.data), epoch, (&tensors, weights))
    }
}
