//! Membership, the course of a job, and its metrics. Knows no tensors and no models.
//!
//! All decisions are made by code that does no I/O and is given the time; `service` connects it
//! to sockets and a clock.
#![doc(hidden)]

mod checkpointing;
mod early_stopping;
mod event;
mod following;
mod job;
mod job_progress;
mod members;
mod reports;
mod resume;
mod round;
mod save_timer;
mod service;
mod task;
#[cfg(test)]
mod tests;

pub use event::{EpochSummary, Event, Process};
pub use job::{Action, Input, Job};
pub use job_progress::{JobProgress, Next};
pub use reports::check_loss;
pub use service::{Handle, Service};
pub use task::{FolderTask, TaskResult};
