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

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::traffic::{MeanAndMax, Traffic};
use sparsemill_kernels::{Rule, prefetch};
use sparsemill_proto::wire::push::Kind;
use sparsemill_store::{KeyIndex, OptimizerStep, TableSpec};

use self::copies::Copies;
use self::eviction::Eviction;
use self::lookahead::Lookahead;
pub use self::read_only::{CachedRows, ReadOnlyCache};
pub use self::rules::CacheRules;
use super::RowSlab;
use super::placed::{PlacedTable, Planning, Step, WriteBack};
use crate::remote::PushPull;

const PREFETCH_ENTRIES_AHEAD: usize = 24;
const REFRESHES_PER_LIFETIME: u32 = 4;

pub fn cached_row_bytes(spec: &TableSpec) -> usize {
    /// The entry, its place in the index and in a message, and its rank for eviction.
    const BOOKKEEPING_BYTES: usize = 128;
    (spec.stride() + spec.width) * size_of::<f32>() + BOOKKEEPING_BYTES
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    /// The slot has no row.
    #[default]
    Free,
    Fresh,
    /// To be fetched again before its next round.
    Stale,
}

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Entry {
    key: u64,
    /// The last planned step that needs the row.
    needed_until: u64,
    /// The first step that could use the latest fetch, modulo 2^32.
    fetched_for: u32,
    /// The row's count of updates at that fetch.
    updates: u32,
    /// Updates that the server has not been sent.
    unsent: u32,
    state: State,
}

pub struct Cache<S> {
    spec: TableSpec,
    rules: CacheRules,
    copies: Copies<S>,
    index: KeyIndex,
    entries: Vec<Entry>,
    free_slots: Vec<u32>,
    /// Slots whose changes go with the next round's message. One may be listed several times.
    due: Vec<u32>,
    /// By slot, the sightings that the server has not been sent, if the table counts them.
    times_seen: Vec<u32>,
    /// The steps at which every copy was last sent and made stale, and at which their state was last sent.
    refreshed_at: u64,
    state_sent_at: u64,
    /// Both `None` where there is no need for them.
    eviction: Option<Eviction>,
    lookahead: Option<Lookahead>,
    steps_done: u64,
    /// Rows that a planned step needs, and how many keys the latest such step has.
    needed: usize,
    last_step_keys: usize,
    /// The steps of the latest round.
    round: Range<u64>,
    /// The first that this process has planned. The servers' counts began with it.
    first_step: Option<u64>,
    ages: MeanAndMax,
    fetches: u64,
}

impl<S: RowSlab> Cache<S> {
    pub fn new(spec: TableSpec, rules: CacheRules, place: &S::Place) -> Result<Self> {
        Ok(Self {
            copies: Copies::new(&spec, rules.capacity, place)?,
            index: KeyIndex::new()?,
            entries: Vec::new(),
            free_slots: Vec::new(),
            due: Vec::new(),
            times_seen: Vec::new(),
            refreshed_at: 0,
            state_sent_at: 0,
            eviction: (!rules.holds_all).then(|| Eviction::new(rules.policy, rules.capacity)),
            lookahead: rules.evicts_by_lookahead().then(Lookahead::new).transpose()?,
            steps_done: 0,
            needed: 0,
            last_step_keys: 0,
            round: 0..0,
            first_step: None,
            ages: MeanAndMax::default(),
            fetches: 0,
            spec,
            rules,
        })
    }

    /// Plans the coming steps that one message is to serve.
    fn begin_round(&mut self, planning: &mut Planning, push_pull: &mut PushPull) -> Result<()> {
        // No row gets notices under a bound that is below the number of writers.
        push_pull.watches = self.rules.staleness().is_some_and(|rule| rule.gets_notices(u32::MAX));
        while let Some(slot) = self.due.pop() {
            self.flush(slot, push_pull);
        }
        let first = planning.step.number;
        self.keep_up_with_expiry(first, push_pull);
        let steps = self.rules.round_from(first, first - *self.first_step.get_or_insert(first));
        let mut later = &mut planning.later[..steps - 1];
        let uses =
            planning.step.keys.len() + later.iter().map(|step| step.keys.len()).sum::<usize>();
        if !self.rules.holds_all && 2 * uses > self.rules.capacity {
            later = &mut [];
        }
        self.round = first..first + 1 + later.len() as u64;
        std::iter::once(&mut *planning.step)
            .chain(later)
            .try_for_each(|step| self.make_resident(step, push_pull))
    }

    /// The server must hear of an update well before the row could expire, and a copy must not outlive
    /// its row. A step that was planned beyond the end of a range is planned again in the next.
    fn keep_up_with_expiry(&mut self, step: u64, push_pull: &mut PushPull) {
        let lifetime = self.spec.lifetime;
        if lifetime.expires()
            && step.saturating_sub(self.refreshed_at)
                >= u64::from(lifetime.expire_after / REFRESHES_PER_LIFETIME)
        {
            self.refreshed_at = step;
            (0..self.entries.len() as u32).for_each(|slot| self.flush(slot, push_pull));
            self.mark_all_stale();
        }
    }

    fn make_resident(&mut self, step: &mut Step, push_pull: &mut PushPull) -> Result<()> {
        let Step { number, keys, slots } = step;
        self.index.find_all(keys, slots);
        let mut missing = 0;
        for (at, &slot) in slots.iter().enumerate() {
            if let Some(&ahead) = slots.get(at + PREFETCH_ENTRIES_AHEAD) {
                prefetch(self.entries.as_ptr().wrapping_add(ahead as usize));
            }
            match self.entries.get(slot as usize) {
                None => missing += 1,
                Some(entry) => {
                    if entry.state == State::Stale && entry.needed_until < self.round.start {
                        self.copies.fetch_weights(entry.key, slot, push_pull);
                    }
                    self.count_use(slot, *number);
                }
            }
        }
        // Rows fetched further ahead than two steps do count.
        let two_steps = keys.len() + std::mem::replace(&mut self.last_step_keys, keys.len());
        let room = self.rules.capacity + two_steps.min(self.needed + missing);
        while self.index.count() + missing > room && self.evict_one(push_pull) {}
        if missing > 0 {
            self.index.reserve(missing)?;
            self.copies.reserve(self.index.count() + missing)?;
            for (&key, slot) in
                keys.iter().zip(slots).filter(|(_, slot)| **slot == KeyIndex::ABSENT)
            {
                *slot = self.admit(key, push_pull);
                self.count_use(*slot, *number);
            }
        }
        Ok(())
    }

    #[inline]
    fn count_use(&mut self, slot: u32, step: u64) {
        let entry = &mut self.entries[slot as usize];
        self.needed += usize::from(entry.needed_until <= self.steps_done);
        entry.needed_until = step;
    }

    fn admit(&mut self, key: u64, push_pull: &mut PushPull) -> u32 {
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.entries.len() as u32 - 1
        });
        self.index.insert(key, slot);
        self.entries[slot as usize] = Entry { key, state: State::Stale, ..Entry::default() };
        self.copies.fetch_whole(key, slot, push_pull);
        slot
    }

    fn mark_all_stale(&mut self) {
        let fresh = self.entries.iter_mut().filter(|entry| entry.state == State::Fresh);
        fresh.for_each(|entry| entry.state = State::Stale);
    }

    fn fill_pushes(&mut self, push_pull: &mut PushPull) -> Result<()> {
        push_pull.staleness = self.rules.staleness();
        self.copies.fill_pushes(push_pull)
    }

    fn flush(&mut self, slot: u32, push_pull: &mut PushPull) {
        let entry = &mut self.entries[slot as usize];
        let unsent = std::mem::take(&mut entry.unsent);
        if unsent > 0 {
            let steps = (self.steps_done + 1).saturating_sub(self.first_step.unwrap_or(0));
            let factor = self.rules.damping(entry.updates, steps);
            self.copies.send_change(entry.key, slot, (unsent, factor), push_pull);
        }
        if let Some(times @ 1..) = self.times_seen.get_mut(slot as usize).map(std::mem::take) {
            let sightings = push_pull.pushes_mut(Kind::Sight);
            sightings.keys.push(entry.key);
            sightings.updates.push(times);
            // The server drops the change if the key has not earned a row yet.
            if times < self.spec.lifetime.min_count && entry.updates == 0 {
                entry.state = State::Stale;
            }
        }
    }

    /// Returns false if every row is needed by a step under way.
    fn evict_one(&mut self, push_pull: &mut PushPull) -> bool {
        let is_needed = |slot: u32| self.entries[slot as usize].needed_until > self.steps_done;
        let Some(slot) = self.eviction.as_mut().and_then(|eviction| eviction.choose(is_needed))
        else {
            return false;
        };
        self.flush(slot, push_pull);
        let key = std::mem::take(&mut self.entries[slot as usize]).key;
        // Each gradient has counted in this state once for every writer, and each of them will
        // send its own. So the server takes one writer's share of it.
        self.copies.send_state(key, slot, 1.0 - 1.0 / self.rules.writers as f32, push_pull);
        self.index.remove(key);
        self.free_slots.push(slot);
        true
    }

    fn look_ahead(&mut self, planning: &Planning) -> Result<()> {
        let (Some(lookahead), Some(eviction)) = (&mut self.lookahead, &mut self.eviction) else {
            return Ok(());
        };
        for step in std::iter::once(&*planning.step).chain(&*planning.later) {
            lookahead.learn(step, |key| {
                self.index
                    .find(key)
                    .into_iter()
                    .for_each(|slot| eviction.expect(slot, step.number));
            })?;
        }
        Ok(())
    }
}

impl<S: RowSlab> PlacedTable<S> for Cache<S> {
    fn plan(&mut self, mut planning: Planning, push_pull: &mut PushPull) -> Result<()> {
        self.look_ahead(&planning)?;
        if planning.step.number >= self.round.end {
            self.begin_round(&mut planning, push_pull)?;
        }
        let step = planning.step;
        if let Some(eviction) = &mut self.eviction {
            for (&key, &slot) in step.keys.iter().zip(&step.slots) {
                eviction.touch(
                    slot,
                    step.number,
                    self.lookahead.as_mut().and_then(|lookahead| lookahead.pass(key)),
                );
            }
            eviction.end_planning();
        }
        self.fill_pushes(push_pull)
    }

    fn list_coming(&self, keys: &[u64], coming: &mut Vec<u64>) {
        coming.extend(keys.iter().filter(|&&key| self.index.find(key).is_none()));
    }

    fn receive(&mut self, push_pull: &mut PushPull) -> Result<()> {
        // The rows that came are newer than the notices, so they are taken in after them.
        if push_pull.all_are_stale {
            self.mark_all_stale();
        }
        for slot in push_pull.stale_keys.iter().filter_map(|&key| self.index.find(key)) {
            self.entries[slot as usize].state = State::Stale;
        }
        self.copies.receive(push_pull, |slot, updates| {
            let entry = &mut self.entries[slot as usize];
            (entry.fetched_for, entry.updates) = (self.round.start as u32, updates);
            let lasts = self.rules.staleness().is_none_or(|rule| rule.gets_notices(updates));
            entry.state = if lasts { State::Fresh } else { State::Stale };
            self.fetches += 1;
        })
    }

    /// Counts the step's updates beforehand, while it is known which fetch each copy is from.
    fn acquire(&mut self, step: &mut Step) -> Result<()> {
        for (at, &slot) in step.slots.iter().enumerate() {
            if let Some(&ahead) = step.slots.get(at + PREFETCH_ENTRIES_AHEAD) {
                prefetch(&raw const self.entries[ahead as usize]);
            }
            let entry = &mut self.entries[slot as usize];
            self.ages.record((step.number as u32).wrapping_sub(entry.fetched_for).into());
            self.needed -= usize::from(entry.needed_until == step.number);
            entry.unsent += 1;
            if self.rules.must_send(entry.unsent, entry.updates) {
                self.due.push(slot);
            }
        }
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
        self.times_seen.resize(self.entries.len(), 0);
        for (&slot, &times) in slots.iter().zip(times) {
            self.times_seen[slot as usize] = self.times_seen[slot as usize].saturating_add(times);
        }
    }

    fn finish_step(&mut self, step: &Step, _: &mut PushPull) -> Result<()> {
        self.steps_done = step.number;
        Ok(())
    }

    fn end_range(&mut self) {
        self.round = 0..0;
        self.mark_all_stale();
        self.due.clear();
        self.lookahead.iter_mut().for_each(Lookahead::end_range);
    }

    fn slots_to_write_back(&self, what: WriteBack) -> usize {
        if what == WriteBack::HeldRows { 0 } else { self.entries.len() }
    }

    fn write_back(
        &mut self,
        what: WriteBack,
        slots: Range<u32>,
        push_pull: &mut PushPull,
    ) -> Result<()> {
        let (is_last, is_state) =
            (slots.end as usize == self.entries.len(), what == WriteBack::CachedState);
        for slot in slots {
            match self.entries[slot as usize] {
                Entry { state: State::Free, .. } => {}
                // Sending it again would only put the row in the next checkpoint.
                Entry { needed_until, .. } if is_state && needed_until <= self.state_sent_at => {}
                Entry { key, .. } if is_state => self.copies.send_state(key, slot, 0.0, push_pull),
                _ => self.flush(slot, push_pull),
            }
        }
        if is_state && is_last {
            self.state_sent_at = self.steps_done;
        }
        self.fill_pushes(push_pull)
    }

    fn take_cache_figures(&mut self, traffic: &mut Traffic) {
        let (ages, fetches) = (std::mem::take(&mut self.ages), std::mem::take(&mut self.fetches));
        if self.rules.is_measured {
            traffic.cache_age.absorb(ages);
            traffic.cache_fetches += fetches;
        }
    }
}
