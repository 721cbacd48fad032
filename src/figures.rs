//! A family's metrics, in words.

use sparsemill_core::metrics::{MetricSet, MetricSpec, Metrics, Shown, VALIDATION_PREFIX};
use sparsemill_core::settings::Settings;

use crate::families;

#[derive(Clone, Copy)]
pub struct Figures {
    pub set: &'static MetricSet,
    /// `eval.k`.
    pub k: u64,
}

impl Figures {
    pub fn of(settings: &Settings) -> Self {
        Self { set: families::of(settings).metrics(), k: settings.eval.k.into() }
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
        let validation = self.figure(&self.set.objective, metrics, VALIDATION_PREFIX);
        let parts =
            [self.with_baseline(metrics), validation.map(|figure| format!("validation {figure}"))];
        parts.into_iter().flatten().map(|part| part + "  ").collect()
    }

    /// Every metric beside the baseline's, on two lines.
    pub fn in_full(self, metrics: &Metrics) -> String {
        let others =
            self.set.specs.iter().filter(|spec| spec.shown != Shown::Everywhere).filter_map(
                |spec| {
                    let baseline = spec.value(metrics, self.set.baseline_prefix)?;
                    Some(format!(
                        "{} ({} {baseline:.4})",
                        self.figure(spec, metrics, "")?,
                        self.baseline()
                    ))
                },
            );
        format!(
            "{}\n{}",
            self.with_baseline(metrics).unwrap_or_default(),
            Vec::from_iter(others).join("  ")
        )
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
