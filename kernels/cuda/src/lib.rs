//! Training and ranking on an NVIDIA GPU. The kernels are the CUDA C++ in `device/`, compiled at run
//! time; nothing here needs CUDA to build, or to start.
#![doc(hidden)]
#![allow(unsafe_code)]

pub mod check;
mod driver;
mod gpu;
mod gpu_model;
pub mod limits;
mod nccl;
mod network;
mod program;
mod replay;
mod rows;
mod select;

pub use driver::{Card, Driver, Library, Search, search_variables};
pub use gpu::Gpu;
pub use gpu_model::GpuModel;
pub use nccl::{Nccl, NcclProbe};
pub use network::{Network, Outcome, Section, SlotBatch, Source, Target};
pub use program::{Compiler, KernelConfig, Tower, tables_source};
pub use replay::{PlannedSteps, Replay};
pub use rows::DeviceRows;
pub use select::{Selection, Work, check_available, select};
