//! Checks of a real card's results against the CPU's, for the kernels that every model shares.

use std::collections::BTreeMap;
use std::rc::Rc;

use sparsemill_core::random::Stream;
use sparsemill_core::settings::Optimizer;
use sparsemill_core::{Failure, Result};
use sparsemill_kernels::{Rule, reference_direction};

use crate::gpu::Gpu;
use crate::program::arguments::{Candidates, Ranking};
use crate::rows::DeviceRows;

/// On the norm of the difference, relative to that of the expected values.
pub const FLOAT32_TOLERANCE: f64 = 1e-3;
/// What rounding alone can make of a value that should be 0.
const FLOOR: f64 = 1e-6;
/// One for each branch of the kernels' update.
pub const OPTIMIZERS: [Optimizer; 4] = [
    Optimizer::Sgd,
    Optimizer::Momentum { momentum: 0.9 },
    Optimizer::Adagrad { eps: 1e-8 },
    Optimizer::Adam { betas: [0.9, 0.999], eps: 1e-8 },
];

/// For each thing that was compared, the largest [`difference`] that was found.
pub type Differences = BTreeMap<&'static str, f64>;

/// Keeps the largest difference in `what`. NaN is larger than any.
pub fn record(differences: &mut Differences, what: &'static str, difference: f64) {
    let largest = differences.entry(what).or_default();
    if difference > *largest || difference.is_nan() {
        *largest = difference;
    }
}

/// Says how far the GPU was from what `subject` is held to, which shows how narrowly a check passed.
pub fn describe_differences(subject: &str, differences: &Differences) -> Option<String> {
    let (what, largest) = differences.iter().max_by(|a, b| a.1.abs().total_cmp(&b.1.abs()))?;
    Some(match *largest == 0.0 {
        true => format!("{subject}: no difference"),
        false => format!("{subject}: off by at most {largest:.1e}, in the {what}"),
    })
}

/// Takes two steps with gradients from two ranks, which both have one for some rows.
pub fn shared_gradients(gpu: &Rc<Gpu>, optimizer: Optimizer) -> Result<()> {
    let gradients = DeviceRows::of_weights(gpu, 2, &[1.0, -2.0, 3.0, 4.0, 9.0, 9.0, 5.0, -6.0])?;
    let sums = [3.0, 4.0, 0.0, 0.0, 6.0, -8.0];
    let mut rows = DeviceRows::zeros(gpu, 2, optimizer.stride(2), 3)?;
    let (mut expected, mut states) = ([0.0; 6], [[0.0; 2]; 6]);
    for step in 1..=2 {
        let rule = Rule::new(optimizer, 0.0, step, 1.0, 1);
        rows.apply(rule, &gradients, &[(0, &[2, 0]), (3, &[2])])?;
        for ((weight, state), sum) in expected.iter_mut().zip(&mut states).zip(sums) {
            *weight -= reference_direction(optimizer, step, sum, state.each_mut());
        }
    }
    let mut found = Vec::new();
    rows.read(&[0, 1, 2], 0..2, &mut found)?;
    let found = Vec::from_iter(found.into_iter().map(f64::from));
    agree(gpu, "updates from the ranks", &found, &expected, FLOAT32_TOLERANCE)
}

/// Ranks the first score of lists that are shorter and longer than a warp, with ties and NaN.
pub fn ranking(gpu: &Rc<Gpu>) -> Result<()> {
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

/// Takes rows through a cache's life: admitted, changed, renewed, synced and moved.
pub fn cache(gpu: &Rc<Gpu>) -> Result<()> {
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
    for _ in 0..2 {
        rows.take_changes(&mut synced, &slots, &mut found)
            .and_then(|()| synced.collect(&mut found))?;
    }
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
    let (mut found, mut misses, mut squares) = (found.into_iter(), 0.0, f64::MIN_POSITIVE);
    for expected in expected {
        misses += (found.next().unwrap_or(&f64::NAN) - expected).powi(2);
        squares += (expected.abs() + FLOOR / FLOAT32_TOLERANCE).powi(2);
    }
    found.next().map_or((misses / squares).sqrt(), |_| f64::NAN)
}

/// Fails unless the [`difference`] is within `tolerance`, which NaN never is.
pub fn agree<'a>(
    gpu: &Gpu,
    what: &str,
    found: impl IntoIterator<Item = &'a f64>,
    expected: impl IntoIterator<Item = &'a f64>,
    tolerance: f64,
) -> Result<()> {
    judge(gpu, what, difference(found, expected), tolerance)
}

/// As [`agree`], for a difference that is known.
pub fn judge(gpu: &Gpu, what: &str, difference: f64, tolerance: f64) -> Result<()> {
    if difference <= tolerance {
        return Ok(());
    }
    let card = gpu.card();
    Err(Failure::run(format!(
        "the {what} on {card} differ from the CPU's by {difference:.1e} of their size"
    )))
}
