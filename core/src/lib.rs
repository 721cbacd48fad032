//! What every other crate agrees on. Knows no tokio, tonic or CUDA.
#![doc(hidden)]

mod failure;
pub mod files;
pub mod gate;
pub mod job;
pub mod machine;
mod notice;
pub mod orders;
pub mod profile;
pub mod random;
pub mod schedule;
pub mod settings;
pub mod shape;
pub mod sharding;
pub mod tasks;
pub mod text;

pub use failure::{Failure, FailureKind, Signal};
pub use notice::Notice;
