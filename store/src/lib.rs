//! Rows with their optimizer state, for servers and workers alike. Knows no network.
#![doc(hidden)]

pub mod checkpoint;
mod index;
mod slab;
mod spec;
mod table;
pub mod tensors;

pub use index::KeyIndex;
pub use slab::Slab;
pub use spec::{OptimizerStep, RowInit, TableSpec};
pub use table::Table;
