//! Rows that come from a request, and not from a file.

use std::borrow::Cow;
use std::collections::BTreeSet;

use sparsemill_columns::{Batch, shown};
use sparsemill_core::settings::ColumnChoice;

use super::blocks::Row;
use super::parse::Parser;
use super::schema::Schema;
use crate::read::sample::find;

const MAX_COLUMNS: usize = 2048;

pub enum Field {
    /// Empty for a missing value.
    One(String),
    Many(Vec<String>),
}

/// Each column's name and value. One that other rows have may be left out, and is then missing.
pub type Record = Vec<(String, Field)>;

/// Gives `take` every row, or none if one is bad. The error begins with the field, as `rows[2]`.
pub fn for_each_record(
    schema: &Schema,
    records: &[Record],
    take: impl FnMut(Row),
) -> Result<(), String> {
    let names = BTreeSet::from_iter(records.iter().flatten().map(|(name, _)| name));
    if names.len() > MAX_COLUMNS {
        return Err(format!("rows has more than {MAX_COLUMNS} columns; send only the features"));
    }
    let (names, mut features) = (Vec::from_iter(names.into_iter().cloned()), Vec::new());
    let first_multi = schema.numeric.len() + schema.categorical.len();
    for (at, column) in schema.features().enumerate().filter(|_| !records.is_empty()) {
        let place = names.iter().position(|name| name == column);
        let place = place.or_else(|| find(&names, &ColumnChoice::Name(column.into())));
        let name = &names[place.ok_or_else(|| {
            format!(
                "rows lacks the column {}; give it null if it has no value",
                shown(column.as_bytes())
            )
        })?];
        features.push((name, at.checked_sub(first_multi).map(|at| &*schema.multi[at].separator)));
    }
    let mut batch = Batch::default();
    for (number, record) in records.iter().enumerate() {
        let cells = features.iter().map(|&(name, separator)| {
            match (record.iter().find(|(own, _)| own == name), separator) {
                (None, _) => Ok(Cow::default()),
                (Some((_, Field::One(text))), _) => Ok(text.into()),
                (Some((_, Field::Many(values))), Some(separator)) => {
                    Ok(values.join(separator).into())
                }
                _ => Err(format!(
                    "rows[{number}]: {} takes one value, and no list",
                    shown(name.as_bytes())
                )),
            }
        });
        batch.push_row(cells.collect::<Result<Vec<Cow<str>>, _>>()?.into_iter());
    }
    let parser = Parser::of_features(schema);
    let parsed = parser.parse(&batch);
    if let Some((number, problem)) = parsed.bad_rows.first() {
        return Err(format!("rows[{number}]: {problem}"));
    }
    parser.rows_of(&parsed).for_each(take);
    Ok(())
}
