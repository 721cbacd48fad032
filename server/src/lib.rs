//! Serves named tables of rows under `u64` keys, and a part of a graph. Knows no models.
#![doc(hidden)]

mod checkpoints;
mod clock;
mod counts;
mod graph;
mod limits;
mod pull;
mod push;
mod request;
mod server;
mod service;
mod sessions;
mod tables;
#[cfg(test)]
mod tests;

pub use checkpoints::Share;
pub use graph::GraphLoader;
pub use server::{JobIdentity, Server};
pub use service::{serve, serve_with_graph, serve_workers};
pub use tables::RowStorage;
