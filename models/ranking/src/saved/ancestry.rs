//! What is known of the models that a saved one started from. Version 0.1.0 did not record what
//! those were trained on, so its warm starts may have held out such pairs.

use std::fs;

use sparsemill_core::settings::Settings;
use sparsemill_datasets::Dataset;
use sparsemill_family::folder::{CONFIG_FILE, FOLDER, SavedModel};

/// In `model.json`, marks a warm start of version 0.1.0 that a later version has resumed.
pub(super) const UNRECORDED_FIELD: &str = "unrecorded_warm_start";

pub const MAY_INCLUDE_TRAINED: &str = "these figures may include items that an earlier model was \
    trained on, and be too high: they go back to a warm start of version 0.1.0, which kept no \
    record of those";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ancestry {
    /// The model marks each pair that it or an earlier one was trained on.
    Recorded,
    /// It is of version 0.1.0, and started from fresh weights.
    Fresh,
    /// It is a warm start of version 0.1.0.
    Unrecorded,
    /// It is of version 0.1.0, and is no longer beside its run's settings.
    Unknown,
}

impl Ancestry {
    /// `settings` are any job's, and serve to read those of the model's run.
    pub fn of(model: &SavedModel, settings: &Settings) -> Self {
        if model.description.contains_key(UNRECORDED_FIELD) {
            return Self::Unrecorded;
        } else if model.description.contains_key("train") {
            return Self::Recorded;
        }
        let is_fresh = || {
            let folder = fs::canonicalize(model.folder()).ok().filter(|it| it.ends_with(FOLDER))?;
            let config = Some(folder.with_file_name(CONFIG_FILE)).filter(|it| it.is_file())?;
            let mut raw = settings.blank();
            raw.read_file(&config).ok()?;
            // A run spells the key out, so a file without it is someone's job file.
            Some(raw.value("train.init_from")?.as_sequence().is_some_and(Vec::is_empty))
        };
        is_fresh().map_or(Self::Unknown, |fresh| if fresh { Self::Fresh } else { Self::Unrecorded })
    }
}

/// Whether a job goes on with a warm start of version 0.1.0. Any other joins its data with what the
/// earlier models know.
pub fn is_unrecorded(settings: &Settings, data: &Dataset) -> bool {
    !settings.train.init_from.is_empty() && !data.summary().merged
}
