//! A table of which every step touches every row, kept in step by summing the ranks' gradients.
//!
//! Replicated, each rank all-reduces the gradients and updates every row. Sharded, a rank has the
//! optimizer state of one slice: it gets that slice's gradients by reduce-scatter, updates it, and
//! the new weights are all-gathered.

use std::ops::Range;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::settings::Dense;
use sparsemill_kernels::{Rule, Team, Updater};
use sparsemill_store::{OptimizerStep, TableSpec};

use super::placed::{PlacedTable, Step};
use super::{Collective, RowSlab, RowSource};

pub struct Reduced<S> {
    spec: TableSpec,
    group: Rc<dyn Collective<S>>,
    /// The rows that this rank updates, with their state; and the slots, from 0, of all of them.
    own: S,
    own_slots: Vec<u32>,
    /// This rank's, for every row; and the ranks' sum, for its own rows.
    gradients: S,
    sums: S,
    /// If sharded, the weights of every row.
    gathered: Option<S>,
    rows: usize,
    /// A whole number of slices.
    padded_rows: usize,
    updater: Updater,
}

impl<S: RowSlab> Reduced<S> {
    pub fn new(
        spec: TableSpec,
        (rows, dense): (usize, Dense),
        (group, place): (Rc<dyn Collective<S>>, &S::Place),
        updater: Updater,
    ) -> Result<Self> {
        let slices = if dense == Dense::Sharded { group.ranks().count() } else { 1 };
        let own_rows = rows.div_ceil(slices);
        let (plain, padded_rows) =
            (|rows| S::zeros(place, spec.width, spec.width, rows), own_rows * slices);
        Ok(Self {
            own: S::zeros(place, spec.width, spec.stride(), own_rows)?,
            own_slots: (0..own_rows as u32).collect(),
            gradients: plain(padded_rows)?,
            sums: plain(own_rows)?,
            gathered: (dense == Dense::Sharded).then(|| plain(padded_rows)).transpose()?,
            rows,
            padded_rows,
            spec,
            group,
            updater,
        })
    }

    fn first_own_key(&self) -> usize {
        if self.gathered.is_some() { self.group.ranks().rank() * self.own_slots.len() } else { 0 }
    }

    fn own_floats(&self) -> usize {
        self.own_slots.len() * self.spec.width
    }
}

impl<S: RowSlab> PlacedTable<S> for Reduced<S> {
    fn load(&mut self, source: RowSource) -> Option<Result<()>> {
        let (width, stride, first_own) =
            (self.spec.width, self.spec.stride(), self.first_own_key());
        let mut all = vec![0.0; self.padded_rows * stride];
        let loaded = source(0, &mut all[..self.rows * stride]).and_then(|()| {
            self.own.fill(|first, rows| {
                rows.copy_from_slice(&all[(first_own + first) * stride..][..rows.len()]);
            })?;
            let Some(gathered) = &mut self.gathered else { return Ok(()) };
            gathered.fill(|first, weights| {
                let pairs = weights.chunks_mut(width).zip(all.chunks(stride).skip(first));
                pairs.for_each(|(weights, row)| weights.copy_from_slice(&row[..width]));
            })
        });
        Some(loaded)
    }

    fn kept(&self) -> Option<(Range<u64>, &S)> {
        let first = self.first_own_key();
        let keys = first as u64..self.rows.min(first + self.own_slots.len()) as u64;
        (self.gathered.is_some() || self.group.ranks().rank() == 0).then_some((keys, &self.own))
    }

    fn acquire(&mut self, step: &mut Step, _: &mut Team) -> Result<()> {
        step.slots.extend(step.keys.iter().map(|&key| key as u32));
        self.gradients.clear(self.padded_rows)
    }

    fn rows(&self) -> S::Source<'_> {
        self.gathered.as_ref().unwrap_or(&self.own).source()
    }

    fn update_target(&mut self, _: OptimizerStep) -> (S::Target<'_>, Rule) {
        (self.gradients.target(), Rule::ADD)
    }

    fn whole(&mut self) -> Option<&mut S> {
        Some(self.gathered.as_mut().unwrap_or(&mut self.own))
    }

    fn reduce(&mut self, optimizer_step: OptimizerStep) -> Result<()> {
        let floats = self.own_floats();
        match self.gathered {
            _ if floats == 0 => return Ok(()),
            None => self.group.all_reduce(&self.gradients, &mut self.sums, floats)?,
            Some(_) => self.group.reduce_scatter(&self.gradients, &mut self.sums, floats)?,
        }
        self.own.apply(
            self.spec.rule(optimizer_step),
            &self.sums,
            &[(0, &self.own_slots)],
            &mut self.updater,
        )?;
        let Some(gathered) = &mut self.gathered else { return Ok(()) };
        // The sums are spent, and are the right size to send the slice's weights from.
        self.sums.copy_weights(&self.own, &self.own_slots)?;
        self.group.all_gather(&self.sums, gathered, floats)
    }
}
