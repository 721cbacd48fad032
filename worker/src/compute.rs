//! What computes a step, and how any model's kernels do so on the CPU's threads.

use sparsemill_core::Result;
use sparsemill_core::metrics::Counts;
use sparsemill_core::profile::{Phase, Profiler};
use sparsemill_core::traffic::Traffic;
use sparsemill_kernels::{Floats, Gradients, Rows, SimdLevel, Team, Updater};
use sparsemill_store::Slab;

use crate::batches::Slice;
use crate::model::{Assignment, Batch, MayGoOn};
use crate::parameters::{ParameterStore, Resident, RowSlab};
use crate::schedule::TrainStep;

/// What a worker takes its steps with.
pub struct Resources<S = Slab> {
    pub store: ParameterStore<S>,
    pub team: Team,
    pub profiler: Profiler,
}

/// The CPU's threads, a GPU, or a pipeline's later stages.
pub trait Compute {
    type Batch: Batch;
    type Slab: RowSlab;

    /// Where its slabs go.
    fn place(&self) -> &<Self::Slab as RowSlab>::Place;

    /// Into how many slices a step's batch is cut.
    fn slices(&self, threads: usize) -> usize {
        threads
    }

    /// Applies the gradients of a step. Returns the summed loss of the steps that have ended since
    /// it was last returned; a GPU's steps end later than this call.
    fn train(
        &mut self,
        step: &TrainStep,
        slices: &[Slice<Self::Batch>],
        resident: &Resident,
        resources: &mut Resources<Self::Slab>,
    ) -> Result<f64>;

    /// Waits for the steps of a range. Returns the rest of their loss, and its own traffic with
    /// other processes.
    fn finish(&mut self, _epoch: u32) -> Result<(f64, Traffic)> {
        Ok(Default::default())
    }

    /// As [`Model::evaluate`](crate::Model::evaluate).
    fn evaluate(
        &mut self,
        assignment: Assignment,
        Resources { store, team, .. }: &mut Resources<Self::Slab>,
        may_go_on: MayGoOn,
    ) -> Result<Option<Counts>> {
        assignment.model.evaluate(assignment, store, team, may_go_on)
    }
}

/// One thread's kernels for a model, with their buffers.
pub trait ThreadKernels: Send + Sized {
    type Batch: Batch;

    /// Lays out, on the whole team, what every thread's kernels are to read in a step. `slice` is any of
    /// its slices that is not empty.
    fn share(_all: &mut [Self], _slice: &Slice<Self::Batch>, _: &[Rows], _: &mut Team) {}

    /// Takes in what all the slices of a step share, such as the dense weights.
    fn begin_step(&mut self, _: &TrainStep, _: &Slice<Self::Batch>, _: &[Rows]) {}

    /// Returns the slice's summed loss, and writes a row of summed gradients for each of its slots
    /// in each table. The rows may be padded.
    fn compute(
        &mut self,
        slice: &Slice<Self::Batch>,
        rows: &[Rows],
        gradients: &mut [Floats],
    ) -> Result<f64>;
}

/// Each thread computes its slices, and then updates its share of their rows.
pub struct CpuCompute<K> {
    /// For each of the system's threads.
    kernels: Vec<K>,
    updaters: Vec<Updater>,
    /// For each slice.
    outputs: Vec<SliceOutput>,
}

#[repr(align(128))]
struct SliceOutput {
    /// For each table.
    gradients: Vec<Floats>,
    loss: Result<f64>,
}

impl<K> CpuCompute<K> {
    pub fn new(level: SimdLevel, threads: usize, kernels: impl Fn() -> K) -> Self {
        let os_threads = Team::os_threads_for(threads);
        Self {
            kernels: (0..os_threads).map(|_| kernels()).collect(),
            updaters: (0..os_threads).map(|_| Updater::new(level)).collect(),
            outputs: (0..threads)
                .map(|_| SliceOutput { gradients: Vec::new(), loss: Ok(0.0) })
                .collect(),
        }
    }
}

impl<K: ThreadKernels> Compute for CpuCompute<K> {
    type Batch = K::Batch;
    type Slab = Slab;

    fn place(&self) -> &() {
        &()
    }

    fn train(
        &mut self,
        step: &TrainStep,
        slices: &[Slice<K::Batch>],
        resident: &Resident,
        resources: &mut Resources,
    ) -> Result<f64> {
        let Resources { store, team, profiler } = resources;
        let rows = &store.rows(resident);
        if let Some(slice) = slices.iter().find(|slice| !slice.is_empty()) {
            K::share(&mut self.kernels, slice, rows, team);
        }
        team.each_share(&mut self.kernels, &mut self.outputs, |share, kernels, outputs| {
            let slices = &slices[share];
            if let Some(first) = slices.iter().find(|slice| !slice.is_empty()) {
                kernels.begin_step(step, first, rows);
            }
            for (slice, SliceOutput { gradients, loss }) in slices.iter().zip(outputs) {
                gradients.resize_with(rows.len(), Floats::default);
                for ((gradients, keys), rows) in gradients.iter_mut().zip(&slice.keys).zip(rows) {
                    gradients.set_len(keys.slots.len() * rows.width());
                }
                *loss = if slice.is_empty() {
                    Ok(0.0)
                } else {
                    kernels.compute(slice, rows, gradients)
                };
            }
        });
        let loss = step.check_loss(
            self.outputs.iter().map(|output| output.loss.clone()).sum::<Result<_>>()?,
        )?;
        profiler.lap(Phase::Compute);
        let gradients = self.outputs.iter().map(|output| &output.gradients[..]);
        apply_gradients((step, resident), (slices, gradients), &mut self.updaters, resources);
        Ok(loss)
    }
}

/// Each slice has, for each table, a row of `gradients` for each of its slots.
pub fn apply_gradients<'a, B: Batch>(
    (step, resident): (&TrainStep, &Resident),
    (slices, gradients): (&[Slice<B>], impl Iterator<Item = &'a [Floats]> + Clone),
    updaters: &mut [Updater],
    Resources { store, team, profiler }: &mut Resources,
) {
    let targets = &mut store.update_targets(resident, step.applied);
    let mut sources = Vec::with_capacity(targets.len() * slices.len());
    for table in 0..targets.len() {
        sources.extend(gradients.clone().zip(slices).map(|(gradients, slice)| Gradients {
            slots: &slice.keys[table].slots,
            values: bytemuck::cast_slice(&gradients[table]),
        }));
    }
    Updater::apply_together(team, updaters, targets, &sources);
    profiler.lap(Phase::Push);
}
