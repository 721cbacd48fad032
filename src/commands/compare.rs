//! `sparsemill compare`. It only reads the run folders.

use std::path::Path;

use indexmap::IndexSet;
use serde_json::{Map, Value, json};
use sparsemill_core::Result;
use sparsemill_core::metrics::{Shown, VALIDATION_PREFIX};
use sparsemill_core::settings::{Settings, shapes_the_data};
use sparsemill_core::text::escape_controls;

use crate::cli::CompareArgs;
use crate::commands::defaults::plain;
use crate::run_folder::{self, CONFIG_FILE};
use crate::{console, families};

/// The fields of an epoch's line that say how it was measured.
const PROTOCOL_FIELDS: [&str; 3] = ["k", "eval_negatives", "users"];

struct Run {
    name: String,
    settings: Settings,
    /// By dotted key.
    values: Map<String, Value>,
    /// The line of the model's epoch, or in a run that has no model, the last that was evaluated.
    line: Value,
    has_model: bool,
    is_refitted: bool,
    fingerprint: Option<String>,
}

pub fn run(CompareArgs { runs, json }: &CompareArgs) -> Result<()> {
    let runs: Vec<Run> = runs.iter().map(|run| Run::read(run)).collect::<Result<_>>()?;
    let mut keys = IndexSet::<_>::from_iter(runs.iter().flat_map(|run| run.values.keys()));
    keys.retain(|key| runs.iter().any(|run| run.values.get(*key) != runs[0].values.get(*key)));
    let warnings = Vec::from_iter(runs.iter().enumerate().flat_map(|(place, run)| {
        let mut earlier = runs[..place].iter().filter(|_| run.is_measured());
        let unlike =
            earlier.find(|other| other.is_measured()).and_then(|first| run.difference_from(first));
        let unfinished = format!("{} has no model yet, so its latest figures are shown", run.name);
        unlike.into_iter().chain((!run.has_model).then_some(unfinished))
    }));
    if *json {
        let describe = |run: &Run| {
            let settings =
                Map::from_iter(keys.iter().map(|&key| (key.clone(), json!(run.values.get(key)))));
            json!({"run": run.name, "settings": settings, "metrics": run.line, "refitted": run.is_refitted})
        };
        console::json(
            &json!({"runs": Vec::from_iter(runs.iter().map(describe)), "warnings": warnings}),
        )?;
    } else {
        let row = |title: &str, cell: &dyn Fn(&Run) -> Option<String>| {
            let cells = runs.iter().map(|run| cell(run).unwrap_or("-".into()));
            Vec::from_iter(
                [title.to_owned()].into_iter().chain(cells).map(|cell| escape_controls(&cell)),
            )
        };
        let mut rows = vec![row("run", &|run| Some(run.name.clone()))];
        rows.extend(keys.iter().map(|&key| row(key, &|run| run.values.get(key).map(plain))));
        rows.push(row("kept epoch", &|run| run.line.get("epoch").map(plain)));
        let titles =
            IndexSet::<_>::from_iter(runs.iter().flat_map(Run::figures).map(|(title, _)| title));
        rows.extend(titles.iter().map(|title| {
            row(title, &|run| {
                run.figures().into_iter().find(|it| it.0 == *title).map(|it| format!("{:.4}", it.1))
            })
        }));
        print_table(&rows)?;
    }
    warnings.iter().for_each(console::warn);
    Ok(())
}

fn print_table(rows: &[Vec<String>]) -> Result<()> {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    rows.iter().try_for_each(|row| {
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}  ", width(column)));
        console::result(String::from_iter(cells).trim_end())
    })
}

impl Run {
    fn read(run: &Path) -> Result<Self> {
        let settings = run_folder::read_settings(run, &run.join(CONFIG_FILE))?;
        let model = families::open_model(run).ok().map(|model| json!(model.description));
        let refit = model.as_ref().and_then(|model| model.get("refit"));
        let fingerprint = match refit.or(model.as_ref()) {
            Some(measured) => measured["split_fingerprint"].as_str().map(String::from),
            None => run_folder::checkpoints::of(run)?
                .newest_manifest()?
                .map(|manifest| manifest.data.fingerprint),
        };
        let line = match run_folder::line_of_model(run)? {
            None => run_folder::read_metrics(run)?
                .into_iter()
                .rfind(|line| line.get("eval_seconds").is_some()),
            line => line,
        };
        Ok(Self {
            name: run.display().to_string(),
            values: settings.values().map(|(key, value)| (key.into(), json!(value))).collect(),
            settings,
            line: line.unwrap_or(json!({})),
            has_model: model.is_some(),
            is_refitted: refit.is_some(),
            fingerprint,
        })
    }

    fn is_measured(&self) -> bool {
        self.line.get("eval_seconds").is_some()
    }

    /// Each title with its value: the test's figures, the baseline's, and the objective on validation.
    fn figures(&self) -> Vec<(String, f64)> {
        let set = families::of(&self.settings).metrics();
        let k = self.line["k"].as_u64().unwrap_or(self.settings.eval.k[0].into());
        let tested =
            set.specs.iter().filter(|spec| spec.shown != Shown::NowhereElse).map(|spec| ("", spec));
        let others =
            [set.baseline_prefix, VALIDATION_PREFIX].map(|prefix| (prefix, &set.objective));
        let figure = |(prefix, spec): (&str, &sparsemill_core::metrics::MetricSpec)| {
            let title = format!("{}{}", prefix.replace('_', " "), spec.title(k));
            Some((title, spec.value(self.line.as_object()?, prefix)?))
        };
        tested.chain(others).filter_map(figure).collect()
    }

    /// Why its figures cannot be set against those of `other`, if so.
    fn difference_from(&self, other: &Self) -> Option<String> {
        let differs = |key: &str| self.values.get(key) != other.values.get(key);
        let shapes_the_test = |key: &&String| shapes_the_data(key) && *key != "data.validation";
        // Validation rows change the fingerprint, but not the test rows.
        let has_other_split = match differs("data.validation") {
            true => self
                .values
                .keys()
                .chain(other.values.keys())
                .filter(shapes_the_test)
                .any(|key| differs(key)),
            false => self
                .fingerprint
                .as_ref()
                .zip(other.fingerprint.as_ref())
                .is_some_and(|(a, b)| a != b),
        };
        let field = PROTOCOL_FIELDS.into_iter().find(|field| self.line[field] != other.line[field]);
        let cause = match field {
            _ if has_other_split => "they were measured on different data or splits".into(),
            Some(field) => format!(
                "{field} is {} against {}",
                plain(&other.line[field]),
                plain(&self.line[field])
            ),
            None => return None,
        };
        Some(format!("the figures of {} and {} are not comparable: {cause}", other.name, self.name))
    }
}
