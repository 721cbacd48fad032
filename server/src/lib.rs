//! Serves named tables of rows under `u64` keys. Knows no models or datasets.
#![doc(hidden)]

mod clock;
mod counts;
mod limits;
mod push_pull;
mod request;
mod server;
mod service;
mod tables;

pub use server::{JobIdentity, Server};
pub use service::serve;
