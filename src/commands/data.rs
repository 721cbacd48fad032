//! `sparsemill data`.

use indicatif::HumanCount;
use serde_json::json;
use sparsemill_core::settings::shapes_the_data;
use sparsemill_core::{Failure, Result};
use sparsemill_datasets::{DatasetLoader, synthesize, synthesize_clicks, synthesize_graph};

use crate::cli::DataCommand;
use crate::commands::defaults::{FORMAT_KEYS, Job, Purpose};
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
        DataCommand::Partition { source, parts, out, overrides, json } => {
            let mut raw = families::blank_settings();
            overrides.apply(&mut raw)?;
            let applies = |key: &str| {
                FORMAT_KEYS.contains(&key)
                    || ["data.nodes", "data.columns.label", "data.features.ignore"].contains(&key)
            };
            raw.restrict("data partition", applies)?;
            raw.set_source(source);
            let (loader, parts) = (DatasetLoader::from_env(), (*parts as usize, &**out));
            let summary = loader.partition_graph(&raw.data()?, parts, &LoadingView::default())?;
            if *json {
                return console::json(&json!(summary));
            }
            summary.notices().iter().try_for_each(console::result)?;
            console::result(format_args!("Wrote the parts to {}", out.display()))
        }
        DataCommand::Synth { shape, out, scale } => {
            let (rows, what) = match (&**shape, scale) {
                ("criteo", _) => (synthesize_clicks(scale.unwrap_or(1.0), out)?, "rows"),
                ("products", _) => (synthesize_graph(scale.unwrap_or(1.0), out)?, "nodes"),
                (_, None) => (synthesize(shape, out)?, "ratings"),
                (_, Some(_)) => {
                    return Err(Failure::input(
                        "--scale applies only to the shapes criteo and products",
                    ));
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
