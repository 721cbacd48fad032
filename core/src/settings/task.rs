//! What a family's models are for, and the keys that this leaves without a meaning.

use super::{Holdout, Mode, OGB_PRODUCTS, Resolver, Settings, Source};
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Ranking items for users, from their interactions.
    Ranking,
    /// Predicting a label of two classes, from the other columns of its row.
    Clicks,
    /// Predicting the class of a graph's nodes.
    Nodes,
}

/// The most neighbours that are sampled for one node.
pub const MAX_FANOUT: u32 = 1000;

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

const CLICK_KEYS: [&str; 6] = [
    "data.test",
    "data.keep",
    "data.drop",
    "data.features.categorical",
    "data.features.numeric",
    "data.features.multi",
];

impl Task {
    /// Whether an epoch has one order of samples, whatever the number of workers, of which each
    /// takes a range. An epoch that has begun can then be divided again.
    pub fn has_one_order(self) -> bool {
        self != Self::Ranking
    }

    /// Excludes the keys of other tasks, and refuses the values that this one cannot have.
    pub(super) fn check(self, job: &mut Resolver, settings: &Settings) -> Result<()> {
        let Settings { data, model, cluster, .. } = settings;
        let kind = format!("to model.kind {}", model.kind);
        if self != Self::Clicks {
            job.exclude_unless("data.follow", false, &format!("{kind}, only to click models"))?;
        }
        if self != Self::Nodes {
            job.exclude(&["data.edges", "data.nodes"], &format!("{kind}, only to sage"))?;
            if data.source == Source::Archive(OGB_PRODUCTS) {
                return Err(job.must_be("model.kind", format_args!("sage for {OGB_PRODUCTS}")));
            }
        }
        if self == Self::Ranking {
            let reason = format!("{kind}, as only click models such as deepfm have features");
            return job.exclude_all(|key| key.starts_with("data.features."), &reason);
        }
        let is_graph = self == Self::Nodes;
        let reason =
            format!("{kind}, which is a {} model", if is_graph { "graph" } else { "click" });
        job.exclude(&RANKING_KEYS, &reason)?;
        job.exclude_unless("train.loss", if is_graph { "softmax" } else { "bce" }, &reason)?;
        if is_graph {
            job.exclude(&CLICK_KEYS, &reason)?;
            job.exclude_unless("data.on_bad_row", "error", &reason)?;
        }
        if job.value("train.refit").is_some_and(|refit| *refit == true) {
            job.refuse("train.refit", &reason)?;
        }
        let is_path = matches!(data.source, Source::Path(_));
        let (key, expected) = match (&data.holdout, &data.validation) {
            _ if !is_path && is_graph && data.source != Source::Archive(OGB_PRODUCTS) => {
                ("data.source", "a graph, which `data synth products` can make,")
            }
            _ if !is_path && !is_graph => {
                ("data.source", "a table with a label, which `data synth criteo` can make,")
            }
            _ if data.follow && (data.has_test() || data.has_validation()) => {
                let key = if data.has_validation() {
                    "data.validation"
                } else if job.is_set("data.test") {
                    "data.test"
                } else {
                    "data.holdout"
                };
                return job.refuse(
                    key,
                    "under data.follow, which scores each row before it trains on it",
                );
            }
            (Holdout::Last | Holdout::After(_), _) => ("data.holdout", "none or a share"),
            (_, Holdout::Last | Holdout::File(_)) if is_graph => {
                ("data.validation", "none or a share")
            }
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
