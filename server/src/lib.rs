//! Serves named tables of rows under `u64` keys. Knows no users, items or models.
#![doc(hidden)]

mod clock;
mod request;
mod service;
mod tables;

pub use service::{JobIdentity, serve};
