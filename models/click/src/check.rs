//! A random step of a small model, for holding a backend to the reference.

use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_kernels::Dropout;
use sparsemill_nn::{Backend, Inputs, Network};

use crate::architecture::Architecture;
use crate::batch::Batch;
use crate::settings::{Keys, Kind};

pub const KINDS: [Kind; 6] = [Kind::Lr, Kind::Fm, Kind::Wdl, Kind::DeepFm, Kind::Dcn, Kind::Dlrm];
const TABLE_ROWS: u32 = 29;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub factors: u32,
    /// 2 or more.
    pub fields: usize,
    pub numbers: usize,
    pub samples: usize,
    pub layers: &'static [u32],
}

pub struct RandomStep {
    architecture: Architecture,
    batch: Batch,
    /// The rows, and the dense weights.
    weights: [Vec<f32>; 2],
}

impl RandomStep {
    pub fn new(
        kind: Kind,
        Sizes { factors, fields, numbers, samples, layers }: Sizes,
    ) -> Result<Self> {
        let (layers, numbers) = (Vec::from(layers), if kind == Kind::Dlrm { numbers } else { 0 });
        let keys = Keys {
            factors,
            bottom_layers: layers.clone(),
            layers,
            cross_layers: 2,
            dropout: 0.2,
            init_std: 1.0,
        };
        let (architecture, stream) =
            (Architecture::of_sizes(kind, &keys, fields, numbers)?, Stream::new(1, "clicks"));
        let floats = |label, count: usize, scale: f32| {
            Vec::from_iter(
                (0..count as u64).map(|at| scale * (stream.fork(label).unit(at) as f32 - 0.5)),
            )
        };
        let mut batch = Batch { dropout: Dropout::new(keys.dropout, 1, 1), ..Batch::default() };
        batch.clear();
        for sample in 0..samples as u64 {
            for draws in (0..fields as u64).map(|field| stream.fork(10 + sample).fork(field)) {
                let keys = (0..draws.below(0, 4).max(1))
                    .map(|at| draws.below(2 + u64::from(at), TABLE_ROWS));
                batch.add_bag(
                    &Vec::from_iter(keys.map(u64::from)),
                    1.5 * draws.unit(1) as f32 - 0.5,
                );
            }
            batch.end_sample(sample % 3 == 0);
        }
        (batch.numbers, batch.serials) =
            (floats(0, samples * numbers, 3.0), (0..samples as u64).collect());
        let mut dense = floats(1, architecture.dense_size().iter().product(), 1.0);
        for (_, layer) in architecture.layers() {
            dense[layer.weight()]
                .iter_mut()
                .for_each(|weight| *weight *= 4.0 / (layer.inputs as f32).sqrt());
        }
        let rows = floats(
            2,
            TABLE_ROWS as usize * architecture.row_width(),
            2.0 / (factors as f32).sqrt(),
        );
        Ok(Self { architecture, batch, weights: [rows, dense] })
    }

    /// The loss, and then the gradients of the rows and of the dense weights.
    pub fn run(&self, backend: &mut dyn Backend) -> Result<[Vec<f64>; 3]> {
        let Self { architecture, batch, weights } = self;
        backend.begin_step();
        let rows = &[
            backend.upload(&weights[0], architecture.row_width())?,
            backend.upload(&weights[1], architecture.dense_size()[1])?,
        ];
        let sums = [
            backend.zeros(rows[0].rows, rows[0].columns)?,
            backend.zeros(rows[1].rows, rows[1].columns)?,
        ];
        let places = Vec::from_iter(batch.keys.iter().map(|&key| key as u32));
        architecture.backward(backend, Inputs { batch, rows, places: &[&places] }, &sums)?;
        Ok([vec![backend.take_loss()?], backend.download(sums[0])?, backend.download(sums[1])?])
    }
}

#[cfg(test)]
mod tests {
    use sparsemill_cuda::check::difference;
    use sparsemill_cuda::{Driver, Gpu};
    use sparsemill_kernels::SimdLevel;
    use sparsemill_nn::cuda::Cuda;
    use sparsemill_nn::{Cpu, Reference};

    use super::*;

    /// One backend takes them all, so that it reuses its memory.
    #[track_caller]
    fn assert_follows_reference(backend: &mut dyn Backend, most_samples: usize) {
        for sizes in [
            Sizes { factors: 16, fields: 3, numbers: 2, samples: most_samples, layers: &[19, 8] },
            Sizes { factors: 1, fields: 2, numbers: 0, samples: 1, layers: &[] },
            Sizes { factors: 11, fields: 5, numbers: 9, samples: 13, layers: &[70] },
            Sizes { factors: 32, fields: 2, numbers: 1, samples: 9, layers: &[4] },
        ] {
            for kind in KINDS {
                let step = RandomStep::new(kind, sizes).unwrap();
                let expected = step.run(&mut Reference::default()).unwrap();
                for (found, expected) in step.run(backend).unwrap().iter().zip(&expected) {
                    assert!(expected.iter().any(|value| value.abs() > 1e-3), "{kind:?} {sizes:?}");
                    assert!(difference(found, expected) < 1e-5, "{kind:?} {sizes:?}");
                }
            }
        }
    }

    #[test]
    fn the_cpu_follows_the_reference_over_several_tiles() {
        for level in SimdLevel::available() {
            assert_follows_reference(&mut Cpu::new(level), 301);
        }
    }

    #[test]
    fn cuda_follows_the_reference_on_the_stand_in() {
        sparsemill_stand_in::preload();
        let gpu = Gpu::open(&Driver::start().unwrap(), 0, None, Gpu::PATIENCE).unwrap();
        assert_follows_reference(&mut Cuda::new(&gpu).unwrap(), 70);
    }
}
