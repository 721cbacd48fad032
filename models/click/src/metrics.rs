//! AUC and log loss, from counts that add up exactly however the rows are divided.

use indicatif::HumanCount;
use serde_json::Value;
use sparsemill_core::metrics::{Counts, MetricSet, MetricSpec, Metrics, Shown, VALIDATION_PREFIX};

/// The prefixes of the splits' metrics.
pub const TEST: &str = "";
pub const VALIDATION: &str = VALIDATION_PREFIX;
/// The baseline gives every row the training rows' share of positives.
const CONSTANT: &str = "constant_";
const BASE_RATE: &str = "base_rate";
/// A row's loss is counted in these units.
const LOSS_UNIT: f64 = 1.0 / (1 << 24) as f64;
/// Up to this many rows, a split's histogram is nearly as fine as the logits are. A larger split
/// needs fewer bins, since the pairs within a bin fall either way and cancel.
const FEW_ROWS: u64 = 1 << 17;
const FINE_BINS_PER_LOGIT: f64 = (1 << 24) as f64;
const COARSE_BINS_PER_LOGIT: f64 = (1 << 12) as f64;

const AUC: MetricSpec = MetricSpec {
    name: "auc",
    title: "AUC",
    shown: Shown::Everywhere,
    gauge: Some(["auc", "The area under the ROC curve at the last evaluation."]),
};
const LOG_LOSS: MetricSpec = MetricSpec {
    name: "log_loss",
    title: "log loss",
    shown: Shown::Everywhere,
    gauge: Some(["log_loss", "The mean binary cross-entropy at the last evaluation."]),
};

pub static METRICS: MetricSet = MetricSet {
    specs: &[AUC, LOG_LOSS],
    objective: AUC,
    baseline_prefix: CONSTANT,
    compute,
    describe_protocol,
    quality_warning,
};

/// The counts of no rows yet.
pub fn empty_counts(base_rate: f64) -> Counts {
    let mut counts = Counts::default();
    counts.constants.insert(BASE_RATE.into(), base_rate.to_bits());
    counts
}

/// Counts some of a split's `rows`.
pub fn count(counts: &mut Counts, (split, rows): (&str, u64), logits: &[f64], labels: &[f32]) {
    let bins_per_logit = if rows <= FEW_ROWS { FINE_BINS_PER_LOGIT } else { COARSE_BINS_PER_LOGIT };
    let mut units = 0;
    for (label, class) in [(0.0, "negatives"), (1.0, "positives")] {
        let own = logits.iter().zip(labels).filter(|(_, own)| **own == label).map(|(&it, _)| it);
        let bins = own.clone().map(|logit| ((logit * bins_per_logit).round() as i32, 1));
        counts.add_sparse(&format!("{split}{class}"), bins);
        let wrong = own.map(|logit| if label == 0.0 { logit } else { -logit });
        let losses = wrong.map(|it| it.max(0.0) + libm::log1p(libm::exp(-it.abs())));
        units += losses.map(|loss| (loss.min(1e3) / LOSS_UNIT).round() as u64).sum::<u64>();
    }
    counts.add(&format!("{split}loss"), &[units]);
}

fn compute(counts: &Counts) -> Metrics {
    let base_rate = f64::from_bits(counts.constants.get(BASE_RATE).copied().unwrap_or(0));
    let mut metrics = Metrics::new();
    for split in [TEST, VALIDATION] {
        let bins = ["negatives", "positives"]
            .map(|class| Vec::from_iter(counts.sparse(&format!("{split}{class}"))));
        let [negatives, positives] =
            bins.each_ref().map(|bins| bins.iter().map(|bin| bin.1).sum::<u64>());
        let rows = negatives + positives;
        let Some(&units) = counts.histogram(&format!("{split}loss")).first().filter(|_| rows > 0)
        else {
            continue;
        };
        let mut insert = |name: &str, value: Value| metrics.insert(format!("{split}{name}"), value);
        if negatives > 0 && positives > 0 {
            let pairs = u128::from(negatives) * u128::from(positives);
            insert(AUC.name, (half_pairs_in_order(&bins) as f64 / (2 * pairs) as f64).into());
            insert(&format!("{CONSTANT}{}", AUC.name), 0.5.into());
        }
        let constant =
            positives as f64 * libm::log(base_rate) + negatives as f64 * libm::log1p(-base_rate);
        insert(LOG_LOSS.name, (units as f64 * LOSS_UNIT / rows as f64).into());
        insert(&format!("{CONSTANT}{}", LOG_LOSS.name), (-constant / rows as f64).into());
        insert("rows", rows.into());
    }
    metrics
}

/// Twice the pairs in which the positive is above the negative, and once those that tie.
fn half_pairs_in_order([negatives, positives]: &[Vec<(i32, u64)>; 2]) -> u128 {
    let (mut negatives, mut below) = (negatives.iter().peekable(), 0);
    let halves = positives.iter().map(|&(bin, count)| {
        while let Some((_, lower)) = negatives.next_if(|(other, _)| *other < bin) {
            below += lower;
        }
        let tied = negatives.peek().filter(|(other, _)| *other == bin).map_or(0, |(_, tied)| *tied);
        u128::from(count) * u128::from(2 * below + tied)
    });
    halves.sum()
}

/// The test rows' log loss, if they have no AUC.
pub fn loss_of_one_class(metrics: &Metrics) -> Option<f64> {
    LOG_LOSS.value(metrics, TEST).filter(|_| AUC.value(metrics, TEST).is_none())
}

fn describe_protocol(metrics: &Metrics) -> [String; 2] {
    let split = METRICS.judged_split(metrics);
    let rows =
        HumanCount(metrics.get(&format!("{split}rows")).and_then(Value::as_u64).unwrap_or(0));
    let name = if split == TEST { "test" } else { "validation" };
    [format!("{rows} rows"), format!("{rows} {name} rows")]
}

fn quality_warning(metrics: &Metrics) -> Option<String> {
    const CLEAR_AUC: f64 = 0.52;
    let auc = AUC.value(metrics, METRICS.judged_split(metrics))?;
    (auc <= CLEAR_AUC).then(|| {
        format!("the model tells the classes apart hardly better than chance (AUC {auc:.4})")
    })
}

#[cfg(test)]
mod tests {
    use sparsemill_core::random::Stream;

    use super::*;

    #[test]
    fn auc_is_that_of_all_pairs_however_the_rows_are_divided() {
        for (rows, levels) in [(300, 7), (300, 1 << 20), (FEW_ROWS + 1, 1000)] {
            let stream = Stream::new(rows, "auc");
            let logits = Vec::from_iter(
                (0..300).map(|at| f64::from(stream.below(at, levels)) / f64::from(levels)),
            );
            let labels = Vec::from_iter(
                (0..).zip(&logits).map(|(at, &it)| f32::from(stream.fork(1).unit(at) < it)),
            );
            let class =
                |label| logits.iter().zip(&labels).filter(move |it| *it.1 == label).map(|it| *it.0);
            let pairs =
                class(1.0).flat_map(|positive| class(0.0).map(move |negative| positive - negative));
            let wins = Vec::from_iter(
                pairs.map(|lead| if lead == 0.0 { 0.5 } else { f64::from(lead > 0.0) }),
            );
            let [whole, divided] = [300, 7].map(|len| {
                let mut total = empty_counts(0.3);
                for (logits, labels) in logits.chunks(len).zip(labels.chunks(len)) {
                    let mut part = Counts::default();
                    count(&mut part, (TEST, rows), logits, labels);
                    total.absorb(&part);
                }
                compute(&total)
            });
            assert_eq!(whole, divided);
            let auc = AUC.value(&whole, TEST).unwrap();
            assert!((auc - wins.iter().sum::<f64>() / wins.len() as f64).abs() < 1e-12);
        }
    }

    #[test]
    fn billions_of_rows_do_not_overflow() {
        let mut counts = empty_counts(0.5);
        counts.add_sparse("negatives", [(0, 3 << 40), (5, 1 << 40)]);
        counts.add_sparse("positives", [(3, 1 << 42)]);
        counts.add("loss", &[1]);
        assert_eq!(AUC.value(&compute(&counts), TEST), Some(0.75));
    }
}
