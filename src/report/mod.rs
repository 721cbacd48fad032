//! `report.html`: one page with no script, which loads nothing else.

mod chart;

use indicatif::{HumanBytes, HumanCount};
use serde_json::Value;
use sparsemill_core::Result;
use sparsemill_core::metrics::{MetricSpec, Metrics, Shown, VALIDATION_PREFIX};
use sparsemill_core::settings::{Settings, Source};
use sparsemill_core::text::escape_html;

use self::chart::{Series, Stroke, line_chart};
use crate::figures::{Compared, Figures};
use crate::plan::describe_mode;

/// The table of epochs shows the last of them.
const MAX_EPOCH_ROWS: usize = 100;

pub struct Report<'a> {
    pub settings: &'a Settings,
    /// The data's counts, in words.
    pub data: &'a str,
    /// Those of `metrics.jsonl`.
    pub lines: &'a [Value],
    /// The model's epoch, once the run has finished.
    pub kept_epoch: Option<u64>,
}

fn number(line: &Value, field: &str) -> f64 {
    line[field].as_f64().unwrap_or(0.0)
}

fn section(title: &str, body: &str) -> String {
    if body.is_empty() {
        String::new()
    } else {
        format!("<section><h2>{title}</h2>\n{body}</section>\n")
    }
}

/// The cells are text.
fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let row = |tag: &str, cells: &mut dyn Iterator<Item = &str>| {
        format!(
            "<tr>{}</tr>\n",
            String::from_iter(cells.map(|cell| format!("<{tag}>{}</{tag}>", escape_html(cell))))
        )
    };
    let body =
        String::from_iter(rows.map(|cells| row("td", &mut cells.iter().map(String::as_str))));
    format!(
        "<div class=\"wide\"><table>\n{}{body}</table></div>\n",
        row("th", &mut header.iter().copied())
    )
}

impl Report<'_> {
    pub fn to_html(&self) -> Result<String> {
        let settings = self.settings;
        let source = match &settings.data.source {
            Source::Demo => "demo (synthetic data)".into(),
            source => escape_html(&source.to_string()),
        };
        let state = match self.kept_epoch {
            Some(epoch) => format!(
                "Finished after {} epochs; the model is that of epoch {epoch}",
                self.lines.len()
            ),
            None if settings.data.follow => {
                format!("Following the folder: {} files when this was written", self.lines.len())
            }
            None => format!(
                "Not finished: {} of {} epochs when this was written",
                self.lines.len(),
                settings.train.epochs
            ),
        };
        let sections = [
            section("Learning", &self.charts()),
            section("Where the time went", &self.times()),
            section("Workers", &self.workers()),
            section("Epochs", &self.epochs()),
            section("Settings", &format!("<pre>{}</pre>\n", escape_html(&settings.to_yaml()?))),
        ];
        Ok(format!(
            "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>sparsemill: {source}</title>\n<style>\n{}</style></head>\n<body><main>\n\
             <h1>sparsemill: {source}</h1>\n<p>{}. {}. {state}.</p>\n{}{}</main></body></html>\n",
            include_str!("style.css"),
            escape_html(self.data),
            escape_html(&describe_mode(settings)),
            self.headline(),
            sections.concat()
        ))
    }

    fn total(&self, field: &str) -> f64 {
        self.lines.iter().map(|line| number(line, field)).sum()
    }

    /// The figures of the model's epoch, or of the latest that has them.
    fn headline(&self) -> String {
        let card = |name: &str, figure: String, remark: String| {
            format!(
                "<div class=\"card\">{name}<b>{figure}</b><small>{}</small></div>\n",
                escape_html(&remark)
            )
        };
        let (figures, mut cards, mut protocol) =
            (Figures::of(self.settings), String::new(), String::new());
        let is_shown = |line: &&Metrics| {
            figures.set.objective.value(line, figures.set.judged_split(line)).is_some()
                && self.kept_epoch.is_none_or(|epoch| line["epoch"] == epoch)
        };
        if let Some(line) = self.lines.iter().filter_map(Value::as_object).rfind(is_shown) {
            for Compared { mut title, model, baseline, .. } in
                figures.compare(line).into_iter().flatten()
            {
                title[..1].make_ascii_uppercase();
                cards += &card(
                    &title,
                    format!("{model:.4}"),
                    format!("{} {baseline:.4}", figures.baseline()),
                );
            }
            let [_, sentence] = (figures.set.describe_protocol)(line);
            let refit = match self.settings.train.refit && self.kept_epoch.is_some() {
                true => {
                    " The saved model was then refitted on every row, so these figures are from before that."
                }
                false => "",
            };
            protocol =
                format!("<p><small>Epoch {}: {sentence}.{refit}</small></p>\n", line["epoch"]);
            if let Some(warning) =
                figures.quality_warning(line).filter(|_| self.kept_epoch.is_some())
            {
                protocol += &format!("<p><b>Warning: {}.</b></p>\n", escape_html(&warning));
            }
        }
        let speed =
            self.total("samples") / self.total("train_seconds").max(f64::MIN_POSITIVE) / 1e6;
        cards += &card("Speed", format!("{speed:.2} M"), "samples a second".into());
        format!("<div class=\"cards\">\n{cards}</div>\n{protocol}")
    }

    fn charts(&self) -> String {
        let series = |name, field: &str, stroke, scale: f64| {
            let point = |line: &Value| Some((number(line, "epoch"), line[field].as_f64()? * scale));
            Series { name, stroke, points: self.lines.iter().filter_map(point).collect() }
        };
        let figures = Figures::of(self.settings);
        let has_test = self.lines.iter().any(|line| line.get(figures.set.objective.name).is_some());
        let split = if has_test { "" } else { VALIDATION_PREFIX };
        let baseline = format!("{split}{}", figures.set.baseline_prefix);
        let quality = figures.set.headline().map(|spec| {
            let all = [
                ("test", "", Stroke::Main),
                ("validation", VALIDATION_PREFIX, Stroke::Second),
                (figures.baseline(), &baseline, Stroke::Baseline),
            ];
            let all = all.map(|(name, prefix, stroke)| {
                series(name, &format!("{prefix}{}", spec.name), stroke, 1.0)
            });
            line_chart(&spec.title(figures.k), &all)
        });
        let others = [
            line_chart("Loss", &[series("training", "loss", Stroke::Main, 1.0)]),
            line_chart(
                "M samples a second",
                &[series("whole job", "samples_per_second", Stroke::Main, 1e-6)],
            ),
        ];
        format!("<div class=\"charts\">\n{}</div>\n", String::from_iter(quality.chain(others)))
    }

    fn times(&self) -> String {
        let waiting = self.total("wait_seconds") / f64::from(self.settings.workers());
        let parts = [
            ("Training", (self.total("train_seconds") - waiting).max(0.0)),
            ("Waiting within training, per worker", waiting),
            ("Evaluation", self.total("eval_seconds")),
            ("Checkpoints, but for the last", self.total("checkpoint_seconds")),
        ];
        let whole: f64 = parts.iter().map(|(_, seconds)| seconds).sum();
        let bar = |(name, seconds): (&str, f64)| {
            let percent = 100.0 * seconds / whole;
            format!(
                "<span>{name}</span><div><i style=\"width:{percent:.1}%\"></i></div><span>{seconds:.2} s ({percent:.0}%)</span>\n"
            )
        };
        let bars = parts.into_iter().filter(|&(_, seconds)| seconds > 0.0).map(bar);
        format!("<div class=\"bars\">\n{}</div>\n", String::from_iter(bars))
    }

    fn workers(&self) -> String {
        let Some(line) = self.lines.last().filter(|line| line["workers"].is_array()) else {
            return String::new();
        };
        let header = [
            "Worker",
            "Samples",
            "Network",
            "Requests",
            "Rows pulled",
            "Rows pushed",
            "Waiting",
            "Cache hits",
        ];
        let rows = line["workers"].as_array().into_iter().flatten().map(|worker| {
            let count = |field| HumanCount(number(worker, field) as u64).to_string();
            vec![
                count("rank"),
                count("samples"),
                HumanBytes(number(worker, "network_bytes") as u64).to_string(),
                count("requests"),
                count("rows_pulled"),
                count("rows_pushed"),
                format!("{:.2} s", number(worker, "wait_seconds")),
                worker["cache_hit_rate"]
                    .as_f64()
                    .map_or("no cache".into(), |rate| format!("{:.1}%", 100.0 * rate)),
            ]
        });
        format!(
            "<p><small>In epoch {}.</small></p>\n{}",
            number(line, "epoch"),
            table(&header, rows)
        )
    }

    fn epochs(&self) -> String {
        let set = Figures::of(self.settings).set;
        let metric = |spec: &MetricSpec, split: &str, prefix: &str| {
            (
                format!("{split}{}", spec.title.trim_end_matches("@{k}")),
                format!("{prefix}{}", spec.name),
                4,
            )
        };
        let plain = |title: &str, field: &str, digits| (title.to_owned(), field.to_owned(), digits);
        let mut columns = vec![plain("Epoch", "epoch", 0), plain("Loss", "loss", 4)];
        let listed = set.specs.iter().filter(|spec| spec.shown != Shown::NowhereElse);
        columns.extend(listed.map(|spec| metric(spec, "", "")));
        columns.extend([
            metric(&set.objective, "Validation ", VALIDATION_PREFIX),
            plain("Seconds", "train_seconds", 2),
        ]);
        columns.retain(|(_, field, _)| self.lines.iter().any(|line| line.get(field).is_some()));
        let rows =
            self.lines[self.lines.len().saturating_sub(MAX_EPOCH_ROWS)..].iter().map(|line| {
                let cell = |&(_, ref field, digits): &(_, String, usize)| {
                    line[field].as_f64().map(|figure| format!("{figure:.digits$}"))
                };
                columns.iter().map(cell).map(Option::unwrap_or_default).collect()
            });
        table(&Vec::from_iter(columns.iter().map(|column| &*column.0)), rows)
    }
}
