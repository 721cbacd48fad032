//! Accuracy, from counts that add up exactly however the nodes are divided.

use indicatif::HumanCount;
use serde_json::Value;
use sparsemill_core::metrics::{Counts, MetricSet, MetricSpec, Metrics, Shown, VALIDATION_PREFIX};

/// The prefixes of the splits' metrics.
pub const TEST: &str = "";
pub const VALIDATION: &str = VALIDATION_PREFIX;
/// The baseline gives every node the class that most training nodes have.
const MAJORITY: &str = "majority_";
/// Whether neighbours were sampled, as a constant and as a field.
const SAMPLED: &str = "sampled_neighbours";

const ACCURACY: MetricSpec = MetricSpec {
    name: "accuracy",
    title: "accuracy",
    shown: Shown::Everywhere,
    gauge: Some([
        "accuracy",
        "The share of nodes that got their own class at the last evaluation.",
    ]),
};

pub static METRICS: MetricSet = MetricSet {
    specs: &[ACCURACY],
    objective: ACCURACY,
    baseline_prefix: MAJORITY,
    compute,
    describe_protocol,
    quality_warning,
};

/// The counts of no nodes yet.
pub fn empty_counts(is_sampled: bool) -> Counts {
    let mut counts = Counts::default();
    counts.constants.insert(SAMPLED.into(), is_sampled.into());
    counts
}

/// Counts some nodes of a split, each as its class and the one predicted.
pub fn count(
    counts: &mut Counts,
    split: &str,
    majority: u32,
    nodes: impl Iterator<Item = [u32; 2]>,
) {
    let totals = nodes.fold([0; 3], |[all, right, usual], [class, predicted]| {
        [all + 1, right + u64::from(class == predicted), usual + u64::from(class == majority)]
    });
    counts.add(&format!("{split}nodes"), &totals);
}

fn compute(counts: &Counts) -> Metrics {
    let mut metrics = Metrics::new();
    for split in [TEST, VALIDATION] {
        let &[all @ (1..), right, usual] = counts.histogram(&format!("{split}nodes")) else {
            continue;
        };
        let share = |count: u64| Value::from(count as f64 / all as f64);
        metrics.insert(format!("{split}{}", ACCURACY.name), share(right));
        metrics.insert(format!("{split}{MAJORITY}{}", ACCURACY.name), share(usual));
        metrics.insert(format!("{split}nodes"), all.into());
    }
    if !metrics.is_empty() {
        metrics.insert(SAMPLED.into(), (counts.constants.get(SAMPLED) == Some(&1)).into());
    }
    metrics
}

fn describe_protocol(metrics: &Metrics) -> [String; 2] {
    let split = METRICS.judged_split(metrics);
    let nodes =
        HumanCount(metrics.get(&format!("{split}nodes")).and_then(Value::as_u64).unwrap_or(0));
    let name = if split == TEST { "test" } else { "validation" };
    let how = if metrics.get(SAMPLED).is_some_and(|it| it == true) { "sampled" } else { "whole" };
    [format!("{nodes} nodes"), format!("{nodes} {name} nodes, over {how} neighbourhoods")]
}

fn quality_warning(metrics: &Metrics) -> Option<String> {
    let split = METRICS.judged_split(metrics);
    let own = ACCURACY.value(metrics, split)?;
    let usual = ACCURACY.value(metrics, &format!("{split}{MAJORITY}"))?;
    (own <= usual).then(|| {
        format!("the model is no better than giving every node the most common class (accuracy {own:.4} against {usual:.4})")
    })
}
