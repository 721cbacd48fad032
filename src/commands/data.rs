//! `sparsemill data`.

use indicatif::HumanCount;
use sparsemill_core::Failure;
use sparsemill_core::settings::{RawSettings, shapes_the_data};
use sparsemill_datasets::{DatasetLoader, synthesize};

use super::{data_failure, load_data};
use crate::cli::DataCommand;
use crate::console::{self, LoadingView};
use crate::ending::Ending;
use crate::memory;

pub fn run(command: &DataCommand, ending: &Ending) -> Result<(), Failure> {
    memory::end_when_exhausted(ending);
    match command {
        DataCommand::Inspect { source, overrides, json } => {
            let mut raw = RawSettings::default();
            overrides.apply(&mut raw)?;
            raw.restrict("data inspect", |key| shapes_the_data(key) && key != "data.source")?;
            raw.set_source(source);
            let data = load_data(&mut raw.resolve()?)?;
            if *json {
                console::json(data.summary())
            } else {
                data.summary().notices().iter().try_for_each(console::result)
            }
        }
        DataCommand::Fetch { name } => {
            let archive = DatasetLoader::from_env().fetch(name, &LoadingView::default());
            console::result(archive.map_err(data_failure)?.display())
        }
        DataCommand::Synth { shape, out } => {
            let rows = HumanCount(synthesize(shape, out).map_err(data_failure)?);
            console::result(format_args!(
                "Wrote {rows} synthetic ratings in the shape of {shape} to {}",
                out.display()
            ))
        }
    }
}
