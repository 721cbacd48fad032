//! Ranks held-out items with scores from a GPU.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::metrics::Counts;
use sparsemill_cuda::{DeviceRows, Source};
use sparsemill_kernels::Team;
use sparsemill_ranking::Evaluation;

use super::batch::SlotBatch;
use super::network::Network;
use crate::shape::{Shape, TABLES};

/// How many candidates a thread lists for the GPU at a time.
const BATCH_SAMPLES: usize = 1 << 20;

/// The threads list the candidates, and the GPU scores them. It ranks them too, unless the host
/// needs the scores. `first_user` is the one in slot 0 of the users' table.
pub fn evaluate(
    evaluation: &Evaluation,
    team: &mut Team,
    users: Range<u32>,
    (network, shape): (&mut Network, &Shape),
    (tables, first_user): ([&DeviceRows; TABLES], u32),
) -> Result<Counts> {
    let (group_len, threads) = (network.config.group_len, team.threads());
    let round_users = threads * BATCH_SAMPLES.div_ceil(evaluation.list_len() + group_len);
    let recorders = evaluation.recorders(threads).into_iter();
    let mut parts = Vec::from_iter(recorders.map(|recorder| (SlotBatch::default(), recorder)));
    for round in evaluation.users_in(users).chunks(round_users) {
        let shares = Vec::from_iter(round.chunks(round.len().div_ceil(threads)));
        team.each(&mut parts, |thread, (batch, recorder)| {
            batch.clear();
            batch.dense_slots.extend(0..shape.dense_rows() as u32);
            for &user in shares.get(thread).copied().unwrap_or_default() {
                batch.push_list(group_len, user - first_user, recorder.candidates(user));
            }
        });
        for ((batch, recorder), users) in parts.iter_mut().zip(shares) {
            let sources = tables.map(Source::Device);
            if evaluation.needs_only_ranks(users) {
                let ranks = network.ranks(batch, sources)?.into_iter();
                ranks.for_each(|rank| recorder.record_rank(rank as usize));
            } else {
                let logits = network.logits(batch, sources)?;
                for (&user, (places, items)) in users.iter().zip(batch.lists()) {
                    recorder.record_scores(user, items, &logits[places]);
                }
            }
        }
    }
    Ok(evaluation.total(parts.iter().map(|(_, recorder)| recorder)))
}
