//! A table that every rank has whole. After a step the ranks gather each other's gradients, and all
//! apply them in rank order, as one server would.

use std::ops::Range;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_kernels::{Rule, Team, Updater};
use sparsemill_store::{OptimizerStep, TableSpec};

use super::placed::{PlacedTable, Step};
use super::{Collective, RowSlab, RowSource, slab};

pub struct Mirrored<S> {
    spec: TableSpec,
    group: Rc<dyn Collective<S>>,
    table: S,
    rows: usize,
    /// The current step's weights and summed gradients, in the order of its keys.
    stage: S,
    gradients: S,
    gathered: S,
    /// How many keys the step has, and then those, padded to the most that a step can have.
    keys: Vec<u32>,
    all_keys: Vec<u32>,
    updater: Updater,
}

impl<S: RowSlab> Mirrored<S> {
    /// `step_rows` is the same on every rank.
    pub fn new(
        spec: TableSpec,
        (table, rows, step_rows): (S, usize, usize),
        (group, place): (Rc<dyn Collective<S>>, &S::Place),
        updater: Updater,
    ) -> Result<Self> {
        let plain = |rows| S::zeros(place, spec.width, spec.width, rows);
        Ok(Self {
            stage: plain(step_rows)?,
            gradients: plain(step_rows)?,
            gathered: plain(step_rows * group.ranks().count())?,
            keys: vec![0; 1 + step_rows],
            all_keys: Vec::new(),
            spec,
            group,
            table,
            rows,
            updater,
        })
    }
}

fn listed(block: &[u32]) -> &[u32] {
    &block[1..][..block[0] as usize]
}

impl<S: RowSlab> PlacedTable<S> for Mirrored<S> {
    fn load(&mut self, source: RowSource) -> Option<Result<()>> {
        Some(slab::load(&mut self.table, 0, source))
    }

    fn kept(&self) -> Option<(Range<u64>, &S)> {
        (self.group.ranks().rank() == 0).then_some((0..self.rows as u64, &self.table))
    }

    fn acquire(&mut self, step: &mut Step, _: &mut Team) -> Result<()> {
        self.keys[0] = step.keys.len() as u32;
        self.keys[1..].iter_mut().zip(&step.keys).for_each(|(slot, &key)| *slot = key as u32);
        step.slots.extend(0..self.keys[0]);
        self.gradients.clear(step.keys.len())?;
        self.stage.copy_weights(&self.table, listed(&self.keys))
    }

    fn rows(&self) -> S::Source<'_> {
        self.stage.source()
    }

    fn update_target(&mut self, _: OptimizerStep) -> (S::Target<'_>, Rule) {
        (self.gradients.target(), Rule::ADD)
    }

    fn whole(&mut self) -> Option<&mut S> {
        Some(&mut self.table)
    }

    fn reduce(&mut self, optimizer_step: OptimizerStep) -> Result<()> {
        self.group.ranks().all_gather_words(&self.keys, &mut self.all_keys)?;
        let lists = self.all_keys.chunks(self.keys.len()).map(listed);
        let most = lists.clone().map(<[u32]>::len).max().unwrap_or(0);
        self.group.all_gather(&self.gradients, &mut self.gathered, most * self.spec.width)?;
        let sources = Vec::from_iter(lists.enumerate().map(|(rank, slots)| (rank * most, slots)));
        self.table.apply(
            self.spec.rule(optimizer_step),
            &self.gathered,
            &sources,
            &mut self.updater,
        )
    }
}
