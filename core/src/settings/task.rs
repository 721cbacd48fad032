//! What a family's models are for, and the keys that this leaves without a meaning.

use super::{Holdout, Mode, Resolver, Settings, Source};
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Ranking items for users, from their interactions.
    Ranking,
    /// Predicting a label of two classes, from the other columns of its row.
    Clicks,
}

const RANKING_KEYS: [&str; 15] = [
    "data.negatives",
    "data.min_rating",
    "data.layout",
    "data.order",
    "data.time_format",
    "data.columns.user",
    "data.columns.item",
    "data.columns.rating",
    "data.columns.time",
    "data.columns.title",
    "data.columns.weight",
    "eval.k",
    "eval.negatives",
    "eval.users",
    "cluster.user_rows",
];

impl Task {
    /// Whether an epoch has one order of samples, whatever the number of workers, of which each
    /// takes a range. An epoch that has begun can then be divided again.
    pub fn has_one_order(self) -> bool {
        self == Self::Clicks
    }

    /// Excludes the keys of other tasks, and refuses the values that this one cannot have.
    pub(super) fn check(self, job: &mut Resolver, settings: &Settings) -> Result<()> {
        let Settings { data, model, cluster, .. } = settings;
        let kind = format!("to model.kind {}", model.kind);
        if self == Self::Ranking {
            let reason = format!("{kind}, as only click models such as deepfm have features");
            return job.exclude_all(|key| key.starts_with("data.features."), &reason);
        }
        let reason = format!("{kind}, which is a click model");
        job.exclude(&RANKING_KEYS, &reason)?;
        job.exclude_unless("train.loss", "bce", &reason)?;
        if job.value("train.refit").is_some_and(|refit| *refit == true) {
            job.refuse("train.refit", &reason)?;
        }
        let (key, expected) = match (&data.holdout, &data.validation) {
            _ if !matches!(data.source, Source::Path(_)) => {
                ("data.source", "a table with a label, which `data synth criteo` can make,")
            }
            (Holdout::Last | Holdout::After(_), _) => ("data.holdout", "none or a share"),
            (_, Holdout::Last) => ("data.validation", "none, a share or a path"),
            (Holdout::Share(test), Holdout::Share(validation)) if test + validation >= 1.0 => {
                ("data.validation", "less than the share that data.holdout leaves")
            }
            _ if cluster.as_ref().is_some_and(|it| matches!(it.mode, Mode::AllReduce(_))) => {
                ("cluster.mode", "local, ps or hybrid")
            }
            _ => return Ok(()),
        };
        Err(job.must_be(key, format_args!("{expected} for model.kind {}", model.kind)))
    }
}
