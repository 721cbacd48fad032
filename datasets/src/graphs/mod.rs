//! Graphs whose nodes have features and labels.
//!
//! - Reading: `source` finds the files, and `ogb` or `tables` parses them into a `ParsedGraph`.
//! - On disk: `write` stores that as one `file` of sections, which a [`Graph`] maps. `partition`
//!   cuts it into parts, and a process opens only the [`Parts`] that it needs.
//! - Use: `splits` says which nodes a job trains on and which it holds out.

mod file;
mod graph;
mod ogb;
mod open;
mod parsed;
mod partition;
mod parts;
mod roles;
mod rows;
mod scratch;
mod source;
mod splits;
mod summary;
mod tables;
mod write;

pub use self::graph::Graph;
pub(crate) use self::ogb::SYNTHETIC_FILE;
pub use self::partition::MAX_PARTS;
pub use self::parts::{Neighbours, Parts};
pub use self::scratch::{MappedRows, ScratchRows};
pub use self::source::is_graph;
pub use self::splits::NodeSplits;
pub use self::summary::{Cut, FeatureColumn, GraphSummary};
