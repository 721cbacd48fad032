//! `sparsemill export`.

use std::io::Write;

use sparsemill_core::{Failure, Result};
use sparsemill_family::Side;
use sparsemill_family::folder::SavedModel;

use super::output::Output;
use crate::answers::LoadedModel;
use crate::cli::{ExportArgs, ExportFormat, Format, VectorsOf};
use crate::shutdown::Shutdown;
use crate::{console, families, memory};

/// One file of ONNX holds less than 2 GiB.
const MAX_INLINE_BYTES: usize = 1 << 30;

pub fn run(args: &ExportArgs, shutdown: &Shutdown) -> Result<()> {
    memory::end_when_exhausted(shutdown);
    let model = families::open_model(&args.model)?;
    let output = Output::new((None, Some(&args.out)), Format::Parquet, &model, &[])?;
    match args.format {
        ExportFormat::Onnx if args.of.is_some() => {
            Err(Failure::input("--of applies only to --format parquet"))
        }
        ExportFormat::Onnx => write_onnx(args, &model, &output, shutdown),
        _ if args.external_data => {
            Err(Failure::input("--external-data applies only to --format onnx"))
        }
        ExportFormat::Parquet => {
            let side =
                args.of.map(|of| if of == VectorsOf::Users { Side::Users } else { Side::Items });
            let model = LoadedModel::new(model)?;
            output
                .write_parquet(shutdown, |take| model.vectors(side, take))?
                .iter()
                .for_each(console::show);
            Ok(())
        }
    }?;
    console::result(args.out.display())
}

fn write_onnx(
    args: &ExportArgs,
    model: &SavedModel,
    output: &Output,
    shutdown: &Shutdown,
) -> Result<()> {
    let mut graph = families::of(&families::settings_of(model)?.resolve()?).onnx(model)?;
    if args.external_data || graph.weight_bytes() > MAX_INLINE_BYTES {
        let name = format!("{}.data", args.out.file_name().unwrap_or_default().display());
        let beside = args.out.with_file_name(&name);
        Output::new((None, Some(&beside)), Format::Parquet, model, &[])?.write_file(
            shutdown,
            |file, path| {
                graph.move_weights(file, &name).map_err(|cause| Failure::writing(path, cause))
            },
        )?;
        console::note(format_args!(
            "The weights are in {}, which must stay beside the model",
            beside.display()
        ));
    }
    output.write_file(shutdown, |file, path| {
        file.write_all(&graph.into_bytes()).map_err(|cause| Failure::writing(path, cause))
    })
}
