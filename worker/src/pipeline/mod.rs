//! The stages of a pipeline, and the links between them.
//!
//! A later stage takes no orders and has no data: micro-batches drive it. Between step ranges its weights
//! are on the servers, so loading, evaluation and checkpoints are those of `ps` mode.

mod downstream;
mod layers;
mod parcel;
mod stage;
mod upstream;
mod weights;

pub use self::downstream::Downstream;
pub use self::parcel::{Parcel, Ticket};
pub use self::stage::{StageAssignment, run_stage};
pub use self::upstream::Upstream;
