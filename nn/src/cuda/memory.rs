//! How much of a GPU's memory a step takes.

use sparsemill_core::settings::{Precision, Settings};
use sparsemill_worker::{Table, TableKind};

use super::contrast::{CHUNK_LOGITS, chunk_rows};
use super::queue::STAGING_BUFFERS;
use crate::negatives::NegativeSampler;

/// Few queries list more negatives than this.
const LISTED: usize = 1000;
/// What the other lists have for each row of a tensor, in words.
const WORDS_PER_ROW: usize = 8;

/// An estimate for `Model::gpu_bytes`, for data with so many positives and items. `pooled_entries`
/// bounds the entries in the histories of a number of positives.
pub fn memory_bytes(
    (settings, tables): (&Settings, &[Table]),
    (positives, items): (usize, u32),
    pooled_entries: impl Fn(usize) -> usize,
) -> usize {
    let queries = settings.groups_per_step().min(positives);
    let (negatives, entries) = (NegativeSampler::count(settings, items), pooled_entries(queries));
    let touched = tables.iter().map(|table| match table.kind {
        TableKind::Dense => (table.rows as usize, table.spec.width),
        _ => (table.step_keys.min(table.rows as usize), table.spec.width),
    });
    let sparse = tables.iter().filter(|table| table.kind != TableKind::Dense);
    let width = sparse.map(|table| table.spec.width).max().unwrap_or(0);
    // Rows, queries, targets and negatives each have a gradient, and so has each entry.
    let matrices = touched.chain([(2 * queries + negatives, width), (entries.div_ceil(2), width)]);
    let tensors = matrices.map(|(rows, width)| 2 * rows * (width + WORDS_PER_ROW)).sum::<usize>();
    let logits = 2 * chunk_rows(queries, negatives, CHUNK_LOGITS) * negatives;
    let words = tensors + logits + STAGING_BUFFERS * queries * negatives.min(LISTED);
    // A buffer that grows takes up to a quarter more than it needs.
    (words + words / 4) * size_of::<f32>()
}

/// What so many floats of layers' tensors take, with their room to grow and any copies in bf16.
pub fn layer_bytes(settings: &Settings, floats: usize) -> usize {
    let float_bytes = if settings.train.precision == Precision::Bf16 { 6 } else { 4 };
    (floats + floats / 4) * float_bytes
}
