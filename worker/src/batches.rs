//! The coming steps' batches, cut into a slice for each thread or micro-batch, with their rows'
//! keys and slots.

use std::collections::VecDeque;
use std::ops::Range;
use std::thread::Scope;

use sparsemill_core::Result;
use sparsemill_core::settings::Mode;
use sparsemill_kernels::{Distinct, Team};

use crate::merge::{Merger, shards_for};
use crate::model::{Batch, Sampler, SamplingCost, Table, TableKind};
use crate::parameters::{ParameterStore, Placement, Resident, RowSlab};
use crate::prefetch::Prefetcher;
use crate::schedule::StepSchedule;

/// Small steps are sampled several at once, since waking the threads costs as much as sampling one.
const SAMPLES_AT_ONCE: usize = 8192;
const MOST_STEPS_AT_ONCE: usize = 8;
/// Remote sampling has two steps in flight, and at least this many slices.
const MIN_SLICES_IN_FLIGHT: usize = 3;

/// One thread's samples of a step, or one micro-batch's. Aligned, like its keys, so that two
/// threads never write to one cache line.
#[derive(Clone)]
#[repr(align(128))]
pub struct Slice<B: Batch> {
    pub batch: B,
    /// For each table.
    pub keys: Vec<SliceKeys<B::Key>>,
}

/// The rows of one table that a slice touches.
#[derive(Clone, Default)]
#[repr(align(128))]
pub struct SliceKeys<K> {
    distinct: Vec<K>,
    /// Where each of those rows is while it is resident.
    pub slots: Vec<u32>,
    /// For each of the batch's keys, the index of its slot.
    pub places: Vec<u32>,
}

/// How a slice's keys in one table are found, and where their rows are.
#[derive(Clone)]
struct Indexing {
    /// For a dense table, how many rows every step uses.
    dense_rows: Option<u32>,
    /// For a held table, the key in slot 0.
    held_from: Option<u32>,
    /// Into how many a step's keys are divided when they are merged.
    shards: usize,
}

pub struct BatchQueue<'a, S: Sampler> {
    sampler: &'a S,
    schedule: &'a StepSchedule<'a>,
    tables: Vec<Indexing>,
    /// The current step first.
    steps: VecDeque<Vec<Slice<S::Batch>>>,
    /// How many of the epoch's steps have entered the queue.
    queued: u64,
    /// Room for the steps after those, and which of them have yet to enter it.
    sampled: Vec<Vec<Slice<S::Batch>>>,
    unused: Range<usize>,
    scratch: Vec<Distinct<<S::Batch as Batch>::Key>>,
    merger: Merger<<S::Batch as Batch>::Key>,
    prefetcher: Option<Prefetcher<Slice<S::Batch>>>,
}

impl<'a, S: Sampler> BatchQueue<'a, S> {
    /// The first step to enter it follows `steps_done` others of the epoch.
    pub fn new(
        (sampler, schedule): (&'a S, &'a StepSchedule),
        (tables, store): (&[Table], &ParameterStore<impl RowSlab>),
        (threads, slices): (usize, usize),
        steps_done: u64,
    ) -> Self {
        let settings = schedule.settings;
        let is_pipeline =
            settings.cluster.as_ref().is_some_and(|cluster| cluster.mode == Mode::Pipeline);
        let indexing = |(table, placement): (&Table, &Placement)| Indexing {
            dense_rows: (table.kind == TableKind::Dense).then_some(match placement {
                // A sharded table is gathered apart, and a pipeline's is with its later stages.
                Placement::Sharded { .. } => 0,
                _ if is_pipeline => 0,
                _ => table.rows as u32,
            }),
            held_from: placement.held_from().map(|key| key as u32),
            shards: match placement {
                Placement::Cached(rules) => rules.shards,
                // Only overlapping steps are planned by shard. A lone slice, as on a GPU, needs no merging.
                Placement::Pulled { shards } if store.overlaps() => *shards,
                _ => shards_for(table, threads.min(slices)),
            },
        };
        let slice =
            Slice { batch: S::Batch::default(), keys: vec![SliceKeys::default(); tables.len()] };
        let step = vec![slice; slices];
        let step_samples = settings.groups_per_step() * settings.group_len();
        let steps_at_once = match sampler.cost() {
            SamplingCost::Light => (SAMPLES_AT_ONCE / step_samples).clamp(1, MOST_STEPS_AT_ONCE),
            SamplingCost::Heavy | SamplingCost::Remote => 1,
        };
        Self {
            sampler,
            schedule,
            tables: tables.iter().zip(store.placements()).map(indexing).collect(),
            steps: vec![step.clone(); 1 + store.steps_ahead()].into(),
            queued: steps_done,
            sampled: vec![step; steps_at_once],
            unused: 0..0,
            scratch: vec![Distinct::default(); threads],
            merger: Merger::default(),
            prefetcher: None,
        }
    }

    /// If sampling is remote, starts on the steps up to `until`, which must not rise afterwards.
    pub fn prefetch<'scope>(&mut self, scope: &'scope Scope<'scope, '_>, until: u64) -> Result<()>
    where
        'a: 'scope,
    {
        let Self { sampler, schedule, queued: first, .. } = *self;
        if sampler.cost() != SamplingCost::Remote {
            return Ok(());
        }
        let (tables, step) = (self.tables.clone(), &self.sampled[0]);
        let slices = step.len() as u64;
        let fill = move |number: u64, slice: &mut Slice<S::Batch>, scratch: &mut _| {
            let positions = schedule.positions(first + number / slices);
            sampler.fill(part_of(&positions, number % slices, slices), &mut slice.batch);
            slice.index(&tables, scratch);
        };
        let sizes =
            (MIN_SLICES_IN_FLIGHT.max(2 * step.len()), until.saturating_sub(first) * slices);
        Prefetcher::start(scope, sizes, &step[0], fill).map(|it| self.prefetcher = Some(it))
    }

    /// Moves on to the next step, and queues one more. Steps are empty past the end of the data,
    /// and once the epoch has had `until`.
    pub fn advance(&mut self, until: u64, team: &mut Team) {
        let mut slices = self.steps.pop_front().unwrap_or_default();
        if self.unused.is_empty() || self.queued >= until {
            self.sample(until, team);
        }
        std::mem::swap(&mut slices, &mut self.sampled[self.unused.start]);
        self.steps.push_back(slices);
        (self.unused.start, self.queued) = (self.unused.start + 1, self.queued + 1);
    }

    /// Lists the distinct keys in a table of the step that is `ahead` of the current one, and sets
    /// each of its slices' slots to places in that list.
    pub fn list_keys(&mut self, ahead: usize, table: usize, keys: &mut Vec<u64>, team: &mut Team) {
        let lists = self.steps[ahead].iter_mut().map(|slice| &mut slice.keys[table]);
        if self.tables[table].dense_rows.is_some() {
            // Each slice has all of the keys or none, and its slots are those keys.
            return keys.extend(0..lists.map(|keys| keys.distinct.len() as u64).max().unwrap_or(0));
        }
        let lists = &mut Vec::from_iter(lists.map(|keys| (&keys.distinct[..], &mut keys.slots)));
        self.merger.merge(lists, self.tables[table].shards, keys, team);
    }

    /// The current step, with the slots that `store` has chosen for it.
    pub fn current(
        &mut self,
        store: &mut ParameterStore<impl RowSlab>,
        resident: &Resident,
        team: &mut Team,
    ) -> Result<&[Slice<S::Batch>]> {
        let slices = &mut self.steps[0];
        for (table, Indexing { held_from, shards, .. }) in self.tables.iter().enumerate() {
            let (lists, step) =
                (slices.iter_mut().map(|slice| &mut slice.keys[table]), store.step());
            if let Some(keyed) = store.keyed(table) {
                let lists = lists.map(|keys| (&keys.distinct[..], &mut keys.slots));
                keyed.find_or_create(lists.collect(), step, team)?;
            } else if held_from.is_none() {
                let slot_of_place = store.slots(resident, table);
                let find_slots = |keys: &mut &mut SliceKeys<_>| {
                    keys.slots.iter_mut().for_each(|place| *place = slot_of_place[*place as usize]);
                };
                let mut lists = Vec::from_iter(lists);
                match shards {
                    1 => lists.iter_mut().for_each(find_slots),
                    _ => team.each_item(&mut lists, |_, keys| find_slots(keys)),
                }
            }
            for SliceKeys { slots, places, .. } in slices.iter().map(|slice| &slice.keys[table]) {
                store.note_uses(table, slots, places);
            }
        }
        Ok(slices)
    }

    /// Each thread samples the slices that it is going to compute.
    fn sample(&mut self, until: u64, team: &mut Team) {
        self.unused = 0..self.sampled.len();
        if let Some(prefetcher) = self.prefetcher.as_mut().filter(|_| self.queued < until) {
            return self.sampled[0].iter_mut().for_each(|slice| prefetcher.swap_next(slice));
        }
        let mut parts =
            Vec::from_iter(self.scratch.iter_mut().map(|scratch| (scratch, Vec::new())));
        for (slices, step) in self.sampled.iter_mut().zip(self.queued..) {
            let (mut positions, count) = (self.schedule.positions(step), slices.len() as u64);
            if step >= until {
                positions.end = positions.start;
            }
            for (at, slice) in slices.iter_mut().enumerate() {
                parts[at % team.threads()].1.push((slice, part_of(&positions, at as u64, count)));
            }
        }
        let (sampler, tables) = (self.sampler, &self.tables);
        team.each(&mut parts, |_, (scratch, slices)| {
            for (slice, positions) in slices {
                sampler.fill(positions.clone(), &mut slice.batch);
                slice.index(tables, scratch);
            }
        });
    }
}

/// One of `count` even parts of a step's positions.
fn part_of(&Range { start, end }: &Range<u64>, part: u64, count: u64) -> Range<u64> {
    let boundary = |part| start + (end - start) * part / count;
    boundary(part)..boundary(part + 1)
}

impl<B: Batch> Slice<B> {
    pub fn is_empty(&self) -> bool {
        self.batch.samples() == 0
    }

    /// Finds the distinct rows of a batch that has just been filled.
    fn index(&mut self, tables: &[Indexing], scratch: &mut Distinct<B::Key>) {
        let is_empty = self.is_empty();
        for (at, (keys, table)) in self.keys.iter_mut().zip(tables).enumerate() {
            keys.distinct.clear();
            match table.dense_rows {
                Some(_) if is_empty => {}
                Some(rows) => keys.distinct.extend((0..rows).map(B::Key::from)),
                None => {
                    scratch.index(self.batch.keys(at), &mut keys.places);
                    keys.distinct.extend_from_slice(scratch.values());
                }
            }
            // Unless the table is held, the slots are set when the rows are resident.
            let first_key = table.held_from.unwrap_or(0);
            keys.slots.clear();
            keys.slots.extend(keys.distinct.iter().map(|&key| key.into() as u32 - first_key));
        }
    }
}
