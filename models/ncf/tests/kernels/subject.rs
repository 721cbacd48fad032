//! What the tests are run on: each SIMD level, or the GPU's two paths on the stand-in driver.

use std::rc::Rc;

use sparsemill_core::settings::Optimizer;
use sparsemill_cuda::{Driver, Gpu};
use sparsemill_kernels::SimdLevel;
use sparsemill_ncf::batch::Batch;
use sparsemill_ncf::gpu::{GpuModel, KernelConfig, Network, Tower};
use sparsemill_ncf::reference::Tensors;
use sparsemill_ncf::regularizers::Regularizers;
use sparsemill_ncf::shape::Shape;

use crate::fast_model::FastModel;

/// The reference's interface.
pub trait Subject {
    fn weights(&self) -> Tensors;
    fn score(&mut self, user: u32, items: &[u32]) -> Vec<f64>;
    fn gradients(&mut self, batch: &Batch, regularizers: Regularizers) -> (f64, Tensors);
    fn train(
        &mut self,
        batch: &Batch,
        regularizers: Regularizers,
        rule: (Optimizer, f64),
        optimizer_step: (u64, f64),
    ) -> f64;
}

/// Makes each of a device's subjects, with its name, from a shape, a group length and weights.
pub type Device = fn(&Shape, usize, &Tensors) -> Vec<(String, Box<dyn Subject>)>;

pub const CPU: Device = |shape, group_len, weights| {
    let subject = |level: SimdLevel| -> (_, Box<dyn Subject>) {
        (level.to_string(), Box::new(FastModel::new(level, shape, group_len, weights)))
    };
    SimdLevel::available().into_iter().map(subject).collect()
};

/// Fused where the model fits, and wide in short chunks. TF32 is too coarse for these comparisons.
pub const GPU: Device = |shape, group_len, weights| {
    let gpu = stand_in();
    // The shape decides the batch size, so that every size of tile gets its turn.
    let batch_groups = [1, 130usize.div_ceil(group_len), 1 << 20][shape.dense_len() % 3];
    let chosen = KernelConfig::new(shape, group_len, batch_groups, gpu.card());
    let wide = KernelConfig { tower: Tower::Wide { chunk_groups: 7 }, ..chosen.clone() };
    let fused = matches!(chosen.tower, Tower::Fused { .. }).then_some(chosen);
    let subject = |config: KernelConfig| -> (_, Box<dyn Subject>) {
        let (name, network) = (config.to_string(), Network::new(&gpu, config).unwrap());
        network.allow_tf32(false).unwrap();
        (name, Box::new(GpuModel::new(network, weights).unwrap()))
    };
    fused.into_iter().chain([wide]).map(subject).collect()
};

pub fn stand_in() -> Rc<Gpu> {
    sparsemill_stand_in::preload();
    Gpu::open(&Driver::start().unwrap(), 0, None, Gpu::PATIENCE).unwrap()
}

impl Subject for GpuModel {
    fn weights(&self) -> Tensors {
        GpuModel::weights(self).unwrap()
    }

    fn score(&mut self, user: u32, items: &[u32]) -> Vec<f64> {
        GpuModel::score(self, user, items).unwrap()
    }

    fn gradients(&mut self, batch: &Batch, regularizers: Regularizers) -> (f64, Tensors) {
        GpuModel::gradients(self, batch, regularizers).unwrap()
    }

    fn train(
        &mut self,
        batch: &Batch,
        regularizers: Regularizers,
        rule: (Optimizer, f64),
        optimizer_step: (u64, f64),
    ) -> f64 {
        GpuModel::train(self, batch, regularizers, rule, optimizer_step).unwrap()
    }
}

/// Declares a test of `body` for each device.
macro_rules! on_each_device {
    ($($body:ident),*) => {$(
        mod $body {
            #[test]
            fn on_the_cpu() {
                super::$body(crate::subject::CPU);
            }

            #[test]
            fn on_the_stand_in_gpu() {
                super::$body(crate::subject::GPU);
            }
        }
    )*};
}

pub(crate) use on_each_device;
