//! Reads files of any format as batches of typed columns. Knows nothing of what the columns mean.
//!
//! A [`Part`] is a file, an entry of an archive, a sheet or a pipe. Reading it gives a [`Table`],
//! which has the columns' names and a sample, and then streams each [`Batch`] through all cores.
//! Content decides the format, and never a file's name.
#![doc(hidden)]

mod arrow;
mod batch;
mod bytes;
pub mod dates;
mod dialect;
mod error;
mod json;
pub mod numbers;
mod numeric;
mod parallel;
mod part;
mod records;
mod table;
mod text;
mod workbook;

pub use batch::{Batch, Cell, PassedOver};
pub use bytes::{Budget, Pipe};
pub use dialect::{HeaderHints, Options};
pub use error::{Error, Location, listed, shown};
pub use parallel::map_in_order;
pub use part::{Contents, Part};
pub use table::{Form, Table};
