//! Ranks each user's held-out item among its negatives, by the model and by popularity.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::metrics::Counts;
use sparsemill_core::settings::{ALL_NEGATIVES, Settings};
use sparsemill_kernels::{Rows, SimdLevel, Team};
use sparsemill_worker::MayGoOn;

use crate::cpu::Network;
use crate::job::Job;
use crate::metrics::{POPULARITY, TEST, VALIDATION, count_rank, empty_counts};
use crate::sample::{Candidates, Target};
use crate::top::top_k;

/// Gives tiles long enough for the default 100 candidates.
pub const SCORING_GROUP_LEN: usize = 25;
const CHUNK_FLOATS: usize = 1 << 21;
const CHUNK_SCORES: usize = 1 << 25;

/// The weights that ranking a run of users needs, in the data's numbering.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    /// The rows of those users only.
    pub users: &'a [f32],
    pub items: &'a [f32],
    pub dense: &'a [f32],
}

#[derive(Clone, Copy)]
pub struct Scorer<'a> {
    pub job: &'a Job,
    pub target: Target,
}

impl<'a> Scorer<'a> {
    /// Has `rank` evaluate `users` on the test items and on the validation ones, in runs whose rows
    /// are few enough to be copied at once, and that take a second or so. Returns `None` if it is
    /// stopped between two runs.
    pub fn in_chunks(
        job: &'a Job,
        users: Range<u32>,
        may_go_on: MayGoOn,
        mut rank: impl FnMut(Self, Range<u32>) -> Result<Counts>,
    ) -> Result<Option<Counts>> {
        let (summary, mut total) = (job.data.summary(), Counts::default());
        let splits = [
            (Target::Test, summary.evaluated_users),
            (Target::Validation, summary.validated_users),
        ];
        for (target, _) in splits.into_iter().filter(|&(_, users)| users > 0) {
            let scorer = Self { job, target };
            let len = CHUNK_FLOATS
                .div_ceil(job.model.shape.row_width())
                .min(CHUNK_SCORES.div_ceil(scorer.list_len()));
            for first in users.clone().step_by(len) {
                if !may_go_on()? {
                    return Ok(None);
                }
                total
                    .absorb(&rank(scorer, first..first.saturating_add(len as u32).min(users.end))?);
            }
        }
        Ok(Some(total))
    }

    pub fn evaluate(
        self,
        level: SimdLevel,
        team: &mut Team,
        users: Range<u32>,
        weights: Weights,
    ) -> Counts {
        let (shape, threads) = (&self.job.model.shape, team.threads());
        let mut parts = vec![Counts::default(); threads];
        team.each(&mut parts, |thread, counts| {
            let (mut network, width) =
                (Network::new(level, shape, SCORING_GROUP_LEN), shape.row_width());
            network.load(weights.dense);
            let (mut candidates, mut logits) = (self.candidates(), Vec::new());
            let rows = users.clone().zip(weights.users.chunks_exact(width));
            for (user, row) in rows.skip(thread).step_by(threads) {
                let Some(items) = candidates.of(user) else { continue };
                logits.resize(items.len(), 0.0);
                network.score(row, Rows::new(weights.items, width, width), items, &mut logits);
                self.record_logits(items, &logits, counts);
                self.record_popularity(items, counts);
            }
        });
        self.total(&parts)
    }

    pub fn total<'c>(self, parts: impl IntoIterator<Item = &'c Counts>) -> Counts {
        let mut total = empty_counts(&self.job.settings.eval, self.job.data.items());
        parts.into_iter().for_each(|part| total.absorb(part));
        total
    }

    /// At most, the items among which one user's is ranked.
    pub fn list_len(self) -> usize {
        self.job.settings.eval.negatives.min(self.job.data.items()) as usize + 1
    }

    pub fn ranks_all(self) -> bool {
        self.job.settings.eval.negatives == ALL_NEGATIVES
    }

    pub fn candidates(self) -> Candidates<'a> {
        let Settings { eval, data, .. } = &self.job.settings;
        Candidates::new(&self.job.data, self.target, eval.negatives, data.seed)
    }

    pub fn record_rank(self, rank: usize, counts: &mut Counts) {
        count_rank(counts, self.ranker(), rank, self.job.settings.eval.k as usize);
    }

    /// `items` has the held-out one first.
    pub fn record_logits(self, items: &[u32], logits: &[f32], counts: &mut Counts) {
        self.record(self.ranker(), items, logits.iter().map(|&logit| logit.into()), counts);
    }

    /// The baseline is measured on the test items only.
    pub fn record_popularity(self, items: &[u32], counts: &mut Counts) {
        if self.target == Target::Test {
            let seen_by = self.job.data.item_counts();
            self.record(
                POPULARITY,
                items,
                items.iter().map(|&item| seen_by[item as usize].into()),
                counts,
            );
        }
    }

    fn ranker(self) -> &'static str {
        if self.target == Target::Test { TEST } else { VALIDATION }
    }

    fn record(
        self,
        ranker: &str,
        items: &[u32],
        scores: impl Iterator<Item = f64> + Clone,
        counts: &mut Counts,
    ) {
        let k = self.job.settings.eval.k as usize;
        count_rank(counts, ranker, rank_of_first(scores.clone()), k);
        if self.ranks_all() && self.target == Target::Test {
            let top = top_k(items.iter().copied().zip(scores), k);
            top.into_iter().for_each(|(item, _)| counts.insert(ranker, item as usize));
        }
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
