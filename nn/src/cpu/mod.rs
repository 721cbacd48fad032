//! The operations in SIMD code, on one thread.

mod attention;
mod attention_ops;
mod contrast;
mod factorization;
mod fields;
mod layer_ops;
mod pool;
mod sharded;
mod shared;
mod step;
mod vector;

use std::sync::Arc;

use fearless_simd::prelude::*;
use sparsemill_core::Result;
use sparsemill_kernels::matmul::Matrix;
use sparsemill_kernels::{Dropout, SimdLevel, with_simd};

pub use self::sharded::ShardedCpu;
use self::shared::SharedWeights;
pub use self::step::CpuKernels;
use self::vector::{add_scaled, blend, dot, scale, set_scaled};
use crate::backend::{Backend, Contrast, MIN_SQUARED_NORM, Pooling, Tensor};
use crate::layer_ops::Bags;

pub struct Cpu {
    level: SimdLevel,
    /// Every step makes its tensors in the same order, so each takes over the memory of the one
    /// that had its index before.
    matrices: Vec<Matrix>,
    widths: Vec<usize>,
    in_use: usize,
    shared: Arc<SharedWeights>,
    scratch: contrast::Scratch,
    attention: attention::Scratch,
    /// Room for a product to mark its zeros in.
    masks: Vec<u64>,
    loss: f64,
}

impl Cpu {
    pub fn new(level: SimdLevel) -> Self {
        let (matrices, widths, shared, scratch, attention, masks) = Default::default();
        Self { level, matrices, widths, in_use: 0, shared, scratch, attention, masks, loss: 0.0 }
    }

    /// Its values are left from earlier steps, but its padding is zeros.
    fn allocate(&mut self, rows: usize, columns: usize) -> Tensor {
        let index = self.in_use;
        self.in_use += 1;
        self.matrices.resize_with(self.matrices.len().max(self.in_use), Matrix::default);
        self.widths.resize(self.matrices.len(), 0);
        if std::mem::replace(&mut self.widths[index], columns) != columns {
            self.matrices[index] = Matrix::zeros(0, columns);
        }
        self.matrices[index].set_rows(rows);
        Tensor { index, rows, columns }
    }
}

fn pick<const N: usize>(matrices: &mut [Matrix], tensors: [Tensor; N]) -> [&mut Matrix; N] {
    let picked = matrices.get_disjoint_mut(tensors.map(|tensor| tensor.index));
    picked.expect("an operation's tensors are distinct, and of this step")
}

impl Backend for Cpu {
    fn begin_step(&mut self) {
        self.in_use = 0;
    }

    fn upload(&mut self, values: &[f32], columns: usize) -> Result<Tensor> {
        let tensor = self.allocate(values.len() / columns, columns);
        values
            .chunks(columns)
            .enumerate()
            .for_each(|(row, values)| self.matrices[tensor.index].set_row(row, values));
        Ok(tensor)
    }

    fn download(&mut self, Tensor { index, rows, columns }: Tensor) -> Result<Vec<f64>> {
        let values =
            (0..rows).flat_map(|row| &self.matrices[index].row(row).as_flattened()[..columns]);
        Ok(values.copied().map(f64::from).collect())
    }

    fn take_loss(&mut self) -> Result<f64> {
        Ok(std::mem::take(&mut self.loss))
    }

    fn zeros(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        let tensor = self.allocate(rows, columns);
        self.matrices[tensor.index].clear();
        Ok(tensor)
    }

    fn gather(&mut self, from: Tensor, rows: &[u32]) -> Result<Tensor> {
        let gathered = self.allocate(rows.len(), from.columns);
        let [from, to] = pick(&mut self.matrices, [from, gathered]);
        with_simd!(self.level, simd => for (at, &row) in rows.iter().enumerate() {
            set_scaled(simd, to.row_mut(at), 1.0, from.row(row as usize));
        });
        Ok(gathered)
    }

    fn scatter_add(&mut self, from: Tensor, rows: &[u32], to: Tensor) -> Result<()> {
        let [from, to] = pick(&mut self.matrices, [from, to]);
        with_simd!(self.level, simd => for (at, &row) in rows.iter().enumerate() {
            add_scaled(simd, to.row_mut(row as usize), 1.0, from.row(at));
        });
        Ok(())
    }

    fn fill_column(&mut self, tensor: Tensor, column: usize, value: f32) -> Result<()> {
        let matrix = &mut self.matrices[tensor.index];
        (0..tensor.rows).for_each(|row| matrix.row_mut(row).as_flattened_mut()[column] = value);
        Ok(())
    }

    fn dropout(&mut self, tensor: Tensor, dropout: Dropout, serials: &[u64]) -> Result<()> {
        let matrix = &mut self.matrices[tensor.index];
        with_simd!(self.level, simd => for (row, &serial) in serials.iter().enumerate() {
            dropout.of_group(serial).apply(simd, matrix.row_mut(row));
        });
        Ok(())
    }

    fn normalize(&mut self, tensor: Tensor) -> Result<Tensor> {
        let column = self.allocate(tensor.rows, 1);
        let [matrix, factors] = pick(&mut self.matrices, [tensor, column]);
        with_simd!(self.level, simd => for row in 0..tensor.rows {
            let factor = dot(simd, matrix.row(row), matrix.row(row)).max(MIN_SQUARED_NORM).sqrt().recip();
            scale(simd, matrix.row_mut(row), factor);
            factors.row_mut(row)[0][0] = factor;
        });
        Ok(column)
    }

    fn normalize_backward(
        &mut self,
        unit: Tensor,
        factors: Tensor,
        gradient: Tensor,
    ) -> Result<()> {
        let (rows, [unit, factors, gradient]) =
            (unit.rows, pick(&mut self.matrices, [unit, factors, gradient]));
        with_simd!(self.level, simd => for row in 0..rows {
            let (factor, along) = (factors.row(row)[0][0], dot(simd, unit.row(row), gradient.row(row)));
            blend(simd, (factor, gradient.row_mut(row)), (-factor * along, unit.row(row)));
        });
        Ok(())
    }

    fn penalize(&mut self, tensor: Tensor, l2: f32, gradient: Tensor) -> Result<()> {
        let [matrix, gradient] = pick(&mut self.matrices, [tensor, gradient]);
        with_simd!(self.level, simd => for row in 0..tensor.rows {
            self.loss += f64::from(l2 / 2.0 * dot(simd, matrix.row(row), matrix.row(row)));
            add_scaled(simd, gradient.row_mut(row), l2, matrix.row(row));
        });
        Ok(())
    }

    fn factorization_machine(
        &mut self,
        [fields, _]: [Bags; 2],
        rows: Tensor,
        logits: Tensor,
    ) -> Result<Tensor> {
        let (kept, factors) = (self.allocate(fields.samples(), rows.columns), rows.columns - 1);
        let [rows, sums, logits] = pick(&mut self.matrices, [rows, kept, logits]);
        with_simd!(self.level, simd => factorization::forward(simd, fields, (rows, factors), sums, logits));
        Ok(kept)
    }

    fn factorization_machine_backward(
        &mut self,
        [fields, _]: [Bags; 2],
        [rows, kept, of_logits]: [Tensor; 3],
        of_rows: Tensor,
    ) -> Result<()> {
        let factors = rows.columns - 1;
        let [rows, sums, of_logits, of_rows] =
            pick(&mut self.matrices, [rows, kept, of_logits, of_rows]);
        with_simd!(self.level, simd => {
            factorization::backward(simd, fields, (rows, factors), [sums, of_logits], of_rows)
        });
        Ok(())
    }

    fn pool(&mut self, pooling: Pooling, rows: Tensor, gates: Tensor) -> Result<Tensor> {
        let (result, state) = (
            self.zeros(pooling.targets(), rows.columns)?,
            &mut pool::state_for(pooling, rows.columns),
        );
        let [rows, gates, pooled] = pick(&mut self.matrices, [rows, gates, result]);
        with_simd!(self.level, simd => pool::forward(simd, pooling, [rows, gates], state, pooled));
        Ok(result)
    }

    fn pool_backward(
        &mut self,
        pooling: Pooling,
        [rows, gates]: [Tensor; 2],
        gradient: Tensor,
        [of_rows, of_gates]: [Tensor; 2],
    ) -> Result<()> {
        let state = &mut pool::state_for(pooling, rows.columns);
        let [rows, gates, gradient, of_rows, of_gates] =
            pick(&mut self.matrices, [rows, gates, gradient, of_rows, of_gates]);
        with_simd!(self.level, simd => pool::backward(simd, pooling, [rows, gates, gradient], state, [of_rows, of_gates]));
        Ok(())
    }

    fn contrast(
        &mut self,
        contrast: &Contrast,
        [queries, targets, negatives]: [Tensor; 3],
    ) -> Result<[Tensor; 3]> {
        let (rows, size @ (width, count)) = (queries.rows, (queries.columns, negatives.rows));
        let results =
            [self.allocate(rows, width), self.allocate(rows, width), self.zeros(count, width)?];
        let [queries, targets, negatives, gradients @ ..] = pick(
            &mut self.matrices,
            [queries, targets, negatives, results[0], results[1], results[2]],
        );
        self.scratch.prepare(self.level, contrast, negatives, size);
        let (level, inputs) = (self.level, [&*queries, targets, negatives]);
        self.loss +=
            with_simd!(level, simd => self.scratch.run((simd, level), contrast, inputs, gradients));
        Ok(results)
    }
}
