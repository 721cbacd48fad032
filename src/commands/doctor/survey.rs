//! What the machine offers, part by part.

use std::fmt::Display;
use std::time::Duration;

use indicatif::HumanBytes;
use sparsemill_core::{Failure, Result, machine};
use sparsemill_cuda::{Driver, Search};
use sparsemill_kernels::{SimdLevel, Team, fma_limit};

use crate::console;
use crate::supervisor::mpirun;

pub const CUBLAS: &str = "cuBLAS";
pub const NCCL: &str = "NCCL";
pub const WHAT_NEEDS_WHAT: &str = "A GPU needs the driver and NVRTC, and cuBLAS for a wide tower. \
                                   The hybrid and allreduce modes need MPI, and on GPUs NCCL.";

/// A line for each thing that was found, or how to get the part.
type Found = Result<Vec<String>>;

pub struct Part {
    pub name: &'static str,
    /// Whether nothing can run on a GPU without it.
    pub is_essential: bool,
    pub probe: fn() -> Found,
}

pub const PARTS: [Part; 9] = [
    Part { name: "CPU", is_essential: false, probe: cpu },
    Part { name: "SIMD", is_essential: false, probe: simd },
    Part { name: "FMA", is_essential: false, probe: fma },
    Part { name: "Driver", is_essential: true, probe: driver },
    Part { name: "GPU", is_essential: true, probe: cards },
    Part { name: "NVRTC", is_essential: true, probe: || one(search().nvrtc()?) },
    Part { name: CUBLAS, is_essential: false, probe: || one(search().cublas()?) },
    Part { name: NCCL, is_essential: false, probe: || one(search().nccl()?) },
    Part { name: "MPI", is_essential: false, probe: mpi },
];

/// Plain `doctor`.
pub fn show() -> Result<()> {
    SimdLevel::from_env()?;
    for Part { name, probe, .. } in PARTS {
        match probe() {
            Ok(lines) => lines.iter().try_for_each(|line| show_line(name, "ok", line))?,
            Err(cause) => show_line(name, "missing", &cause.message)?,
        }
    }
    console::result(WHAT_NEEDS_WHAT)
}

pub fn show_line(name: &str, status: &str, text: &str) -> Result<()> {
    console::result(format_args!("{name:<8}{status:<9}{text}"))
}

fn one(line: impl Display) -> Found {
    Ok(vec![line.to_string()])
}

fn cpu() -> Found {
    let memory = machine::memory_bytes().map(|bytes| format!(", {} of memory", HumanBytes(bytes)));
    one(format!("{} cores{}", machine::cores(), memory.unwrap_or_default()))
}

fn simd() -> Found {
    let levels: Vec<String> = SimdLevel::available().iter().map(SimdLevel::to_string).collect();
    one(format!("{} (this CPU has {})", SimdLevel::from_env()?, levels.join(", ")))
}

fn fma() -> Found {
    let team = &mut Team::new(machine::cores())?;
    let limit = fma_limit(SimdLevel::from_env()?, team, Duration::from_millis(500)) / 1e9;
    one(format!("{limit:.1} GFLOP/s in float32 on all cores, measured"))
}

fn driver() -> Found {
    one(format!("for CUDA {}", Driver::start()?.library))
}

fn cards() -> Found {
    let driver = Driver::start()
        .map_err(|_| Failure::input("none can be seen until a working driver is installed"))?;
    driver.check_has(0)?;
    (0..driver.gpus).map(|ordinal| driver.card(ordinal).map(|card| card.to_string())).collect()
}

fn search() -> Search {
    Driver::start().map_or_else(|_| Search::from_env(None), |driver| driver.search(0))
}

fn mpi() -> Found {
    sparsemill_collective::check_built()?;
    one(mpirun::find()?.display())
}
