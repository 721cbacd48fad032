//! NCF on a GPU. The kernels are the CUDA C++ in `device/`.

mod arguments;
mod batch;
pub mod check;
mod compute;
mod config;
mod gpu_model;
mod kernels;
mod network;
mod ranking;
mod replay;
mod section;
mod sums;
mod tiling;
mod wide;

pub use self::batch::SlotBatch;
pub use self::compute::GpuCompute;
pub use self::config::{KernelConfig, Tower};
pub use self::gpu_model::GpuModel;
pub use self::network::{Network, Outcome};
pub use self::ranking::evaluate;
pub use self::replay::{PlannedSteps, Replay};
pub use self::section::Section;
