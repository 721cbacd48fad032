//! Membership, barriers and the job's figures. Knows no tensors.
//!
//! All decisions are made by code that does no I/O and is given the time; `service` connects it
//! to sockets and a clock.
#![doc(hidden)]

mod event;
mod job;
mod ledger;
mod roster;
mod service;
#[cfg(test)]
mod tests;

pub use event::{EpochSummary, Event, Process};
pub use ledger::Ledger;
pub use service::serve;
