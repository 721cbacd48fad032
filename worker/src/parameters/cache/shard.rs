//! What a cache knows of one shard of its keys: which rows it has, how old they are, and which have to
//! cross the network. It has no floats and shares nothing, so each thread can plan a shard.

use std::collections::VecDeque;
use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::settings::Lifetime;
use sparsemill_core::traffic::MeanAndMax;
use sparsemill_kernels::prefetch;
use sparsemill_store::KeyIndex;

use super::CacheRules;
use super::copies::Transfers;
use super::eviction::Eviction;
use super::lookahead::Lookahead;
use crate::merge::{range_of_shard, shard_of};
use crate::parameters::placed::Step;
use crate::remote::PushPull;

const PREFETCH_ENTRIES_AHEAD: usize = 24;
const REFRESHES_PER_LIFETIME: u32 = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    /// The place has no row.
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

/// A step's number, and its keys in all the shards.
pub type StepKeys<'a> = (u64, &'a [u64]);

/// Its rows have places, from 0. A row's slot is its place with the shard's number as the lowest bits,
/// and the index has its key without those bits.
#[repr(align(128))]
pub struct Shard {
    number: usize,
    bits: u32,
    /// With this shard's share of the capacity.
    rules: CacheRules,
    lifetime: Lifetime,
    index: KeyIndex,
    short_keys: Vec<u64>,
    entries: Vec<Entry>,
    free_places: Vec<u32>,
    /// The places of each step of the round that has yet to be planned, and room for more such lists.
    coming: VecDeque<Vec<u32>>,
    spare_lists: Vec<Vec<u32>>,
    /// Places whose changes go with the next round's message. One may be listed several times.
    due: Vec<u32>,
    /// By place, the sightings that the server has not been sent, if the table counts them.
    times_seen: Vec<u32>,
    /// The step at which every copy was last sent and made stale.
    refreshed_at: u64,
    /// Both `None` where there is no need for them.
    eviction: Option<Eviction>,
    lookahead: Option<Lookahead>,
    pub steps_done: u64,
    /// The first step that this process has planned, with which the servers' counts began; and the
    /// latest round's.
    first_step: Option<u64>,
    round_start: u64,
    /// Rows that a planned step needs, and how many keys the latest such step has.
    needed: usize,
    last_step_keys: usize,
    pub transfers: Transfers,
    pub ages: MeanAndMax,
}

impl Shard {
    pub fn new(number: usize, rules: CacheRules, lifetime: Lifetime) -> Result<Self> {
        let rules = CacheRules { capacity: rules.capacity.div_ceil(rules.shards), ..rules };
        Ok(Self {
            number,
            bits: rules.shards.ilog2(),
            rules,
            lifetime,
            index: KeyIndex::new()?,
            short_keys: Vec::new(),
            entries: Vec::new(),
            free_places: Vec::new(),
            coming: VecDeque::new(),
            spare_lists: Vec::new(),
            due: Vec::new(),
            times_seen: Vec::new(),
            refreshed_at: 0,
            eviction: (!rules.holds_all).then(|| Eviction::new(rules.policy, rules.capacity)),
            lookahead: rules.evicts_by_lookahead().then(Lookahead::new).transpose()?,
            steps_done: 0,
            first_step: None,
            round_start: 0,
            needed: 0,
            last_step_keys: 0,
            transfers: Transfers::default(),
            ages: MeanAndMax::default(),
        })
    }

    /// Every slot that it has given out is below this.
    pub fn slots(&self) -> usize {
        self.entries.len() << self.bits
    }

    pub fn has(&self, key: u64) -> bool {
        self.index.find(key >> self.bits).is_some()
    }

    fn slot_of(&self, place: u32) -> u32 {
        place << self.bits | self.number as u32
    }

    /// Its own among a step's keys, or among their slots.
    fn own<'a, T: Copy + Into<u64>>(&self, list: &'a [T]) -> &'a [T] {
        &list[range_of_shard(list, self.number, self.rules.shards)]
    }

    /// Sets the `slots` of its keys in `step`. If that begins a round, `round_steps` says how many
    /// steps, from it on, the round's one message is to serve.
    pub fn plan(
        &mut self,
        (step, later): (StepKeys, &[Step]),
        round_steps: usize,
        slots: &mut [u32],
    ) -> Result<()> {
        let mut steps = [step].into_iter().chain(later.iter().map(|it| (it.number, &it.keys[..])));
        self.look_ahead(steps.clone())?;
        if round_steps > 0 {
            self.begin_round(step.0);
            steps.by_ref().take(round_steps).try_for_each(|step| self.make_resident(step))?;
        }
        let (keys, places) = (self.own(step.1), self.coming.pop_front().unwrap_or_default());
        assert_eq!(places.len(), slots.len(), "a round has planned every step");
        slots.iter_mut().zip(&places).for_each(|(slot, &place)| *slot = self.slot_of(place));
        if let Some(eviction) = &mut self.eviction {
            for (&key, &place) in keys.iter().zip(&places) {
                let next_use = self.lookahead.as_mut().and_then(|lookahead| lookahead.pass(key));
                eviction.touch(place, step.0, next_use);
            }
            eviction.end_planning();
        }
        self.spare_lists.push(places);
        Ok(())
    }

    fn look_ahead<'a>(&mut self, steps: impl Iterator<Item = StepKeys<'a>>) -> Result<()> {
        let (Some(lookahead), Some(eviction)) = (&mut self.lookahead, &mut self.eviction) else {
            return Ok(());
        };
        for (step, keys) in steps {
            if !lookahead.knows(step) {
                let keys = &keys[range_of_shard(keys, self.number, self.rules.shards)];
                lookahead.learn(step, keys, |key| {
                    let place = self.index.find(key >> self.bits);
                    place.into_iter().for_each(|place| eviction.expect(place, step));
                })?;
            }
        }
        Ok(())
    }

    fn begin_round(&mut self, step: u64) {
        while let Some(place) = self.due.pop() {
            self.flush(place);
        }
        // The server must hear of an update well before the row could expire, and a copy must not outlive
        // its row. A step that was planned beyond the end of a range is planned again in the next.
        let interval = u64::from(self.lifetime.expire_after / REFRESHES_PER_LIFETIME);
        if self.lifetime.expires() && step.saturating_sub(self.refreshed_at) >= interval {
            self.refreshed_at = step;
            (0..self.entries.len() as u32).for_each(|place| self.flush(place));
            self.mark_all_stale();
        }
        self.round_start = step;
        self.first_step.get_or_insert(step);
    }

    fn make_resident(&mut self, (step, keys): StepKeys) -> Result<()> {
        let (keys, mut places) = (self.own(keys), self.spare_lists.pop().unwrap_or_default());
        places.clear();
        self.short_keys.clear();
        self.short_keys.extend(keys.iter().map(|key| key >> self.bits));
        self.index.find_all(&self.short_keys, &mut places);
        let mut missing = 0;
        for (at, &place) in places.iter().enumerate() {
            if let Some(&ahead) = places.get(at + PREFETCH_ENTRIES_AHEAD) {
                prefetch(self.entries.as_ptr().wrapping_add(ahead as usize));
            }
            match self.entries.get(place as usize) {
                None => missing += 1,
                Some(entry) => {
                    if entry.state == State::Stale && entry.needed_until < self.round_start {
                        let slot = self.slot_of(place);
                        self.transfers.weights.push(entry.key, slot);
                    }
                    self.count_use(place, step);
                }
            }
        }
        // Rows fetched further ahead than two steps do count.
        let two_steps = keys.len() + std::mem::replace(&mut self.last_step_keys, keys.len());
        let room = self.rules.capacity + two_steps.min(self.needed + missing);
        while self.index.count() + missing > room && self.evict_one() {}
        if missing > 0 {
            self.index.reserve(missing)?;
            let absent = keys.iter().zip(&mut places).filter(|(_, it)| **it == KeyIndex::ABSENT);
            for (&key, place) in absent {
                *place = self.admit(key);
                self.count_use(*place, step);
            }
        }
        self.coming.push_back(places);
        Ok(())
    }

    #[inline]
    fn count_use(&mut self, place: u32, step: u64) {
        let entry = &mut self.entries[place as usize];
        self.needed += usize::from(entry.needed_until <= self.steps_done);
        entry.needed_until = step;
    }

    fn admit(&mut self, key: u64) -> u32 {
        assert_eq!(shard_of(key, self.rules.shards), self.number, "keys are in order of shards");
        let place = self.free_places.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.entries.len() as u32 - 1
        });
        self.index.insert(key >> self.bits, place);
        self.entries[place as usize] = Entry { key, state: State::Stale, ..Entry::default() };
        self.transfers.whole.push(key, self.slot_of(place));
        place
    }

    fn mark_all_stale(&mut self) {
        let fresh = self.entries.iter_mut().filter(|entry| entry.state == State::Fresh);
        fresh.for_each(|entry| entry.state = State::Stale);
    }

    fn flush(&mut self, place: u32) {
        let (slot, entry) = (self.slot_of(place), &mut self.entries[place as usize]);
        let unsent = std::mem::take(&mut entry.unsent);
        if unsent > 0 {
            let steps = (self.steps_done + 1).saturating_sub(self.first_step.unwrap_or(0));
            self.transfers.changes.push(entry.key, slot);
            self.transfers.updates.push(unsent);
            self.transfers.factors.push(self.rules.damping(entry.updates, steps));
        }
        if let Some(times @ 1..) = self.times_seen.get_mut(place as usize).map(std::mem::take) {
            self.transfers.sightings.push((entry.key, times));
            // The server drops the change if the key has not earned a row yet.
            if times < self.lifetime.min_count && entry.updates == 0 {
                entry.state = State::Stale;
            }
        }
    }

    /// Returns false if every row is needed by a step under way.
    fn evict_one(&mut self) -> bool {
        let is_needed = |place: u32| self.entries[place as usize].needed_until > self.steps_done;
        let Some(place) = self.eviction.as_mut().and_then(|eviction| eviction.choose(is_needed))
        else {
            return false;
        };
        self.flush(place);
        let key = std::mem::take(&mut self.entries[place as usize]).key;
        self.transfers.states.push(key, self.slot_of(place));
        self.index.remove(key >> self.bits);
        self.free_places.push(place);
        true
    }

    /// Takes in a reply's notices, and then the rows that came with it, which are newer. `awaited` has
    /// the slots of the whole rows, and of the weights.
    pub fn receive(&mut self, reply: &PushPull, awaited: [&[u32]; 2]) {
        if reply.all_are_stale {
            self.mark_all_stale();
        }
        let shards = self.rules.shards;
        let keys = reply.stale_keys.iter().filter(|&&key| shard_of(key, shards) == self.number);
        for place in keys.filter_map(|key| self.index.find(key >> self.bits)) {
            self.entries[place as usize].state = State::Stale;
        }
        for (slots, pulled) in awaited.into_iter().zip([&reply.with_state, &reply.weights]) {
            for at in range_of_shard(slots, self.number, shards) {
                let entry = &mut self.entries[(slots[at] >> self.bits) as usize];
                let updates = pulled.updates.get(at).copied().unwrap_or(0);
                (entry.fetched_for, entry.updates) = (self.round_start as u32, updates);
                let lasts = self.rules.staleness().is_none_or(|rule| rule.gets_notices(updates));
                entry.state = if lasts { State::Fresh } else { State::Stale };
            }
        }
    }

    /// Counts the step's updates beforehand, while it is known which fetch each copy is from.
    pub fn count_updates(&mut self, step: &Step) {
        let (slots, mut ages) = (self.own(&step.slots), self.ages);
        for (at, &slot) in slots.iter().enumerate() {
            if let Some(&ahead) = slots.get(at + PREFETCH_ENTRIES_AHEAD) {
                prefetch(self.entries.as_ptr().wrapping_add((ahead >> self.bits) as usize));
            }
            let entry = &mut self.entries[(slot >> self.bits) as usize];
            ages.record((step.number as u32).wrapping_sub(entry.fetched_for).into());
            self.needed -= usize::from(entry.needed_until == step.number);
            entry.unsent += 1;
            if self.rules.must_send(entry.unsent, entry.updates) {
                self.due.push(slot >> self.bits);
            }
        }
        self.ages = ages;
    }

    pub fn sight(&mut self, slot: u32, times: u32) {
        self.times_seen.resize(self.entries.len(), 0);
        let seen = &mut self.times_seen[(slot >> self.bits) as usize];
        *seen = seen.saturating_add(times);
    }

    pub fn end_range(&mut self) {
        self.spare_lists.extend(self.coming.drain(..));
        self.mark_all_stale();
        self.due.clear();
        self.lookahead.iter_mut().for_each(Lookahead::end_range);
    }

    /// Lists the changes of its rows among `slots`.
    pub fn send_changes(&mut self, slots: &Range<u32>) {
        self.places_in(slots).for_each(|place| self.flush(place));
    }

    /// Lists their states. Sending one that no step has used `since` the last time would only put the
    /// row in the next checkpoint.
    pub fn send_states(&mut self, slots: &Range<u32>, since: u64) {
        for place in self.places_in(slots) {
            let Entry { key, needed_until, state, .. } = self.entries[place as usize];
            if state != State::Free && needed_until > since {
                self.transfers.states.push(key, self.slot_of(place));
            }
        }
    }

    fn places_in(&self, slots: &Range<u32>) -> Range<u32> {
        let first_from =
            |slot: u32| slot.saturating_sub(self.number as u32).div_ceil(1 << self.bits);
        first_from(slots.start)..first_from(slots.end).min(self.entries.len() as u32)
    }
}
