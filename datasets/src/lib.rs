//! Files to batches: fetch, parse, split and sample interactions.
#![doc(hidden)]

mod archive;
mod cache;
mod column;
mod dataset;
mod demo;
mod download;
mod error;
mod ids;
mod loader;
mod lock;
mod numbers;
mod observer;
mod read;
pub mod sample;
mod split;
mod summary;
mod synth;
#[cfg(test)]
mod tests;
mod titles;
mod warnings;

pub use dataset::Dataset;
pub use error::DataError;
pub use loader::DatasetLoader;
pub use observer::Observer;
pub use read::read_id_list;
pub use summary::Summary;
pub use synth::synthesize;
