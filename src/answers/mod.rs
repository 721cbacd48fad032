//! Answers from a saved model, as the commands, the HTTP server and the Python package share them.

pub mod batches;
mod listing;
mod loaded;
mod prediction;

pub use self::listing::{Answer, Listing, Subjects};
pub use self::loaded::{Loaded, LoadedModel};
pub use self::prediction::{graph_settings, rows_to_score};

use sparsemill_family::folder::Ids;

/// The rows of those that are known, in their order.
pub fn rows_of(known: &Ids, ids: &[String]) -> Vec<u32> {
    ids.iter().filter_map(|id| Some(known.row_of(id)? as u32)).collect()
}

/// Quotes the first few of `ids`, and counts the rest.
pub fn name_some(ids: &[&str]) -> String {
    const NAMED: usize = 10;
    let named = Vec::from_iter(ids.iter().take(NAMED).map(|id| format!("{id:?}"))).join(", ");
    if ids.len() > NAMED { format!("{named} and {} more", ids.len() - NAMED) } else { named }
}
