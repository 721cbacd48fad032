//! Parts of tables as named tensors, and safetensors files of them.

mod output;

use std::ops::Range;
use std::path::PathBuf;

use safetensors::Dtype;
use sparsemill_core::{Failure, Result};

pub use self::output::Output;

const CHUNK_FLOATS: usize = 1 << 20;

/// Reads weights, wherever they are kept.
pub trait ReadRows {
    fn width(&self, table: usize) -> usize;

    /// The weights of these rows of a table, one row after the other.
    fn gather(&mut self, table: usize, keys: &[u32]) -> Result<Vec<f32>>;

    fn read(&mut self, table: usize, keys: Range<u32>) -> Result<Vec<f32>> {
        self.gather(table, &Vec::from_iter(keys))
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
        tensor.for_each_row(source, |row| match row.iter().all(|value| value.is_finite()) {
            true => file.write(row),
            false => Err(Failure::diverged(format_args!("{} holds NaN or infinity", tensor.name))),
        })?;
    }
    file.finish()
}
