//! Whether a job may go on from what is in its run folder.

use std::collections::BTreeMap;
use std::path::Path;

use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{Settings, differences, shapes_the_data};
use sparsemill_core::{Failure, Result};
use sparsemill_family::folder::{self, SavedModel};
use sparsemill_store::checkpoint::Manifest;

use super::checkpoints;
use crate::families;

/// Refuses a job that is not the earlier one's. Returns a line that says so if that one is finished.
/// It changes nothing, and verifies no rows.
pub fn inspect(run: &Path, settings: &Settings, data: &DataIdentity) -> Result<Option<String>> {
    let refuse = |problem: String| {
        Failure::input(format!(
            "cannot resume {}: {problem}, or choose another --out",
            run.display()
        ))
    };
    let (checkpoints, now, epochs) =
        (checkpoints::open(run, settings)?, settings.shared(), settings.train.epochs);
    let manifest = checkpoints.newest_manifest()?;
    let earlier_url = checkpoints::stored_url(run);
    if manifest.is_none()
        && earlier_url != settings.checkpoint.url
        && !checkpoints::of(run)?.is_empty()?
    {
        let url = earlier_url.unwrap_or("null".into());
        return Err(refuse(format!(
            "its checkpoints are not at this checkpoint.url; set that back to {url}"
        )));
    }
    if let Some(Manifest { settings: then, data: saved, .. }) = &manifest {
        let is_fixed = |key: &str| key.starts_with("model.") || key == "train.optimizer";
        compare([(&now, data), (then, saved)], is_fixed).map_err(refuse)?;
    }
    if run.join(folder::FOLDER).exists() {
        let model = families::open_model(run)?;
        let then = families::settings_of(&model)?.resolve()?;
        let mut measured = families::of(&then).data_of(&model);
        if let Some(split) = model.before_refit().and_then(|it| it["split_fingerprint"].as_str()) {
            measured.fingerprint = split.into();
        }
        compare([(&now, data), (&then.shared(), &measured)], |key| key.starts_with("model."))
            .map_err(refuse)?;
        if let Some(finished) = how_finished(&model, manifest.as_ref(), settings) {
            return Ok(Some(format!("{} {finished} to go on", run.display())));
        }
        if checkpoints.is_empty()? && settings.data.follow {
            return Err(refuse(
                "it has a model, but no checkpoint to go on from; restore the checkpoints".into(),
            ));
        } else if checkpoints.is_empty()? && model.epochs() < epochs.into() {
            return Err(refuse(format!(
                "it has finished, and has no checkpoint to go on from; set train.epochs back to {}",
                model.epochs()
            )));
        }
    }
    match manifest.map(|manifest| manifest.position) {
        Some(at) if at.epochs_done + u32::from(!at.worker_stats.is_empty()) > epochs => Err(
            refuse(format!("its checkpoint is at {at}, beyond train.epochs, {epochs}; raise that")),
        ),
        _ => Ok(None),
    }
}

/// If `model` is the one that the job ends with, says why, and what would make the job go on.
pub fn how_finished(
    model: &SavedModel,
    newest: Option<&Manifest>,
    settings: &Settings,
) -> Option<String> {
    let (position, epochs) = (newest.map(|manifest| &manifest.position), settings.train.epochs);
    match position.and_then(|at| Some((at.epochs_done, at.best.as_ref()?))) {
        _ if settings.train.refit && model.before_refit().is_none() => None,
        Some((_, best)) if u64::from(best.epoch) != model.kept_epoch() => None,
        Some((done, best)) if done < epochs => (settings.eval.patience)
            .filter(|&patience| best.evaluations_since >= patience)
            .map(|_| format!("stopped early, after epoch {done}; raise eval.patience")),
        _ => (model.epochs() >= epochs.into())
            .then(|| format!("has finished its {} epochs; raise train.epochs", model.epochs())),
    }
}

/// The job's settings and data, and then the earlier ones.
fn compare(
    [now, then]: [(&BTreeMap<String, String>, &DataIdentity); 2],
    is_fixed: impl Fn(&str) -> bool,
) -> Result<(), String> {
    let changes = differences([now.0, then.0]);
    let list = |is_wanted: &dyn Fn(&str) -> bool| {
        let wanted =
            changes.iter().filter(|(key, values)| is_wanted(key) && !values.contains(&"unset"));
        Vec::from_iter(wanted.map(|(key, [now, then])| format!("{key} is {now}, but was {then}")))
    };
    let fixed = list(&is_fixed);
    if !fixed.is_empty() {
        return Err(format!("{}; set that back", fixed.join(", and ")));
    }
    now.1.difference_from(then.1).map_or(Ok(()), |difference| {
        let causes = list(&shapes_the_data).into_iter();
        let causes = String::from_iter(causes.map(|cause| format!("; {cause}")));
        Err(format!(
            "the data is not what it was trained on ({difference}{causes}); give it the same data"
        ))
    })
}
