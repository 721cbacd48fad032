//! The rates that a card reaches on plain work, which bound how fast it can train a model.

use std::time::{Duration, Instant};

use sparsemill_core::{Failure, Result};

use crate::driver::{Blas, Buffer, Matrix};
use crate::gpu::Gpu;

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
    pub fn measure(gpu: &Gpu, side: usize, duration: Duration) -> Result<Self> {
        let (context, card, len) = (&gpu.context, gpu.card(), side * side);
        // Zeros would draw less power than real work does, and run faster.
        let values = Vec::from_iter((0..len).map(|at| (at * 7919 % 1009) as f32 / 1009.0 - 0.5));
        let (from, to) = (gpu.upload(&values)?, Buffer::<f32>::uninitialised(context, len)?);
        let rate = |queue: &dyn Fn() -> Result<()>| {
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
}
