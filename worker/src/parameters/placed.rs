//! What every way of keeping a table has to do.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::traffic::Traffic;
use sparsemill_kernels::{Rule, Team};
use sparsemill_store::BitSet;
use sparsemill_store::OptimizerStep;

use super::keyed::Keyed;
use super::{RowSlab, RowSource};
use crate::remote::PushPull;

/// The rows of one table that a step touches.
#[derive(Default)]
pub struct Step {
    pub number: u64,
    pub keys: Vec<u64>,
    /// One for each key, once the step is planned.
    pub slots: Vec<u32>,
}

pub struct Planning<'a> {
    pub step: &'a mut Step,
    pub later: &'a [Step],
}

/// What a worker may have that the servers lack, and has to send them at some point.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteBack {
    CachedChanges,
    CachedState,
    HeldRows,
}

pub trait PlacedTable<S: RowSlab> {
    /// Takes its rows from `source`, or returns `None` if they are the servers'.
    fn load(&mut self, _source: RowSource) -> Option<Result<()>> {
        None
    }

    /// The keys that it is for this worker to save, and their rows in order from slot 0.
    fn kept(&self) -> Option<(Range<u64>, &S)> {
        None
    }

    /// If it can keep track: which of those slots have changed since the last checkpoint, or `None` if any
    /// may have.
    fn changes(&mut self) -> Option<&mut Option<BitSet>> {
        None
    }

    fn keyed(&mut self) -> Option<&mut Keyed<S>> {
        None
    }

    /// This rank's rows of a table that is gathered only while it is computed.
    fn shard(&mut self) -> Option<&mut S> {
        None
    }

    /// Gives a step its slots, and asks for the rows that it lacks.
    fn plan(&mut self, _: Planning, _: &mut PushPull, _: &mut Team) -> Result<()> {
        Ok(())
    }

    /// Completes the pushes of `plan`, once every table has been planned. So a GPU is waited for only once.
    fn collect(&mut self, _: &mut PushPull) -> Result<()> {
        Ok(())
    }

    /// Lists those of a later step's keys that it will ask the servers for.
    fn list_coming(&self, _keys: &[u64], _coming: &mut Vec<u64>) {}

    /// Takes in what the last `plan` asked for.
    fn receive(&mut self, _: &mut PushPull, _: &mut Team) -> Result<()> {
        Ok(())
    }

    /// Gives the current step its slots, where nothing needs to be planned ahead.
    fn acquire(&mut self, _: &mut Step, _: &mut Team) -> Result<()> {
        Ok(())
    }

    /// Notes that the current step sees the key of each slot so many times.
    fn sight(&mut self, _slots: &[u32], _times: &[u32]) {}

    /// The current step's rows.
    fn rows(&self) -> S::Source<'_>;

    fn update_target(&mut self, optimizer_step: OptimizerStep) -> (S::Target<'_>, Rule);

    /// The rows of [`Placement::resident_keys`](super::Placement::resident_keys).
    fn whole(&mut self) -> Option<&mut S> {
        None
    }

    /// Posts what is due after the current step's update.
    fn finish_step(&mut self, _step: &Step, _push_pull: &mut PushPull) -> Result<()> {
        Ok(())
    }

    /// Joins the other ranks in applying the step that has just been finished.
    fn reduce(&mut self, _optimizer_step: OptimizerStep) -> Result<()> {
        Ok(())
    }

    /// Forgets the steps planned beyond the step range.
    fn end_range(&mut self) {}

    /// How many slots `write_back` is to be called for.
    fn slots_to_write_back(&self, _what: WriteBack) -> usize {
        0
    }

    fn write_back(&mut self, _: WriteBack, _slots: Range<u32>, _: &mut PushPull) -> Result<()> {
        Ok(())
    }

    fn take_cache_figures(&mut self, _traffic: &mut Traffic) {}
}
