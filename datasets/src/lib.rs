//! Fetches, parses, splits and caches interactions, click logs and graphs. Knows no models.
#![doc(hidden)]

mod advice;
mod archive;
mod builder;
mod cache;
pub mod clicks;
mod column;
mod dataset;
mod demo;
mod download;
mod error;
pub mod graphs;
mod history;
mod ids;
mod interactions;
mod loader;
mod lock;
mod observer;
mod pairs;
mod read;
mod split;
mod summary;
mod synth;
#[cfg(test)]
mod tests;
mod titles;
mod warnings;

pub use dataset::Dataset;
pub use demo::generate as generate_demo;
pub use error::DataError;
pub use history::{History, NewRows, Positive};
pub use loader::DatasetLoader;
pub use observer::Observer;
pub use read::{is_given_split, read_id_list};
pub use summary::Summary;
pub use synth::{synthesize, synthesize_clicks, synthesize_graph};
