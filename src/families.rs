//! The families of models. Adding one takes a folder under `models/`, and an entry in this list.

use std::path::Path;
use std::sync::LazyLock;

use sparsemill_core::Result;
use sparsemill_core::settings::{FamilySchema, RawSettings, Settings};
use sparsemill_family::Family;
use sparsemill_family::folder::SavedModel;

/// The first has a benchmark's `model.kind`. `tune` tries them from the last to the first.
pub const ALL: &[&dyn Family] = &[
    &sparsemill_ncf::Ncf,
    &sparsemill_pooled::Pooled,
    &sparsemill_sequence::Sequence,
    &sparsemill_ease::Ease,
    &sparsemill_click::Click,
    &sparsemill_sage::Sage,
];

/// The best general recommender, which `model.kind: auto` means for one's own table.
pub const GENERAL_KIND: &str = "pooled";
/// Takes its place where no user has two items to train on.
pub const KIND_WITHOUT_HISTORIES: &str = "mf";
/// What `auto` means for a graph.
pub const GRAPH_KIND: &str = "sage";

static SCHEMAS: LazyLock<Vec<FamilySchema>> =
    LazyLock::new(|| ALL.iter().map(|family| family.schema()).collect());

/// Settings that have no key set yet.
pub fn blank_settings() -> RawSettings {
    RawSettings::new(&SCHEMAS)
}

pub fn of(settings: &Settings) -> &'static dyn Family {
    let has_kind = |family: &&dyn Family| family.schema().kinds.contains(&settings.model.kind);
    // Checked settings have the kind of some family.
    ALL.iter().copied().find(has_kind).unwrap_or(ALL[0])
}

/// All that a model folder of any family may have.
pub fn model_files() -> Vec<&'static str> {
    ALL.iter().flat_map(|family| family.model_files()).copied().collect()
}

/// `path` is a model folder or a run folder.
pub fn open_model(path: &Path) -> Result<SavedModel> {
    SavedModel::open(path, &model_files())
}

pub fn settings_of(model: &SavedModel) -> Result<RawSettings> {
    model.settings(&SCHEMAS)
}
