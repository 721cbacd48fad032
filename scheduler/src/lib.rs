//! Membership, the course of a job, and its figures. Knows no tensors.
//!
//! All decisions are made by code that does no I/O and is given the time; `service` connects it
//! to sockets and a clock.
#![doc(hidden)]

mod event;
mod job;
mod job_progress;
mod members;
mod reports;
mod resume;
mod round;
mod service;
mod task;
#[cfg(test)]
mod tests;

pub use event::{EpochSummary, Event, Process};
pub use job::{Action, Input, Job};
pub use job_progress::{JobProgress, Next};
pub use service::{Handle, Service};
pub use task::{FolderTask, TaskResult};
