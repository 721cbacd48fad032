//! What every way of keeping a table has to do.

use std::ops::Range;

use sparsemill_core::Failure;
use sparsemill_core::job::Traffic;
use sparsemill_kernels::Rule;
use sparsemill_store::Tick;

use super::RowSlab;
use crate::remote::Mail;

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
    pub later: &'a mut [Step],
}

pub trait Residence<S: RowSlab> {
    /// Gives all rows their first weights, or returns `None` if that is for the servers to do.
    fn assign(&mut self, _weights: &[f32]) -> Option<Result<(), Failure>> {
        None
    }

    /// Gives a step its slots, and asks for the rows that it lacks.
    fn plan(&mut self, _planning: Planning, _mail: &mut Mail) -> Result<(), Failure> {
        Ok(())
    }

    /// Takes in what the last `plan` asked for.
    fn receive(&mut self, _mail: &mut Mail) -> Result<(), Failure> {
        Ok(())
    }

    /// Gives the current step its slots, where nothing needs to be planned ahead.
    fn acquire(&mut self, _step: &mut Step) -> Result<(), Failure> {
        Ok(())
    }

    /// The current step's rows.
    fn rows(&self) -> S::Source<'_>;

    fn update_target(&mut self, tick: Tick) -> (S::Target<'_>, Rule);

    /// The rows of [`Placement::resident_keys`](super::Placement::resident_keys).
    fn whole(&mut self) -> Option<&mut S> {
        None
    }

    /// Posts what is due after the current step's update.
    fn finish_step(&mut self, _step: &Step, _mail: &mut Mail) {}

    /// Joins the other ranks in applying the step that has just been finished.
    fn reduce(&mut self, _tick: Tick) -> Result<(), Failure> {
        Ok(())
    }

    /// Forgets the steps planned beyond the epoch, and returns how many slots `write_back` is to
    /// be called for.
    fn end_epoch(&mut self, is_last: bool) -> usize;

    fn write_back(&mut self, _slots: Range<u32>, _mail: &mut Mail) -> Result<(), Failure> {
        Ok(())
    }

    fn take_cache_figures(&mut self, _traffic: &mut Traffic) {}
}
