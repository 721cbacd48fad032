//! A table with open keys that is in this process's memory, and that any number of threads may read.

use sparsemill_kernels::Rows;

use crate::KeyIndex;

const PREFETCH_ROWS_AHEAD: usize = 16;

#[derive(Clone, Copy)]
pub struct KeyedRows<'a> {
    pub index: &'a KeyIndex,
    pub rows: Rows<'a>,
}

impl KeyedRows<'_> {
    /// The weights of `keys`, with zeros for those that have no row.
    pub fn look_up(&self, keys: &[u64]) -> Vec<f32> {
        let (mut slots, width) = (Vec::new(), self.rows.width());
        self.index.find_all(keys, &mut slots);
        let mut weights = Vec::with_capacity(keys.len() * width);
        for (at, &slot) in slots.iter().enumerate() {
            slots.get(at + PREFETCH_ROWS_AHEAD).into_iter().for_each(|&it| self.rows.prefetch(it));
            match slot {
                KeyIndex::ABSENT => weights.resize(weights.len() + width, 0.0),
                _ => weights.extend_from_slice(self.rows.weights(slot)),
            }
        }
        weights
    }
}
