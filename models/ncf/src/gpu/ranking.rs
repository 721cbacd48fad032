//! Ranks held-out items with scores from a GPU.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::metrics::Counts;
use sparsemill_cuda::{DeviceRows, Source};
use sparsemill_kernels::Team;

use super::batch::SlotBatch;
use super::network::Network;
use crate::ranking::Scorer;
use crate::shape::TABLES;

/// How many candidates a thread lists for the GPU at a time.
const BATCH_SAMPLES: usize = 1 << 20;

/// The threads list the candidates, and the GPU scores them. It ranks them too, unless the host
/// needs the scores for coverage. `first_user` is the one in slot 0 of the users' table.
pub fn evaluate(
    scorer: Scorer,
    team: &mut Team,
    users: Range<u32>,
    network: &mut Network,
    (tables, first_user): ([&DeviceRows; TABLES], u32),
) -> Result<Counts> {
    let (group_len, threads) = (network.config.group_len, team.threads());
    let round_users = threads * BATCH_SAMPLES.div_ceil(scorer.list_len() + group_len);
    let mut parts = vec![(SlotBatch::default(), Counts::default()); threads];
    for first in users.clone().step_by(round_users) {
        team.each(&mut parts, |thread, (batch, counts)| {
            batch.clear();
            batch.dense_slots.extend(0..scorer.job.model.shape.dense_rows() as u32);
            let mut candidates = scorer.candidates();
            for user in (first..users.end).take(round_users).skip(thread).step_by(threads) {
                let Some(items) = candidates.of(user) else { continue };
                batch.push_list(group_len, user - first_user, items);
                scorer.record_popularity(items, counts);
            }
        });
        for (batch, counts) in parts.iter_mut().filter(|(batch, _)| !batch.is_empty()) {
            let sources = tables.map(Source::Device);
            if scorer.ranks_all() {
                let logits = network.logits(batch, sources)?;
                batch.lists().for_each(|(places, items)| {
                    scorer.record_logits(items, &logits[places], counts)
                });
            } else {
                let ranks = network.ranks(batch, sources)?.into_iter();
                ranks.for_each(|rank| scorer.record_rank(rank as usize, counts));
            }
        }
    }
    Ok(scorer.total(parts.iter().map(|(_, counts)| counts)))
}
