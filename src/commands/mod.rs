//! One module for each command.

pub mod compare;
pub mod daemons;
pub mod data;
mod defaults;
mod device;
pub mod doctor;
pub mod eval;
mod local_scheduler;
pub mod recommend;
pub mod serve;
pub mod similar;
pub mod status;
pub mod train;
pub mod tune;

use std::path::Path;

use sparsemill_core::Result;
use sparsemill_core::settings::Settings;
use sparsemill_family::Workload;

use crate::console::{self, LoadingView};
use crate::figures::Figures;
use crate::{families, run_folder};

/// Loads the data, which may set the defaults that depend on it.
fn load_workload(settings: &mut Settings) -> Result<Box<dyn Workload>> {
    families::of(settings).load(settings, &LoadingView::default())
}

/// Says so if the run's model does no better than the baseline.
fn warn_of_weak_model(run: &Path, settings: &Settings) -> Result<()> {
    let line = run_folder::line_of_model(run)?.unwrap_or_default();
    line.as_object()
        .and_then(|line| Figures::of(settings).doubt(line))
        .iter()
        .for_each(console::warn);
    Ok(())
}
