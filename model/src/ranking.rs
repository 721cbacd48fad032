//! Ranks each user's held-out item among its negatives, by the model and by popularity.

use std::ops::Range;

use sparsemill_core::Failure;
use sparsemill_core::job::Evaluation;
use sparsemill_core::settings::Settings;
use sparsemill_cuda::{self as cuda, DeviceRows, SlotBatch, Source};
use sparsemill_datasets::Dataset;
use sparsemill_datasets::sample::Candidates;
use sparsemill_kernels::{Network, Rows, SimdLevel, Team};

use crate::{TABLES, dense_rows};

/// Gives tiles long enough for the default 100 candidates.
const SCORING_GROUP_LEN: usize = 25;
/// How many candidates a thread lists for the GPU at a time.
const GPU_BATCH_SAMPLES: usize = 1 << 20;

/// The weights that ranking a run of users needs, in the data's numbering.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    /// The rows of those users only.
    pub users: &'a [f32],
    pub items: &'a [f32],
    pub dense: &'a [f32],
}

pub struct Scorer<'a> {
    pub settings: &'a Settings,
    pub data: &'a Dataset,
    pub level: SimdLevel,
}

impl Scorer<'_> {
    /// An evaluation of no users yet.
    pub fn empty(&self) -> Evaluation {
        let eval = &self.settings.eval;
        Evaluation { k: eval.k, negatives: eval.negatives, ..Evaluation::default() }
    }

    pub fn evaluate(&self, team: &mut Team, users: Range<u32>, weights: Weights) -> Evaluation {
        let threads = team.threads();
        let mut parts = vec![self.empty(); threads];
        team.each(&mut parts, |thread, part| {
            let rows = weights.users.chunks_exact(self.settings.model.shape.row_width());
            *part = self.rank(users.clone().zip(rows).skip(thread).step_by(threads), weights);
        });
        let mut total = self.empty();
        parts.iter().for_each(|part| total.absorb(part));
        total
    }

    /// The threads list the candidates, and the GPU scores and ranks them. `first_user` is the one
    /// in slot 0 of the users' table.
    pub fn evaluate_on_gpu(
        &self,
        team: &mut Team,
        users: Range<u32>,
        network: &mut cuda::Network,
        (tables, first_user): ([&DeviceRows; TABLES], u32),
    ) -> Result<Evaluation, Failure> {
        let (eval, group_len, threads) =
            (&self.settings.eval, network.blueprint.group_len, team.threads());
        let list_len = eval.negatives.min(self.data.items()) as usize + group_len;
        let round_users = threads * GPU_BATCH_SAMPLES.div_ceil(list_len);
        let mut parts = vec![(SlotBatch::default(), self.empty()); threads];
        for first in users.clone().step_by(round_users) {
            team.each(&mut parts, |thread, (batch, evaluation)| {
                batch.clear();
                batch.dense_slots.extend(0..dense_rows(&self.settings.model.shape));
                let mut candidates = self.candidates();
                for user in (first..users.end).take(round_users).skip(thread).step_by(threads) {
                    let Some(items) = candidates.of(user) else { continue };
                    batch.push_list(group_len, user - first_user, items);
                    self.record_popularity(items, evaluation);
                }
            });
            for (batch, evaluation) in parts.iter_mut().filter(|(batch, _)| !batch.is_empty()) {
                for rank in network.ranks(batch, tables.map(Source::Device))? {
                    evaluation.model.record(rank as usize, eval.k as usize);
                }
            }
        }
        let mut total = self.empty();
        parts.iter().for_each(|(_, part)| total.absorb(part));
        Ok(total)
    }

    fn candidates(&self) -> Candidates<'_> {
        Candidates::new(self.data, self.settings.eval.negatives, self.settings.data.seed)
    }

    fn record_popularity(&self, items: &[u32], evaluation: &mut Evaluation) {
        let counts = items.iter().map(|&item| f64::from(self.data.item_counts()[item as usize]));
        evaluation.popularity.record(rank_of_first(counts), self.settings.eval.k as usize);
    }

    fn rank<'a>(
        &self,
        users: impl Iterator<Item = (u32, &'a [f32])>,
        weights: Weights,
    ) -> Evaluation {
        let (shape, eval) = (&self.settings.model.shape, &self.settings.eval);
        let mut network = Network::new(self.level, shape, SCORING_GROUP_LEN);
        network.load(weights.dense);
        let item_rows = Rows::new(weights.items, shape.row_width(), shape.row_width());
        let (mut candidates, mut logits, mut evaluation) =
            (self.candidates(), Vec::new(), self.empty());
        for (user, row) in users {
            let Some(items) = candidates.of(user) else { continue };
            logits.resize(items.len(), 0.0);
            network.score(row, item_rows, items, &mut logits);
            evaluation
                .model
                .record(rank_of_first(logits.iter().map(|&l| l.into())), eval.k as usize);
            self.record_popularity(items, &mut evaluation);
        }
        evaluation
    }
}

/// Ties and NaN count against the first score, so that neither can pass for a hit.
fn rank_of_first(mut scores: impl Iterator<Item = f64>) -> usize {
    match scores.next().filter(|first| !first.is_nan()) {
        Some(first) => scores.filter(|&other| other >= first || other.is_nan()).count(),
        None => usize::MAX,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_and_nan_count_against_the_held_out_item() {
        assert_eq!(rank_of_first([2.0, 1.0, 3.0].into_iter()), 1);
        assert_eq!(rank_of_first([1.0, 1.0, 1.0].into_iter()), 2);
        assert_eq!(rank_of_first([1.0, f64::NAN, 0.0].into_iter()), 1);
        assert_eq!(rank_of_first([f64::NAN, 0.0].into_iter()), usize::MAX);
    }
}
