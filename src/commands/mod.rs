//! One module for each command.

pub mod daemons;
pub mod data;
mod device;
pub mod doctor;
pub mod eval;
mod local_scheduler;
pub mod recommend;
pub mod serve;
pub mod similar;
pub mod status;
pub mod train;

use sparsemill_core::Result;
use sparsemill_core::settings::Settings;
use sparsemill_family::Workload;

use crate::console::LoadingView;
use crate::families;

/// Loads the data, which may set the defaults that depend on it.
fn load_workload(settings: &mut Settings) -> Result<Box<dyn Workload>> {
    families::of(settings).load(settings, &LoadingView::default())
}
