//! Checks of a real card's results against the reference's.

use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::{Loss, Optimizer, Settings};
use sparsemill_cuda::check::{
    Differences, FLOAT32_TOLERANCE, OPTIMIZERS, describe_differences, difference, judge, record,
};
use sparsemill_cuda::driver::Blas;
use sparsemill_cuda::{CheckedGpu, DeviceRows, Gpu, GpuRequest, Selection, Source, Target};
use sparsemill_kernels::{Gradients, RowsMut, Rule, SimdLevel, Updater};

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
    let affordable = (START_UP_FLOATS / width).max(2);
    let sizes = Sizes {
        width,
        runs: START_UP_RUNS.min(affordable / 8).max(2),
        negatives: negatives.min(affordable).min(LONG_ROW + 1),
        decays: 2,
    };
    load_checked((settings, request, gpu), (work, width), |backend, differences| {
        step(backend, sizes, settings.train.loss, differences)
    })
}

/// Loads the kernels for steps of `work` multiply-adds on rows of `width`, if they pass `check`.
pub fn load_checked(
    (settings, request, gpu): (&Settings, &GpuRequest, &Rc<Gpu>),
    (work, width): (f64, usize),
    check: impl FnOnce(&mut Cuda, &mut Differences) -> Result<()>,
) -> Result<CheckedGpu> {
    let is_large = work >= MIN_CUBLAS_WORK;
    gpu.check_fits(request.bytes + usize::from(is_large) * Blas::WORKSPACE_BYTES)?;
    gpu.extend_deadline(6.0 * work);
    let (mut backend, differences) = (Cuda::new(gpu)?, &mut Differences::new());
    let description = match is_large.then(|| backend.use_cublas()) {
        None => "tiled products".into(),
        Some(Ok(())) => "cuBLAS with TF32".into(),
        Some(Err(cause)) => format!("tiled products; cuBLAS would be faster, but {cause}"),
    };
    check(&mut backend, differences)
        .and_then(|()| updates(&mut backend, width, settings.train.optimizer, differences))
        .map_err(Selection::with_advice)?;
    Ok(CheckedGpu { gpu: Rc::clone(gpu), description, kernels: Box::new(backend) })
}

/// A line for people, and its figures.
pub type Finding = (String, Differences);

/// For `doctor --gpu`: runs `check` with the products of one kind, and then every optimizer. Returns
/// what was found, and the verdict.
pub fn survey(
    gpu: &Rc<Gpu>,
    uses_cublas: bool,
    check: impl FnOnce(&mut Cuda, &mut Differences) -> Result<()>,
) -> Result<(Option<Finding>, Result<()>)> {
    let (backend, mut differences) = (&mut Cuda::new(gpu)?, Differences::new());
    if uses_cublas {
        backend.use_cublas()?;
    }
    let mut optimizers = OPTIMIZERS.into_iter().chain([Optimizer::RowwiseAdagrad { eps: 1e-8 }]);
    let verdict = check(backend, &mut differences)
        .and_then(|()| optimizers.try_for_each(|it| updates(backend, 37, it, &mut differences)));
    let subject = if uses_cublas { "cuBLAS with TF32" } else { "tiled products" };
    Ok((describe_differences(subject, &differences).map(|line| (line, differences)), verdict))
}

/// Holds a step that uses the recommenders' operations to the reference.
pub fn step(
    backend: &mut Cuda,
    sizes: Sizes,
    loss: Loss,
    differences: &mut Differences,
) -> Result<()> {
    let step = RandomStep::new(sizes, loss, 1);
    let chunk_logits = std::mem::take(&mut backend.chunk_logits);
    let verdict = against_reference(backend, "gates' gradients", differences, |it| step.run(it));
    backend.chunk_logits = chunk_logits;
    verdict
}

/// `run` gives the loss, the rows' gradients, and those that are called `third`. `differences` are
/// filled in even if the check fails.
pub fn against_reference(
    backend: &mut Cuda,
    third: &'static str,
    differences: &mut Differences,
    run: impl Fn(&mut dyn Backend) -> Result<[Vec<f64>; 3]>,
) -> Result<()> {
    let (found, expected) = (run(backend)?, run(&mut Reference::default())?);
    let uses_tf32 = backend.queue.multiplier.blas.is_some();
    let tolerance = if uses_tf32 { TF32_TOLERANCE } else { FLOAT32_TOLERANCE };
    let mut verdict = Ok(());
    for ((what, found), expected) in
        ["losses", "gradients", third].into_iter().zip(found).zip(expected)
    {
        let difference = difference(&found, &expected);
        record(differences, what, difference);
        verdict = verdict.and(judge(&backend.queue.gpu, what, difference, tolerance));
    }
    verdict
}

/// Holds two of the optimizer's steps on some rows of a table to the CPU's.
fn updates(
    backend: &mut Cuda,
    width: usize,
    optimizer: Optimizer,
    differences: &mut Differences,
) -> Result<()> {
    const SLOTS: [u32; 3] = [3, 0, 2];
    const WEIGHT_DECAY: f64 = 0.1;
    let (gpu, len) = (Rc::clone(&backend.queue.gpu), SLOTS.len() * width);
    let stride = optimizer.stride(width);
    let mut rows = DeviceRows::zeros(&gpu, width, stride, 4)?;
    let (mut on_cpu, mut updater) = (vec![0.0; 4 * stride], Updater::new(SimdLevel::best()));
    backend.begin_step();
    for step in 1..=2 {
        // Near 0, Adam's first update would be all rounding.
        let sum = |at: usize| 1.0 + Stream::new(step, "updates").unit(at as u64) as f32;
        let sums = Vec::from_iter((0..len).map(sum));
        let (gradients, rule) =
            (backend.upload(&sums, width)?, Rule::new(optimizer, WEIGHT_DECAY, step, 1.0, 2));
        backend.update((Target::Device(&mut rows), rule), &SLOTS, gradients)?;
        let source = Gradients { slots: &SLOTS, values: bytemuck::cast_slice(&sums) };
        updater.apply(
            &mut RowsMut::new(&mut on_cpu, width, stride),
            &rule,
            std::iter::once(source),
        );
    }
    let expected = SLOTS.iter().flat_map(|&slot| &on_cpu[slot as usize * stride..][..width]);
    let expected = Vec::from_iter(expected.copied().map(f64::from));
    let found = backend.copy_in(Source::Device(&rows), width, &SLOTS)?;
    let difference = difference(&backend.download(found)?, &expected);
    record(differences, "updates", difference);
    judge(&gpu, "updates", difference, FLOAT32_TOLERANCE)
}
