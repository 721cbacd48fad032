//! `sparsemill predict` for a graph model: a label for every node.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::json;
use sparsemill_core::settings::RawSettings;
use sparsemill_core::text::{csv_cell, escape_json_controls};
use sparsemill_core::{Failure, Result};
use sparsemill_family::TakeLabels;
use sparsemill_family::folder::SavedModel;
use sparsemill_kernels::SimdLevel;

use crate::cli::{Format, PredictArgs};
use crate::commands::defaults::{FORMAT_KEYS, for_graph};
use crate::commands::output::Output;
use crate::console::{self, LoadingView};
use crate::families;
use crate::shutdown::Shutdown;

const GRAPH_KEYS: [&str; 5] =
    ["data.edges", "data.nodes", "data.columns.label", "data.features.ignore", "train.threads"];
/// A row group is written once it has this many rows.
const GROUP_ROWS: usize = 1 << 18;

/// `changes` are the flags' settings.
pub fn run(
    args: &PredictArgs,
    changes: &RawSettings,
    (model, stored): (&SavedModel, &RawSettings),
    shutdown: &Shutdown,
) -> Result<()> {
    changes.restrict("predict", |key| FORMAT_KEYS.contains(&key) || GRAPH_KEYS.contains(&key))?;
    let settings = &for_graph(stored, args.data.as_deref(), &args.overrides)?.resolve()?;
    let source = PathBuf::from(settings.data.source.to_string());
    let inputs = Vec::from_iter([&*source].into_iter().chain(settings.data.nodes.as_deref()));
    let output = Output::new((args.format, args.out.as_deref()), Format::Csv, model, &inputs)?;
    let level = SimdLevel::from_env()?;
    let predict = |take: TakeLabels| {
        let notices = families::of(settings).label_nodes(
            model,
            (settings, level, &LoadingView::default()),
            take,
        );
        notices.map(|notices| notices.iter().for_each(console::show))
    };
    if output.format == Format::Parquet {
        return output.write_file(shutdown, |file, path| write_parquet(file, path, predict));
    }
    let is_json = output.format == Format::Json;
    // The header goes out with the first rows, so that a graph which is refused prints nothing.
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

fn write_parquet(
    file: &mut File,
    path: &Path,
    predict: impl Fn(TakeLabels) -> Result<()>,
) -> Result<()> {
    let failure = |cause| Failure::writing(path, cause);
    let schema = parse_message_type(
        "message schema { required binary node (UTF8); required binary label (UTF8); }",
    );
    let writer =
        schema.and_then(|it| SerializedFileWriter::new(file, Arc::new(it), Arc::default()));
    let (mut writer, mut waiting) = (writer.map_err(failure)?, <[Vec<ByteArray>; 2]>::default());
    let mut write_group = |columns: &mut [Vec<ByteArray>; 2]| {
        let mut group = writer.next_row_group()?;
        for values in std::mem::take(columns) {
            if let Some(mut column) = group.next_column()? {
                column.typed::<ByteArrayType>().write_batch(&values, None, None)?;
                column.close()?;
            }
        }
        group.close().map(drop)
    };
    predict(&mut |rows| {
        if waiting[0].len() >= GROUP_ROWS {
            write_group(&mut waiting).map_err(failure)?;
        }
        for (at, column) in waiting.iter_mut().enumerate() {
            column.extend(rows.iter().map(|row| ByteArray::from(row[at])));
        }
        Ok(true)
    })?;
    write_group(&mut waiting).and_then(|()| writer.close()).map(drop).map_err(failure)
}
