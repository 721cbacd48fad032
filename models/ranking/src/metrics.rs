//! HR, NDCG, MRR, recall and coverage, from the counts of how held-out items have ranked.

use indicatif::HumanCount;
use serde_json::Value;
use sparsemill_core::metrics::{Counts, MetricSet, MetricSpec, Metrics, Shown, VALIDATION_PREFIX};
use sparsemill_core::settings::{ALL_NEGATIVES, EvalSettings};

use crate::rank_counts::{Means, Totals};

/// The prefixes of a metric's name: first that of the split, and then the baseline's, if it is that's.
pub const TEST: &str = "";
pub const VALIDATION: &str = VALIDATION_PREFIX;
pub const POPULARITY: &str = "popularity_";
/// A constant and a field, after the split's prefix: how many users a sample was taken from.
pub const SAMPLED_FROM: &str = "users_sampled_from";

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
const RECALL: MetricSpec =
    MetricSpec { name: "recall", title: "Recall@{k}", shown: Shown::InTable, gauge: None };
const COVERAGE: MetricSpec =
    MetricSpec { name: "coverage", title: "coverage@{k}", shown: Shown::NowhereElse, gauge: None };

pub static METRICS: MetricSet = MetricSet {
    specs: &[HIT_RATE, NDCG, MRR, RECALL, COVERAGE],
    objective: NDCG,
    baseline_prefix: POPULARITY,
    compute,
    describe_protocol,
    quality_warning,
};

/// The counts of no users yet, in a catalogue of `items`.
pub fn empty_counts(eval: &EvalSettings, items: u32) -> Counts {
    let mut counts = Counts::default();
    let cutoffs = eval.k.iter().enumerate().map(|(at, &k)| (format!("k{at}"), k));
    let constants = cutoffs.chain([("negatives".into(), eval.negatives), ("items".into(), items)]);
    counts.constants.extend(constants.map(|(name, value)| (name, value.into())));
    counts
}

fn compute(counts: &Counts) -> Metrics {
    let constant = |name: &str| counts.constants.get(name).copied();
    let cutoffs = Vec::from_iter((0..).map_while(|at| constant(&format!("k{at}"))));
    let negatives = constant("negatives").filter(|&count| count != u64::from(ALL_NEGATIVES));
    let mut metrics = Metrics::new();
    for split in [TEST, VALIDATION] {
        let users = Totals { counts, ranker: split }.users();
        if users == 0 {
            continue;
        }
        for ranker in [split, &format!("{split}{POPULARITY}")] {
            let totals = Totals { counts, ranker };
            for (at, &k) in cutoffs.iter().enumerate() {
                let Means { hit_rate, ndcg, mrr, recall } = totals.means(k);
                // Among sampled negatives, coverage would only measure the sampling.
                let items = constant("items").filter(|_| split == TEST && negatives.is_none());
                let coverage = items.map(|items| f64::from(totals.covered(k)) / items as f64);
                let suffix = if at == 0 { String::new() } else { format!("@{k}") };
                let figures = [hit_rate, ndcg, mrr, recall].into_iter().chain(coverage);
                for (spec, figure) in METRICS.specs.iter().zip(figures) {
                    metrics.insert(format!("{ranker}{}{suffix}", spec.name), figure.into());
                }
            }
        }
        metrics.insert("k".into(), cutoffs.first().copied().into());
        metrics.insert("eval_negatives".into(), negatives.map_or("all".into(), Value::from));
        metrics.insert(format!("{split}users"), users.into());
        let sampled_from = format!("{split}{SAMPLED_FROM}");
        metrics.extend(constant(&sampled_from).map(|all| (sampled_from, all.into())));
    }
    metrics
}

/// Whether `compute` gives this field of an epoch's line.
pub fn is_figure(field: &str) -> bool {
    let name = field.trim_start_matches(VALIDATION).trim_start_matches(POPULARITY);
    let name = name.split_once('@').map_or(name, |(name, _)| name);
    METRICS.specs.iter().any(|spec| spec.name == name)
        || ["k", "eval_negatives", "users", SAMPLED_FROM].contains(&name)
}

fn describe_protocol(metrics: &Metrics) -> [String; 2] {
    let number = |name: &str| metrics.get(name).and_then(Value::as_u64);
    let negatives = number("eval_negatives").map_or("all".into(), |count| count.to_string());
    let split = METRICS.judged_split(metrics);
    let users = HumanCount(number(&format!("{split}users")).unwrap_or(0));
    let users = match number(&format!("{split}{SAMPLED_FROM}")) {
        Some(all) => format!("a sample of {users} of {} users", HumanCount(all)),
        None => format!("{users} users"),
    };
    let items = if split == TEST { "held-out" } else { "validation" };
    [
        format!("{negatives} negatives, {users}"),
        format!("the {items} items of {users}, ranked among {negatives} negatives"),
    ]
}

fn quality_warning(metrics: &Metrics) -> Option<String> {
    /// A smaller lead than this is within the noise of most splits.
    const CLEAR_LEAD: f64 = 1.05;
    let split = METRICS.judged_split(metrics);
    let model = NDCG.value(metrics, split)?;
    let baseline = NDCG.value(metrics, &format!("{split}{POPULARITY}"))?;
    let (title, by) =
        (NDCG.title(metrics.get("k")?), if model > baseline { "hardly" } else { "no" });
    (model <= CLEAR_LEAD * baseline).then(|| {
        format!("the model ranks {by} better than popularity does ({title} {model:.4} against {baseline:.4})")
    })
}
