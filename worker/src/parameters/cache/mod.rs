//! A write-back cache of rows. The worker applies the optimizer to its copy, and sends the server
//! what the copy has gained.
//!
//! The servers count each row's updates from all workers, as in HET (Miao et al., 2022), and give
//! notice of the rows that have moved too far. Before a round of steps, one message sends the changes
//! that have grown too large to hold back, fetches the round's stale rows, and collects new notices.

mod copies;
mod eviction;
mod lookahead;
mod read_only;
mod rules;
mod shard;

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::traffic::Traffic;
use sparsemill_kernels::{Rule, Team};
use sparsemill_store::{OptimizerStep, TableSpec};

use self::copies::Copies;
pub use self::read_only::{CachedRows, ReadOnlyCache};
pub use self::rules::CacheRules;
use self::shard::Shard;
use super::RowSlab;
use super::placed::{PlacedTable, Planning, Step, WriteBack};
use crate::merge::{shard_of, slots_by_shard};
use crate::remote::PushPull;

pub fn cached_row_bytes(spec: &TableSpec) -> usize {
    /// The entry, its place in the index and in a message, and its rank for eviction.
    const BOOKKEEPING_BYTES: usize = 128;
    (spec.stride() + spec.width) * size_of::<f32>() + BOOKKEEPING_BYTES
}

pub struct Cache<S> {
    spec: TableSpec,
    rules: CacheRules,
    copies: Copies<S>,
    shards: Vec<Shard>,
    /// The first step that this process has planned, and the one after the latest round.
    first_step: Option<u64>,
    round_end: u64,
    /// The step at which the copies' state was last sent.
    state_sent_at: u64,
    fetches: u64,
}

impl<S: RowSlab> Cache<S> {
    pub fn new(spec: TableSpec, rules: CacheRules, place: &S::Place) -> Result<Self> {
        let shards = (0..rules.shards).map(|number| Shard::new(number, rules, spec.lifetime));
        Ok(Self {
            copies: Copies::new(&spec, &rules, place)?,
            shards: shards.collect::<Result<_>>()?,
            first_step: None,
            round_end: 0,
            state_sent_at: 0,
            fetches: 0,
            spec,
            rules,
        })
    }

    /// Returns how many of the coming steps one message is to serve.
    fn begin_round(&mut self, Planning { step, later }: &Planning) -> usize {
        let first = step.number;
        let steps = self.rules.round_from(first, first - *self.first_step.get_or_insert(first));
        let later_uses: usize = later[..steps - 1].iter().map(|step| step.keys.len()).sum();
        let fits =
            self.rules.holds_all || 2 * (step.keys.len() + later_uses) <= self.rules.capacity;
        let steps = if fits { steps } else { 1 };
        self.round_end = first + steps as u64;
        steps
    }

    fn slots(&self) -> usize {
        self.shards.iter().map(Shard::slots).max().unwrap_or(0)
    }

    /// Puts what the shards have listed into `push_pull`. The share `keep` of a server's state stays.
    fn post(&mut self, keep: f32, push_pull: &mut PushPull, team: &mut Team) -> Result<()> {
        push_pull.staleness = self.rules.staleness();
        self.copies.reserve(self.slots())?;
        let transfers = self.shards.iter_mut().map(|shard| &mut shard.transfers);
        self.copies.post(transfers, keep, push_pull, team)
    }
}

impl<S: RowSlab> PlacedTable<S> for Cache<S> {
    fn plan(
        &mut self,
        planning: Planning,
        push_pull: &mut PushPull,
        team: &mut Team,
    ) -> Result<()> {
        let mut round_steps = 0;
        if planning.step.number >= self.round_end {
            // No row gets notices under a bound that is below the number of writers.
            push_pull.watches = self.rules.staleness().is_some_and(|it| it.gets_notices(u32::MAX));
            round_steps = self.begin_round(&planning);
        }
        let Planning { step: Step { number, keys, slots }, later } = planning;
        let slots = slots_by_shard(slots, keys, self.shards.len());
        let parts = self.shards.iter_mut().zip(slots).map(|(shard, slots)| (shard, slots, Ok(())));
        let mut parts = Vec::from_iter(parts);
        team.each_item(&mut parts, |_, (shard, slots, end)| {
            *end = shard.plan(((*number, keys), later), round_steps, slots);
        });
        parts.into_iter().try_for_each(|(.., end)| end)?;
        // Each gradient has counted in an evicted row's state once for every writer, and each of them will
        // send its own. So the server takes one writer's share of it.
        self.post(1.0 - 1.0 / self.rules.writers as f32, push_pull, team)
    }

    fn collect(&mut self, push_pull: &mut PushPull) -> Result<()> {
        self.copies.collect(push_pull)
    }

    fn list_coming(&self, keys: &[u64], coming: &mut Vec<u64>) {
        let has = |key| self.shards[shard_of(key, self.shards.len())].has(key);
        coming.extend(keys.iter().filter(|&&key| !has(key)));
    }

    fn receive(&mut self, reply: &mut PushPull, team: &mut Team) -> Result<()> {
        let awaited = self.copies.awaited();
        let fetches: usize = awaited.iter().map(|slots| slots.len()).sum();
        if fetches > 0 || reply.all_are_stale || !reply.stale_keys.is_empty() {
            team.each_item(&mut self.shards, |_, shard| shard.receive(reply, awaited));
        }
        self.fetches += fetches as u64;
        self.copies.receive(reply, team)
    }

    fn acquire(&mut self, step: &mut Step, team: &mut Team) -> Result<()> {
        team.each_item(&mut self.shards, |_, shard| shard.count_updates(step));
        Ok(())
    }

    fn rows(&self) -> S::Source<'_> {
        self.copies.rows.source()
    }

    fn update_target(&mut self, optimizer_step: OptimizerStep) -> (S::Target<'_>, Rule) {
        (
            self.copies.rows.target(),
            self.spec
                .rule(optimizer_step)
                .for_one_of(self.rules.writers, self.rules.writers_per_update),
        )
    }

    fn sight(&mut self, slots: &[u32], times: &[u32]) {
        for (&slot, &times) in slots.iter().zip(times) {
            self.shards[shard_of(slot, self.rules.shards)].sight(slot, times);
        }
    }

    fn finish_step(&mut self, step: &Step, _: &mut PushPull) -> Result<()> {
        self.shards.iter_mut().for_each(|shard| shard.steps_done = step.number);
        Ok(())
    }

    fn end_range(&mut self) {
        self.round_end = 0;
        self.shards.iter_mut().for_each(Shard::end_range);
    }

    fn slots_to_write_back(&self, what: WriteBack) -> usize {
        if what == WriteBack::HeldRows { 0 } else { self.slots() }
    }

    fn write_back(
        &mut self,
        what: WriteBack,
        slots: Range<u32>,
        push_pull: &mut PushPull,
    ) -> Result<()> {
        if what == WriteBack::CachedState {
            self.shards.iter_mut().for_each(|shard| shard.send_states(&slots, self.state_sent_at));
            if slots.end as usize == self.slots() {
                self.state_sent_at = self.shards[0].steps_done;
            }
        } else {
            self.shards.iter_mut().for_each(|shard| shard.send_changes(&slots));
        }
        self.post(0.0, push_pull, &mut Team::alone())?;
        self.collect(push_pull)
    }

    fn take_cache_figures(&mut self, traffic: &mut Traffic) {
        let mut figures =
            Traffic { cache_fetches: std::mem::take(&mut self.fetches), ..Traffic::default() };
        self.shards
            .iter_mut()
            .for_each(|it| figures.cache_age.absorb(std::mem::take(&mut it.ages)));
        if self.rules.is_measured {
            traffic.absorb(&figures);
        }
    }
}
