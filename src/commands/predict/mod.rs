//! `sparsemill predict`.

mod nodes;

use std::fmt::Write;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use parquet::data_type::DoubleType;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use sparsemill_core::settings::Task;
use sparsemill_core::{Failure, Result};
use sparsemill_kernels::SimdLevel;

use super::defaults::{FORMAT_KEYS, forget_other_format};
use super::output::Output;
use crate::cli::{Format, PredictArgs};
use crate::shutdown::Shutdown;
use crate::{console, families, memory};

const COLUMN: &str = "probability";
/// A row group is written once it has this many rows.
const GROUP_ROWS: usize = 1 << 20;

/// Calls its argument with each run of probabilities, for as long as that says yes.
type Predict<'a> = &'a dyn Fn(&mut dyn FnMut(&[f64]) -> Result<bool>) -> Result<()>;

pub fn run(args: &PredictArgs, shutdown: &Shutdown) -> Result<()> {
    memory::end_when_exhausted(shutdown);
    let mut changes = families::blank_settings();
    args.overrides.apply(&mut changes)?;
    let model = families::open_model(&args.model)?;
    let mut raw = families::settings_of(&model)?;
    if raw.task() == Task::Nodes {
        return nodes::run(args, &changes, (&model, &raw), shutdown);
    }
    changes.restrict("predict", |key| FORMAT_KEYS.contains(&key))?;
    let source =
        args.data.as_ref().ok_or_else(|| Failure::input("give the rows to score with --data"))?;
    let (family, level) = (families::of(&raw.resolve()?), SimdLevel::from_env()?);
    let destination = (args.format, args.out.as_deref());
    let output = Output::new(destination, Format::Csv, &model, &[Path::new(source)])?;
    let predictor = family.predictor(&model)?;
    forget_other_format(&mut raw, source)?;
    args.overrides.apply_with(Some(source), &mut raw)?;
    let data = raw.data()?;
    let predict: Predict = &|take| {
        predictor.predict(&data, level, take).map(|notices| notices.iter().for_each(console::show))
    };
    match output.format {
        Format::Parquet => {
            output.write_file(shutdown, |file, path| write_parquet(file, path, predict))
        }
        format => output.write_text(shutdown, |write| write_text(format, write, predict)),
    }
}

/// The header goes out with the first rows, so that a table which is refused prints nothing.
fn write_text(
    format: Format,
    write: &mut dyn FnMut(&str) -> Result<bool>,
    predict: Predict,
) -> Result<()> {
    let mut text = if format == Format::Json { String::new() } else { format!("{COLUMN}\n") };
    predict(&mut |probabilities| {
        for probability in probabilities {
            // Writing to a string cannot fail.
            let _ = match format {
                Format::Json => writeln!(text, "{{\"{COLUMN}\":{probability:?}}}"),
                _ => writeln!(text, "{probability:?}"),
            };
        }
        write(&std::mem::take(&mut text))
    })?;
    write(&text).map(drop)
}

fn write_parquet(file: &mut File, path: &Path, predict: Predict) -> Result<()> {
    let failure = |cause| Failure::writing(path, cause);
    let schema = parse_message_type(&format!("message schema {{ required double {COLUMN}; }}"));
    let writer =
        schema.and_then(|it| SerializedFileWriter::new(file, Arc::new(it), Arc::default()));
    let (mut writer, mut waiting) = (writer.map_err(failure)?, Vec::new());
    let mut write_group = |values: &mut Vec<f64>| {
        let mut group = writer.next_row_group()?;
        if let Some(mut column) = group.next_column()? {
            column.typed::<DoubleType>().write_batch(&std::mem::take(values), None, None)?;
            column.close()?;
        }
        group.close().map(drop)
    };
    predict(&mut |probabilities| {
        if waiting.len() >= GROUP_ROWS {
            write_group(&mut waiting).map_err(failure)?;
        }
        waiting.extend_from_slice(probabilities);
        Ok(true)
    })?;
    write_group(&mut waiting).and_then(|()| writer.close()).map(drop).map_err(failure)
}
