//! Parts of tables as named tensors, and safetensors files of them.

mod output;

use std::ops::Range;
use std::path::PathBuf;

use safetensors::Dtype;
use sparsemill_core::{Failure, Result};

pub use self::output::Output;
use crate::KeyedRows;

const CHUNK_FLOATS: usize = 1 << 20;
const NO_OPEN_KEYS: &str = "open keys were asked of weights that have none";

/// Reads weights, wherever they are kept.
pub trait ReadRows {
    fn width(&self, table: usize) -> usize;

    /// The weights of these rows of a table, one row after the other.
    fn gather(&mut self, table: usize, keys: &[u32]) -> Result<Vec<f32>>;

    fn read(&mut self, table: usize, keys: Range<u32>) -> Result<Vec<f32>> {
        self.gather(table, &Vec::from_iter(keys))
    }

    /// As `gather`, for a table with open keys. A key that has no row gives zeros, and gets none.
    fn look_up(&mut self, _table: usize, _keys: &[u64]) -> Result<Vec<f32>> {
        Err(Failure::run(NO_OPEN_KEYS))
    }

    /// Such a table, if it is in this process's memory.
    fn in_memory(&mut self, _table: usize) -> Option<KeyedRows<'_>> {
        None
    }

    /// How many rows a table with open keys has.
    fn count_keys(&mut self, _table: usize) -> Result<u64> {
        Err(Failure::run(NO_OPEN_KEYS))
    }

    /// One of `parts` parts of those rows' keys. Together they are in one order, whatever the
    /// number of parts and the sharding.
    fn list_keys(&mut self, _table: usize, _part: u64, _parts: u64) -> Result<Vec<u64>> {
        Err(Failure::run(NO_OPEN_KEYS))
    }
}

/// Some columns of some rows of a table.
pub struct Tensor {
    pub name: String,
    pub dimensions: Vec<usize>,
    pub table: usize,
    /// With `None`, the whole table counts as one long row.
    pub rows: Option<Range<u32>>,
    pub columns: Range<usize>,
}

impl Tensor {
    /// Gives `take` the values row by row, so that no table has to be in memory whole.
    pub fn for_each_row(
        &self,
        source: &mut dyn ReadRows,
        mut take: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let (width, columns) = (source.width(self.table), self.columns.clone());
        let Some(rows) = &self.rows else {
            let rows = (columns.start / width) as u32..columns.end.div_ceil(width) as u32;
            return take(&source.read(self.table, rows)?[columns.start % width..][..columns.len()]);
        };
        let chunk_rows = CHUNK_FLOATS.div_ceil(width);
        rows.clone().step_by(chunk_rows).try_for_each(|first| {
            let keys = first..first.saturating_add(chunk_rows as u32).min(rows.end);
            let floats = source.read(self.table, keys)?;
            floats.chunks(width).try_for_each(|row| take(&row[columns.clone()]))
        })
    }
}

/// Refuses weights that are not finite.
pub fn write_tensors(path: PathBuf, tensors: &[Tensor], source: &mut dyn ReadRows) -> Result<()> {
    let mut file = Output::create(path)?;
    file.tensor_header(tensors.iter().map(|t| (&*t.name, Dtype::F32, t.dimensions.clone())))?;
    for tensor in tensors {
        tensor.for_each_row(source, |row| file.write_weights(&tensor.name, row))?;
    }
    file.finish()
}
