//! Checks of a real card's results against the CPU's.

use std::rc::Rc;

use sparsemill_core::Failure;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::Optimizer;
use sparsemill_kernels::reference::Model;
use sparsemill_kernels::{Batch, Dropout, Regularizers};

use crate::{DeviceRows, Gpu, Network, Twin};

const ROWS: u32 = 11;
/// Limits the reference's time on a large model.
const MAX_WORK: usize = 1 << 26;
/// On the norm of the difference, relative to that of the expected values.
const FLOAT32_TOLERANCE: f64 = 1e-3;
const TF32_TOLERANCE: f64 = 0.05;
/// What rounding alone can make of a value that should be 0.
const FLOOR: f64 = 1e-6;

/// Holds one step on about `samples` samples of a random model to the reference: loss, gradients,
/// the update, scores and a rank.
pub fn step(network: Network, optimizer: Optimizer, samples: usize) -> Result<Network, Failure> {
    // Rounding may tip a ReLU the other way, and so change a gradient outright. That is rare enough
    // not to happen with two seeds running, and a real fault shows with both.
    let (network, verdict) = step_with_seed(network, optimizer, samples, 1)?;
    let (network, verdict) = match verdict {
        Ok(()) => (network, verdict),
        Err(_) => step_with_seed(network, optimizer, samples, 2)?,
    };
    verdict.map(|()| network)
}

fn step_with_seed(
    network: Network,
    optimizer: Optimizer,
    samples: usize,
    seed: u64,
) -> Result<(Network, Result<(), Failure>), Failure> {
    let (stream, shape) = (Stream::new(seed, "check"), &network.blueprint.shape);
    let group_len = network.blueprint.group_len;
    let samples = samples.min(MAX_WORK / (shape.dense_len() + shape.row_width()));
    let batch = Batch::random(samples.div_ceil(group_len).max(1), group_len, ROWS, stream);
    let mut reference = Model::random(shape, ROWS as usize, stream);
    let mut twin = Twin::new(network, &reference.weights)?;
    let verdict = compare(&mut twin, &mut reference, &batch, steady(optimizer));
    Ok((twin.network, verdict))
}

fn compare(
    twin: &mut Twin,
    reference: &mut Model,
    batch: &Batch,
    optimizer: Optimizer,
) -> Result<(), Failure> {
    let (gpu, items) = (&Rc::clone(&twin.network.gpu), Vec::from_iter(0..ROWS));
    let logits = Vec::from_iter(items.iter().map(|&item| reference.logit(3, item)));
    // TF32 tips too many ReLUs for gradients to be compared, so the rest is done without it.
    if twin.network.allow_tf32(true)? {
        agree(gpu, "scores with TF32", &twin.score(3, &items)?, &logits, TF32_TOLERANCE)?;
    }
    twin.network.allow_tf32(false)?;
    let scores = twin.score(3, &items)?;
    agree(gpu, "scores", &scores, &logits, FLOAT32_TOLERANCE)?;
    let rank = scores[1..].iter().filter(|&&score| score >= scores[0]).count() as f64;
    agree(gpu, "ranks", &[twin.rank(3, &items)?.into()], &[rank], 0.0)?;

    let regularizers = Regularizers { dropout: Dropout::new(0.1, 1, 1), embedding_l2: 0.01 };
    let (loss, gradients) = twin.gradients(batch, regularizers)?;
    let (expected_loss, expected) = reference.gradients(batch, regularizers);
    agree(gpu, "losses", &[loss], &[expected_loss], FLOAT32_TOLERANCE)?;
    for (gradients, expected) in gradients.iter().zip(&expected) {
        agree(gpu, "gradients", gradients, expected, FLOAT32_TOLERANCE)?;
    }

    let (before, rule, tick) = (reference.weights.clone(), (optimizer, 0.01), (2, 0.1));
    twin.train(batch, regularizers, rule, tick)?;
    reference.train(batch, regularizers, rule, tick);
    for ((weights, expected), before) in twin.weights()?.iter().zip(&reference.weights).zip(&before)
    {
        agree(gpu, "updates", &(weights - before), &(expected - before), FLOAT32_TOLERANCE)?;
    }
    twin.network.allow_tf32(true).map(drop)
}

/// With a tiny `eps`, the first update of a weight whose gradient is near 0 is all rounding.
fn steady(optimizer: Optimizer) -> Optimizer {
    match optimizer {
        Optimizer::Adagrad { .. } => Optimizer::Adagrad { eps: 1e-3 },
        Optimizer::Adam { betas, .. } => Optimizer::Adam { betas, eps: 1e-3 },
        other => other,
    }
}

/// Takes rows through a cache's life: admitted, changed, renewed, settled and moved.
pub fn cache(gpu: &Rc<Gpu>) -> Result<(), Failure> {
    const WIDTH: usize = 37;
    let slots = Vec::from_iter((0..50).map(|at| at * 7 % 50));
    let numbers = |start: usize, len: usize| Vec::from_iter((start..start + len).map(|n| n as f32));
    let (whole, fetched) = (numbers(0, 50 * 2 * WIDTH), numbers(9000, 50 * WIDTH));
    let mut rows = DeviceRows::zeros(gpu, WIDTH, 2 * WIDTH, 50)?;
    let mut settled = DeviceRows::zeros(gpu, WIDTH, WIDTH, 50)?;
    rows.admit(&mut settled, &slots, &whole)?;
    rows.write(0, &numbers(5, WIDTH))?;
    rows.renew(&mut settled, &slots, &fetched)?;
    rows.reserve(1000)?;

    let (mut found, mut expected) = (Vec::new(), vec![0.0; 2 * 50 * WIDTH]);
    rows.take_changes(&mut settled, &slots, &mut found)?;
    rows.take_changes(&mut settled, &slots, &mut found)?;
    expected[..WIDTH].fill(5.0);
    rows.read(&slots[1..], 0..2 * WIDTH, &mut found)?;
    for (weights, row) in fetched.chunks(WIDTH).zip(whole.chunks(2 * WIDTH)).skip(1) {
        expected.extend(weights.iter().chain(&row[WIDTH..]));
    }
    let [found, expected] =
        [found, expected].map(|all| Vec::from_iter(all.into_iter().map(f64::from)));
    agree(gpu, "cached rows", &found, &expected, 0.0)
}

/// Fails on NaN.
fn agree<'a>(
    gpu: &Gpu,
    what: &str,
    found: impl IntoIterator<Item = &'a f64>,
    expected: impl IntoIterator<Item = &'a f64>,
    tolerance: f64,
) -> Result<(), Failure> {
    let (mut errors, mut squares) = (0.0, 0.0);
    for (found, expected) in found.into_iter().zip(expected) {
        errors += (found - expected).powi(2);
        squares += (expected.abs() + FLOOR / FLOAT32_TOLERANCE).powi(2);
    }
    if errors <= tolerance.powi(2) * squares {
        return Ok(());
    }
    Err(Failure::run(format!(
        "the {what} on {} differ from the CPU's by {:.1e} of their size; run `sparsemill doctor \
         --gpu` and report its output, and set train.device to cpu meanwhile",
        gpu.card(),
        (errors / squares).sqrt()
    )))
}
