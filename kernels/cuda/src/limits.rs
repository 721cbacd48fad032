//! How fast a card could train a model at best: the least arithmetic and memory traffic that a
//! step needs, over the rates that the card reaches on plain work.

use std::time::{Duration, Instant};

use sparsemill_core::Failure;
use sparsemill_core::shape::Shape;

use crate::driver::{Blas, Buffer, Matrix};
use crate::{Gpu, KernelConfig, Tower};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Read and written, as measured on a copy.
    pub bytes_per_second: f64,
    /// From the clock and the number of cores.
    pub float32_flops: f64,
    /// As measured on a square product; `None` with no cuBLAS.
    pub tf32_flops: Option<f64>,
}

impl Limits {
    /// Works on square matrices of this side, for `duration` each.
    pub fn measure(gpu: &Gpu, side: usize, duration: Duration) -> Result<Self, Failure> {
        let (context, card, len) = (&gpu.context, gpu.card(), side * side);
        // Zeros would draw less power than real work does, and run faster.
        let values = Vec::from_iter((0..len).map(|at| (at * 7919 % 1009) as f32 / 1009.0 - 0.5));
        let (from, to) = (gpu.upload(&values)?, Buffer::<f32>::uninitialised(context, len)?);
        let rate = |queue: &dyn Fn() -> Result<(), Failure>| {
            queue().and_then(|()| context.finish())?;
            let (start, mut calls) = (Instant::now(), 0);
            while calls == 0 || start.elapsed() < duration {
                (0..8).try_for_each(|_| queue()).and_then(|()| context.finish())?;
                calls += 8;
            }
            Ok::<_, Failure>(f64::from(calls) / start.elapsed().as_secs_f64())
        };
        let copies = rate(&|| context.copy(from.ptr(), to.ptr(), len))?;
        let [factor, result] = [&from, &to].map(|buffer| Matrix::new(buffer.ptr(), side, side));
        let blas = Blas::new(context, &gpu.search).ok();
        let products =
            blas.map(|blas| rate(&|| blas.multiply(factor, factor.transposed(), result)));
        let cores_each = if matches!(card.architecture, 60 | 70..=80) { 64.0 } else { 128.0 };
        Ok(Self {
            bytes_per_second: copies * (2 * len * size_of::<f32>()) as f64,
            float32_flops: 2e3 * cores_each * (card.multiprocessors * card.clock_khz) as f64,
            tf32_flops: products.transpose()?.map(|rate| rate * (2 * len * side) as f64),
        })
    }

    pub fn samples_per_second(&self, config: &KernelConfig, cost: Cost) -> f64 {
        let flops = match (config.tower, self.tf32_flops) {
            (Tower::Wide { .. }, Some(flops)) => flops,
            _ => self.float32_flops,
        };
        (flops / cost.flops).min(self.bytes_per_second / cost.bytes)
    }
}

/// The least that one sample takes, with Adam.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    pub flops: f64,
    pub bytes: f64,
}

impl Cost {
    /// Each product forward, and twice backward; each sample's rows read; and each touched row
    /// read and written with its state, as if rows were drawn evenly from tables of `rows` rows.
    pub fn new(shape: &Shape, group_len: usize, batch_groups: usize, rows: [usize; 2]) -> Self {
        let per_sample = [1.0 / group_len as f64, 1.0];
        let weights = shape.layers.iter().enumerate().map(|(index, layer)| {
            let share = if index == 0 { (per_sample[0] + per_sample[1]) / 2.0 } else { 1.0 };
            share * (layer.inputs * layer.outputs) as f64
        });
        let samples = (batch_groups * group_len) as f64;
        let row_floats = per_sample.iter().zip(rows).map(|(uses, rows)| {
            let touched = rows as f64 * -(-uses * samples / rows as f64).exp_m1();
            (uses + 6.0 * touched / samples) * shape.row_width() as f64
        });
        Self {
            flops: 6.0 * (weights.sum::<f64>() + shape.head.inputs as f64),
            bytes: 4.0 * (row_floats.sum::<f64>() + 6.0 * shape.dense_len() as f64 / samples),
        }
    }
}

#[cfg(test)]
mod tests {
    use sparsemill_core::shape::ModelKind;

    use super::*;

    #[test]
    fn the_default_model_costs_what_a_count_by_hand_gives() {
        let shape = Shape::new(ModelKind::NeuMf, 8, &[64, 32, 16, 8], true);
        let cost = Cost::new(&shape, 5, 1 << 20, [1000, 1000]);
        assert_eq!(cost.flops.round(), (6.0f64 * (1024.0 * 1.2 + 512.0 + 128.0 + 16.0)).round());
        assert_eq!(cost.bytes.round(), 160.0 * 1.2);
    }
}
