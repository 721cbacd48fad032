//! The folder in which a measured job is trained again on every row, and how its model becomes the
//! run's. The measured job writes no model, so the run never has any but a refitted one.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sparsemill_core::settings::Holdout;
use sparsemill_core::{Failure, Result};
use sparsemill_family::Workload;
use sparsemill_family::folder::{self, DESCRIPTION_FILE};
use sparsemill_store::checkpoint::{CheckpointDir, OwnFiles};

use super::{CONFIG_FILE, REPORT_FILE, checkpoints, metrics, replace, tensorboard};
use crate::{families, logging, token};

pub(super) const FOLDER: &str = "refit.partial";
/// The first file that is written in the folder, and the last that is removed.
const MEASURED_FILE: &str = "measured.json";

/// What a refitted model's `model.json` says of the job that was measured.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub epochs: u32,
    pub kept_epoch: u32,
    pub refit: Value,
}

impl Measured {
    /// `line` is the kept epoch's, as `metrics.jsonl` has it.
    pub fn new(workload: &dyn Workload, line: &Value) -> Self {
        let settings = workload.settings();
        let sections = json!(settings.to_mapping());
        Self {
            epochs: settings.train.epochs,
            kept_epoch: line["epoch"].as_u64().unwrap_or(1) as u32,
            refit: json!({
                "metrics": line,
                "split_fingerprint": workload.data_identity().fingerprint,
                "data": sections["data"],
                "eval": sections["eval"],
            }),
        }
    }

    /// Of the job that has just ended in `run`.
    pub fn read(run: &Path, workload: &dyn Workload) -> Result<Self> {
        let manifest = checkpoints::open(run, workload.settings())?.newest_manifest()?;
        let best = manifest.and_then(|manifest| manifest.position.best);
        let epoch = best.map_or(workload.settings().train.epochs, |best| best.epoch);
        let line = metrics::read_metrics(run)?.into_iter().find(|line| line["epoch"] == epoch);
        Ok(Self::new(workload, &line.unwrap_or_else(|| json!({ "epoch": epoch }))))
    }

    /// The refit of the job that was measured. The source is not read again, as it may have changed.
    pub fn refit_of(&self, measured: &dyn Workload) -> Result<Box<dyn Workload>> {
        // A refit that followed another measurement may have left its checkpoints in the bucket.
        let own_url = |url: &String| {
            format!(
                "{}/refit-{:08x}",
                url.trim_end_matches('/'),
                crc32c::crc32c(json!(self).to_string().as_bytes())
            )
        };
        let settings = measured.settings().with([
            &format!(
                "checkpoint.url={}",
                json!(measured.settings().checkpoint.url.as_ref().map(own_url))
            ),
            "data={holdout: none, validation: none, test: null}",
            &format!("train={{epochs: {}, refit: false}}", self.kept_epoch),
            "eval=null",
            "debug=null",
        ])?;
        let has_test_file = matches!(measured.settings().data.holdout, Holdout::File(_));
        let data = measured.data().interactions().ok_or(Failure::run("only recommenders refit"))?;
        measured.with_data(&settings, data.with_every_row(!has_test_file))
    }

    /// Returns the refit's folder. What an earlier start has left there stays only if it followed
    /// the same measurement.
    pub fn prepare_folder(&self, run: &Path) -> Result<PathBuf> {
        let (nested, text) = (folder_of(run), format!("{}\n", json!(self)));
        if !fs::read_to_string(nested.join(MEASURED_FILE)).is_ok_and(|found| found == text) {
            remove(run);
            fs::create_dir_all(&nested).map_err(|cause| Failure::writing(&nested, cause))?;
            replace(&nested.join(MEASURED_FILE), &text)?;
        }
        Ok(nested)
    }

    /// Makes the refit's model that of `run`.
    pub fn publish(&self, run: &Path) -> Result<()> {
        publish(&folder_of(run), run, &json!(self))
    }
}

pub fn folder_of(run: &Path) -> PathBuf {
    run.join(FOLDER)
}

pub fn has_begun(run: &Path) -> bool {
    folder_of(run).join(MEASURED_FILE).is_file()
}

/// Gives `run` the model of the folder `from`, whole or not at all, with `fields` added to its
/// description. `from` keeps its model, in case this process is killed.
pub fn publish(from: &Path, run: &Path, fields: &Value) -> Result<()> {
    let mut model = families::open_model(from)?;
    model.description.extend(fields.as_object().cloned().unwrap_or_default());
    folder::write_whole(run, &families::model_files(), |partial| {
        for source in model.files.paths().iter().filter(|path| !path.ends_with(DESCRIPTION_FILE)) {
            let target = partial.join(source.file_name().unwrap_or_default());
            let copy =
                |_| fs::copy(source, &target).and_then(|_| fs::File::open(&target)?.sync_all());
            fs::hard_link(source, &target)
                .or_else(copy)
                .map_err(|cause| Failure::writing(&target, cause))?;
        }
        replace(&partial.join(DESCRIPTION_FILE), &format!("{:#}\n", json!(model.description)))
    })
}

/// Removes the model of the folder `from`, and that folder if nothing else is in it.
pub fn remove_model(from: &Path) {
    let names = families::model_files();
    folder::discard_partial(from, &names);
    OwnFiles(|name: &str| names.contains(&name)).remove_from(&from.join(folder::FOLDER));
    let _ = fs::remove_dir(from);
}

/// Removes what a refit has written in its folder.
pub fn remove(run: &Path) {
    let nested = folder_of(run);
    if !has_begun(run) {
        // A kill may have left it empty.
        return drop(fs::remove_dir(nested));
    }
    super::remove_transient_files(&nested);
    checkpoints::of(&nested).iter().for_each(CheckpointDir::remove_all);
    remove_model(&nested);
    let is_log = |name: &str| name.ends_with(".log") || logging::is_name_of_member(name);
    OwnFiles(is_log).remove_from(&nested.join(logging::FOLDER));
    OwnFiles(|name: &str| name.ends_with(tensorboard::ENDING))
        .remove_from(&nested.join(tensorboard::FOLDER));
    let (config, snapshot) =
        (nested.join(CONFIG_FILE), super::snapshot_of(&nested.join(CONFIG_FILE)));
    let others =
        [REPORT_FILE, token::FILE, metrics::FILE, MEASURED_FILE].map(|name| nested.join(name));
    [config, snapshot].iter().chain(&others).for_each(|file| _ = fs::remove_file(file));
    let _ = fs::remove_dir(nested);
}
