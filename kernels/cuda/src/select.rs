//! Turns `train.device` into a GPU that has passed its check, or a reason to use the CPU.

use std::fs;
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use sparsemill_core::settings::{Device, Settings};
use sparsemill_core::{Failure, FailureKind};

use crate::driver::HOW_TO_FIT;
use crate::{Driver, Gpu, KernelConfig, Network, check};

/// More than the largest tile.
const CHECK_SAMPLES: usize = 140;
/// Slower than any GPU that CUDA 12 runs on.
const SLOWEST_FLOPS: f64 = 1e11;
/// Staging buffers, an evaluation's lists and the kernels' code.
const SPARE_BYTES: usize = 128 << 20;

/// What a GPU is wanted for.
pub struct Work<'a> {
    pub settings: &'a Settings,
    /// Which of this machine's workers this is, from 0.
    pub turn: u32,
    /// At most, the groups of a step, and the user and item rows that are on the device at once.
    pub batch_groups: usize,
    pub rows: [usize; 2],
    /// Whether it is for only some of the tower's layers.
    pub is_split: bool,
    /// For tables and data.
    pub bytes: usize,
    pub cache_folder: Option<&'a Path>,
}

pub enum Selection {
    Gpu(Box<Network>),
    /// `train.device` asks for it.
    CpuAsAsked,
    NoGpu,
    /// There is a GPU, which cannot be used for this reason.
    PassedOver(Failure),
}

impl Selection {
    /// Whether [`select`] would call a driver for `device`. Finding that out calls none.
    pub fn calls_driver(device: Device) -> bool {
        // SAFETY: NVIDIA's libraries may be loaded at any time, on any thread.
        device != Device::Cpu && unsafe { cudarc::driver::sys::is_culib_present() }
    }

    /// Adds what to do about a GPU that has failed its check.
    pub fn with_advice(cause: Failure) -> Failure {
        match cause.kind {
            FailureKind::Run => Failure::run(format!(
                "{cause}; run `sparsemill doctor --gpu --full --out REPORT.json` and send us the \
                 report, and set train.device to cpu meanwhile"
            )),
            _ => cause,
        }
    }

    /// What comes of a GPU that cannot be used.
    pub fn instead_of_gpu(device: Device, cause: Failure) -> Result<Self, Failure> {
        if device == Device::Auto {
            Ok(Self::PassedOver(cause))
        } else {
            Err(refusal("train.device", device, cause))
        }
    }
}

pub fn select(work: &Work) -> Result<Selection, Failure> {
    let device = work.settings.train.device;
    if device == Device::Cpu {
        return Ok(Selection::CpuAsAsked);
    }
    let driver = Driver::start();
    let is_present = driver.as_ref().map_or_else(|_| has_nvidia_card(), |driver| driver.gpus > 0);
    match driver.and_then(|driver| prepare(&driver, work)) {
        Ok(network) => Ok(Selection::Gpu(network.into())),
        Err(_) if device == Device::Auto && !is_present => Ok(Selection::NoGpu),
        Err(cause) => Selection::instead_of_gpu(device, cause),
    }
}

/// Fails if `device`, which the setting `key` gives, demands a GPU that no worker on this machine could open.
pub fn check_available(key: &str, device: Device) -> Result<(), Failure> {
    let Device::Cuda(_) = device else { return Ok(()) };
    let checked = Driver::start()
        .and_then(|driver| driver.search(ordinal(&driver, device, 0)?).nvrtc().map(drop));
    checked.map_err(|cause| refusal(key, device, cause))
}

fn refusal(key: &str, device: Device, Failure { kind, message }: Failure) -> Failure {
    Failure { kind, message: format!("{key} is {device}, but {message}") }
}

fn ordinal(driver: &Driver, device: Device, turn: u32) -> Result<u32, Failure> {
    let ordinal = match device {
        Device::Cuda(Some(ordinal)) => ordinal,
        _ => turn % driver.gpus.max(1),
    };
    driver.check_has(ordinal).map(|()| ordinal)
}

fn prepare(driver: &Driver, work: &Work) -> Result<Network, Failure> {
    let Work { settings, batch_groups, .. } = *work;
    let ordinal = ordinal(driver, settings.train.device, work.turn)?;
    let group_len = settings.group_len();
    let step_flops =
        6.0 * (batch_groups * group_len) as f64 * settings.model.shape.dense_len() as f64;
    let patience = Gpu::PATIENCE + Duration::from_secs((step_flops / SLOWEST_FLOPS) as u64);
    let gpu = Gpu::open(driver, ordinal, work.cache_folder, patience)?;
    let config = match work.is_split {
        true => KernelConfig::wide(&settings.model.shape, group_len, batch_groups),
        false => KernelConfig::new(&settings.model.shape, group_len, batch_groups, gpu.card()),
    };
    let needed = work.bytes + Network::memory_bytes(&config, batch_groups, work.rows) + SPARE_BYTES;
    let free = gpu.context.free_bytes()?;
    if needed as u64 > free {
        return Err(Failure::input(format!(
            "the job needs about {} of GPU memory, and {} has {} free; {HOW_TO_FIT}",
            ByteSize(needed as u64),
            gpu.card(),
            ByteSize(free)
        )));
    }
    let network = Network::new(&gpu, config)?;
    check::step(network, settings.train.optimizer, CHECK_SAMPLES).map_err(Selection::with_advice)
}

/// Looks on the PCI bus, which needs no driver.
fn has_nvidia_card() -> bool {
    const NVIDIA: &str = "0x10de";
    const DISPLAY_CLASS: &str = "0x03";
    fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(|device| {
        let read = |name| fs::read_to_string(device.path().join(name)).unwrap_or_default();
        read("vendor").starts_with(NVIDIA) && read("class").starts_with(DISPLAY_CLASS)
    })
}
