//! Rows with their optimizer state, for servers and workers alike. Knows no network.
#![doc(hidden)]

mod bit_set;
pub mod checkpoint;
pub mod disk;
mod index;
mod keyed_rows;
mod row_index;
mod sightings;
mod spec;
mod table;
pub mod tensors;

pub use bit_set::BitSet;
pub use index::KeyIndex;
pub use keyed_rows::KeyedRows;
pub use row_index::RowIndex;
pub use sightings::Sightings;
pub use sparsemill_kernels::Slab;
pub use spec::{OptimizerStep, RowInit, TableSpec};
pub use table::{Table, Use};
