//! `sparsemill predict`.

use std::fmt::Write;
use std::path::PathBuf;

use serde_json::json;
use sparsemill_core::settings::Task;
use sparsemill_core::text::{csv_cell, escape_json_controls};
use sparsemill_core::{Notice, Result};
use sparsemill_family::TakeLabels;
use sparsemill_family::folder::SavedModel;
use sparsemill_kernels::SimdLevel;

use super::output::Output;
use crate::answers::{batches, graph_settings, rows_to_score};
use crate::cli::{Format, PredictArgs};
use crate::console::LoadingView;
use crate::shutdown::Shutdown;
use crate::{console, families, memory};

pub fn run(args: &PredictArgs, shutdown: &Shutdown) -> Result<()> {
    memory::end_when_exhausted(shutdown);
    let model = families::open_model(&args.model)?;
    let notices = match families::settings_of(&model)?.task() {
        Task::Nodes => label_nodes(args, &model, shutdown)?,
        _ => score_rows(args, &model, shutdown)?,
    };
    notices.iter().for_each(console::show);
    Ok(())
}

/// In text, the header goes out with the first rows, so that input which is refused prints nothing.
fn score_rows(args: &PredictArgs, model: &SavedModel, shutdown: &Shutdown) -> Result<Vec<Notice>> {
    let data = &rows_to_score(model, args.data.as_deref(), &args.overrides)?;
    let source = PathBuf::from(args.data.clone().unwrap_or_default());
    let output = Output::new((args.format, args.out.as_deref()), Format::Csv, model, &[&source])?;
    let predictor = families::of(&families::settings_of(model)?.resolve()?).predictor(model)?;
    let level = SimdLevel::from_env()?;
    if output.format == Format::Parquet {
        return output.write_parquet(shutdown, |take| {
            take(batches::probabilities(&[])?)?;
            predictor.predict(data, level, &mut |some| {
                take(batches::probabilities(some)?).map(|()| true)
            })
        });
    }
    let is_json = output.format == Format::Json;
    let mut text = String::from(if is_json { "" } else { "probability\n" });
    output.write_text(shutdown, |write| {
        let notices = predictor.predict(data, level, &mut |probabilities| {
            for probability in probabilities {
                // Writing to a string cannot fail.
                let _ = match is_json {
                    true => writeln!(text, "{{\"probability\":{probability:?}}}"),
                    false => writeln!(text, "{probability:?}"),
                };
            }
            write(&std::mem::take(&mut text))
        })?;
        write(&text).map(|_| notices)
    })
}

fn label_nodes(args: &PredictArgs, model: &SavedModel, shutdown: &Shutdown) -> Result<Vec<Notice>> {
    let settings = &graph_settings(model, args.data.as_deref(), &args.overrides)?;
    let source = PathBuf::from(settings.data.source.to_string());
    let inputs = Vec::from_iter([&*source].into_iter().chain(settings.data.nodes.as_deref()));
    let output = Output::new((args.format, args.out.as_deref()), Format::Csv, model, &inputs)?;
    let level = SimdLevel::from_env()?;
    let predict = |take: TakeLabels| {
        families::of(settings).label_nodes(model, (settings, level, &LoadingView::default()), take)
    };
    if output.format == Format::Parquet {
        return output.write_parquet(shutdown, |take| {
            predict(&mut |rows| take(batches::labels(rows)?).map(|()| true))
        });
    }
    let is_json = output.format == Format::Json;
    let mut text = String::from(if is_json { "" } else { "node,label\n" });
    output.write_text(shutdown, |write| {
        predict(&mut |rows| {
            for [node, label] in rows {
                text += &match is_json {
                    true => {
                        escape_json_controls(&json!({ "node": node, "label": label }).to_string())
                    }
                    false => format!("{},{}", csv_cell(node), csv_cell(label)),
                };
                text.push('\n');
            }
            write(&std::mem::take(&mut text))
        })
    })
}
