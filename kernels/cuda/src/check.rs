//! Checks of a real card's results against the CPU's.

use std::rc::Rc;

use sparsemill_core::Failure;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::Optimizer;
use sparsemill_kernels::reference::{Model, Tensors};
use sparsemill_kernels::{Batch, Dropout, EpochDraws, Regularizers, Rule};

use crate::twin::rules;
use crate::{DeviceRows, Gpu, Network, Replay, Stretch, Twin};

const ROWS: u32 = 11;
/// For the replayed steps: this many users have each seen the same this many items.
const SEEN: u32 = 8;
const REPLAYED_GROUPS: usize = 3;
/// Limits the reference's time on a large model.
const MAX_WORK: usize = 1 << 26;
/// On the norm of the difference, relative to that of the expected values.
const FLOAT32_TOLERANCE: f64 = 1e-3;
const TF32_TOLERANCE: f64 = 0.05;
/// What rounding alone can make of a value that should be 0.
const FLOOR: f64 = 1e-6;
/// Small, so that three steps cannot wreck a large model, whatever the optimizer.
const LR: f64 = 0.002;

/// Holds one step on about `samples` samples of a random model to the reference: loss, gradients,
/// the update, scores and a rank. Then two small steps that a graph samples and replays.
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
    let affordable = MAX_WORK / (shape.dense_len() + shape.row_width());
    let groups = samples.min(affordable).div_ceil(group_len).max(1);
    let mut batch = Batch::random(groups, group_len, ROWS, stream);
    // Where a few whole groups are too much for the reference, only the positives count.
    let has_negatives = REPLAYED_GROUPS * group_len <= affordable;
    if !has_negatives {
        batch.lone_positives = (0..groups as u32).collect();
    }
    let mut reference = Model::random(shape, ROWS as usize, stream);
    let twin = Twin::new(network, &reference.weights)?;
    let regularizers = Regularizers { dropout: Dropout::new(0.1, 1, 1), embedding_l2: 0.01 };
    let mut pair =
        Pair { twin, reference: &mut reference, regularizers, rule: (steady(optimizer), 0.01) };
    let verdict = pair.compare_scores().and_then(|()| pair.compare_step(&batch));
    let verdict =
        verdict.and_then(|()| pair.compare_replay(if has_negatives { ROWS } else { SEEN }, stream));
    let restored = pair.twin.network.allow_tf32(true).map(drop);
    Ok((pair.twin.network, verdict.and(restored)))
}

struct Pair<'a> {
    twin: Twin,
    reference: &'a mut Model,
    regularizers: Regularizers,
    rule: (Optimizer, f64),
}

impl Pair<'_> {
    /// Leaves TF32 off, since it tips too many ReLUs for gradients to be compared.
    fn compare_scores(&mut self) -> Result<(), Failure> {
        let (gpu, items, twin) =
            (&Rc::clone(&self.twin.network.gpu), Vec::from_iter(0..ROWS), &mut self.twin);
        let logits = Vec::from_iter(items.iter().map(|&item| self.reference.logit(3, item)));
        if twin.network.allow_tf32(true)? {
            agree(gpu, "scores with TF32", &twin.score(3, &items)?, &logits, TF32_TOLERANCE)?;
        }
        twin.network.allow_tf32(false)?;
        let scores = twin.score(3, &items)?;
        agree(gpu, "scores", &scores, &logits, FLOAT32_TOLERANCE)?;
        let rank = scores[1..].iter().filter(|&&score| score >= scores[0]).count() as f64;
        agree(gpu, "ranks", &[twin.rank(3, &items)?.into()], &[rank], 0.0)
    }

    fn compare_step(&mut self, batch: &Batch) -> Result<(), Failure> {
        let (loss, gradients) = self.twin.gradients(batch, self.regularizers)?;
        let (expected_loss, expected) = self.reference.gradients(batch, self.regularizers);
        let gpu = &self.twin.network.gpu;
        agree(gpu, "losses", &[loss], &[expected_loss], FLOAT32_TOLERANCE)?;
        for (gradients, expected) in gradients.iter().zip(&expected) {
            agree(gpu, "gradients", gradients, expected, FLOAT32_TOLERANCE)?;
        }
        let before = self.reference.weights.clone();
        self.twin.train(batch, self.regularizers, self.rule, (1, LR))?;
        self.reference.train(batch, self.regularizers, self.rule, (1, LR));
        self.compare_changes("updates", &before)
    }

    /// The reference is given the batches that the GPU drew.
    fn compare_replay(&mut self, catalogue: u32, stream: Stream) -> Result<(), Failure> {
        let offsets = Vec::from_iter((0..=SEEN).map(|user| u64::from(user * SEEN)));
        let items = Vec::from_iter((0..SEEN * SEEN).map(|at| at % SEEN));
        let mut replay =
            Replay::new(&self.twin.network, (&offsets, &items, catalogue), REPLAYED_GROUPS)?;
        let (keys, bits) = (std::array::from_fn(|round| stream.bits(round as u64)), SEEN.ilog2());
        let draws = EpochDraws {
            groups: items.len() as u64,
            keys,
            low_bits: bits,
            high_bits: bits,
            negatives: stream,
            max_retries: 16,
        };
        let (before, regularizers) = (self.reference.weights.clone(), self.regularizers);
        let samples = REPLAYED_GROUPS * self.twin.network.blueprint.group_len;
        for (step, tick) in (0..).zip([(2, LR / 2.0), (3, LR)]) {
            let rules = &|_| rules(self.rule, tick, samples);
            let stretch = Stretch { steps: step..step + 1, draws, regularizers, rules };
            replay.queue(&mut self.twin.network, self.twin.tables.each_mut(), &stretch)?;
            self.reference.train(
                &replay.last_batch(REPLAYED_GROUPS)?,
                regularizers,
                self.rule,
                tick,
            );
        }
        self.twin.take_loss().and_then(|_| self.compare_changes("updates in a graph", &before))
    }

    fn compare_changes(&self, what: &str, before: &Tensors) -> Result<(), Failure> {
        let (gpu, found) = (&self.twin.network.gpu, self.twin.weights()?);
        found.iter().zip(&self.reference.weights).zip(before).try_for_each(
            |((found, expected), before)| {
                agree(gpu, what, &(found - before), &(expected - before), FLOAT32_TOLERANCE)
            },
        )
    }
}

/// With a tiny `eps`, the first update of a weight whose gradient is near 0 is all rounding.
fn steady(optimizer: Optimizer) -> Optimizer {
    match optimizer {
        Optimizer::Adagrad { .. } => Optimizer::Adagrad { eps: 1e-3 },
        Optimizer::Adam { betas, .. } => Optimizer::Adam { betas, eps: 1e-3 },
        other => other,
    }
}

/// Applies gradients from two ranks, which both have one for some rows.
pub fn shared_gradients(gpu: &Rc<Gpu>) -> Result<(), Failure> {
    let gradients = DeviceRows::of_weights(gpu, 2, &[1.0, 2.0, 3.0, 4.0, 0.0, 0.0, 5.0, 6.0])?;
    let (mut rows, mut found) = (DeviceRows::zeros(gpu, 2, 4, 3)?, Vec::new());
    let rule = Rule::new(Optimizer::Momentum { momentum: 0.5 }, 0.0, 1, 1.0, 1);
    (0..2).try_for_each(|_| rows.apply(rule, &gradients, &[(0, &[2, 0]), (3, &[2])]))?;
    rows.read(&[0, 1, 2], 0..2, &mut found)?;
    let expected = [3.0, 4.0, 0.0, 0.0, 6.0, 8.0].map(|gradient| -2.5 * gradient);
    agree(
        gpu,
        "updates from the ranks",
        &Vec::from_iter(found.into_iter().map(f64::from)),
        &expected,
        0.0,
    )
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
