//! The coming steps' samples, cut into a slice for each thread or micro-batch, and their rows' keys and slots.

use std::collections::VecDeque;
use std::ops::Range;

use sparsemill_core::orders::StepRange;
use sparsemill_core::settings::Settings;
use sparsemill_datasets::sample::Sampler;
use sparsemill_kernels::{Distinct, Team};
use sparsemill_model::{Slice, TABLES, dense_rows};

use crate::parameters::{ParameterStore, RowSlab};

/// Small steps are drawn several at once, since the threads' meeting costs as much as drawing one.
const SAMPLES_AT_ONCE: usize = 8192;
const MOST_STEPS_AT_ONCE: usize = 8;

pub struct Feed<'a> {
    settings: &'a Settings,
    /// The current step first.
    steps: VecDeque<Vec<Slice>>,
    /// Steps of this epoch that have been announced.
    sampled: u64,
    /// Room for the steps after those, and which of them it has yet to give out.
    drawn: Vec<Vec<Slice>>,
    unused: Range<usize>,
    /// How many dense rows a step uses.
    dense_rows: u32,
    scratch: Vec<Distinct>,
}

impl<'a> Feed<'a> {
    pub fn new(
        settings: &'a Settings,
        team: &Team,
        store: &ParameterStore<TABLES, impl RowSlab>,
    ) -> Self {
        let (slices, dense_rows) =
            match settings.cluster.as_ref().filter(|cluster| !cluster.stages.is_empty()) {
                Some(pipeline) => (pipeline.micro_batches as usize, 0),
                None => (team.threads(), dense_rows(&settings.model.shape)),
            };
        let steps = (0..=store.steps_ahead()).map(|_| vec![Slice::default(); slices]).collect();
        let step_samples = settings.groups_per_step() * settings.group_len();
        let at_once = (SAMPLES_AT_ONCE / step_samples).clamp(1, MOST_STEPS_AT_ONCE);
        Self {
            settings,
            steps,
            drawn: vec![vec![Slice::default(); slices]; at_once],
            unused: 0..0,
            sampled: 0,
            dense_rows,
            scratch: vec![Distinct::default(); team.threads()],
        }
    }

    /// The current step, and those sampled ahead.
    pub fn steps_known(&self) -> u64 {
        self.steps.len() as u64
    }

    /// Samples the steps that `store` needs to know before the first.
    pub fn begin_range(
        &mut self,
        range: &StepRange,
        sampler: &Sampler,
        team: &mut Team,
        store: &mut ParameterStore<TABLES, impl RowSlab>,
    ) {
        (self.sampled, self.unused) = (range.from.steps, 0..0);
        (0..store.steps_ahead()).for_each(|_| self.advance(range.until, sampler, team, store));
    }

    /// Moves on to the next step, and samples one more. Steps are empty past the end of the data,
    /// and once the epoch has had `until`.
    pub fn advance(
        &mut self,
        until: u64,
        sampler: &Sampler,
        team: &mut Team,
        store: &mut ParameterStore<TABLES, impl RowSlab>,
    ) {
        let (mut slices, held_from) =
            (self.steps.pop_front().unwrap_or_default(), store.held_from());
        if self.unused.is_empty() || self.sampled >= until {
            self.draw(until, sampler, team, held_from);
        }
        std::mem::swap(&mut slices, &mut self.drawn[self.unused.start]);
        self.unused.start += 1;
        store.announce(|table, keys| unite(&mut slices, table, &mut self.scratch[0], keys));
        self.steps.push_back(slices);
        self.sampled += 1;
    }

    /// Each thread draws the slices that it is going to compute.
    fn draw(
        &mut self,
        until: u64,
        sampler: &Sampler,
        team: &mut Team,
        held_from: [Option<u64>; TABLES],
    ) {
        let (per_step, count) = (self.settings.groups_per_step() as u64, self.drawn[0].len());
        let mut parts =
            Vec::from_iter(self.scratch.iter_mut().map(|scratch| (scratch, Vec::new())));
        for (slices, step) in self.drawn.iter_mut().zip(self.sampled..) {
            let first = (step * per_step).min(sampler.groups());
            let groups = if step < until { per_step.min(sampler.groups() - first) } else { 0 };
            let boundary = |slice: usize| first + groups * slice as u64 / count as u64;
            for (at, slice) in slices.iter_mut().enumerate() {
                parts[at % team.threads()].1.push((slice, boundary(at)..boundary(at + 1)));
            }
        }
        let dense_rows = self.dense_rows;
        team.each(&mut parts, |_, (scratch, slices)| {
            for (slice, positions) in slices {
                sampler.fill(positions.clone(), &mut slice.batch);
                slice.index(dense_rows, scratch);
                for ((slots, ids), first) in slice.slots.iter_mut().zip(&slice.ids).zip(held_from) {
                    slots.clear();
                    slots.extend(ids.iter().map(|id| id - first.unwrap_or(0) as u32));
                }
            }
        });
        self.unused = 0..self.drawn.len();
    }

    /// The current step, with the slots that `store` has chosen for it.
    pub fn current(&mut self, store: &ParameterStore<TABLES, impl RowSlab>) -> &[Slice] {
        for table in (0..TABLES).filter(|&table| store.held_from()[table].is_none()) {
            let slot_of_place = store.slots(table);
            let places = self.steps[0].iter_mut().flat_map(|slice| &mut slice.slots[table]);
            places.for_each(|place| *place = slot_of_place[*place as usize]);
        }
        &self.steps[0]
    }
}

/// Lists the distinct keys of all slices, and sets each slice's slots to places in that list.
fn unite(slices: &mut [Slice], table: usize, scratch: &mut Distinct, keys: &mut Vec<u64>) {
    if let [only] = slices {
        keys.extend(only.ids[table].iter().map(|&id| u64::from(id)));
        return only.slots[table].iter_mut().zip(0..).for_each(|(slot, place)| *slot = place);
    }
    scratch.reset(slices.iter().map(|slice| slice.ids[table].len()).sum());
    for slice in slices {
        slice.slots[table]
            .iter_mut()
            .zip(&slice.ids[table])
            .for_each(|(slot, &id)| *slot = scratch.place(id));
    }
    keys.extend(scratch.values().iter().map(|&id| u64::from(id)));
}
