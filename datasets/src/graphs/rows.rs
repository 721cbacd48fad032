//! What both readers do with a batch of rows: find the bad ones, and read the features.

use sparsemill_columns::{Batch, Table, shown};

use crate::DataError;
use crate::read::numbers;

/// A row's line in its batch, and what is wrong with it.
pub(super) type Fault = (u32, String);

/// Reads `columns`. `parse` runs on all cores, and `take` gets its results in order. Any row that
/// cannot be split into the table's cells is an error, since a row stands for a node or an edge.
pub(super) fn for_each_batch<T: Send>(
    table: Table,
    columns: &[usize],
    parse: impl Fn(&Batch) -> Result<T, Fault> + Sync,
    mut take: impl FnMut(&Batch, T) -> Result<(), Fault>,
) -> Result<(), DataError> {
    let consume = |batch: &Batch, parsed: Result<T, Fault>| {
        let first_fault = match (batch.bad_rows.first(), parsed) {
            (Some(bad), Err(other)) => Err(bad.clone().min(other)),
            (Some(bad), Ok(_)) => Err(bad.clone()),
            (None, parsed) => parsed.and_then(|parsed| take(batch, parsed)),
        };
        first_fault.map_err(|(line, problem)| DataError::from(batch.location(line).fault(problem)))
    };
    table.for_each(columns, parse, consume).map(drop)
}

/// Row after row. Each column comes with whether it has decimal commas.
pub(super) fn features(batch: &Batch, columns: &[(usize, bool)]) -> Result<Vec<f32>, Fault> {
    let mut values = Vec::with_capacity(batch.rows() * columns.len());
    for row in 0..batch.rows() {
        for &(column, has_commas) in columns {
            let cell = batch.cell(row, column).text();
            let number = numbers::parse(cell.trim_ascii(), has_commas).or_else(|| flag(&cell));
            let problem = match number.map(|number| number as f32) {
                Some(value) if value.is_finite() => {
                    // Adding zero makes -0 and 0 the same bits.
                    values.push(value + 0.0);
                    continue;
                }
                Some(value) if value.is_nan() => "has no value; fill it in".into(),
                _ => format!(
                    "is {}, which is no number that a float holds; correct it",
                    shown(&cell)
                ),
            };
            let fix = "or list the column in data.features.ignore";
            return Err((
                batch.line(row),
                format!("the feature in column {} {problem}, {fix}", column + 1),
            ));
        }
    }
    Ok(values)
}

fn flag(cell: &[u8]) -> Option<f64> {
    let words = [&b"false"[..], b"true"];
    words.iter().position(|word| cell.trim_ascii().eq_ignore_ascii_case(word)).map(|at| at as f64)
}
