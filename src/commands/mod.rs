//! One module for each command.

pub mod compare;
pub mod daemons;
pub mod data;
pub mod defaults;
mod device;
pub mod doctor;
pub mod eval;
pub mod export;
mod local_scheduler;
mod output;
pub mod predict;
pub mod recommend;
pub mod serve;
pub mod serve_model;
pub mod similar;
pub mod status;
pub mod train;
pub mod tune;

use std::path::Path;

use sparsemill_core::Result;
use sparsemill_core::settings::{Settings, Task};
use sparsemill_family::Workload;

use crate::console::{self, LoadingView};
use crate::figures::Figures;
use crate::run_folder::{checkpoints, merged};
use crate::{families, run_folder};

/// Loads the data, which may set the defaults that depend on it.
fn load_workload(settings: &mut Settings) -> Result<Box<dyn Workload>> {
    families::of(settings).load(settings, &LoadingView::default())
}

/// The same for a job that may go on in the folder `resumed`. Once that has something to go on from,
/// the models of `train.init_from` are needed only if the run's copy of their history is lost.
fn load_for_run(settings: &mut Settings, resumed: Option<&Path>) -> Result<Box<dyn Workload>> {
    if let Some(run) = resumed.filter(|_| settings.data.follow) {
        let manifest = checkpoints::open(run, settings)?.newest_manifest()?;
        settings.data.known_columns = manifest.and_then(|manifest| manifest.data.columns);
    }
    let is_warm = settings.task == Task::Ranking && !settings.train.init_from.is_empty();
    let warm_run = resumed.filter(|_| is_warm);
    let Some((run, split)) = warm_run.zip(warm_run.map_or(Ok(None), merged::trained_split)?) else {
        return load_workload(settings);
    };
    let init_from = std::mem::take(&mut settings.train.init_from);
    let plain = load_workload(settings)?;
    settings.train.init_from = init_from;
    let Some(data) = plain.data().interactions() else { return load_workload(settings) };
    let joined =
        merged::open(run).filter(|joined| joined.source_fingerprint() == data.fingerprint());
    match joined.iter().chain([data]).find(|data| data.identity().fingerprint == split) {
        Some(data) => plain.with_data(settings, data.clone()),
        None => load_workload(settings),
    }
}

/// Says so if the run's model does no better than the baseline.
fn warn_of_weak_model(run: &Path, settings: &Settings) -> Result<()> {
    let line = run_folder::line_of_model(run)?.unwrap_or_default();
    line.as_object()
        .and_then(|line| Figures::of(settings).quality_warning(line))
        .iter()
        .for_each(console::warn);
    Ok(())
}
