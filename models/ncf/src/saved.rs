//! NCF's weights in a saved model.

use sparsemill_core::Result;
use sparsemill_ranking::saved::SavedRecommender;

use crate::shape::{ITEMS, Shape, TABLES, USERS};

/// The weights of each table, in the model's own order, for `threads` threads to score with. The
/// dense ones are not padded.
pub fn read_tables(
    saved: &SavedRecommender,
    shape: &Shape,
    threads: usize,
) -> Result<[Vec<f32>; TABLES]> {
    let rows = saved.rows();
    let [users, items] = [USERS, ITEMS].map(|table| (rows[table] as usize, shape.row_width()));
    // A thread has the dense weights in two layouts, and room for their gradient. A product has the
    // items in two layouts.
    let for_product = if shape.tower_columns == 0 { 2 * items.0 * items.1 } else { 0 };
    saved.check_fits((threads * 3 * shape.dense_len() + for_product) * size_of::<f32>())?;
    saved.tables(shape.tensors(rows.map(|rows| 0..rows)), [users, items, (1, shape.dense_len())])
}
