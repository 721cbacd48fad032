//! The rules of the cache for a table that is on the servers.

use sparsemill_core::settings::{
    CachePolicy, CacheSettings, Capacity, ClusterSettings, Consistency, Optimizer, Settings,
};

use crate::merge::shards_for;
use crate::model::{Model, Table, TableKind};
use crate::parameters::{CacheRules, Placement, cached_row_bytes};

/// How many steps the other workers may take, all told, during one round of a cache. Every step
/// changes every dense weight, and with three times as many a model learns measurably more slowly.
const MAX_UNSEEN_STEPS: u32 = 16;
/// Limits how far a cache samples ahead when batches are large.
const MAX_LOOKAHEAD_SAMPLES: u32 = 1 << 22;
const MAX_LOOKAHEAD_STEPS: u32 = 64;

/// `pulled_rows` says how many of a table's rows this worker needs from the servers.
pub fn place_on_servers(
    model: &dyn Model,
    cluster: &ClusterSettings,
    (table, threads): (&Table, usize),
    pulled_rows: &dyn Fn(&Table) -> usize,
) -> Placement {
    let shards = if table.kind == TableKind::Dense { 1 } else { shards_for(table, threads) };
    let Some(CacheSettings { policy, bound, capacity }) = cluster.cache else {
        return Placement::Pulled { shards };
    };
    let (settings, rows) = (model.settings(), pulled_rows(table));
    let horizon =
        (MAX_LOOKAHEAD_SAMPLES / settings.train.batch_size).clamp(2, MAX_LOOKAHEAD_STEPS) as usize;
    // Notices come once a round, so what happens within one must stay well below the bound.
    let round_steps = MAX_UNSEEN_STEPS.min(bound / 2) / (cluster.workers - 1).max(1);
    let round_steps = (round_steps as usize).clamp(1, horizon);
    if table.kind == TableKind::Dense {
        let has_rows = model.tables().iter().any(|table| table.kind != TableKind::Dense);
        return match cluster.consistency {
            Consistency::Bsp => Placement::Pulled { shards },
            // The cache is then for what is only read, and a message for each step costs little.
            _ if !has_rows => Placement::Pulled { shards },
            // Each round sends their change, and with other workers fetches them again.
            _ => Placement::Cached(CacheRules {
                policy: CachePolicy::Lru,
                bound: 0,
                writers: cluster.workers,
                writers_per_update: 1.0,
                damping_power: damping_power(model, cluster, table),
                is_dense: true,
                capacity: rows,
                holds_all: true,
                horizon,
                round_steps,
                shards,
                is_measured: false,
            }),
        };
    }
    let share = match capacity {
        Capacity::Share(share) => share,
        Capacity::Bytes(bytes) => {
            let sparse = model.tables().iter().filter(|table| table.kind != TableKind::Dense);
            let wanted = sparse.map(|table| pulled_rows(table) * cached_row_bytes(&table.spec));
            (bytes as f64 / wanted.sum::<usize>() as f64).min(1.0)
        }
    };
    let capacity = (rows as f64 * share) as usize;
    let writers = if table.kind == TableKind::Owned { 1 } else { cluster.workers };
    // With nothing to evict, no policy has a reason not to fetch ahead. Keys that keep coming never all fit.
    let holds_all = capacity >= rows && !settings.data.follow && !table.spec.lifetime.expires();
    let fetches_ahead = holds_all || policy == CachePolicy::Lookahead;
    Placement::Cached(CacheRules {
        policy,
        bound,
        writers,
        writers_per_update: writers_per_update(settings, cluster, writers, rows),
        damping_power: damping_power(model, cluster, table),
        is_dense: false,
        capacity,
        holds_all,
        horizon,
        round_steps: if fetches_ahead { round_steps } else { 1 },
        shards,
        is_measured: true,
    })
}

/// Open keys are far from equally likely. Some are in every batch, like the dense weights, and each
/// copy of such a row takes a whole step of Adam from the same stale weights.
fn damping_power(model: &dyn Model, cluster: &ClusterSettings, table: &Table) -> f32 {
    let has_open_keys = model.tables().iter().any(|table| table.kind == TableKind::Open);
    let is_adam =
        matches!(table.spec.optimizer, Optimizer::Adam { .. } | Optimizer::SparseAdam { .. });
    match cluster.consistency {
        _ if !(has_open_keys && is_adam) => 0.0,
        // A shared row would take one step for all its writers.
        Consistency::Bsp => 1.0,
        // It would take a step for each, but its momentum would average out their noise.
        Consistency::Asp | Consistency::Ssp { .. } => 0.5,
    }
}

/// Only `bsp` sums workers' gradients. The estimate takes all rows to be equally likely, as they
/// are for negatives, which are most of a batch.
fn writers_per_update(
    settings: &Settings,
    cluster: &ClusterSettings,
    writers: u32,
    rows: usize,
) -> f64 {
    if cluster.consistency != Consistency::Bsp || writers == 1 {
        return 1.0;
    }
    let (writers, draws_per_row) =
        (f64::from(writers), f64::from(settings.train.batch_size) / rows as f64);
    let chance_of_use = |workers: f64| -(-workers * draws_per_row).exp_m1();
    writers * chance_of_use(1.0) / chance_of_use(writers)
}
