//! The operations that models share. Each has a hand-written backward pass, and there is no tape.
//!
//! A model is written once, as a [`Network`] that calls a [`Backend`]. There are three backends:
//! SIMD code for the CPU, CUDA, and a plain reference in float64 that the others are checked against.
#![doc(hidden)]

mod backend;
pub mod check;
mod cpu;
pub mod cuda;
mod negatives;
mod network;
mod reference;
mod training;

pub use crate::backend::{Backend, Contrast, Pooling, Run, Tensor};
pub use crate::cpu::Cpu;
pub use crate::negatives::{DRAWING_POWER, NegativeSampler, Positive, log_count};
pub use crate::network::{Inputs, Network};
pub use crate::reference::Reference;
pub use crate::training::{loss_of, step_bytes, train};
