//! A step on a GPU, with the blocks' weights sharded among the ranks.

use std::ops::Range;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::traffic::Traffic;
use sparsemill_cuda::{DeviceRows, Gpu};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::{Compute, Resident, Resources, Slice, TrainStep};

use super::compute::GpuCompute;
use crate::network::BlockNetwork;
use crate::sharded::BlockStep;

pub struct ShardedGpu<'a, N> {
    whole: GpuCompute<'a, N>,
    blocks: Range<usize>,
    /// Those of a block's rows.
    slots: Vec<u32>,
}

impl<'a, N> ShardedGpu<'a, N> {
    pub fn new(whole: GpuCompute<'a, N>, (blocks, block_rows): (Range<usize>, u32)) -> Self {
        Self { whole, blocks, slots: (0..block_rows).collect() }
    }
}

impl<N: BlockNetwork> Compute for ShardedGpu<'_, N> {
    type Batch = N::Batch;
    type Slab = DeviceRows;

    fn place(&self) -> &Rc<Gpu> {
        self.whole.place()
    }

    fn slices(&self, _: usize) -> usize {
        1
    }

    /// Each part is launched before the next collective, which follows it on the same stream. A rank
    /// with no samples still takes part in those.
    fn train(
        &mut self,
        step: &TrainStep,
        slices: &[Slice<N::Batch>],
        resident: &Resident,
        resources: &mut Resources<DeviceRows>,
    ) -> Result<f64> {
        let (Self { whole, blocks, slots }, store) = (self, &mut resources.store);
        let (slice, width) = (&slices[0], store.width(blocks.start));
        let (loss, rows) = whole.begin(step, &slice.keys, (store, resident))?;
        let (network, backend) = ((whole.network, blocks.clone()), &mut whole.backend);
        let own =
            (!slice.is_empty()).then(|| BlockStep::begin(backend, network, slice, rows.clone()));
        let own = own.transpose()?;
        for table in blocks.clone() {
            let weights = store.gather_block(resident, table)?;
            if let Some(own) = &own {
                let weights = backend.copy_in(weights, width, slots)?;
                own.forward(backend, table, weights)?;
                backend.queue.free_after(own.gradient)?;
            }
        }
        if let Some(own) = &own {
            own.loss(backend).and_then(|()| backend.queue.free_after(own.gradient))?;
        }
        for table in blocks.clone().rev() {
            let weights = store.gather_block(resident, table)?;
            let backward = |own: &BlockStep<N>| {
                let weights = backend.copy_in(weights, width, slots)?;
                let gradient = own.backward(backend, table, weights)?;
                backend.queue.flush().map(|()| (gradient, own.gradient))
            };
            let made = own.as_ref().map(backward).transpose()?;
            store.update_block((resident, step.of_job), table, |target| {
                let Some((gradient, last)) = made else { return Ok(()) };
                backend
                    .update(target, slots, gradient)
                    .and_then(|()| backend.queue.free_after(last))
            })?;
        }
        own.iter().try_for_each(|own| own.finish(backend))?;
        // With no samples, the rows are empty like their gradients.
        let gradients = own.as_ref().map_or(&rows, |own| &own.gradients);
        whole.update((step, resident), (&slice.keys, gradients), resources).map(|()| loss)
    }

    fn finish(&mut self, epoch: u32) -> Result<(f64, Traffic)> {
        self.whole.finish(epoch)
    }
}
