//! `sparsemill data`.

use indicatif::HumanCount;
use sparsemill_core::Result;
use sparsemill_core::settings::shapes_the_data;
use sparsemill_datasets::{DatasetLoader, synthesize};

use crate::cli::DataCommand;
use crate::commands::defaults::{Job, Purpose};
use crate::console::{self, LoadingView};
use crate::shutdown::Shutdown;
use crate::{families, memory};

pub fn run(command: &DataCommand, shutdown: &Shutdown) -> Result<()> {
    memory::end_when_exhausted(shutdown);
    match command {
        DataCommand::Inspect { source, overrides, json } => {
            let mut raw = families::blank_settings();
            overrides.apply(&mut raw)?;
            raw.restrict("data inspect", |key| shapes_the_data(key) && key != "data.source")?;
            raw.set_source(source);
            let mut job = Job::resolve(raw, Purpose::Train)?;
            let workload = job.load()?;
            console::show(&job.describe());
            if *json {
                console::json(&workload.data_json())
            } else {
                workload.describe_data().iter().try_for_each(console::result)
            }
        }
        DataCommand::Fetch { name } => {
            let archive = DatasetLoader::from_env().fetch(name, &LoadingView::default());
            console::result(archive?.display())
        }
        DataCommand::Synth { shape, out } => {
            let rows = HumanCount(synthesize(shape, out)?);
            console::result(format_args!(
                "Wrote {rows} synthetic ratings in the shape of {shape} to {}",
                out.display()
            ))
        }
    }
}
