//! Columns to labelled rows of features, for click models.
//!
//! - What the columns are: `label_column` and `detect` make a [`Schema`] from a sample.
//! - Rows: `source` streams the batches, `parse` turns each into rows of 64-bit words, and
//!   `splitter` gives those their classes and splits.
//! - The log: `build` shuffles the rows into one file of `blocks`, which a [`ClickLog`]
//!   reads. Nothing here holds more than a fixed number of rows.
//! - A followed folder: `watch` finds the files with new rows, and `follow` makes a log of each.

mod blocks;
mod build;
mod classes;
mod detect;
mod distinct;
mod follow;
mod key;
mod label_column;
mod leaks;
mod log;
mod open;
mod parse;
mod records;
mod scaling;
mod schema;
mod source;
mod splitter;
mod summary;
mod watch;

pub use self::blocks::{BLOCK_ROWS, Row};
pub use self::key::key_of;
pub use self::log::{ClickLog, Split};
pub use self::open::for_each_unlabelled;
pub use self::records::{Field, Record, for_each_record};
pub use self::scaling::Scaling;
pub use self::schema::{Label, Multi, Numeric, Schema};
pub use self::summary::LogSummary;
pub use self::watch::FolderWatch;
