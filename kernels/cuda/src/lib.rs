//! What every model needs of an NVIDIA GPU: the driver, tables of rows, NCCL and a compiler. Kernels
//! are CUDA C++ that is compiled at run time, so nothing here needs CUDA to build, or to start.
#![doc(hidden)]
#![allow(unsafe_code)]

pub mod check;
pub mod driver;
mod gpu;
pub mod limits;
mod nccl;
mod program;
mod rows;
mod select;

pub use driver::{Card, Driver, Library, Search, search_variables};
pub use gpu::Gpu;
pub use nccl::{Nccl, NcclProbe};
pub use program::compiler::Compiler;
pub use program::declare::{CType, constants};
pub use program::{arguments, preamble, tables_source};
pub use rows::{DeviceRows, Source, Target};
pub use select::{CheckedGpu, GpuRequest, Selection, check_available, select};
