//! Evaluates a saved model, and never on a row that it or an earlier one was trained on.

use indicatif::HumanCount;
use serde_json::{Value, json};
use sparsemill_core::metrics::{Counts, Metrics};
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_datasets::{Dataset, NewRows};
use sparsemill_family::Host;
use sparsemill_kernels::Team;

use crate::evaluation::Evaluation;
use crate::job::warn_of_few_negatives;
use crate::metrics::{METRICS, is_figure};
use crate::model::VectorModel;
use crate::saved::{Ancestry, MAY_INCLUDE_TRAINED, SavedRecommender, USERS, data_of};

const LATER_DATA: &str = "--data scores it on rows that it has not seen";

/// For `Workload::evaluate_saved`. `score` evaluates all users of the data that its evaluation has.
pub fn evaluate_saved(
    job @ (settings, _): (&Settings, &Dataset),
    saved: &SavedRecommender,
    host: &dyn Host,
    score: impl FnOnce(&Evaluation) -> Result<Counts>,
) -> Result<Metrics> {
    let mut metrics = figures_of(job, saved, host, score)?;
    if Ancestry::of(saved.model, settings) == Ancestry::Unrecorded {
        metrics.insert("may_include_trained".into(), true.into());
        host.show(&Notice::warning(MAY_INCLUDE_TRAINED));
    }
    Ok(metrics)
}

fn figures_of(
    (settings, data): (&Settings, &Dataset),
    saved: &SavedRecommender,
    host: &dyn Host,
    score: impl FnOnce(&Evaluation) -> Result<Counts>,
) -> Result<Metrics> {
    let measure = |data: &Dataset| {
        warn_of_few_negatives(settings, data).iter().for_each(|warning| host.show(warning));
        let mut evaluation = Evaluation::of_test(settings, data);
        evaluation.knows_dislikes = saved.seen()?.knows_dislikes();
        score(&evaluation).map(|counts| (METRICS.compute)(&counts))
    };
    if saved.model.was_made_from(&data.identity()) {
        if let Some(measured) = saved.model.before_refit() {
            return before_refit(settings, measured, host);
        }
        // A warm start's split comes back when its data is joined with what the model knows.
        let is_merged = data.identity().fingerprint != data_of(saved.model).fingerprint;
        let merged =
            is_merged.then(|| saved.history()).transpose()?.map(|known| data.merged_with(&known));
        let data = merged.as_ref().unwrap_or(data);
        if data.summary().evaluated_users == 0 {
            return Err(Failure::input(format!(
                "nothing is held out from this model to evaluate on; {LATER_DATA}"
            )));
        }
        return measure(data);
    }
    let (unseen, rows) = saved.history()?.with_test_rows(data);
    let others = describe_others(&rows);
    if rows.new_rows == 0 {
        let advice = match rows.held_out_rows {
            0 => "give --data with later rows".into(),
            _ => format!(
                "`sparsemill eval {}` with no --data scores the model's own test rows",
                saved.model.folder().display()
            ),
        };
        return Err(Failure::input(format!(
            "the data has no new row of a user and an item that the model knows{others}; {advice}"
        )));
    }
    // A split that has its own negatives keeps its protocol, if its test rows are just the new ones.
    let is_tested_alike = |user| {
        let row = saved.ids[USERS].row_of(data.user_id(user)).map(|row| row as u32);
        let new = row.into_iter().flat_map(|row| unseen.test_items(row));
        new.map(|&item| unseen.item_id(item))
            .eq(data.test_items(user).iter().map(|&item| data.item_id(item)))
    };
    let keeps_split = data.given_negative_count().is_some()
        && rows.unknown_users + rows.unknown_items == 0
        && (0..data.users()).all(is_tested_alike);
    let mut metrics = measure(if keeps_split { data } else { &unseen })?;
    metrics.extend(json!(rows).as_object().cloned().unwrap_or_default());
    host.qualify(&format!(
        "This is not the model's own data, so its {} new rows are the test{others}",
        HumanCount(rows.new_rows)
    ))?;
    Ok(metrics)
}

/// The same for a model that `open` makes from the saved weights, in the order of the data given.
pub fn evaluate_saved_vectors<M: VectorModel>(
    job @ (settings, _): (&Settings, &Dataset),
    saved: &SavedRecommender,
    host: &dyn Host,
    open: impl FnOnce(&Dataset) -> Result<M>,
) -> Result<Metrics> {
    let team = &mut Team::new(settings.train.threads_among(1))?;
    evaluate_saved(job, saved, host, |evaluation| {
        let data = evaluation.data;
        Ok(evaluation.score(&open(data)?, 0..data.users(), host.level(), team))
    })
}

/// A clause on the rows that are not scored, or nothing if there are none.
fn describe_others(rows: &NewRows) -> String {
    let counted = |count: u64, noun: &str| {
        format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
    };
    let others = [
        (rows.seen_rows - rows.held_out_rows, "that the model has seen".into()),
        (rows.held_out_rows, "that its own job held out".into()),
        (
            rows.unknown_user_rows,
            format!("of {}", counted(rows.unknown_users.into(), "unknown user")),
        ),
        (
            rows.unknown_item_rows,
            format!("of {}", counted(rows.unknown_items.into(), "unknown item")),
        ),
    ];
    let others = others.iter().filter(|(count, _)| *count > 0);
    let others =
        Vec::from_iter(others.map(|(count, which)| format!("{} {which}", counted(*count, "row"))));
    if others.is_empty() { String::new() } else { format!(" (left out: {})", others.join(", ")) }
}

fn before_refit(settings: &Settings, measured: &Value, host: &dyn Host) -> Result<Metrics> {
    let now = serde_json::to_value(settings.to_mapping()).map_err(Failure::run)?;
    let (now, then) = (&now["eval"], &measured["eval"]);
    if let Some(key) = ["k", "negatives", "users"].into_iter().find(|key| now[key] != then[key]) {
        return Err(Failure::input(format!(
            "the model was refitted on the rows that had been held out, so this data cannot measure it \
             with another eval.{key} than {}; train with train.refit false, or {LATER_DATA}",
            then[key]
        )));
    }
    let mut metrics = measured["metrics"].as_object().cloned().unwrap_or_default();
    metrics.retain(|field, _| is_figure(field));
    if metrics.is_empty() {
        return Err(Failure::input(format!(
            "the model was refitted on every row, and has no figures from before that; {LATER_DATA}"
        )));
    }
    metrics.insert("before_refit".into(), true.into());
    host.qualify(&format!(
        "These figures are from before the refit: the saved model was then trained on every row, and {LATER_DATA}"
    ))?;
    Ok(metrics)
}
