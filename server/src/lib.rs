//! Serves named tables of rows under `u64` keys, and a part of a graph. Knows no models.
#![doc(hidden)]

mod clock;
mod counts;
mod graph;
mod limits;
mod push_pull;
mod request;
mod server;
mod service;
mod tables;

pub use graph::GraphLoader;
pub use server::{JobIdentity, Server};
pub use service::{serve, serve_with_graph};
