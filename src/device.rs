//! Chooses the device that a process computes on, and says which and why.

use std::rc::Rc;
use std::time::Duration;

use sparsemill_collective::Ranks;
use sparsemill_core::settings::Device;
use sparsemill_core::{Failure, Notice};
use sparsemill_cuda::{Selection, Work, select};
use sparsemill_datasets::DatasetLoader;
use sparsemill_kernels::SimdLevel;
use sparsemill_worker::{Assignment, Engine, Layout, StageAssignment, connect_gpus};

use crate::commands::doctor::StartUp;

const TIMEOUT_VARIABLE: &str = "SPARSEMILL_GPU_CHECK_TIMEOUT";
/// For starting the driver, compiling, and the check of a small model.
const CHECK_TIMEOUT: Duration = Duration::from_secs(60);
/// What the float64 reference may need on top of that.
const TIME_PER_DENSE_WEIGHT: Duration = Duration::from_micros(1);

pub struct Choice {
    pub engine: Engine,
    pub notes: Vec<Notice>,
}

/// For a worker that is number `turn` on its machine. All `ranks` get the same kind of device.
pub fn for_training(
    assignment: Assignment,
    turn: u32,
    ranks: Option<Rc<Ranks>>,
) -> Result<Choice, Failure> {
    let Assignment { settings, data, level, .. } = assignment;
    let (layout, loader) = (Layout::of(assignment), DatasetLoader::from_env());
    if !settings.stages().is_empty() {
        let note =
            format!("Stage 1: rows, on the cpu ({level}); threads per worker: {}", layout.threads);
        return Ok(Choice { engine: Engine::Cpu(None), notes: vec![Notice::Info(note)] });
    }
    choose(&layout.gpu_work((settings, data), turn, loader.folder()), ranks, level, layout.threads)
}

/// For a process that is number `turn` among the later stages' on its machine.
pub fn for_stage(assignment: StageAssignment, turn: u32) -> Result<Choice, Failure> {
    let StageAssignment { settings, cluster, stage, level, threads } = assignment;
    let (mut settings, loader) = (settings.clone(), DatasetLoader::from_env());
    settings.train.device = stage.device.unwrap_or(settings.train.device);
    let batch_groups = settings.groups_per_step().div_ceil(cluster.micro_batches as usize);
    let (rows, shape) =
        ([batch_groups, batch_groups * settings.group_len()], &settings.model.shape);
    // The weights and their gradients; and a micro-batch's rows in two trays, and theirs.
    let bytes =
        (2 * shape.dense_len() + 3 * (rows[0] + rows[1]) * shape.row_width()) * size_of::<f32>();
    let (is_split, cache_folder) = (cluster.stages.len() > 1, loader.folder());
    let work =
        Work { settings: &settings, turn, batch_groups, rows, is_split, bytes, cache_folder };
    let mut choice = choose(&work, None, level, threads)?;
    let layers =
        Vec::from_iter(stage.layers.clone().map(|layer| format!("mlp.{layer}"))).join(", ");
    let head = if stage.layers.end == shape.layers.len() { " and the head" } else { "" };
    if let Some(Notice::Info(note)) = choice.notes.last_mut() {
        *note = format!("Stage {}: {layers}{head}. {note}", stage.number);
    }
    Ok(choice)
}

pub fn choose(
    work: &Work,
    ranks: Option<Rc<Ranks>>,
    level: SimdLevel,
    threads: usize,
) -> Result<Choice, Failure> {
    let (device, mut gpu_ranks) = (work.settings.train.device, None);
    let mut selection = select_safely(work, ranks.as_deref())?;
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
            notes.push(Notice::Warning(format!("a GPU is present but not used: {cause}")));
            format!("cpu ({level}), as the GPU cannot be used")
        }
        Selection::Gpu(network) => {
            let reason =
                if device == Device::Auto { ", as it is present and passed its check" } else { "" };
            format!("{}{reason}; {}", network.gpu.card(), network.config)
        }
    };
    notes.push(Notice::Info(format!("Device: {name}; threads per worker: {threads}")));
    let engine = match selection {
        Selection::Gpu(network) => Engine::Gpu(network, gpu_ranks),
        _ => Engine::Cpu(ranks),
    };
    Ok(Choice { engine, notes })
}

/// Under `auto`, a child process tries the GPU first. A driver that crashes or hangs then takes only
/// the child with it, and leaves nothing on the card.
fn select_safely(work: &Work, ranks: Option<&Ranks>) -> Result<Selection, Failure> {
    let device = work.settings.train.device;
    if device == Device::Auto
        && Selection::calls_driver(device)
        && let Err(cause) = StartUp::of(work)?.check_in_child(check_timeout(work, ranks)?)
    {
        return Ok(Selection::PassedOver(cause));
    }
    select(work)
}

fn check_timeout(work: &Work, ranks: Option<&Ranks>) -> Result<Duration, Failure> {
    let dense_len = work.settings.model.shape.dense_len().try_into().unwrap_or(u32::MAX);
    let timeout = match crate::variable(TIMEOUT_VARIABLE) {
        None => CHECK_TIMEOUT + TIME_PER_DENSE_WEIGHT * dense_len,
        Some(text) => humantime::parse_duration(&text).map_err(|_| {
            Failure::input(format!(
                "{TIMEOUT_VARIABLE} is {text}, but it must be a time such as 2m"
            ))
        })?,
    };
    // The other ranks wait to hear of this one's GPU, and must hear before they give up.
    Ok(ranks.map_or(timeout, |ranks| timeout.min(ranks.patience() / 4 * 3)))
}
