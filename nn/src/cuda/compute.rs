//! Any network's steps on a GPU. Each is queued, and runs while the host samples the next.

use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::profile::Phase;
use sparsemill_core::traffic::Traffic;
use sparsemill_cuda::{DeviceRows, Gpu};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::{Compute, Resident, Resources, Slice, TrainStep};

use super::backend::Cuda;
use crate::backend::Backend;
use crate::network::{Inputs, Network};

pub struct GpuCompute<'a, N> {
    network: &'a N,
    backend: Cuda,
}

impl<'a, N> GpuCompute<'a, N> {
    pub fn new(network: &'a N, backend: Cuda) -> Self {
        Self { network, backend }
    }

    /// Waits for the steps so far.
    fn take_loss(&mut self, epoch: u32) -> Result<f64> {
        const SYMPTOM: &str = "the loss or an update is NaN or infinite";
        let (loss, diverged_at) = self.backend.queue.take_outcome()?;
        diverged_at.map_or(Ok(loss), |number| Err(TrainStep::diverged(SYMPTOM, number, epoch)))
    }
}

impl<N: Network> Compute for GpuCompute<'_, N> {
    type Batch = N::Batch;
    type Slab = DeviceRows;

    fn place(&self) -> &Rc<Gpu> {
        &self.backend.queue.gpu
    }

    fn slices(&self, _: usize) -> usize {
        1
    }

    fn train(
        &mut self,
        &TrainStep { epoch, number, applied, .. }: &TrainStep,
        slices: &[Slice<N::Batch>],
        resident: &Resident,
        Resources { store, profiler, .. }: &mut Resources<DeviceRows>,
    ) -> Result<f64> {
        let is_due = number.is_multiple_of(Gpu::STEPS_PER_OUTCOME);
        let loss = if is_due { self.take_loss(epoch)? } else { 0.0 };
        let (slice @ Slice { batch, keys }, backend) = (&slices[0], &mut self.backend);
        backend.begin_step();
        backend.queue.step = number;
        let (mut rows, mut gradients) = (Vec::new(), Vec::new());
        for (table, (source, keys)) in store.rows(resident).into_iter().zip(keys).enumerate() {
            rows.push(backend.copy_in(source, store.width(table), &keys.slots)?);
            gradients.push(backend.zeros(keys.slots.len(), store.width(table))?);
        }
        if !slice.is_empty() {
            let places = &Vec::from_iter(keys.iter().map(|keys| &keys.places[..]));
            self.network.backward(backend, Inputs { batch, rows: &rows, places }, &gradients)?;
        }
        for (table, target) in store.update_targets(resident, applied).into_iter().enumerate() {
            backend.update(target, &keys[table].slots, gradients[table])?;
        }
        backend.queue.flush()?;
        profiler.lap(Phase::Compute);
        Ok(loss)
    }

    fn finish(&mut self, epoch: u32) -> Result<(f64, Traffic)> {
        Ok((self.take_loss(epoch)?, Traffic::default()))
    }
}
