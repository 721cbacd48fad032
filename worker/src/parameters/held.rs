//! Rows that live in the worker: every table in local mode, and the rows that it owns otherwise.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_kernels::{Rule, Team};
use sparsemill_proto::wire::push::Kind;
use sparsemill_store::{BitSet, OptimizerStep, TableSpec};

use super::first_rows::first_rows;
use super::placed::{PlacedTable, WriteBack};
use super::{RowSlab, RowSource, slab};
use crate::remote::PushPull;

pub struct Held<S> {
    spec: TableSpec,
    keys: Range<u64>,
    slab: S,
    changes: Option<BitSet>,
}

impl<S: RowSlab> Held<S> {
    pub fn new(
        spec: TableSpec,
        keys: Range<u64>,
        place: &S::Place,
        team: &mut Team,
    ) -> Result<Self> {
        Ok(Self { slab: first_rows(&spec, &keys, place, team)?, spec, keys, changes: None })
    }
}

impl<S: RowSlab> PlacedTable<S> for Held<S> {
    fn load(&mut self, source: RowSource) -> Option<Result<()>> {
        Some(slab::load(&mut self.slab, self.keys.start, source))
    }

    fn kept(&self) -> Option<(Range<u64>, &S)> {
        Some((self.keys.clone(), &self.slab))
    }

    fn changes(&mut self) -> Option<&mut Option<BitSet>> {
        Some(&mut self.changes)
    }

    fn rows(&self) -> S::Source<'_> {
        self.slab.source()
    }

    fn update_target(&mut self, optimizer_step: OptimizerStep) -> (S::Target<'_>, Rule) {
        (self.slab.target(), self.spec.rule(optimizer_step))
    }

    fn whole(&mut self) -> Option<&mut S> {
        Some(&mut self.slab)
    }

    /// A worker evaluates its own share, so nobody else needs these rows before the model is saved.
    fn slots_to_write_back(&self, what: WriteBack) -> usize {
        if what == WriteBack::HeldRows { (self.keys.end - self.keys.start) as usize } else { 0 }
    }

    fn write_back(
        &mut self,
        _: WriteBack,
        slots: Range<u32>,
        push_pull: &mut PushPull,
    ) -> Result<()> {
        let rows = push_pull.pushes_mut(Kind::Assign);
        rows.keys.extend(slots.clone().map(|slot| self.keys.start + u64::from(slot)));
        self.slab.read(&Vec::from_iter(slots), 0..self.spec.stride(), &mut rows.values)
    }
}
