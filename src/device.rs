//! Chooses the device that a process computes on, and says which and why.

use sparsemill_core::Failure;
use sparsemill_core::settings::Device;
use sparsemill_cuda::{Network, Selection, Work, select};
use sparsemill_datasets::Library;
use sparsemill_kernels::SimdLevel;
use sparsemill_worker::{Assignment, Layout};

#[derive(Default)]
pub struct Choice {
    pub gpu: Option<Network>,
    /// For the user, one line each.
    pub notes: Vec<String>,
}

/// For a worker that is number `turn` on its machine.
pub fn for_training(assignment: Assignment, turn: u32) -> Result<Choice, Failure> {
    let Assignment { settings, data, level, rank, workers_here } = assignment;
    let (layout, library) = (Layout::new(settings, data, rank, workers_here), Library::from_env());
    choose(&layout.gpu_work((settings, data), turn, library.folder()), level, layout.threads)
}

pub fn choose(work: &Work, level: SimdLevel, threads: usize) -> Result<Choice, Failure> {
    let (mut gpu, mut notes) = (None, Vec::new());
    let device = match select(work)? {
        Selection::CpuAsAsked => format!("cpu ({level})"),
        Selection::NoGpu => format!("cpu ({level}), as no GPU was found"),
        Selection::PassedOver(cause) => {
            notes.push(format!("warning: a GPU is present but not used: {cause}"));
            format!("cpu ({level}), as the GPU cannot be used")
        }
        Selection::Gpu(network) => {
            let is_auto = work.settings.train.device == Device::Auto;
            let reason = if is_auto { ", as it is present and passed its check" } else { "" };
            let network = gpu.insert(*network);
            format!("{}{reason}; {}", network.gpu.card(), network.blueprint)
        }
    };
    notes.push(format!("Device: {device}; threads per worker: {threads}"));
    Ok(Choice { gpu, notes })
}
