//! The items' biases of a model that works them out from their counts, and never trains them.

use sparsemill_core::Result;
use sparsemill_store::tensors::ReadRows;

/// The trained tables, and the biases as one more, so that all are saved alike.
pub struct WithBiases<'a> {
    pub trained: &'a mut dyn ReadRows,
    pub table: usize,
    pub biases: Vec<f32>,
}

impl ReadRows for WithBiases<'_> {
    fn width(&self, table: usize) -> usize {
        if table == self.table { 1 } else { self.trained.width(table) }
    }

    fn gather(&mut self, table: usize, keys: &[u32]) -> Result<Vec<f32>> {
        match table {
            _ if table == self.table => {
                Ok(keys.iter().map(|&key| self.biases[key as usize]).collect())
            }
            _ => self.trained.gather(table, keys),
        }
    }
}
