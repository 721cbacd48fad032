//! The stages of a pipeline, and the links between them.
//!
//! A later stage takes no orders and has no data: micro-batches drive it. Between step ranges its weights
//! are on the servers, so loading, evaluation and checkpoints are those of `ps` mode.

mod downstream;
mod first_stage;
mod layers;
mod memory;
mod micro_batch;
mod stage;
mod upstream;
mod weights;

pub use self::first_stage::FirstStage;
pub use self::memory::{describe_layers, gpu_request, host_bytes};
pub use self::stage::{StageAssignment, run_stage};
pub use self::upstream::Upstream;
