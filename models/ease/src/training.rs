//! The solver in the training loop. An epoch is one step, which is one iteration over all the data.

use std::ops::Range;

use ndarray::ArrayViewMut2;
use sparsemill_core::profile::Phase;
use sparsemill_core::{Failure, Result};
use sparsemill_kernels::Team;
use sparsemill_store::Slab;
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::{
    Batch, Compute, DebugSamples, NOT_PLACED, Resident, Resources, Sampler, Slice, TrainStep,
};

use crate::solver::Solver;

/// All the data, which is both the only batch and its sampler. It has this many positives.
#[derive(Clone, Default)]
pub struct AllData(pub u64);

impl Batch for AllData {
    type Key = u32;

    fn samples(&self) -> u64 {
        self.0
    }

    /// None is named, since the worker holds the table whole.
    fn keys(&self, _: usize) -> &[u32] {
        &[]
    }
}

impl Sampler for AllData {
    type Batch = Self;

    fn samples(&self) -> u64 {
        self.0
    }

    fn begin_epoch(&mut self, _: u32, _: &mut Team) {}

    fn fill(&self, positions: Range<u64>, batch: &mut Self) {
        batch.0 = if positions.is_empty() { 0 } else { self.0 };
    }

    fn debug_samples(&self, _: &Self, _: &mut dyn ReadRows) -> Result<DebugSamples> {
        Ok(DebugSamples::default())
    }
}

impl Compute for Solver<'_> {
    type Batch = AllData;
    type Slab = Slab;

    fn place(&self) -> &() {
        &()
    }

    fn train(
        &mut self,
        step: &TrainStep,
        _: &[Slice<AllData>],
        _: &Resident,
        Resources { store, team, profiler }: &mut Resources,
    ) -> Result<f64> {
        let slab = store.whole().pop().flatten().ok_or_else(|| Failure::run(NOT_PLACED))?;
        let rows =
            ArrayViewMut2::from_shape((self.items(), slab.rows().width()), slab.floats_mut());
        let loss = self.iterate(rows.map_err(Failure::run)?, team);
        profiler.lap(Phase::Compute);
        step.check_loss(loss)
    }
}
