//! One thread's part of a training step, for any network.

use std::sync::Arc;

use fearless_simd::prelude::*;
use sparsemill_core::Result;
use sparsemill_kernels::matmul::Matrix;
use sparsemill_kernels::simd::{copy_from, copy_into};
use sparsemill_kernels::{Floats, Rows, SimdLevel, Team, with_simd};
use sparsemill_worker::{Slice, ThreadKernels};

use super::Cpu;
use super::shared::SharedWeights;
use crate::backend::{Backend, Tensor};
use crate::network::{Inputs, Network};

/// About as many cache lines as a core can wait for at once.
const PREFETCH_FLOATS_AHEAD: usize = 32 * 16;

/// Aligned, so that neighbours in an array share no cache line.
#[repr(align(128))]
pub struct CpuKernels<'a, N> {
    network: &'a N,
    backend: Cpu,
}

impl<'a, N> CpuKernels<'a, N> {
    pub fn new(network: &'a N, level: SimdLevel) -> Self {
        Self { network, backend: Cpu::new(level) }
    }
}

impl<N: Network> ThreadKernels for CpuKernels<'_, N> {
    type Batch = N::Batch;

    fn share(
        all: &mut [Self],
        Slice { keys, .. }: &Slice<N::Batch>,
        tables: &[Rows],
        team: &mut Team,
    ) {
        let (layers, level) = (all[0].network.dense_layers(), all[0].backend.level);
        if layers.is_empty() {
            return;
        }
        let mut shared = Arc::default();
        all.iter_mut().for_each(|it| shared = std::mem::take(&mut it.backend.shared));
        let weights = Arc::make_mut(&mut shared);
        if weights.table(layers[0].0).is_none() {
            *weights = SharedWeights::new(&layers, |at| [keys[at].slots.len(), tables[at].width()]);
        }
        weights.load(|at| (tables[at], &keys[at].slots), level, team);
        all.iter_mut().for_each(|it| it.backend.shared = Arc::clone(&shared));
    }

    fn compute(
        &mut self,
        Slice { batch, keys }: &Slice<N::Batch>,
        tables: &[Rows],
        gradients: &mut [Floats],
    ) -> Result<f64> {
        let Self { network, backend } = self;
        backend.begin_step();
        let rows =
            &Vec::from_iter(tables.iter().zip(keys).enumerate().map(|(at, (&table, keys))| {
                backend.shared.table(at).unwrap_or_else(|| backend.copy_in(table, &keys.slots))
            }));
        let sums =
            rows.iter().zip(&mut *gradients).map(|(rows, floats)| backend.zeros_in(floats, rows));
        let sums = Vec::from_iter(sums);
        let places = &Vec::from_iter(keys.iter().map(|keys| &keys.places[..]));
        network.backward(backend, Inputs { batch, rows, places }, &sums)?;
        sums.into_iter().zip(gradients).for_each(|(sums, floats)| *floats = backend.take(sums));
        backend.take_loss()
    }
}

impl Cpu {
    /// A tensor of the size of `like`, which has the memory of `floats` until it is taken.
    fn zeros_in(&mut self, floats: &mut Floats, like: &Tensor) -> Tensor {
        let tensor = Tensor { rows: like.rows, ..self.allocate(0, like.columns) };
        self.matrices[tensor.index] =
            Matrix::zeros_in(std::mem::take(floats), like.rows, like.columns);
        tensor
    }

    /// Its rows are padded.
    fn take(&mut self, Tensor { index, rows, columns }: Tensor) -> Floats {
        std::mem::replace(&mut self.matrices[index], Matrix::zeros(0, columns)).into_floats(rows)
    }

    pub(super) fn copy_in(&mut self, table: Rows, slots: &[u32]) -> Tensor {
        let tensor = self.allocate(slots.len(), table.width());
        let matrix = &mut self.matrices[tensor.index];
        let ahead = (PREFETCH_FLOATS_AHEAD / table.width()).clamp(4, 24);
        with_simd!(self.level, simd => for (at, &slot) in slots.iter().enumerate() {
            slots.get(at + ahead).into_iter().for_each(|&slot| table.prefetch(slot));
            copy_into(simd, matrix.row_mut(at), table.weights(slot));
        });
        tensor
    }

    pub(super) fn copy_out(&self, Tensor { index, columns, .. }: Tensor, floats: &mut [f32]) {
        with_simd!(self.level, simd => for (row, to) in floats.chunks_exact_mut(columns).enumerate() {
            copy_from(simd, to, self.matrices[index].row(row));
        });
    }
}
