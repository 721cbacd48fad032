//! The coming steps' batches, cut into a slice for each thread or micro-batch, with their rows'
//! keys and slots.

use std::collections::VecDeque;
use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::settings::Mode;
use sparsemill_kernels::{Distinct, Team};

use crate::model::{Batch, Sampler, Table, TableKind};
use crate::parameters::{ParameterStore, Placement, Resident, RowSlab};
use crate::schedule::StepSchedule;

/// Small steps are sampled several at once, since waking the threads costs as much as sampling one.
const SAMPLES_AT_ONCE: usize = 8192;
const MOST_STEPS_AT_ONCE: usize = 8;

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
struct Indexing {
    /// For a dense table, how many rows every step uses.
    dense_rows: Option<u32>,
    /// For a held table, the key in slot 0.
    held_from: Option<u32>,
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
            // A pipeline's dense weights are with its later stages.
            dense_rows: (table.kind == TableKind::Dense).then_some(if is_pipeline {
                0
            } else {
                table.rows as u32
            }),
            held_from: placement.held_from().map(|key| key as u32),
        };
        let slice =
            Slice { batch: S::Batch::default(), keys: vec![SliceKeys::default(); tables.len()] };
        let step = vec![slice; slices];
        let step_samples = settings.groups_per_step() * settings.group_len();
        Self {
            sampler,
            schedule,
            tables: tables.iter().zip(store.placements()).map(indexing).collect(),
            steps: vec![step.clone(); 1 + store.steps_ahead()].into(),
            queued: steps_done,
            sampled: vec![step; (SAMPLES_AT_ONCE / step_samples).clamp(1, MOST_STEPS_AT_ONCE)],
            unused: 0..0,
            scratch: vec![Distinct::default(); threads],
        }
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
    pub fn list_keys(&mut self, ahead: usize, table: usize, keys: &mut Vec<u64>) {
        let (slices, scratch) = (&mut self.steps[ahead], &mut self.scratch[0]);
        if let [only] = &mut slices[..] {
            let SliceKeys { distinct, slots, .. } = &mut only.keys[table];
            keys.extend(distinct.iter().map(|&key| key.into()));
            return slots.iter_mut().zip(0..).for_each(|(slot, place)| *slot = place);
        }
        scratch.reset(slices.iter().map(|slice| slice.keys[table].distinct.len()).sum());
        for SliceKeys { distinct, slots, .. } in
            slices.iter_mut().map(|slice| &mut slice.keys[table])
        {
            slots.iter_mut().zip(&*distinct).for_each(|(slot, &key)| *slot = scratch.place(key));
        }
        keys.extend(scratch.values().iter().map(|&key| key.into()));
    }

    /// The current step, with the slots that `store` has chosen for it.
    pub fn current(
        &mut self,
        store: &mut ParameterStore<impl RowSlab>,
        resident: &Resident,
        team: &mut Team,
    ) -> Result<&[Slice<S::Batch>]> {
        let slices = &mut self.steps[0];
        for table in (0..self.tables.len()).filter(|&at| self.tables[at].held_from.is_none()) {
            let lists = slices.iter_mut().map(|slice| &mut slice.keys[table]);
            if let Some(keyed) = store.keyed(table) {
                let lists = lists.map(|keys| (&keys.distinct[..], &mut keys.slots));
                keyed.find_or_create(lists.collect(), team)?;
                continue;
            }
            let slot_of_place = store.slots(resident, table);
            let places = lists.flat_map(|keys| &mut keys.slots);
            places.for_each(|place| *place = slot_of_place[*place as usize]);
        }
        Ok(slices)
    }

    /// Each thread samples the slices that it is going to compute.
    fn sample(&mut self, until: u64, team: &mut Team) {
        let mut parts =
            Vec::from_iter(self.scratch.iter_mut().map(|scratch| (scratch, Vec::new())));
        for (slices, step) in self.sampled.iter_mut().zip(self.queued..) {
            let (Range { start, end }, count) =
                (self.schedule.positions(step), slices.len() as u64);
            let groups = if step < until { end - start } else { 0 };
            let boundary = |slice: usize| start + groups * slice as u64 / count;
            for (at, slice) in slices.iter_mut().enumerate() {
                parts[at % team.threads()].1.push((slice, boundary(at)..boundary(at + 1)));
            }
        }
        let (sampler, tables) = (self.sampler, &self.tables);
        team.each(&mut parts, |_, (scratch, slices)| {
            for (slice, positions) in slices {
                sampler.fill(positions.clone(), &mut slice.batch);
                slice.index(tables, scratch);
            }
        });
        self.unused = 0..self.sampled.len();
    }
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
