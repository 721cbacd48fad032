//! Ranks each user's held-out item among its negatives, by the model and by popularity.

use std::ops::Range;

use sparsemill_core::Failure;
use sparsemill_core::job::{Evaluation, RankCounts};
use sparsemill_core::settings::{ALL_NEGATIVES, Settings};
use sparsemill_cuda::{self as cuda, DeviceRows, SlotBatch, Source};
use sparsemill_datasets::Dataset;
use sparsemill_datasets::sample::{Candidates, Target};
use sparsemill_kernels::{Network, Rows, SimdLevel, Team};

use crate::top::top_k;
use crate::{TABLES, dense_rows};

/// Gives tiles long enough for the default 100 candidates.
pub(crate) const SCORING_GROUP_LEN: usize = 25;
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
    pub target: Target,
}

impl Scorer<'_> {
    /// An evaluation of no users yet.
    pub fn empty(&self) -> Evaluation {
        let (eval, items) = (&self.settings.eval, self.data.items());
        Evaluation { k: eval.k, negatives: eval.negatives, items, ..Evaluation::default() }
    }

    /// At most, the items among which one user's is ranked.
    pub fn list_len(&self) -> usize {
        self.settings.eval.negatives.min(self.data.items()) as usize + 1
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

    /// The threads list the candidates, and the GPU scores them. It ranks them too, unless the host
    /// needs the scores for coverage. `first_user` is the one in slot 0 of the users' table.
    pub fn evaluate_on_gpu(
        &self,
        team: &mut Team,
        users: Range<u32>,
        network: &mut cuda::Network,
        (tables, first_user): ([&DeviceRows; TABLES], u32),
    ) -> Result<Evaluation, Failure> {
        let (group_len, threads) = (network.config.group_len, team.threads());
        let round_users = threads * GPU_BATCH_SAMPLES.div_ceil(self.list_len() + group_len);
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
            for (batch, Evaluation { model, k, .. }) in
                parts.iter_mut().filter(|(batch, _)| !batch.is_empty())
            {
                let sources = tables.map(Source::Device);
                if self.ranks_all() {
                    let logits = network.logits(batch, sources)?;
                    for (places, items) in batch.lists() {
                        self.record(items, logits[places].iter().map(|&logit| logit.into()), model);
                    }
                } else {
                    let ranks = network.ranks(batch, sources)?.into_iter();
                    ranks.for_each(|rank| model.record(rank as usize, *k as usize));
                }
            }
        }
        let mut total = self.empty();
        parts.iter().for_each(|(_, part)| total.absorb(part));
        Ok(total)
    }

    fn ranks_all(&self) -> bool {
        self.settings.eval.negatives == ALL_NEGATIVES
    }

    fn candidates(&self) -> Candidates<'_> {
        let Settings { eval, data, .. } = self.settings;
        Candidates::new(self.data, self.target, eval.negatives, data.seed)
    }

    /// `items` has the held-out one first.
    fn record(
        &self,
        items: &[u32],
        scores: impl Iterator<Item = f64> + Clone,
        counts: &mut RankCounts,
    ) {
        let k = self.settings.eval.k as usize;
        counts.record(rank_of_first(scores.clone()), k);
        if self.ranks_all() {
            top_k(items.iter().copied().zip(scores), k)
                .into_iter()
                .for_each(|(item, _)| counts.cover(item));
        }
    }

    fn record_popularity(&self, items: &[u32], evaluation: &mut Evaluation) {
        let counts = self.data.item_counts();
        self.record(
            items,
            items.iter().map(|&item| counts[item as usize].into()),
            &mut evaluation.popularity,
        );
    }

    fn rank<'a>(
        &self,
        users: impl Iterator<Item = (u32, &'a [f32])>,
        weights: Weights,
    ) -> Evaluation {
        let shape = &self.settings.model.shape;
        let mut network = Network::new(self.level, shape, SCORING_GROUP_LEN);
        network.load(weights.dense);
        let item_rows = Rows::new(weights.items, shape.row_width(), shape.row_width());
        let (mut candidates, mut logits, mut evaluation) =
            (self.candidates(), Vec::new(), self.empty());
        for (user, row) in users {
            let Some(items) = candidates.of(user) else { continue };
            logits.resize(items.len(), 0.0);
            network.score(row, item_rows, items, &mut logits);
            self.record(items, logits.iter().map(|&logit| logit.into()), &mut evaluation.model);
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
