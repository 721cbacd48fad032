//! The arithmetic that every model shares: matrix products, optimizers and updates, with the thread
//! team and memory that they run on. Kernels see slabs of rows and slot numbers, never keys.
#![doc(hidden)]
#![allow(unsafe_code)]

#[cfg(target_endian = "big")]
compile_error!("floats cross the network and reach the disk as little-endian bytes");

mod allocator;
mod by_owner;
mod distinct;
mod dropout;
mod lanes;
pub mod matmul;
mod memory;
mod optimizer;
mod peak;
mod prefetch;
mod prefetch_queue;
mod rows;
mod shared_slab;
pub mod simd;
mod slab;
mod team;
mod update;

pub use allocator::Allocator;
pub use by_owner::ByOwner;
pub use distinct::Distinct;
pub use dropout::{Dropout, Mask};
pub use memory::{Floats, Pages};
pub use optimizer::{Method, Rule, reference_direction};
pub use peak::fma_limit;
pub use prefetch::{prefetch, prefetch_for_later};
pub use prefetch_queue::PrefetchQueue;
pub use rows::{Rows, RowsMut, Stripe};
pub use shared_slab::{Part, SharedSlab};
pub use simd::SimdLevel;
pub use slab::Slab;
pub use team::Team;
pub use update::{Gradients, Updater};
