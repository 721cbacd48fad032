//! Named metrics. Workers report counts, the scheduler adds them up, and the model's family turns
//! the totals into metrics.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Begins the name of a metric that was measured on the validation split.
pub const VALIDATION_PREFIX: &str = "validation_";

/// An evaluation's fields, as `metrics.jsonl` has them.
pub type Metrics = serde_json::Map<String, serde_json::Value>;

/// What an evaluation has found. Counts, unlike means, add up to the same bits however the work is
/// divided.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    histograms: BTreeMap<String, Vec<u64>>,
    /// For histograms of which most bins are empty.
    sparse: BTreeMap<String, BTreeMap<i32, u64>>,
    /// A bit for each member.
    sets: BTreeMap<String, Vec<u64>>,
    /// The same in every part, such as the size of the catalogue.
    pub constants: BTreeMap<String, u64>,
}

impl Counts {
    pub fn add(&mut self, histogram: &str, bins: &[u64]) {
        merge(&mut self.histograms, histogram, bins, |total, count| *total += count);
    }

    pub fn add_sparse(&mut self, histogram: &str, bins: impl IntoIterator<Item = (i32, u64)>) {
        let totals = self.sparse.entry(histogram.into()).or_default();
        bins.into_iter().for_each(|(bin, count)| *totals.entry(bin).or_default() += count);
    }

    /// The bins that are not empty, in ascending order.
    pub fn sparse(&self, name: &str) -> impl Iterator<Item = (i32, u64)> {
        self.sparse.get(name).into_iter().flatten().map(|(&bin, &count)| (bin, count))
    }

    /// `members` has a bit for each.
    pub fn unite(&mut self, set: &str, members: &[u64]) {
        merge(&mut self.sets, set, members, |total, bits| *total |= bits);
    }

    /// Empty bins at the end may be left out.
    pub fn histogram(&self, name: &str) -> &[u64] {
        self.histograms.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn set_len(&self, name: &str) -> u32 {
        self.sets.get(name).into_iter().flatten().map(|bits| bits.count_ones()).sum()
    }

    pub fn absorb(&mut self, other: &Self) {
        other.histograms.iter().for_each(|(name, bins)| self.add(name, bins));
        other.sparse.keys().for_each(|name| self.add_sparse(name, other.sparse(name)));
        other.sets.iter().for_each(|(name, members)| self.unite(name, members));
        self.constants.extend(other.constants.clone());
    }
}

fn merge(lists: &mut BTreeMap<String, Vec<u64>>, name: &str, words: &[u64], by: fn(&mut u64, u64)) {
    let list = lists.entry(name.into()).or_default();
    list.resize(list.len().max(words.len()), 0);
    list.iter_mut().zip(words).for_each(|(total, &word)| by(total, word));
}

/// A family's metrics, with all that is needed to choose the best epoch and to show them.
pub struct MetricSet {
    pub specs: &'static [MetricSpec],
    /// The best epoch is the one in which this is highest on validation.
    pub objective: MetricSpec,
    /// What the model is compared with. Its metrics' names have this after their split's prefix.
    pub baseline_prefix: &'static str,
    /// Gives no fields for a split that has nothing in it.
    pub compute: fn(&Counts) -> Metrics,
    /// How the metrics of the judged split were measured: in a few words, and in a sentence.
    pub describe_protocol: fn(&Metrics) -> [String; 2],
    /// Why a model that has these metrics should not be trusted, if so.
    pub quality_warning: fn(&Metrics) -> Option<String>,
}

#[derive(Clone, Copy)]
pub struct MetricSpec {
    /// Its field in `metrics.jsonl`.
    pub name: &'static str,
    /// For people. `{k}` stands for `eval.k`.
    pub title: &'static str,
    pub shown: Shown,
    /// Its name and help text for Prometheus.
    pub gauge: Option<[&'static str; 2]>,
}

/// Where a metric is shown, besides `metrics.jsonl`, `eval` and the top of the report.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shown {
    /// In each epoch's line, a chart and the report's table of epochs.
    Everywhere,
    InTable,
    NowhereElse,
}

impl MetricSpec {
    pub fn title(&self, k: impl Display) -> String {
        self.title.replace("{k}", &k.to_string())
    }

    /// Its value among `metrics`, under a prefix such as [`VALIDATION_PREFIX`], or none.
    pub fn value(&self, metrics: &Metrics, prefix: &str) -> Option<f64> {
        metrics.get(&format!("{prefix}{}", self.name))?.as_f64()
    }
}

impl MetricSet {
    /// For tests of what knows no model.
    pub const NONE: Self = Self {
        specs: &[],
        objective: MetricSpec { name: "", title: "", shown: Shown::NowhereElse, gauge: None },
        baseline_prefix: "",
        compute: |_| Metrics::new(),
        describe_protocol: |_| Default::default(),
        quality_warning: |_| None,
    };

    /// The prefix of the split that a model is judged by: the test's, if that was measured.
    pub fn judged_split(&self, metrics: &Metrics) -> &'static str {
        if metrics.contains_key(self.objective.name) { "" } else { VALIDATION_PREFIX }
    }

    pub fn headline(&self) -> impl Iterator<Item = &MetricSpec> {
        self.specs.iter().filter(|spec| spec.shown == Shown::Everywhere)
    }
}
