//! What a click model or a graph model is to predict for, from the saved settings and the caller's.

use sparsemill_core::settings::{DataSettings, Settings};
use sparsemill_core::{Failure, Result};
use sparsemill_family::folder::SavedModel;

use crate::cli::Overrides;
use crate::commands::defaults::{FORMAT_KEYS, for_graph, forget_other_format};
use crate::families;

const GRAPH_KEYS: [&str; 5] =
    ["data.edges", "data.nodes", "data.columns.label", "data.features.ignore", "train.threads"];

pub fn rows_to_score(
    model: &SavedModel,
    source: Option<&str>,
    overrides: &Overrides,
) -> Result<DataSettings> {
    restrict(overrides, |key| FORMAT_KEYS.contains(&key))?;
    let source = source.ok_or_else(|| Failure::input("give the rows to score with --data"))?;
    let mut raw = families::settings_of(model)?;
    forget_other_format(&mut raw, source)?;
    overrides.apply_with(Some(source), &mut raw)?;
    raw.data()
}

/// With no `source` and no overrides, the graph is the model's own.
pub fn graph_settings(
    model: &SavedModel,
    source: Option<&str>,
    overrides: &Overrides,
) -> Result<Settings> {
    restrict(overrides, |key| FORMAT_KEYS.contains(&key) || GRAPH_KEYS.contains(&key))?;
    for_graph(&families::settings_of(model)?, source, overrides)?.resolve()
}

fn restrict(overrides: &Overrides, applies: fn(&str) -> bool) -> Result<()> {
    let mut changes = families::blank_settings();
    overrides.apply(&mut changes)?;
    changes.restrict("predict", applies)
}
