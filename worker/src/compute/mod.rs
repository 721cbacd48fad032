//! What computes: the CPU's threads, a GPU, or a pipeline's later stages.

mod cpu;
mod gpu;
mod staged;

use std::ops::Range;

use sparsemill_core::Failure;
use sparsemill_core::job::{Evaluation, Traffic};
use sparsemill_core::profile::Profiler;
use sparsemill_kernels::Team;
use sparsemill_model::{Scorer, Slice, TABLES};

pub use self::cpu::CpuCompute;
pub use self::gpu::GpuCompute;
pub use self::staged::StagedCompute;
use crate::pace::Beat;
use crate::parameters::{ParameterStore, RowSlab};

const EVALUATION_CHUNK_FLOATS: usize = 1 << 21;
const EVALUATION_CHUNK_SCORES: usize = 1 << 25;

pub trait Compute {
    type Slab: RowSlab;

    /// Where its slabs go.
    fn place(&self) -> &<Self::Slab as RowSlab>::Place;

    /// Applies the gradients of the current step, whose rows are resident.
    fn train(
        &mut self,
        beat: &Beat,
        slices: &[Slice],
        store: &mut ParameterStore<TABLES, Self::Slab>,
        team: &mut Team,
        profiler: &mut Profiler,
    ) -> Result<(), Failure>;

    /// The steps' losses are added to `loss_sum`.
    fn begin_range(&mut self, loss_sum: f64);

    /// Waits for the steps, and returns the sum.
    fn end_range(&mut self, epoch: u32) -> Result<f64, Failure>;

    /// Its own, with other processes, since it was last taken.
    fn take_traffic(&mut self) -> Traffic {
        Traffic::default()
    }

    /// Stops short, with `None`, if `may_go_on` says so between two runs of users.
    fn evaluate(
        &mut self,
        scorer: &Scorer,
        users: Range<u32>,
        store: &mut ParameterStore<TABLES, Self::Slab>,
        team: &mut Team,
        may_go_on: &mut dyn FnMut() -> Result<bool, Failure>,
    ) -> Result<Option<Evaluation>, Failure>;
}

fn check_loss(loss: f64, beat: &Beat) -> Result<f64, Failure> {
    let finite = loss.is_finite().then_some(loss);
    finite.ok_or_else(|| diverged("the loss is NaN or infinite", beat.step + 1, beat.epoch))
}

/// `number` is from 1.
fn diverged(symptom: &str, number: u64, epoch: u32) -> Failure {
    Failure::diverged(format_args!("{symptom} at step {number} of epoch {epoch}"))
}

/// Runs of users whose rows are few enough to be copied at once, and that take a second or so.
fn evaluation_chunks(users: Range<u32>, scorer: &Scorer) -> impl Iterator<Item = Range<u32>> {
    let len = (EVALUATION_CHUNK_FLOATS.div_ceil(scorer.settings.model.shape.row_width()))
        .min(EVALUATION_CHUNK_SCORES.div_ceil(scorer.list_len()));
    users
        .clone()
        .step_by(len)
        .map(move |first| first..first.saturating_add(len as u32).min(users.end))
}
