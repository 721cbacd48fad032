//! `sparsemill eval`.

use sparsemill_core::metrics::Metrics;
use sparsemill_core::settings::{Holdout, RawSettings, Settings, Task, shapes_the_data};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_cuda::GpuRequest;
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Host, Workload, is_own_table};
use sparsemill_kernels::SimdLevel;
use sparsemill_worker::Engine;

use super::defaults::{for_graph, forget_other_format};
use crate::cli::EvalArgs;
use crate::commands::device;
use crate::console::LoadingView;
use crate::figures::Figures;
use crate::shutdown::Shutdown;
use crate::{console, families, memory};

const TRAINING_ONLY: [&str; 2] = ["eval.every=null", "eval.patience=null"];
/// Other data is not split, since its test is the rows that the model has not seen. But the keys of
/// `eval` apply only if something is held out, so that is undone after they have been resolved.
const LATER_ROWS: [&str; 3] = ["data.test=null", "data.holdout=last", "data.validation=none"];
const UNSPLIT: [&str; 3] = ["data.test=null", "data.holdout=none", "data.validation=none"];
const SPLIT_KEYS: [&str; 4] = ["data.test", "data.holdout", "data.validation", "data.seed"];

pub fn run(args: &EvalArgs, shutdown: &Shutdown) -> Result<()> {
    memory::end_when_exhausted(shutdown);
    let mut changes = families::blank_settings();
    args.overrides.apply(&mut changes)?;
    let applies = |key: &str| {
        shapes_the_data(key)
            || ["eval.k", "eval.negatives", "eval.users", "train.threads", "train.device"]
                .contains(&key)
    };
    changes.restrict("eval", applies)?;

    let mut model = families::open_model(&args.model)?;
    if let Some(measured) = model.before_refit().cloned() {
        model
            .description
            .extend(["data", "eval"].map(|name| (name.into(), measured[name].clone())));
    }
    let mut stored = families::settings_of(&model)?;
    model.settle_min_rating(&mut stored)?;
    let workload = match stored.task() {
        Task::Ranking => load_interactions(args, &changes, (&model, &stored))?,
        Task::Clicks => load_rows(args, &changes, (&model, &stored))?,
        Task::Nodes => load_graph(args, &changes, (&model, &stored))?,
    };
    let level = SimdLevel::from_env()?;
    let settings = workload.settings();
    describe_data(&*workload, &model).iter().for_each(console::show);
    let metrics = score(&*workload, &model, level, args.json)?;
    if args.json {
        console::json(&metrics)
    } else {
        console::result_lines(Figures::of(settings).in_full(&metrics))
    }
}

fn load_for(
    model: &SavedModel,
    settings: &mut Settings,
    is_own_data: bool,
) -> Result<Box<dyn Workload>> {
    let hint = match is_own_data {
        true => " (the model was trained on this data; --data names another place)",
        false => "",
    };
    let loaded = families::of(settings).load_for(model, settings, &LoadingView::default());
    loaded.map_err(|Failure { kind, message }| Failure { kind, message: message + hint })
}

/// For a recommender. `changes` are the flags' settings.
fn load_interactions(
    args: &EvalArgs,
    changes: &RawSettings,
    (model, stored): (&SavedModel, &RawSettings),
) -> Result<Box<dyn Workload>> {
    let split = stored.resolve()?.data;
    let is_own_data = args.data.is_none() && !changes.is_set("data.source");
    let load = |keeps_split: bool| {
        let mut raw = stored.clone();
        let other_split = LATER_ROWS.iter().filter(|_| !keeps_split);
        TRAINING_ONLY.iter().chain(other_split).try_for_each(|assignment| raw.set(assignment))?;
        if changes.is_set("data.test") {
            raw.set("data.holdout=null")?;
        }
        args.overrides.apply_with(args.data.as_deref(), &mut raw)?;
        let mut settings = raw.resolve()?;
        let is_table = is_own_table(&settings.data);
        // A model that was never evaluated has no protocol, but the first release's default was 99.
        if is_table && model.description.contains_key("train") {
            settings.adopt("eval.negatives", "all")?;
        }
        settings.eval.negatives_chosen &= is_own_data || changes.is_set("eval.negatives");
        if is_table && !keeps_split && settings.data.holdout == Holdout::Last {
            settings.data.holdout = Holdout::None;
        }
        load_for(model, &mut settings, is_own_data)
    };
    // Only under the split that the model was made with does its own data show as such.
    match (split.has_test() || split.has_validation()).then(|| load(true)) {
        Some(Ok(found)) if model.was_made_from(&found.data_identity()) => Ok(found),
        Some(Err(failure)) if is_own_data => Err(failure),
        _ => load(false),
    }
}

/// For a click model. Its held-out files are read only for its own data, which shows in the rows.
fn load_rows(
    args: &EvalArgs,
    changes: &RawSettings,
    (model, stored): (&SavedModel, &RawSettings),
) -> Result<Box<dyn Workload>> {
    let load = |source: Option<&str>, assignments: &[&str], is_own_data: bool| {
        let mut raw = stored.clone();
        source.into_iter().try_for_each(|source| forget_other_format(&mut raw, source))?;
        TRAINING_ONLY.iter().chain(assignments).try_for_each(|assignment| raw.set(assignment))?;
        args.overrides.apply_with(source, &mut raw)?;
        load_for(model, &mut raw.resolve()?, is_own_data)
    };
    refuse_split_keys(changes, "a click model; give the rows")?;
    if args.data.is_none() && !changes.is_set("data.source") {
        return load(None, &[], true);
    }
    let unsplit = load(args.data.as_deref(), &UNSPLIT, false)?;
    match model.was_made_from(&unsplit.data_identity()) {
        true => load(args.data.as_deref(), &[], false),
        false => Ok(unsplit),
    }
}

fn load_graph(
    args: &EvalArgs,
    changes: &RawSettings,
    (model, stored): (&SavedModel, &RawSettings),
) -> Result<Box<dyn Workload>> {
    refuse_split_keys(changes, "a graph model; give the graph")?;
    let raw = for_graph(stored, args.data.as_deref(), &args.overrides)?;
    let is_own_data = args.data.is_none() && !changes.is_set("data.edges");
    load_for(model, &mut raw.resolve()?, is_own_data)
}

fn refuse_split_keys(changes: &RawSettings, model_and_advice: &str) -> Result<()> {
    SPLIT_KEYS.iter().find(|key| changes.is_set(key)).map_or(Ok(()), |key| {
        Err(Failure::input(format!(
            "{key} does not apply to `eval` of {model_and_advice} to score with --data"
        )))
    })
}

/// The description ends with the split and the warnings, which are left out for a warm start's own
/// data: its figures are from another split, made after the earlier model's history was added.
fn describe_data(workload: &dyn Workload, model: &SavedModel) -> Vec<Notice> {
    let (mut notices, data) = (workload.data().describe(), workload.data_identity());
    if model.was_made_from(&data) && model.measured_split() != Some(&data.fingerprint) {
        let split = notices.iter().rposition(|notice| matches!(notice, Notice::Info(_)));
        notices.truncate(split.unwrap_or_default());
    }
    notices
}

/// Under `is_json`, remarks on the figures stay out of stdout.
pub(super) fn score(
    workload: &dyn Workload,
    model: &SavedModel,
    level: SimdLevel,
    is_json: bool,
) -> Result<Metrics> {
    workload.evaluate_saved(model, &Evaluator { settings: workload.settings(), level, is_json })
}

struct Evaluator<'a> {
    settings: &'a Settings,
    level: SimdLevel,
    is_json: bool,
}

impl Host for Evaluator<'_> {
    fn level(&self) -> SimdLevel {
        self.level
    }

    fn show(&self, notice: &Notice) {
        console::show(notice);
    }

    fn qualify(&self, remark: &str) -> Result<()> {
        if self.is_json {
            console::note(remark);
            return Ok(());
        }
        console::result(remark)
    }

    fn choose_device(&self, request: &GpuRequest, threads: usize) -> Result<Engine> {
        let choice = device::choose(self.settings, request, None, self.level, threads)?;
        choice.notes.iter().for_each(console::show);
        Ok(choice.engine)
    }
}
