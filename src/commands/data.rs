//! `sparsemill data`.

use indicatif::HumanCount;
use sparsemill_core::settings::shapes_the_data;
use sparsemill_core::{Failure, Result};
use sparsemill_datasets::{DatasetLoader, synthesize, synthesize_clicks};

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
            let applies =
                |key: &str| shapes_the_data(key) && key != "data.source" || key == "model.kind";
            raw.restrict("data inspect", applies)?;
            raw.set_source(source);
            let mut job = Job::resolve(raw, Purpose::Train)?;
            let workload = job.load()?;
            console::show(&job.describe());
            if *json {
                console::json(&workload.data().to_json())
            } else {
                workload.data().describe().iter().try_for_each(console::result)
            }
        }
        DataCommand::Fetch { name } => {
            let archive = DatasetLoader::from_env().fetch(name, &LoadingView::default());
            console::result(archive?.display())
        }
        DataCommand::Synth { shape, out, scale } => {
            let (rows, what) = match (&**shape, scale) {
                ("criteo", _) => (synthesize_clicks(scale.unwrap_or(1.0), out)?, "rows"),
                (_, None) => (synthesize(shape, out)?, "ratings"),
                (_, Some(_)) => {
                    return Err(Failure::input("--scale applies only to the shape criteo"));
                }
            };
            console::result(format_args!(
                "Wrote {} synthetic {what} in the shape of {shape} to {}",
                HumanCount(rows),
                out.display()
            ))
        }
    }
}
