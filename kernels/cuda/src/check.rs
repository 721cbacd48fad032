//! Checks of a real card's results against the CPU's.

use std::collections::BTreeMap;
use std::rc::Rc;

use sparsemill_core::Failure;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::Optimizer;
use sparsemill_kernels::reference::{Model, Tensors, direction};
use sparsemill_kernels::{Batch, Dropout, EpochDraws, Regularizers, Rule};

use crate::gpu_model::rules;
use crate::program::arguments::{Candidates, Ranking};
use crate::{DeviceRows, Gpu, GpuModel, Network, PlannedSteps, Replay};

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

/// For each thing that was compared, the largest [`difference`] that was found.
pub type Differences = BTreeMap<&'static str, f64>;

/// Holds one step on about `samples` samples of a random model to the reference: loss, gradients,
/// the update, scores and a rank. Then two small steps that a graph samples and replays.
pub fn step(network: Network, optimizer: Optimizer, samples: usize) -> Result<Network, Failure> {
    measured_step(network, optimizer, samples, &mut Differences::new())
}

/// As [`step`]. `differences` are filled in even if the check fails.
pub fn measured_step(
    network: Network,
    optimizer: Optimizer,
    samples: usize,
    differences: &mut Differences,
) -> Result<Network, Failure> {
    // Rounding may tip a ReLU the other way, and so change a gradient outright. That is rare enough
    // not to happen with two seeds running, and a real fault shows with both. An error from the
    // driver has no such excuse.
    match step_with_seed(network, optimizer, (samples, 1), differences)? {
        (network, Ok(())) => Ok(network),
        (network, Err(_)) => {
            let (network, verdict) = step_with_seed(network, optimizer, (samples, 2), differences)?;
            verdict.map(|()| network)
        }
    }
}

/// The inner result is the first comparison that failed.
fn step_with_seed(
    network: Network,
    optimizer: Optimizer,
    (samples, seed): (usize, u64),
    differences: &mut Differences,
) -> Result<(Network, Result<(), Failure>), Failure> {
    let (stream, shape) = (Stream::new(seed, "check"), &network.config.shape);
    let group_len = network.config.group_len;
    let affordable = MAX_WORK / (shape.dense_len() + shape.row_width());
    let groups = samples.min(affordable).div_ceil(group_len).max(1);
    let mut batch = Batch::random(groups, group_len, ROWS, stream);
    // Where a few whole groups are too much for the reference, only the positives count.
    let has_negatives = REPLAYED_GROUPS * group_len <= affordable;
    if !has_negatives {
        batch.lone_positives = (0..groups as u32).collect();
    }
    let mut reference = Model::random(shape, ROWS as usize, stream);
    let gpu_model = GpuModel::new(network, &reference.weights)?;
    let regularizers = Regularizers { dropout: Dropout::new(0.1, 1, 1), embedding_l2: 0.01 };
    let (rule, verdict) = ((steady(optimizer), 0.01), Ok(()));
    let mut pair =
        Pair { gpu_model, reference: &mut reference, regularizers, rule, differences, verdict };
    pair.compare_scores()?;
    pair.compare_step(&batch)?;
    pair.compare_replay(if has_negatives { ROWS } else { SEEN }, stream)?;
    pair.gpu_model.network.allow_tf32(true)?;
    Ok((pair.gpu_model.network, pair.verdict))
}

struct Pair<'a> {
    gpu_model: GpuModel,
    reference: &'a mut Model,
    regularizers: Regularizers,
    rule: (Optimizer, f64),
    differences: &'a mut Differences,
    verdict: Result<(), Failure>,
}

impl Pair<'_> {
    /// A comparison that fails does not stop the later ones, which may tell where the fault is.
    fn record(&mut self, what: &'static str, difference: f64, tolerance: f64) {
        let largest = self.differences.entry(what).or_default();
        if difference > *largest || difference.is_nan() {
            *largest = difference;
        }
        if self.verdict.is_ok() {
            self.verdict = judge(&self.gpu_model.network.gpu, what, difference, tolerance);
        }
    }

    /// Leaves TF32 off, since it tips too many ReLUs for gradients to be compared.
    fn compare_scores(&mut self) -> Result<(), Failure> {
        let items = Vec::from_iter(0..ROWS);
        let logits = Vec::from_iter(items.iter().map(|&item| self.reference.logit(3, item)));
        if self.gpu_model.network.allow_tf32(true)? {
            let scores = self.gpu_model.score(3, &items)?;
            self.record("scores with TF32", difference(&scores, &logits), TF32_TOLERANCE);
        }
        self.gpu_model.network.allow_tf32(false)?;
        let (scores, found) = (self.gpu_model.score(3, &items)?, self.gpu_model.rank(3, &items)?);
        self.record("scores", difference(&scores, &logits), FLOAT32_TOLERANCE);
        let rank = scores[1..].iter().filter(|&&score| score >= scores[0]).count() as f64;
        self.record("ranks", difference(&[found.into()], &[rank]), 0.0);
        Ok(())
    }

    fn compare_step(&mut self, batch: &Batch) -> Result<(), Failure> {
        let (loss, gradients) = self.gpu_model.gradients(batch, self.regularizers)?;
        let (expected_loss, expected) = self.reference.gradients(batch, self.regularizers);
        self.record("losses", difference(&[loss], &[expected_loss]), FLOAT32_TOLERANCE);
        for (gradients, expected) in gradients.iter().zip(&expected) {
            self.record("gradients", difference(gradients, expected), FLOAT32_TOLERANCE);
        }
        let before = self.reference.weights.clone();
        self.gpu_model.train(batch, self.regularizers, self.rule, (1, LR))?;
        self.reference.train(batch, self.regularizers, self.rule, (1, LR));
        self.compare_changes("updates", &before)
    }

    /// The reference is given the batches that the GPU drew.
    fn compare_replay(&mut self, catalogue: u32, stream: Stream) -> Result<(), Failure> {
        let offsets = Vec::from_iter((0..=SEEN).map(|user| u64::from(user * SEEN)));
        let items = Vec::from_iter((0..SEEN * SEEN).map(|at| at % SEEN));
        let mut replay =
            Replay::new(&self.gpu_model.network, (&offsets, &items, catalogue), REPLAYED_GROUPS)?;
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
        let samples = REPLAYED_GROUPS * self.gpu_model.network.config.group_len;
        for (step, optimizer_step) in (0..).zip([(2, LR / 2.0), (3, LR)]) {
            let rules = &|_| rules(self.rule, optimizer_step, samples);
            let planned = PlannedSteps { steps: step..step + 1, draws, regularizers, rules };
            replay.queue(
                &mut self.gpu_model.network,
                self.gpu_model.tables.each_mut(),
                &planned,
            )?;
            let batch = replay.last_batch(REPLAYED_GROUPS)?;
            if batch.users.iter().chain(&batch.items).any(|&id| id >= ROWS) {
                let card = self.gpu_model.network.gpu.card();
                return Err(Failure::run(format!(
                    "{card} drew a user or item that does not exist"
                )));
            }
            self.reference.train(&batch, regularizers, self.rule, optimizer_step);
        }
        self.gpu_model.take_loss().and_then(|_| self.compare_changes("updates in a graph", &before))
    }

    fn compare_changes(&mut self, what: &'static str, before: &Tensors) -> Result<(), Failure> {
        for (table, found) in self.gpu_model.weights()?.iter().enumerate() {
            let [found, expected] =
                [found, &self.reference.weights[table]].map(|after| after - &before[table]);
            self.record(what, difference(&found, &expected), FLOAT32_TOLERANCE);
        }
        Ok(())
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

/// Takes two steps with gradients from two ranks, which both have one for some rows.
pub fn shared_gradients(gpu: &Rc<Gpu>, optimizer: Optimizer) -> Result<(), Failure> {
    let gradients = DeviceRows::of_weights(gpu, 2, &[1.0, -2.0, 3.0, 4.0, 9.0, 9.0, 5.0, -6.0])?;
    let sums = [3.0, 4.0, 0.0, 0.0, 6.0, -8.0];
    let mut rows = DeviceRows::zeros(gpu, 2, 2 * (1 + optimizer.state_len()), 3)?;
    let (mut expected, mut states) = ([0.0; 6], [[0.0; 2]; 6]);
    for step in 1..=2 {
        let rule = Rule::new(optimizer, 0.0, step, 1.0, 1);
        rows.apply(rule, &gradients, &[(0, &[2, 0]), (3, &[2])])?;
        for ((weight, state), sum) in expected.iter_mut().zip(&mut states).zip(sums) {
            *weight -= direction(optimizer, step, sum, state.each_mut());
        }
    }
    let mut found = Vec::new();
    rows.read(&[0, 1, 2], 0..2, &mut found)?;
    let found = Vec::from_iter(found.into_iter().map(f64::from));
    agree(gpu, "updates from the ranks", &found, &expected, FLOAT32_TOLERANCE)
}

/// Ranks the first score of lists that are shorter and longer than a warp, with ties and NaN.
pub fn ranking(gpu: &Rc<Gpu>) -> Result<(), Failure> {
    let stream = Stream::new(1, "ranking");
    let score =
        |at: u64| Some(stream.below(at, 16)).filter(|&n| n > 0).map_or(f32::NAN, |n| n as f32);
    let (mut lists, mut scores, mut expected) = (Vec::new(), Vec::new(), Vec::new());
    for count in 1..=100 {
        let first = scores.len();
        lists.push(Candidates { first: first as u32, count });
        scores.extend((first as u64..).take(count as usize).map(score));
        let (own, others) = (scores[first], &scores[first + 1..]);
        let ahead = others.iter().filter(|&&other| other >= own || other.is_nan()).count();
        expected.push(f64::from(if own.is_nan() { u32::MAX } else { ahead as u32 }));
    }
    let (lists, scores, mut found) =
        (gpu.upload(&lists)?, gpu.upload(&scores)?, vec![0; lists.len()]);
    gpu.fetch(&mut found, |ranks| {
        let count = lists.len() as u64;
        let ranking = Ranking { lists: lists.ptr(), logits: scores.ptr(), ranks, count };
        gpu.kernels.rank_first.launch(lists.len() * 32, &ranking)
    })?;
    agree(gpu, "ranks", &Vec::from_iter(found.into_iter().map(f64::from)), &expected, 0.0)
}

/// Takes rows through a cache's life: admitted, changed, renewed, settled and moved.
pub fn cache(gpu: &Rc<Gpu>) -> Result<(), Failure> {
    const WIDTH: usize = 37;
    let slots = Vec::from_iter((0..50).map(|at| at * 7 % 50));
    let numbers = |start: usize, len: usize| Vec::from_iter((start..start + len).map(|n| n as f32));
    let (whole, fetched) = (numbers(0, 50 * 2 * WIDTH), numbers(9000, 50 * WIDTH));
    let mut rows = DeviceRows::zeros(gpu, WIDTH, 2 * WIDTH, 50)?;
    let mut synced = DeviceRows::zeros(gpu, WIDTH, WIDTH, 50)?;
    rows.admit(&mut synced, &slots, &whole)?;
    rows.write(0, &numbers(5, WIDTH))?;
    rows.renew(&mut synced, &slots, &fetched)?;
    rows.reserve(1000)?;

    let (mut found, mut expected) = (Vec::new(), vec![0.0; 2 * 50 * WIDTH]);
    rows.take_changes(&mut synced, &slots, &mut found)?;
    rows.take_changes(&mut synced, &slots, &mut found)?;
    expected[..WIDTH].fill(5.0);
    rows.read(&slots[1..], 0..2 * WIDTH, &mut found)?;
    for (weights, row) in fetched.chunks(WIDTH).zip(whole.chunks(2 * WIDTH)).skip(1) {
        expected.extend(weights.iter().chain(&row[WIDTH..]));
    }
    let [found, expected] =
        [found, expected].map(|all| Vec::from_iter(all.into_iter().map(f64::from)));
    agree(gpu, "cached rows", &found, &expected, 0.0)
}

/// The norm of the difference, relative to that of `expected`. It is NaN if a value is, or if the
/// lengths differ.
pub fn difference<'a>(
    found: impl IntoIterator<Item = &'a f64>,
    expected: impl IntoIterator<Item = &'a f64>,
) -> f64 {
    let (mut found, mut errors, mut squares) = (found.into_iter(), 0.0, f64::MIN_POSITIVE);
    for expected in expected {
        errors += (found.next().unwrap_or(&f64::NAN) - expected).powi(2);
        squares += (expected.abs() + FLOOR / FLOAT32_TOLERANCE).powi(2);
    }
    found.next().map_or((errors / squares).sqrt(), |_| f64::NAN)
}

/// Fails unless the [`difference`] is within `tolerance`, which NaN never is.
pub fn agree<'a>(
    gpu: &Gpu,
    what: &str,
    found: impl IntoIterator<Item = &'a f64>,
    expected: impl IntoIterator<Item = &'a f64>,
    tolerance: f64,
) -> Result<(), Failure> {
    judge(gpu, what, difference(found, expected), tolerance)
}

fn judge(gpu: &Gpu, what: &str, difference: f64, tolerance: f64) -> Result<(), Failure> {
    if difference <= tolerance {
        return Ok(());
    }
    let card = gpu.card();
    Err(Failure::run(format!(
        "the {what} on {card} differ from the CPU's by {difference:.1e} of their size"
    )))
}
