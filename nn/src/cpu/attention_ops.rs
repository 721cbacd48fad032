//! The operations of transformers, on one thread.

use fearless_simd::prelude::*;
use sparsemill_core::Result;
use sparsemill_kernels::with_simd;

use super::vector::{add_scaled, dot, set_scaled};
use super::{Cpu, pick};
use crate::attention_ops::{AttentionOps, NORM_EPSILON, Sequences};
use crate::backend::Tensor;

impl AttentionOps for Cpu {
    fn rms_norm(&mut self, input: Tensor) -> Result<[Tensor; 2]> {
        let Tensor { rows, columns, .. } = input;
        let results = [self.allocate(rows, columns), self.allocate(rows, 1)];
        let [input, out, factors] = pick(&mut self.matrices, [input, results[0], results[1]]);
        with_simd!(self.level, simd => for row in 0..rows {
            let mean_square = dot(simd, input.row(row), input.row(row)) / columns as f32;
            let factor = (mean_square + NORM_EPSILON).sqrt().recip();
            set_scaled(simd, out.row_mut(row), factor, input.row(row));
            factors.row_mut(row)[0][0] = factor;
        });
        Ok(results)
    }

    fn rms_norm_backward(
        &mut self,
        [normalized, factors]: [Tensor; 2],
        gradient: Tensor,
        of_input: Tensor,
    ) -> Result<()> {
        let Tensor { rows, columns, .. } = normalized;
        let [normalized, factors, gradient, out] =
            pick(&mut self.matrices, [normalized, factors, gradient, of_input]);
        with_simd!(self.level, simd => for row in 0..rows {
            let along = dot(simd, normalized.row(row), gradient.row(row)) / columns as f32;
            let factor = factors.row(row)[0][0];
            add_scaled(simd, out.row_mut(row), factor, gradient.row(row));
            add_scaled(simd, out.row_mut(row), -factor * along, normalized.row(row));
        });
        Ok(())
    }

    fn attend(&mut self, sequences: Sequences, [projections, bias]: [Tensor; 2]) -> Result<Tensor> {
        let result = self.allocate(projections.rows, projections.columns / 3);
        self.attention.prepare(result.columns, bias);
        let ([projections, bias, out], level) =
            (pick(&mut self.matrices, [projections, bias, result]), self.level);
        with_simd!(level, simd => self.attention.forward((simd, level), sequences, [projections, bias], out));
        Ok(result)
    }

    fn attend_backward(
        &mut self,
        sequences: Sequences,
        [projections, bias]: [Tensor; 2],
        gradient: Tensor,
        of_bias: Tensor,
    ) -> Result<Tensor> {
        let (result, level) = (self.allocate(projections.rows, projections.columns), self.level);
        self.attention.prepare(gradient.columns, bias);
        let [projections, bias, gradient, outs @ ..] =
            pick(&mut self.matrices, [projections, bias, gradient, result, of_bias]);
        with_simd!(level, simd => {
            self.attention.backward((simd, level), sequences, [projections, bias, gradient], outs)
        });
        Ok(result)
    }
}
