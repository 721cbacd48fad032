//! Chooses the device that a process computes on, and says which and why.

use std::rc::Rc;

use sparsemill_collective::Ranks;
use sparsemill_core::Failure;
use sparsemill_core::settings::Device;
use sparsemill_cuda::{Selection, Work, select};
use sparsemill_datasets::Library;
use sparsemill_kernels::SimdLevel;
use sparsemill_worker::{Assignment, Engine, Layout, connect_gpus};

pub struct Choice {
    pub engine: Engine,
    /// For the user, one line each.
    pub notes: Vec<String>,
}

/// For a worker that is number `turn` on its machine. All `ranks` get the same kind of device.
pub fn for_training(
    assignment: Assignment,
    turn: u32,
    ranks: Option<Rc<Ranks>>,
) -> Result<Choice, Failure> {
    let Assignment { settings, data, level, rank, workers_here } = assignment;
    let (layout, library) = (Layout::new(settings, data, rank, workers_here), Library::from_env());
    choose(&layout.gpu_work((settings, data), turn, library.folder()), ranks, level, layout.threads)
}

pub fn choose(
    work: &Work,
    ranks: Option<Rc<Ranks>>,
    level: SimdLevel,
    threads: usize,
) -> Result<Choice, Failure> {
    let (device, mut selection, mut gpu_ranks) = (work.settings.train.device, select(work)?, None);
    if let Some(ranks) = &ranks {
        let network =
            if let Selection::Gpu(network) = &selection { Some(&**network) } else { None };
        match connect_gpus(ranks, network)? {
            Ok(connected) => gpu_ranks = Some(connected),
            Err(cause) if network.is_some() => {
                selection = Selection::instead_of_gpu(device, cause)?
            }
            Err(_) => {}
        }
    }
    let mut notes = Vec::new();
    let name = match &selection {
        Selection::CpuAsAsked => format!("cpu ({level})"),
        Selection::NoGpu => format!("cpu ({level}), as no GPU was found"),
        Selection::PassedOver(cause) => {
            notes.push(format!("warning: a GPU is present but not used: {cause}"));
            format!("cpu ({level}), as the GPU cannot be used")
        }
        Selection::Gpu(network) => {
            let reason =
                if device == Device::Auto { ", as it is present and passed its check" } else { "" };
            format!("{}{reason}; {}", network.gpu.card(), network.blueprint)
        }
    };
    notes.push(format!("Device: {name}; threads per worker: {threads}"));
    let engine = match selection {
        Selection::Gpu(network) => Engine::Gpu(network, gpu_ranks),
        _ => Engine::Cpu(ranks),
    };
    Ok(Choice { engine, notes })
}
