//! A step on the CPU's threads, with the blocks' weights sharded among the ranks.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::profile::Phase;
use sparsemill_kernels::{Floats, Gradients, SimdLevel, Team, Updater};
use sparsemill_store::Slab;
use sparsemill_worker::{Compute, Resident, Resources, Slice, TrainStep, apply_gradients};

use super::Cpu;
use crate::backend::{Backend, Tensor};
use crate::layer_ops::LayerOps;
use crate::network::BlockNetwork;
use crate::sharded::BlockStep;

pub struct ShardedCpu<'a, N> {
    network: &'a N,
    blocks: Range<usize>,
    /// Those of a block's rows.
    slots: Vec<u32>,
    /// For each slice.
    buffers: Vec<Buffers>,
    updaters: Vec<Updater>,
}

#[repr(align(128))]
struct Buffers {
    backend: Cpu,
    of_block: Floats,
    /// For each table.
    gradients: Vec<Floats>,
}

/// A slice during a step. It has no step if it is empty.
struct Thread<'a, N: BlockNetwork> {
    buffers: &'a mut Buffers,
    step: Option<BlockStep<'a, N>>,
    end: Result<()>,
}

impl<'a, N> ShardedCpu<'a, N> {
    pub fn new(
        network: &'a N,
        (blocks, block_rows): (Range<usize>, u32),
        level: SimdLevel,
        threads: usize,
    ) -> Self {
        let buffers = |_| Buffers {
            backend: Cpu::new(level),
            of_block: Floats::default(),
            gradients: Vec::new(),
        };
        Self {
            network,
            blocks,
            slots: (0..block_rows).collect(),
            buffers: (0..threads).map(buffers).collect(),
            updaters: (0..Team::os_threads_for(threads)).map(|_| Updater::new(level)).collect(),
        }
    }
}

/// Does `work` for each slice that is not empty, and then frees the tensors that it made.
fn each<N: BlockNetwork>(
    team: &mut Team,
    threads: &mut [Thread<N>],
    work: impl Fn(&BlockStep<N>, &mut Buffers) -> Result<()> + Sync,
) -> Result<()> {
    team.each(threads, |_, Thread { buffers, step, end }| {
        if let Some(step) = step {
            *end = work(step, buffers);
            buffers.backend.free_after(step.gradient);
        }
    });
    threads.iter().try_for_each(|thread| thread.end.clone())
}

fn copy_out(backend: &Cpu, tensor: Tensor, floats: &mut Floats) {
    floats.set_len(tensor.rows * tensor.columns);
    backend.copy_out(tensor, floats);
}

impl<N: BlockNetwork> Compute for ShardedCpu<'_, N> {
    type Batch = N::Batch;
    type Slab = Slab;

    fn place(&self) -> &() {
        &()
    }

    fn train(
        &mut self,
        step: &TrainStep,
        slices: &[Slice<N::Batch>],
        resident: &Resident,
        resources: &mut Resources,
    ) -> Result<f64> {
        let Self { network, blocks, slots, buffers, updaters } = self;
        let (Resources { store, team, profiler }, slots) = (&mut *resources, &*slots);
        let mut threads = Vec::from_iter(buffers.iter_mut().map(|buffers| Thread {
            buffers,
            step: None,
            end: Ok(()),
        }));
        let tables = &store.rows(resident);
        team.each(
            &mut threads,
            |at, Thread { buffers: Buffers { backend, gradients, .. }, step, end }| {
                backend.begin_step();
                gradients.resize_with(tables.len(), Floats::default);
                gradients.iter_mut().for_each(|floats| floats.set_len(0));
                if !slices[at].is_empty() {
                    let rows = tables.iter().zip(&slices[at].keys);
                    let rows =
                        rows.map(|(&table, keys)| backend.copy_in(table, &keys.slots)).collect();
                    let begun =
                        BlockStep::begin(backend, (*network, blocks.clone()), &slices[at], rows);
                    *end = begun.map(|begun| *step = Some(begun));
                }
            },
        );
        for table in blocks.clone() {
            let weights = store.gather_block(resident, table)?;
            each(team, &mut threads, |step, Buffers { backend, .. }| {
                let weights = backend.copy_in(weights, slots);
                step.forward(backend, table, weights)
            })?;
        }
        each(team, &mut threads, |step, buffers| step.loss(&mut buffers.backend))?;
        let losses = threads.iter_mut().map(|thread| thread.buffers.backend.take_loss());
        let loss = step.check_loss(losses.sum::<Result<_>>()?)?;
        for table in blocks.clone().rev() {
            let weights = store.gather_block(resident, table)?;
            each(team, &mut threads, |step, Buffers { backend, of_block, .. }| {
                let weights = backend.copy_in(weights, slots);
                step.backward(backend, table, weights).map(|it| copy_out(backend, it, of_block))
            })?;
            let sources = Vec::from_iter(threads.iter().map(|thread| match thread.step {
                Some(_) => {
                    Gradients { slots, values: bytemuck::cast_slice(&thread.buffers.of_block) }
                }
                None => Gradients { slots: &[], values: &[] },
            }));
            store.update_block((resident, step.of_job), table, |target| {
                Updater::apply_together(team, updaters, &mut [target], &sources);
                Ok(())
            })?;
        }
        each(team, &mut threads, |step, Buffers { backend, gradients, .. }| {
            step.finish(backend)?;
            step.gradients
                .iter()
                .zip(gradients)
                .for_each(|(&it, floats)| copy_out(backend, it, floats));
            Ok(())
        })?;
        drop(threads);
        profiler.lap(Phase::Compute);
        let gradients = buffers.iter().map(|buffers| &buffers.gradients[..]);
        apply_gradients((step, resident), (slices, gradients), updaters, resources);
        Ok(loss)
    }
}
