//! Rows with their optimizer state, for servers and workers alike. Knows no network.
#![doc(hidden)]

mod index;
mod slab;
mod spec;
mod table;

pub use index::KeyIndex;
pub use slab::Slab;
pub use spec::{RowInit, TableSpec, Tick};
pub use table::Table;
