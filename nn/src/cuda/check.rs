//! Checks of a real card's results against the reference's.

use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::{Loss, Optimizer, Settings};
use sparsemill_cuda::check::{Differences, FLOAT32_TOLERANCE, difference, judge, record};
use sparsemill_cuda::driver::Blas;
use sparsemill_cuda::{CheckedGpu, DeviceRows, Gpu, GpuRequest, Selection, Source, Target};
use sparsemill_kernels::{Rule, reference_direction};

use super::backend::Cuda;
use super::program::LONG_ROW;
use crate::backend::Backend;
use crate::check::{RandomStep, Sizes};
use crate::negatives::NegativeSampler;
use crate::reference::Reference;

/// Below this many multiply-adds in a product, launches and sampling take longer than it does, so
/// cuBLAS would not repay its rounding and its time to load.
const MIN_CUBLAS_WORK: f64 = (1 << 30) as f64;
const TF32_TOLERANCE: f64 = 0.02;
/// A run has five targets on average, so these make more queries than a tile has.
const START_UP_RUNS: usize = 18;
/// The floats of the negatives, which limit the reference's time on a wide model.
const START_UP_FLOATS: usize = 1 << 18;

/// For `Family::check_gpu`: loads the kernels, and holds them to the reference. The negatives are rows
/// of the table `items`, which has this width.
pub fn at_start_up(
    settings: &Settings,
    request: &GpuRequest,
    gpu: &Rc<Gpu>,
    (items, width): (usize, usize),
) -> Result<CheckedGpu> {
    // If every item is a negative, they are all on the device.
    let items = request.rows.get(items).copied().unwrap_or(0);
    let negatives = NegativeSampler::count(settings, items as u32).max(1);
    let work = request.batch_groups as f64 * negatives as f64 * width as f64;
    let is_large = work >= MIN_CUBLAS_WORK;
    gpu.check_fits(request.bytes + usize::from(is_large) * Blas::WORKSPACE_BYTES)?;
    gpu.extend_deadline(6.0 * work);
    let mut backend = Cuda::new(gpu)?;
    let description = match is_large.then(|| backend.use_cublas()) {
        None => "tiled products".into(),
        Some(Ok(())) => "cuBLAS with TF32".into(),
        Some(Err(cause)) => format!("tiled products; cuBLAS would be faster, but {cause}"),
    };
    let affordable = (START_UP_FLOATS / width).max(2);
    let sizes = Sizes {
        width,
        runs: START_UP_RUNS.min(affordable / 8).max(2),
        negatives: negatives.min(affordable).min(LONG_ROW + 1),
        decays: 2,
    };
    let (train, differences) = (&settings.train, &mut Differences::new());
    step(&mut backend, sizes, train.loss, differences)
        .and_then(|()| updates(&mut backend, width, train.optimizer, differences))
        .map_err(Selection::with_advice)?;
    Ok(CheckedGpu { gpu: Rc::clone(gpu), description, kernels: Box::new(backend) })
}

/// Holds a step that uses every operation to the reference. `differences` are filled in even if the
/// check fails.
pub fn step(
    backend: &mut Cuda,
    sizes: Sizes,
    loss: Loss,
    differences: &mut Differences,
) -> Result<()> {
    let step = RandomStep::new(sizes, loss, 1);
    let chunk_logits = std::mem::take(&mut backend.chunk_logits);
    let (found, expected) = (step.run(backend), step.run(&mut Reference::default())?);
    backend.chunk_logits = chunk_logits;
    let uses_tf32 = backend.queue.multiplier.blas.is_some();
    let tolerance = if uses_tf32 { TF32_TOLERANCE } else { FLOAT32_TOLERANCE };
    let mut verdict = Ok(());
    for ((what, found), expected) in
        ["losses", "gradients", "gates' gradients"].into_iter().zip(found?).zip(expected)
    {
        let difference = difference(&found, &expected);
        record(differences, what, difference);
        verdict = verdict.and(judge(&backend.queue.gpu, what, difference, tolerance));
    }
    verdict
}

/// Holds two of the optimizer's steps on some rows of a table to the reference.
pub fn updates(
    backend: &mut Cuda,
    width: usize,
    optimizer: Optimizer,
    differences: &mut Differences,
) -> Result<()> {
    const SLOTS: [u32; 3] = [3, 0, 2];
    const WEIGHT_DECAY: f64 = 0.1;
    let (gpu, len) = (Rc::clone(&backend.queue.gpu), SLOTS.len() * width);
    let mut rows = DeviceRows::zeros(&gpu, width, width * (1 + optimizer.state_len()), 4)?;
    let (mut expected, mut states) = (vec![0.0; len], vec![[0.0; 2]; len]);
    backend.begin_step();
    for step in 1..=2 {
        // Near 0, Adam's first update would be all rounding.
        let sum = |at: usize| 1.0 + Stream::new(step, "updates").unit(at as u64) as f32;
        let sums = Vec::from_iter((0..len).map(sum));
        let (gradients, rule) =
            (backend.upload(&sums, width)?, Rule::new(optimizer, WEIGHT_DECAY, step, 1.0, 2));
        backend.update((Target::Device(&mut rows), rule), &SLOTS, gradients)?;
        for ((weight, state), sum) in expected.iter_mut().zip(&mut states).zip(sums) {
            let gradient = f64::from(sum) / 2.0 + WEIGHT_DECAY * *weight;
            *weight -= reference_direction(optimizer, step, gradient, state.each_mut());
        }
    }
    let found = backend.copy_in(Source::Device(&rows), width, &SLOTS)?;
    let difference = difference(&backend.download(found)?, &expected);
    record(differences, "updates", difference);
    judge(&gpu, "updates", difference, FLOAT32_TOLERANCE)
}
