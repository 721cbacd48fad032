//! The sizes of the chunks that histories are cut into.

pub const MAX_CHUNK: usize = 32;
/// How many items before a chunk count as recent ones.
pub const LEAD_IN: usize = 16;
/// Of a user's items outside a chunk, the mean takes a sample of at most this many.
pub const MAX_CONTEXT: usize = 128;

/// At most, the distinct items in the histories of a step of `positives`.
pub fn most_entries(positives: usize) -> usize {
    // A chunk with other entries than its own is at least half full, and a step cuts two chunks.
    (positives.div_ceil(MAX_CHUNK / 2) + 2) * (LEAD_IN + MAX_CHUNK + MAX_CONTEXT)
}

/// A user's only item has nothing to be predicted from.
pub fn trained_len(history: &[u32]) -> usize {
    if history.len() > 1 { history.len() } else { 0 }
}
