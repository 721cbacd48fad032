//! The defaults that depend on whose data a job has, and on the model that it starts from. They go
//! under the user's keys before those are resolved. The plain defaults are a benchmark's.

use std::path::PathBuf;

use serde_json::{Value, json};
use sparsemill_core::settings::{
    ClusterSettings, DataSettings, RawSettings, Settings, Source, shapes_the_data,
};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_datasets::{Dataset, is_given_split};
use sparsemill_family::Workload;
use sparsemill_family::folder::{DESCRIPTION_FILE, SavedModel};

use super::load_for_run;
use crate::families::{self, GENERAL_KIND, KIND_WITHOUT_HISTORIES};

const MAX_EPOCHS: u32 = 100;
const PATIENCE: u32 = 3;
/// Those that the printed line lists.
const SHOWN_KEYS: [&str; 6] = [
    "model.kind",
    "data.min_rating",
    "eval.negatives",
    "data.validation",
    "train.epochs",
    "train.refit",
];
/// These belong to one run, so a warm start does not take them from the saved model.
const KEYS_OF_ONE_RUN: [&str; 9] = [
    "data.source",
    "data.holdout",
    "data.validation",
    "data.test",
    "train.epochs",
    "train.refit",
    "train.init_from",
    "eval.every",
    "eval.patience",
];
/// These describe one format of file.
const FORMAT_KEYS: [&str; 7] = [
    "data.separator",
    "data.header",
    "data.encoding",
    "data.layout",
    "data.time_format",
    "data.quoting",
    "data.sheet",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Train,
    /// A job whose processes are started by hand or by a launcher. Nothing is there to start a
    /// refit, and the scheduler never sees the data.
    TrainApart,
    /// The first trial of a search, which always has validation.
    Tune,
}

/// A job's settings, with the defaults that suit it.
pub struct Job {
    pub settings: Settings,
    /// What the user and a resumed run have set.
    pub given: RawSettings,
    /// The folder of the run that it goes on with, if any.
    pub resumed: Option<PathBuf>,
    purpose: Purpose,
}

impl Job {
    pub fn resolve(given: RawSettings, purpose: Purpose) -> Result<Self> {
        let settings = with_defaults(&given, purpose, true)?.resolve()?;
        let is_apart = settings.cluster.as_ref().is_some_and(ClusterSettings::is_partly_launched);
        if is_apart && purpose == Purpose::Train {
            return Self::resolve(given, Purpose::TrainApart);
        }
        if purpose == Purpose::TrainApart && settings.train.refit {
            return Err(Failure::input(
                "train.refit is true, but processes that are started by hand or by a launcher cannot \
                 refit; set it to false, and afterwards run the job again with data.holdout none, \
                 data.validation none and train.epochs set to the epoch that was kept",
            ));
        }
        Ok(Self { settings, given, resumed: None, purpose })
    }

    /// Reads the data, and drops the defaults that it has too few rows for.
    pub fn load(&mut self) -> Result<Box<dyn Workload>> {
        let mut workload = load_for_run(&mut self.settings, self.resumed.as_deref())?;
        let is_unfit = |data: &Dataset| data.summary().validated_users == 0 || lacks_pairs(data);
        if self.purpose != Purpose::Train || !is_unfit(workload.data()) {
            return Ok(workload);
        }
        let mut raw = with_defaults(&self.given, self.purpose, false)?;
        if workload.data().summary().evaluated_users == 0 {
            raw.set_default("train.refit", false)?;
        }
        let (plainer, now) = (raw.resolve()?, &self.settings);
        if (&plainer.data, plainer.train.refit) != (&now.data, now.train.refit) {
            self.settings = plainer;
            workload = load_for_run(&mut self.settings, self.resumed.as_deref())?;
        }
        if self.settings.model.kind == GENERAL_KIND && lacks_pairs(workload.data()) {
            raw.set_default("model.kind", KIND_WITHOUT_HISTORIES)?;
            // A job with keys of the general kind keeps it, and is refused with the reason.
            if let Ok(settings) = raw.resolve() {
                self.settings = settings;
                workload = load_for_run(&mut self.settings, self.resumed.as_deref())?;
            }
        }
        Ok(workload)
    }

    /// The line that says which defaults apply.
    pub fn describe(&self) -> Notice {
        let Self { settings, given, purpose, .. } = self;
        let whose = match (is_own_table(&settings.data), settings.train.init_from.is_empty()) {
            _ if given.is_settled => "those that the run was started with",
            (true, true) => "for your own table",
            (true, false) => "for your own table, and from the saved model",
            (false, true) => "for a benchmark",
            (false, false) => "for a benchmark, and from the saved model",
        };
        let shown = SHOWN_KEYS.into_iter().filter(|key| given.is_default(key) && !given.is_settled);
        let shown = shown.filter_map(|key| settings.values().find(|(known, _)| *known == key));
        let list =
            Vec::from_iter(shown.map(|(key, value)| format!("{key} {}", plain(&json!(value)))));
        let list = if list.is_empty() { String::new() } else { format!(" ({})", list.join(", ")) };
        let would_refit = *purpose == Purpose::TrainApart
            && with_defaults(given, Purpose::Train, true)
                .and_then(|raw| raw.resolve())
                .is_ok_and(|alone| alone.train.refit);
        let limit = match would_refit {
            true => {
                "; processes that are started apart cannot refit, so the measured model is saved"
            }
            false => "",
        };
        Notice::Info(format!("Defaults: {whose}{list}{limit}"))
    }
}

/// A value as it is written after `--set`, but without quotes.
pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// Whether no user has two items to train on, which the general kind learns from.
fn lacks_pairs(data: &Dataset) -> bool {
    (0..data.users()).all(|user| data.history_of(user).len() < 2)
}

fn is_own_table(data: &DataSettings) -> bool {
    matches!(&data.source, Source::Path(path) if !is_given_split(path))
}

fn with_defaults(given: &RawSettings, purpose: Purpose, can_validate: bool) -> Result<RawSettings> {
    let (mut raw, data) = (given.clone(), given.data()?);
    // A stored run spells out its values, and what it lacks had the plain default.
    let is_own = !given.is_settled && is_own_table(&data);
    if !given.is_settled {
        follow_saved_models(&mut raw, &data, purpose)?;
    }
    raw.set_default("data.min_rating", if is_own { "auto" } else { "none" })?;
    let has = |key: &str, text: &str| given.value(key).is_some_and(|value| value == text);
    if is_own {
        let needs_tower = raw.is_set("model.layers") || has("cluster.mode", "pipeline");
        raw.set_default("model.kind", if needs_tower { "neumf" } else { GENERAL_KIND })?;
        raw.set_default("eval.negatives", "all")?;
        raw.set_default("data.columns.label", "auto")?;
    }
    let wants_every_row = has("data.holdout", "none");
    let stops_on_validation = match purpose {
        Purpose::Tune => true,
        // With no refit to follow, the validation rows would never be trained on.
        _ if wants_every_row && purpose == Purpose::TrainApart => false,
        _ if wants_every_row && given.value("train.refit").is_some_and(|it| *it == false) => false,
        _ => is_own && can_validate && given.is_default("model.kind"),
    };
    if purpose == Purpose::Tune {
        raw.set_default("data.validation", "last")?;
    }
    if stops_on_validation
        && raw.is_default("train.epochs")
        && !has("data.validation", "none")
        && given.value("eval.every").is_none_or(|every| *every != 0)
    {
        raw.set_default("data.validation", "last")?;
        raw.set_default("train.epochs", MAX_EPOCHS)?;
        raw.set_default("eval.patience", PATIENCE)?;
    }
    if purpose == Purpose::TrainApart {
        raw.is_settled = true;
        if !given.is_users("train.refit") {
            raw.set("train.refit=false")?;
        }
    } else if !given.is_settled {
        let asks_for_test = given.is_set("data.holdout") || given.is_set("data.test");
        raw.set_default("train.refit", wants_every_row || (is_own && !asks_for_test))?;
    }
    Ok(raw)
}

/// Under `train.init_from`, makes the saved models' settings the defaults.
fn follow_saved_models(raw: &mut RawSettings, data: &DataSettings, purpose: Purpose) -> Result<()> {
    // A model that cannot be read is refused where its weights are needed.
    let open = |path: &PathBuf| saved_settings(&families::open_model(path).ok()?).ok();
    let saved = Vec::from_iter(raw.init_from()?.iter().filter_map(open));
    let [saved] = &saved[..] else {
        // A gmf and an mlp make up a neumf.
        for part in &saved {
            raw.fall_back_on(part, |key| {
                ["model.factors", "model.layers", "model.bias"].contains(&key)
            });
        }
        return Ok(());
    };
    let agrees = |raw: &RawSettings, key| raw.is_default(key) || raw.value(key) == saved.value(key);
    let has_same_model = agrees(raw, "model.kind");
    let trains_alike = has_same_model && agrees(raw, "train.loss");
    let theirs = saved.resolve()?;
    if has_same_model && is_own_table(data) && purpose != Purpose::Tune {
        let mut warm = families::blank_settings();
        for (key, value) in families::of(&theirs).warm_start_defaults() {
            warm.set(&format!("{key}={value}"))?;
        }
        raw.fall_back_on(&warm, |_| true);
    }
    let (reads_alike, has_same_format) = match (&data.source, &theirs.data.source) {
        (Source::Path(ours), Source::Path(theirs)) => {
            (true, ours.extension() == theirs.extension())
        }
        (ours, theirs) => (ours == theirs, ours == theirs),
    };
    raw.fall_back_on(saved, |key| match key {
        _ if KEYS_OF_ONE_RUN.contains(&key) => false,
        _ if FORMAT_KEYS.contains(&key) => has_same_format,
        _ if shapes_the_data(key) || key.starts_with("eval.") => reads_alike,
        _ if key.starts_with("model.") => has_same_model,
        _ => trains_alike,
    });
    Ok(())
}

fn saved_settings(model: &SavedModel) -> Result<RawSettings> {
    let all = json!(model.description);
    // A refit holds nothing out, and so has no `eval` section.
    let measured = model.before_refit().unwrap_or(&all);
    let sections = json!({
        "model": all["model"], "data": measured["data"], "train": all["train"], "eval": measured["eval"],
    });
    let mut raw = families::blank_settings();
    raw.read_saved(&sections, &model.files.path(DESCRIPTION_FILE))?;
    if !raw.is_set("data.min_rating") {
        // The first release wrote `null` where every row was a positive.
        raw.set("data.min_rating=none")?;
    }
    raw.resolve().map(|_| raw)
}
