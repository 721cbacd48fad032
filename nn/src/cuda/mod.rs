//! The operations on a GPU. The kernels are the CUDA C++ in `device/`.
//!
//! A new operation needs a kernel, its argument and its name in `program.rs`, a method that queues it,
//! and a use in a check that holds it to the reference.

mod attention_ops;
mod backend;
pub mod check;
mod compute;
mod contrast;
mod layer_check;
mod layer_ops;
mod linear;
mod memory;
mod pool;
mod product;
mod program;
mod queue;
mod sharded;

pub use self::backend::Cuda;
pub(crate) use self::compute::GpuCompute;
pub use self::memory::{layer_bytes, memory_bytes};
pub use self::program::source;
pub(crate) use self::sharded::ShardedGpu;
