//! Where one worker keeps each table, and how much memory that takes.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use sparsemill_core::machine;
use sparsemill_core::settings::{
    CachePolicy, CacheSettings, Capacity, ClusterSettings, Consistency, Dense, Mode, Settings,
    UserRows,
};
use sparsemill_core::shape::{ITEMS, USERS};
use sparsemill_cuda::{Replay, Work};
use sparsemill_datasets::Dataset;
use sparsemill_datasets::sample::{Sampler, interactions_of, share_of};
use sparsemill_model::{DENSE, TABLES, table_rows, table_specs};
use sparsemill_store::TableSpec;

use crate::Assignment;
use crate::parameters::{CacheRules, Placement, cached_row_bytes};

/// How many steps the other workers may take, all told, during one round of a cache. Every step
/// changes every dense weight, and with three times as many NeuMF learns measurably more slowly.
const MAX_UNSEEN_STEPS: u32 = 16;
/// Limits how far a cache samples ahead when batches are large.
const MAX_LOOKAHEAD_SAMPLES: u32 = 1 << 22;
const MAX_LOOKAHEAD_STEPS: u32 = 64;
/// The program, its threads and its network buffers.
const BASE_BYTES: u64 = 32 << 20;

pub struct Layout {
    pub users: Range<u32>,
    pub threads: usize,
    pub placements: [Placement; TABLES],
    /// At most, the groups of one step.
    pub step_groups: usize,
    /// At most, the rows of each table that one step touches.
    pub step_rows: [u64; TABLES],
    /// An estimate of the peak, without the data, which the processes of a machine share.
    pub memory_bytes: u64,
}

impl Layout {
    pub fn of(Assignment { settings, data, rank, workers_here, .. }: Assignment) -> Self {
        Self::new(settings, data, rank, workers_here)
    }

    pub fn new(settings: &Settings, data: &Dataset, rank: u32, workers_here: usize) -> Self {
        let (specs, rows) = (table_specs(settings), table_rows(settings, data));
        let users = users_of(data, rank, settings.workers());
        let mut placements = match &settings.cluster {
            None => rows.map(|rows| Placement::Held(0..rows.into())),
            Some(ClusterSettings { mode: Mode::AllReduce(_), .. }) => {
                let groups = settings.groups_per_step();
                let uses = [groups, groups * settings.group_len(), 0];
                std::array::from_fn(|table| {
                    let rows = rows[table] as usize;
                    Placement::Mirrored { rows, step_rows: rows.min(uses[table]) }
                })
            }
            Some(cluster) => {
                let held_bytes = (users.len() * specs[USERS].stride() * size_of::<f32>()) as u64;
                let holds = holds_users(
                    cluster.user_rows,
                    held_bytes,
                    machine::memory_bytes(),
                    workers_here,
                );
                let mut placements =
                    on_servers(settings, cluster, &specs, rows, (!holds).then_some(users.len()));
                if holds {
                    placements[USERS] = Placement::Held(users.start.into()..users.end.into());
                }
                placements
            }
        };
        if let Some(dense) =
            settings.cluster.as_ref().and_then(|cluster| cluster.mode.among_ranks())
        {
            placements[DENSE] = Placement::Reduced { rows: rows[DENSE] as usize, dense };
        }
        if !settings.stages().is_empty() {
            // It reads them only to evaluate.
            placements[DENSE] = Placement::Pulled;
        }
        let interactions = interactions_of(data, &users);
        let groups = (interactions.end - interactions.start).min(settings.groups_per_step() as u64);
        let samples = groups * settings.group_len() as u64;
        let step_rows =
            [groups.min(users.len() as u64), samples.min(rows[ITEMS].into()), rows[DENSE].into()];
        let threads = settings.training_threads(workers_here);
        let mut layout = Self {
            users,
            threads,
            placements,
            step_groups: groups as usize,
            step_rows,
            memory_bytes: 0,
        };
        layout.memory_bytes = layout.estimate_memory(settings, data, samples);
        layout
    }

    /// What this worker would ask of a GPU. It is number `turn` of this machine's workers.
    pub fn gpu_work<'a>(
        &self,
        (settings, data): (&'a Settings, &Dataset),
        turn: u32,
        cache_folder: Option<&'a Path>,
    ) -> Work<'a> {
        let (mut rows, mut floats) = ([0; TABLES], 0);
        for (table, spec) in table_specs(settings).iter().enumerate() {
            let touched = self.step_rows[table] as usize;
            // A pulled row is in two trays, and has its gradient. A cache is copied when it grows.
            let (slots, floats_each) = match &self.placements[table] {
                Placement::Held(keys) => ((keys.end - keys.start) as usize, spec.stride()),
                Placement::Pulled => (touched, 3 * spec.width),
                among_ranks @ (Placement::Mirrored { .. } | Placement::Reduced { .. }) => {
                    floats += floats_among_ranks(among_ranks, spec, settings.workers());
                    (touched, 0)
                }
                Placement::Cached(rules) if rules.holds_all => {
                    (rules.capacity, spec.stride() + spec.width)
                }
                Placement::Cached(rules) => {
                    (rules.capacity + 2 * touched, 2 * spec.stride() + spec.width)
                }
            };
            (rows[table], floats) = (slots, floats + slots * floats_each);
        }
        let beside = match settings.cluster {
            None => Replay::memory_bytes(data.users() as usize, data.train_items().len()),
            // Evaluation copies the items' weights.
            Some(_) => data.items() as usize * settings.model.shape.row_width() * size_of::<f32>(),
        };
        let (rows, bytes) = ([rows[USERS], rows[ITEMS]], floats * size_of::<f32>() + beside);
        Work {
            settings,
            turn,
            batch_groups: self.step_groups,
            rows,
            is_split: false,
            bytes,
            cache_folder,
        }
    }

    fn estimate_memory(&self, settings: &Settings, data: &Dataset, samples: u64) -> u64 {
        let specs = table_specs(settings);
        let bytes = |floats: usize| (floats * size_of::<f32>()) as u64;
        let tables = specs.iter().zip(&self.placements).zip(self.step_rows).map(
            |((spec, placement), touched)| {
                // A step's gradients; and for rows on the servers, two steps' rows and their messages.
                let (gradients, in_flight) =
                    (touched * bytes(spec.width), 4 * touched * bytes(spec.stride()));
                gradients
                    + match placement {
                        Placement::Held(keys) => (keys.end - keys.start) * bytes(spec.stride()),
                        Placement::Pulled => in_flight,
                        Placement::Mirrored { .. } | Placement::Reduced { .. } => {
                            bytes(floats_among_ranks(placement, spec, settings.workers()))
                        }
                        Placement::Cached(rules) => {
                            let beyond = if rules.holds_all { 0 } else { 2 * touched };
                            in_flight
                                + (rules.capacity as u64 + beyond) * cached_row_bytes(spec) as u64
                        }
                    }
            },
        );
        // Each thread has the dense weights in three layouts, and their gradient in two.
        let networks = self.threads as u64 * 5 * bytes(settings.model.shape.dense_len());
        let steps_known =
            3 + self.placements.iter().map(Placement::lookahead_steps).max().unwrap_or(0) as u64;
        let batches = samples * 32 * (1 + steps_known);
        let evaluation = 2 * u64::from(data.items()) * bytes(specs[ITEMS].width);
        let sampler = Sampler::memory_bytes(data, &self.users, settings.data.negatives);
        BASE_BYTES + tables.sum::<u64>() + networks + batches + evaluation + sampler
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [users, items, dense] = &self.placements;
        write!(f, "user rows {users}; item rows {items}; dense rows {dense}")
    }
}

/// What one of `ranks` ranks keeps of a table that has no other home.
fn floats_among_ranks(placement: &Placement, spec: &TableSpec, ranks: u32) -> usize {
    let (width, stride, ranks) = (spec.width, spec.stride(), ranks as usize);
    match *placement {
        Placement::Mirrored { rows, step_rows } => rows * stride + (2 + ranks) * step_rows * width,
        Placement::Reduced { rows, dense: Dense::Replicated } => rows * (stride + 2 * width),
        Placement::Reduced { rows, dense: Dense::Sharded } => {
            rows.div_ceil(ranks) * (stride + width) + 2 * rows * width
        }
        _ => 0,
    }
}

pub fn users_of(data: &Dataset, rank: u32, workers: u32) -> Range<u32> {
    share_of(data, &(0..data.users()), rank as usize, workers as usize)
}

/// Rows fit if they take at most a quarter of this worker's share of the machine. A server on the
/// same machine gets another copy at the end, and the other tables need room too.
fn holds_users(
    choice: UserRows,
    bytes: u64,
    machine_bytes: Option<u64>,
    workers_here: usize,
) -> bool {
    match choice {
        UserRows::Auto => {
            machine_bytes.is_none_or(|memory| bytes <= memory / 4 / workers_here.max(1) as u64)
        }
        choice => choice == UserRows::Worker,
    }
}

/// `own_users` is how many user rows this worker needs from the servers, if it needs any.
fn on_servers(
    settings: &Settings,
    cluster: &ClusterSettings,
    specs: &[TableSpec; TABLES],
    rows: [u32; TABLES],
    own_users: Option<usize>,
) -> [Placement; TABLES] {
    let Some(CacheSettings { policy, bound, capacity }) = cluster.cache else {
        return [const { Placement::Pulled }; TABLES];
    };
    let wanted = [own_users.unwrap_or(0), rows[ITEMS] as usize];
    let share = match capacity {
        Capacity::Share(share) => share,
        Capacity::Bytes(bytes) => (bytes as f64
            / ((wanted[USERS] + wanted[ITEMS]) * cached_row_bytes(&specs[ITEMS])) as f64)
            .min(1.0),
    };
    let horizon =
        (MAX_LOOKAHEAD_SAMPLES / settings.train.batch_size).clamp(2, MAX_LOOKAHEAD_STEPS) as usize;
    // Notices come once a round, so what happens within one must stay well below the bound.
    let round_steps = MAX_UNSEEN_STEPS.min(bound / 2) / (cluster.workers - 1).max(1);
    let round_steps = (round_steps as usize).clamp(1, horizon);
    // A user's row has one writer, wherever it lives.
    let [users, items] = [(USERS, 1), (ITEMS, cluster.workers)].map(|(table, writers)| {
        let capacity = (wanted[table] as f64 * share) as usize;
        let holds_all = capacity >= wanted[table];
        // With nothing to evict, no policy has a reason not to fetch ahead.
        let fetches_ahead = holds_all || policy == CachePolicy::Lookahead;
        Placement::Cached(CacheRules {
            policy,
            bound,
            writers,
            writers_per_update: writers_per_update(settings, cluster, writers, wanted[table]),
            capacity,
            holds_all,
            horizon,
            round_steps: if fetches_ahead { round_steps } else { 1 },
            is_measured: true,
        })
    });
    let dense = match cluster.consistency {
        Consistency::Bsp => Placement::Pulled,
        // Each round sends their change, and with other workers fetches them again.
        _ => Placement::Cached(CacheRules {
            policy: CachePolicy::Lru,
            bound: 0,
            writers: cluster.workers,
            writers_per_update: 1.0,
            capacity: rows[DENSE] as usize,
            holds_all: true,
            horizon,
            round_steps,
            is_measured: false,
        }),
    };
    [users, items, dense]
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_too_large_for_a_worker_go_to_the_servers() {
        assert!(holds_users(UserRows::Auto, 100, Some(1600), 4));
        assert!(!holds_users(UserRows::Auto, 101, Some(1600), 4));
        assert!(holds_users(UserRows::Worker, 101, Some(1600), 4));
        assert!(!holds_users(UserRows::Servers, 1, Some(1600), 4));
    }
}
