//! What each consistency and cache promises, under random schedules, on real servers and sockets.
//!
//! Worker `w` adds 1 to column `w` of each row that it uses. So a row, wherever it is read, tells
//! exactly how many updates of each worker it holds.

use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use sparsemill_core::Failure;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::{CachePolicy, Consistency};
use sparsemill_core::sharding::Sharding;
use sparsemill_kernels::{Gradients, SimdLevel, Team, Updater};
use sparsemill_proto::{Access, transport};
use sparsemill_server::{JobIdentity, RowStorage, Server};
use sparsemill_store::{OptimizerStep, TableSpec};
use sparsemill_worker::{
    BetweenSteps, CacheRules, Contact, Links, ParameterStore, Partners, Placement, ServerClient,
};

use crate::harness::wait_for;

const EPOCHS: usize = 2;
const TABLES: usize = 2;
const WIDTH: usize = 5;
/// Keys that a float or a narrower integer would confuse with their neighbours.
const KEY_RUNS: [u64; 5] = [0, (1 << 24) - 1, (1 << 32) - 2, (1 << 53) - 1, u64::MAX - 4];
const RUN_LEN: u64 = 4;

#[derive(Clone, Debug)]
struct Case {
    workers: usize,
    servers: usize,
    sharding: Sharding,
    consistency: Consistency,
    cache: Option<CacheRules>,
    steps_per_epoch: usize,
    seed: u64,
}

fn all_keys() -> impl Iterator<Item = u64> + Clone {
    KEY_RUNS.into_iter().flat_map(|first| first..first + RUN_LEN).chain([u64::MAX]).chain(100..140)
}

impl Case {
    /// The distinct keys of step `step`, from 1: a few that all workers use often, a few that only
    /// this one does, and others that are seldom used. Some steps are empty, and some have all their keys in one row group.
    fn keys(&self, worker: usize, table: usize, step: usize) -> Vec<u64> {
        let stream =
            Stream::new(self.seed, "keys").fork(worker as u64).fork(table as u64).fork(step as u64);
        let (plan, kind) =
            (self.sharding.plan(self.servers, table, WIDTH), stream.fork(0).below(0, 10));
        let is_used = |&(index, key): &(usize, u64)| {
            let chance = match index % 8 {
                0 => 0.9,
                1 => 0.3,
                own if own == 2 + worker => 0.9,
                _ => 0.03,
            };
            stream.unit(key) < chance && kind != 0 && (kind != 1 || plan.row_group_of(key) == 0)
        };
        let mut keys = Vec::from_iter(all_keys().enumerate().filter(is_used).map(|(_, key)| key));
        keys.sort_by_key(|key| key % self.shards() as u64);
        keys
    }

    fn shards(&self) -> usize {
        self.cache.map_or(1 << (self.seed % 3), |rules| rules.shards)
    }

    fn store(&self, rank: usize, addresses: &[String]) -> Result<ParameterStore, Failure> {
        let spec = |name: &str| TableSpec::plain(name, WIDTH);
        let contact = Contact {
            addresses: addresses.to_vec().into(),
            session: 1,
            access: Access::default(),
            incarnation: 1,
            rank: rank as u32,
            timeout: Duration::from_secs(60),
            has_one_core: rank.is_multiple_of(2),
            job_failed: Box::pin(async {
                tokio::time::sleep(Duration::from_secs(60)).await;
                Failure::run("deadlock")
            }),
        };
        let specs = ["first", "second"].map(spec);
        let remote = <ServerClient>::new(
            Box::new(Links::connect(contact)?),
            &specs,
            self.sharding,
            self.consistency,
        )?;
        let placement = self.cache.map_or(Placement::Pulled { shards: self.shards() }, |rules| {
            Placement::Cached(CacheRules { writers: self.workers as u32, ..rules })
        });
        ParameterStore::new(
            specs.into(),
            vec![placement.clone(), placement],
            Partners { remote: Some(remote), group: None },
            &(),
            SimdLevel::best(),
            &mut Team::alone(),
        )
    }

    /// Returns every read, and what the servers hold after each epoch.
    fn work(
        &self,
        rank: usize,
        addresses: &[String],
        barrier: &AtomicUsize,
    ) -> Result<Vec<Read>, Failure> {
        let (mut store, mut reads, mut barriers) = (self.store(rank, addresses)?, Vec::new(), 0);
        let mut meet = || {
            barriers += self.workers;
            barrier.fetch_add(1, Ordering::SeqCst);
            wait_for("the other workers", || {
                (barrier.load(Ordering::SeqCst) >= barriers).then_some(())
            });
        };
        for epoch in 0..EPOCHS {
            let (first, last) =
                (epoch * self.steps_per_epoch + 1, (epoch + 1) * self.steps_per_epoch);
            let mut between = self.begin_epoch(&mut store, rank, first)?;
            for step in first..=last {
                between = self.step((&mut store, between), rank, step, &mut reads)?;
            }
            store.end_range(between)?;
            meet();
            for table in 0..TABLES {
                for (key, row) in all_keys().zip(store.weights(table, all_keys())?.chunks(WIDTH)) {
                    reads.push(Read {
                        table,
                        key,
                        step: last + 1,
                        row: row.into(),
                        is_after_flush: true,
                    });
                }
            }
            meet();
        }
        Ok(reads)
    }

    /// Those of the step that is `ahead` of `step`, which has none if it is in another epoch.
    fn keys_ahead(&self, (rank, table): (usize, usize), step: usize, ahead: usize) -> Vec<u64> {
        let is_in_epoch = (step - 1) % self.steps_per_epoch + ahead < self.steps_per_epoch;
        if is_in_epoch { self.keys(rank, table, step + ahead) } else { Vec::new() }
    }

    fn begin_epoch(
        &self,
        store: &mut ParameterStore,
        rank: usize,
        first: usize,
    ) -> Result<BetweenSteps, Failure> {
        store.begin_range(&mut Team::alone(), |ahead, table, keys, _| {
            keys.extend(self.keys_ahead((rank, table), first, ahead))
        })
    }

    fn step(
        &self,
        (store, between): (&mut ParameterStore, BetweenSteps),
        rank: usize,
        step: usize,
        reads: &mut Vec<Read>,
    ) -> Result<BetweenSteps, Failure> {
        let ahead = store.steps_ahead();
        let announced = store.announce(between, |table, keys| {
            keys.extend(self.keys_ahead((rank, table), step, ahead))
        });
        let resident = store.acquire(announced, &mut Team::alone())?;
        let slots = [0, 1].map(|table| store.slots(&resident, table).to_vec());
        for (table, rows) in store.rows(&resident).into_iter().enumerate() {
            for (key, &slot) in self.keys(rank, table, step).into_iter().zip(&slots[table]) {
                reads.push(Read {
                    table,
                    key,
                    step,
                    row: rows.weights(slot).into(),
                    is_after_flush: false,
                });
            }
        }
        // Now and then a worker falls far behind.
        if Stream::new(self.seed, "pauses").fork(rank as u64).below(step as u64, 12) == 0 {
            std::thread::sleep(Duration::from_millis(2));
        }
        let optimizer_step = OptimizerStep { step: step as u64, lr: 1.0, samples: 1 };
        let samples = if self.consistency == Consistency::Bsp { self.workers as u64 } else { 1 };
        let gradient: [f32; WIDTH] =
            std::array::from_fn(|column| if column == rank { -(samples as f32) } else { 0.0 });
        let mut targets =
            store.update_targets(&resident, OptimizerStep { samples, ..optimizer_step });
        for ((rows, rule), slots) in targets.iter_mut().zip(&slots) {
            let values = gradient.repeat(slots.len());
            let gradients = Gradients { slots, values: bytemuck::cast_slice(&values) };
            Updater::new(SimdLevel::best()).apply(rows, rule, std::iter::once(gradients));
        }
        store.release(resident, optimizer_step, optimizer_step, &mut Team::alone())
    }

    fn start_servers(&self) -> (tokio::runtime::Runtime, Vec<String>) {
        let runtime = transport::runtime("servers", 1).unwrap();
        let start_server = |_| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = listener.local_addr().unwrap().to_string();
            let job = JobIdentity {
                incarnation: 1,
                workers: self.workers as u32,
                ..JobIdentity::default()
            };
            let storage = RowStorage { threads: 2, ..RowStorage::default() };
            let server = Server::new(job, SimdLevel::best(), storage).into();
            runtime.spawn(sparsemill_server::serve(listener, server, Access::default()));
            address
        };
        let addresses = (0..self.servers).map(start_server).collect();
        (runtime, addresses)
    }

    fn run(&self) -> Vec<Vec<Read>> {
        let ((_runtime, addresses), barrier) = (&self.start_servers(), &AtomicUsize::new(0));
        std::thread::scope(|scope| {
            let workers = (0..self.workers)
                .map(|rank| scope.spawn(move || self.work(rank, addresses, barrier)));
            Vec::from_iter(workers)
                .into_iter()
                .map(|worker| worker.join().unwrap().unwrap())
                .collect()
        })
    }

    /// The steps of the other workers that a read in `step` must hold all of, cached or not; those
    /// that must have been sent unless they are held back; and the last that it may hold.
    fn promised_steps(&self, step: usize) -> [usize; 3] {
        let earlier_epochs = (step - 1) / self.steps_per_epoch * self.steps_per_epoch;
        let (lag, lead) = match self.consistency {
            Consistency::Asp => {
                return [earlier_epochs, earlier_epochs, earlier_epochs + self.steps_per_epoch];
            }
            Consistency::Bsp => (0, 0),
            Consistency::Ssp { staleness } => (staleness as usize, staleness as usize + 1),
        };
        let sent = (step - 1).saturating_sub(lag);
        match self.cache {
            None => [sent, sent, step - 1 + lead],
            // The reader may be at the end of its round, with notices from before the round before,
            // and each writer may be at the end of a round too.
            Some(CacheRules { round_steps, .. }) => {
                [earlier_epochs, sent.saturating_sub(3 * round_steps - 2), step - 1 + lead]
            }
        }
    }

    /// `uses` has the steps in which each worker uses the row.
    fn check_read(
        &self,
        reader: usize,
        read: &Read,
        uses: &[&[usize]],
    ) -> Result<(), TestCaseError> {
        let until = |writer: usize, last: usize| uses[writer].partition_point(|&used| used <= last);
        let [certain, sent, latest] = self.promised_steps(read.step);
        let history: usize = (0..self.workers).map(|writer| until(writer, latest)).sum();
        let bound = self.cache.map_or(0, |rules| (rules.bound as usize).min(history / 10));
        let held_back = bound.saturating_sub(1) / self.workers;
        let mut missing = Vec::new();
        for (writer, &count) in read.row.iter().enumerate() {
            let is_exact = writer == reader || read.is_after_flush;
            let [fewest, most] = if is_exact { [read.step - 1; 2] } else { [certain, latest] }
                .map(|last| until(writer, last));
            prop_assert!(
                count.fract() == 0.0 && (fewest as f32..=most as f32).contains(&count),
                "worker {reader} read {count} of worker {writer}'s updates, not {fewest} to {most}: {read:?}"
            );
            missing.push(until(writer, sent).saturating_sub(held_back + count as usize));
        }
        // Each server gives notice for its own columns.
        let missing = match self.sharding {
            Sharding::Grid { columns: 2.., .. } => missing.into_iter().max().unwrap(),
            _ => missing.into_iter().sum(),
        };
        prop_assert!(
            missing <= bound,
            "worker {reader} lacks {missing} updates that the servers had, not {bound}: {read:?}"
        );
        Ok(())
    }

    fn check(&self, reads: Vec<Vec<Read>>) -> Result<(), TestCaseError> {
        let mut uses = std::collections::HashMap::<_, Vec<usize>>::new();
        for (worker, table) in (0..self.workers).flat_map(|worker| [(worker, 0), (worker, 1)]) {
            for step in 1..=EPOCHS * self.steps_per_epoch {
                self.keys(worker, table, step)
                    .into_iter()
                    .for_each(|key| uses.entry((worker, table, key)).or_default().push(step));
            }
        }
        for (reader, reads) in reads.into_iter().enumerate() {
            for read in reads {
                let uses: [&[usize]; WIDTH] = std::array::from_fn(|worker| {
                    uses.get(&(worker, read.table, read.key)).map_or(&[][..], Vec::as_slice)
                });
                self.check_read(reader, &read, &uses)?;
            }
        }
        Ok(())
    }
}

#[derive(Debug)]
struct Read {
    table: usize,
    key: u64,
    step: usize,
    row: Vec<f32>,
    is_after_flush: bool,
}

fn case() -> impl Strategy<Value = Case> {
    let policies = [
        CachePolicy::Lru,
        CachePolicy::Lfu,
        CachePolicy::LfuOpt,
        CachePolicy::Lookahead,
        CachePolicy::Lookahead,
    ];
    let cache = (
        select(policies.to_vec()),
        select(vec![0, 1, 2, 3, 6, 12, 100]),
        select(vec![0, 2, 9, 30, 58, 99]),
        2..12usize,
        select(vec![1, 1, 2, 4]),
        select(vec![1, 1, 2, 8]),
    )
        .prop_map(|(policy, bound, capacity, horizon, round_steps, shards)| CacheRules {
            policy,
            bound,
            writers: 1,
            writers_per_update: 1.0,
            damping_power: 0.0,
            is_dense: false,
            capacity,
            holds_all: capacity >= all_keys().count(),
            horizon,
            round_steps,
            shards,
            is_measured: true,
        });
    let ssp = (0..4u32).prop_map(|staleness| Consistency::Ssp { staleness });
    let consistency =
        prop_oneof![1 => Just(Consistency::Asp), 2 => Just(Consistency::Bsp), 2 => ssp];
    let grid = (1..4usize, select(vec![1, 1, 2, 3]), any::<bool>());
    (
        1..=WIDTH,
        grid,
        consistency,
        prop::option::weighted(0.75, cache),
        select(vec![1, 3, 40, 130]),
        any::<u64>(),
    )
        .prop_map(
            |(
                workers,
                (rows, columns, is_table_wise),
                consistency,
                cache,
                steps_per_epoch,
                seed,
            )| {
                let sharding = if is_table_wise && rows == 1 {
                    Sharding::Table
                } else {
                    Sharding::Grid { rows, columns }
                };
                Case {
                    workers,
                    servers: rows * columns,
                    sharding,
                    consistency,
                    cache,
                    steps_per_epoch,
                    seed,
                }
            },
        )
}

/// Under `asp` nobody waits, so here one thread has the two workers take turns. A worker's
/// message has arrived once it has finished another step.
#[test]
fn under_asp_a_cached_change_is_seen_within_the_limits() {
    for (bound, round_steps) in [(1, 1), (3, 1), (12, 4)] {
        let cache = CacheRules {
            policy: CachePolicy::Lru,
            bound,
            writers: 2,
            writers_per_update: 1.0,
            damping_power: 0.0,
            is_dense: false,
            capacity: 99,
            holds_all: true,
            horizon: 2,
            round_steps,
            shards: 2,
            is_measured: true,
        };
        let (sharding, consistency) = (Sharding::Grid { rows: 2, columns: 1 }, Consistency::Asp);
        let case = Case {
            workers: 2,
            servers: 2,
            sharding,
            consistency,
            cache: Some(cache),
            steps_per_epoch: 400,
            seed: 1,
        };
        let (_runtime, addresses) = case.start_servers();
        let mut stores = [0, 1].map(|rank| case.store(rank, &addresses).unwrap());
        let (mut reads, mut paused) = (vec![Vec::new(), Vec::new()], [None, None]);
        for (step, rank) in (1..=case.steps_per_epoch).flat_map(|step| [(step, 0), (step, 1)]) {
            let store = &mut stores[rank];
            let between =
                paused[rank].take().unwrap_or_else(|| case.begin_epoch(store, rank, 1).unwrap());
            paused[rank] = Some(case.step((store, between), rank, step, &mut reads[rank]).unwrap());
        }
        Case { consistency: Consistency::Ssp { staleness: 3 }, ..case }.check(reads).unwrap();
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 20,
        ..Default::default()
    })]

    #[test]
    fn updates_count_once_own_writes_are_read_and_staleness_is_bounded(case in case()) {
        case.check(case.run())?;
    }
}
