//! A family's metrics, in words.

use sparsemill_core::metrics::{MetricSet, MetricSpec, Metrics, Shown, VALIDATION_PREFIX};
use sparsemill_core::settings::Settings;

use crate::families;

#[derive(Clone, Copy)]
pub struct Figures {
    pub set: &'static MetricSet,
    /// The first of `eval.k`.
    pub k: u64,
    /// What to try when the model does no better than the baseline.
    pub advice: &'static str,
}

/// One metric of the model's, beside the baseline's.
pub struct Compared {
    pub title: String,
    shown: Shown,
    pub model: f64,
    pub baseline: f64,
}

impl Figures {
    pub fn of(settings: &Settings) -> Self {
        let family = families::of(settings);
        Self { set: family.metrics(), k: settings.eval.k[0].into(), advice: family.advice() }
    }

    /// The main metrics on the test split. Each is followed by a gap.
    pub fn headline(self, metrics: &Metrics) -> String {
        self.set
            .headline()
            .filter_map(|spec| Some(self.figure(spec, metrics, "")? + "  "))
            .collect()
    }

    /// For an epoch's line, where a gap follows each part.
    pub fn of_epoch(self, metrics: &Metrics) -> String {
        let (objective, test) = (&self.set.objective, self.with_baseline(metrics));
        let validation = self.figure(objective, metrics, VALIDATION_PREFIX).map(|figure| {
            let baseline = format!("{VALIDATION_PREFIX}{}", self.set.baseline_prefix);
            let Some(value) = objective.value(metrics, &baseline).filter(|_| test.is_none()) else {
                return format!("validation {figure}");
            };
            let [protocol, _] = (self.set.describe_protocol)(metrics);
            format!("validation {figure}  ({} {value:.4}; {protocol})", self.baseline())
        });
        let parts = [test, validation];
        parts.into_iter().flatten().map(|part| part + "  ").collect()
    }

    /// Every metric beside the baseline's: two lines, and one more for each further `eval.k`.
    pub fn in_full(self, metrics: &Metrics) -> String {
        let (split, baseline) = (self.set.judged_split(metrics), self.baseline());
        let first = self.with_baseline(metrics).unwrap_or_else(|| self.of_epoch(metrics));
        let line = |(at, cutoff): (usize, Vec<Compared>)| {
            let is_new =
                |of: &Compared| at > 0 || !split.is_empty() || of.shown != Shown::Everywhere;
            let parts = cutoff
                .into_iter()
                .filter(is_new)
                .map(|of| format!("{} {:.4} ({baseline} {:.4})", of.title, of.model, of.baseline));
            format!("\n{}", Vec::from_iter(parts).join("  "))
        };
        first.trim_end().to_owned()
            + &String::from_iter(self.compare(metrics).into_iter().enumerate().map(line))
    }

    /// For each `eval.k`, the metrics of the split that the model is judged by.
    pub fn compare(self, metrics: &Metrics) -> Vec<Vec<Compared>> {
        let split = self.set.judged_split(metrics);
        let stem = format!("{split}{}@", self.set.objective.name);
        let further = metrics.keys().filter_map(|key| key.strip_prefix(&stem));
        let cutoffs = further.map(|k| (k.to_owned(), format!("@{k}")));
        let at_cutoff = |(k, suffix): (String, String)| {
            let compared = |spec: &MetricSpec| {
                let value = |ranker| {
                    metrics.get(&format!("{split}{ranker}{}{suffix}", spec.name))?.as_f64()
                };
                let (model, baseline) = (value("")?, value(self.set.baseline_prefix)?);
                Some(Compared { title: spec.title(&k), shown: spec.shown, model, baseline })
            };
            self.set.specs.iter().filter_map(compared).collect()
        };
        [(self.k.to_string(), String::new())].into_iter().chain(cutoffs).map(at_cutoff).collect()
    }

    /// Why the model of the epoch with these metrics should not be trusted, and what to try, if so.
    pub fn quality_warning(self, metrics: &Metrics) -> Option<String> {
        (self.set.quality_warning)(metrics).map(|finding| format!("{finding}; {}", self.advice))
    }

    pub fn baseline(self) -> &'static str {
        self.set.baseline_prefix.trim_end_matches('_')
    }

    fn with_baseline(self, metrics: &Metrics) -> Option<String> {
        let values = self
            .set
            .headline()
            .map(|spec| Some(format!("{:.4}", spec.value(metrics, self.set.baseline_prefix)?)));
        let (values, [protocol, _]) =
            (values.collect::<Option<Vec<_>>>()?, (self.set.describe_protocol)(metrics));
        Some(format!(
            "{}({} {}; {protocol})",
            self.headline(metrics),
            self.baseline(),
            values.join(" / ")
        ))
    }

    fn figure(self, spec: &MetricSpec, metrics: &Metrics, prefix: &str) -> Option<String> {
        Some(format!("{} {:.4}", spec.title(self.k), spec.value(metrics, prefix)?))
    }
}
