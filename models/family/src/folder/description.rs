//! The part of `model.json` that every family writes.

use serde_json::{Value, json};
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Result};

use super::{FORMAT_VERSION, SAVED_SECTIONS};

/// `own` is an object with the family's fields.
pub fn describe(settings: &Settings, kept_epoch: u32, own: Value) -> Result<Value> {
    let all = serde_json::to_value(settings.to_mapping()).map_err(Failure::run)?;
    let mut description = json!({ "format_version": FORMAT_VERSION });
    own.as_object().into_iter().flatten().for_each(|(name, it)| description[name] = it.clone());
    description["epochs"] =
        if settings.data.follow { kept_epoch } else { settings.train.epochs }.into();
    description["kept_epoch"] = kept_epoch.into();
    for section in SAVED_SECTIONS {
        description[section] = all[section].clone();
    }
    // Whatever uses the model reads its data once.
    description["data"].as_object_mut().map(|data| data.shift_remove("follow"));
    // A warm start takes these up again, but for those that belong to one machine or one night.
    let mut train = all["train"].as_object().cloned().unwrap_or_default();
    train.retain(|key, _| !["init_from", "threads", "device"].contains(&key.as_str()));
    description["train"] = train.into();
    Ok(description)
}
