//! The operations that models share. Each has a hand-written backward pass, and there is no tape.
//!
//! A model is written once, as a [`Network`] that calls a [`Backend`]. There are three backends:
//! SIMD code for the CPU, CUDA, and a plain reference in float64 that the others are checked against.
#![doc(hidden)]

mod attention_ops;
mod backend;
pub mod check;
mod cpu;
pub mod cuda;
mod dense_table;
mod layer_ops;
mod layers;
mod negatives;
mod network;
mod reference;
mod sharded;
mod tensor;
mod training;

pub use crate::attention_ops::{AttentionOps, Sequences};
pub use crate::backend::{Backend, Contrast, Pooling, Run, Tensor};
pub use crate::cpu::Cpu;
pub use crate::dense_table::{MAX_DENSE_WEIGHTS, copy_weights, dense_size, dense_table};
pub use crate::layer_ops::{Bags, LayerOps, pair_count};
pub use crate::layers::{Layer, LayerShape, Masks, Mlp, concatenate, slice_columns};
pub use crate::negatives::{DRAWING_POWER, NegativeSampler, Positive, log_count};
pub use crate::network::{BlockNetwork, Inputs, Network};
pub use crate::reference::Reference;
pub use crate::training::{loss_of, step_bytes, train, train_blocks};
