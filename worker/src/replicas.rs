//! Checks that the tables which every rank has are the same on all, to the bit.

use sparsemill_core::random::mix;
use sparsemill_core::{Failure, Result};

use crate::parameters::{ParameterStore, RowSlab};

const CHUNK_ROWS: u64 = 1 << 14;

/// Nothing but equal arithmetic keeps them so, and only worker 0's are saved.
pub fn check(store: &mut ParameterStore<impl RowSlab>) -> Result<()> {
    let Some(group) = store.group().cloned() else { return Ok(()) };
    let mut hash = 0;
    for (table, placement) in store.placements().to_vec().iter().enumerate() {
        let keys =
            placement.resident_keys().filter(|_| placement.is_among_ranks()).unwrap_or_default();
        for first in keys.clone().step_by(CHUNK_ROWS as usize) {
            let weights = store.weights(table, first..keys.end.min(first + CHUNK_ROWS))?;
            hash =
                weights.iter().fold(hash, |hash, weight| mix(hash ^ u64::from(weight.to_bits())));
        }
    }
    tracing::info!("the replicated weights hash to {hash:016x}");
    let (own, mut all) = ([hash as u32, (hash >> 32) as u32], Vec::new());
    group.ranks().all_gather_words(&own, &mut all)?;
    match all.chunks(own.len()).position(|theirs| theirs != &all[..own.len()]) {
        None => Ok(()),
        Some(rank) => Err(Failure::run(format!(
            "worker {rank}'s copy of the weights has drifted from worker 0's; give all ranks the same \
             kind of device and the same SPARSEMILL_SIMD"
        ))),
    }
}
