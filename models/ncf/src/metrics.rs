//! HR, NDCG, MRR and coverage, from the counts of how held-out items have ranked.

use indicatif::HumanCount;
use sparsemill_core::metrics::{Counts, MetricSet, MetricSpec, Metrics, Shown, VALIDATION_PREFIX};
use sparsemill_core::settings::{ALL_NEGATIVES, EvalSettings};

/// Who has ranked which items. Each names a histogram and a set of the counts, and is the prefix of
/// the metrics that come from them.
pub const TEST: &str = "";
pub const POPULARITY: &str = "popularity_";
pub const VALIDATION: &str = VALIDATION_PREFIX;

const HIT_RATE: MetricSpec = MetricSpec {
    name: "hr",
    title: "HR@{k}",
    shown: Shown::Everywhere,
    gauge: Some(["hit_rate", "HR@k at the last evaluation."]),
};
const NDCG: MetricSpec = MetricSpec {
    name: "ndcg",
    title: "NDCG@{k}",
    shown: Shown::Everywhere,
    gauge: Some(["ndcg", "NDCG@k at the last evaluation."]),
};
const MRR: MetricSpec =
    MetricSpec { name: "mrr", title: "MRR@{k}", shown: Shown::InTable, gauge: None };
const COVERAGE: MetricSpec =
    MetricSpec { name: "coverage", title: "coverage@{k}", shown: Shown::NowhereElse, gauge: None };

pub static METRICS: MetricSet = MetricSet {
    specs: &[HIT_RATE, NDCG, MRR, COVERAGE],
    objective: NDCG,
    baseline_prefix: POPULARITY,
    compute,
    describe_protocol,
    doubt,
};

/// The counts of no users yet, in a catalogue of `items`.
pub fn empty_counts(eval: &EvalSettings, items: u32) -> Counts {
    let mut counts = Counts::default();
    let constants = [("k", eval.k), ("negatives", eval.negatives), ("items", items)];
    counts.constants.extend(constants.map(|(name, value)| (name.into(), value.into())));
    counts
}

/// Ranks are from 0. Bin 0 has the misses, and each rank below `k` has the bin after it.
pub fn count_rank(counts: &mut Counts, ranker: &str, rank: usize, k: usize) {
    counts.count(ranker, if rank < k { rank + 1 } else { 0 });
}

fn compute(counts: &Counts) -> Metrics {
    let constant = |name| counts.constants.get(name).copied().unwrap_or(0);
    let users = |ranker| counts.histogram(ranker).iter().sum::<u64>();
    let add_means = |metrics: &mut Metrics, ranker: &'static str| {
        let discounts: [fn(f64) -> f64; 3] =
            [|_| 1.0, |rank| (rank + 2.0).log2(), |rank| rank + 1.0];
        for (spec, discount) in [HIT_RATE, NDCG, MRR].iter().zip(discounts) {
            let hits = counts.histogram(ranker).iter().skip(1).zip(0u32..);
            let gain = hits.fold(0.0, |sum, (&n, rank)| sum + n as f64 / discount(rank.into()));
            metrics.insert(format!("{ranker}{}", spec.name), (gain / users(ranker) as f64).into());
        }
    };
    let (mut metrics, ranks_all) =
        (Metrics::new(), constant("negatives") == u64::from(ALL_NEGATIVES));
    if users(TEST) > 0 {
        add_means(&mut metrics, TEST);
        metrics.insert("k".into(), constant("k").into());
        let negatives = if ranks_all { "all".into() } else { constant("negatives").into() };
        metrics.insert("eval_negatives".into(), negatives);
        metrics.insert("users".into(), users(TEST).into());
        add_means(&mut metrics, POPULARITY);
        // Among sampled negatives, coverage would only measure the sampling.
        for ranker in [TEST, POPULARITY].into_iter().filter(|_| ranks_all) {
            let share = f64::from(counts.set_len(ranker)) / constant("items") as f64;
            metrics.insert(format!("{ranker}{}", COVERAGE.name), share.into());
        }
    }
    if users(VALIDATION) > 0 {
        add_means(&mut metrics, VALIDATION);
        metrics.insert(format!("{VALIDATION}users"), users(VALIDATION).into());
    }
    metrics
}

fn describe_protocol(metrics: &Metrics) -> [String; 2] {
    let number = |name| metrics.get(name).and_then(serde_json::Value::as_u64);
    let negatives = number("eval_negatives").map_or("all".into(), |count| count.to_string());
    let users = HumanCount(number("users").unwrap_or(0));
    [
        format!("{negatives} negatives, {users} users"),
        format!("the held-out item of each of {users} users, ranked among {negatives} negatives"),
    ]
}

/// The default settings suit some hundred thousand interactions or more.
fn doubt(metrics: &Metrics, steps: u64) -> Option<String> {
    const FEW_STEPS: u64 = 2000;
    let advice = match steps < FEW_STEPS {
        true => format!(
            "it has had only {steps} steps, so try --set train.epochs=40 --set train.lr=0.005"
        ),
        false => {
            "with data.validation last, try other values of train.lr and train.embedding_l2".into()
        }
    };
    (NDCG.value(metrics, TEST)? <= 1.05 * NDCG.value(metrics, POPULARITY)?)
        .then(|| format!("the model ranks no better than popularity does; {advice}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metrics_follow_the_ranks_below_k() {
        let (mut first, mut second) = (Counts::default(), Counts::default());
        [0, 10].into_iter().for_each(|rank| count_rank(&mut first, TEST, rank, 10));
        [2, 99].into_iter().for_each(|rank| count_rank(&mut second, TEST, rank, 10));
        first.absorb(&second);
        let metrics = compute(&first);
        assert_eq!(metrics["hr"], 0.5);
        assert_eq!(metrics["ndcg"], (1.0 + 0.5) / 4.0);
        assert_eq!(metrics["mrr"], (1.0 + 1.0 / 3.0) / 4.0);
    }
}
