//! Turns a batch of cells into rows of words, on any core.

use std::borrow::Cow;

use sparsemill_columns::dates::{self, Date};
use sparsemill_columns::{Batch, Cell, Table, listed, shown};
use sparsemill_core::settings::{ColumnChoice, TableSettings};

use super::blocks::{self, Row};
use super::key::{absorb, seed_of};
use super::schema::{Schema, column_names};
use super::source::find_listed;
use crate::DataError;
use crate::ids::is_missing;
use crate::read::filters::{ValueList, is_same};
use crate::read::numbers;
use crate::read::sample::find;

const MAX_VALUES_IN_CELL: usize = 1024;

/// Where a schema's columns are in one part.
pub(super) struct Parser<'a> {
    schema: &'a Schema,
    /// Each with whether it has decimal commas.
    numeric: Vec<(usize, bool)>,
    /// Each with the seed of its keys.
    categorical: Vec<(usize, u64)>,
    multi: Vec<(usize, u64)>,
    /// `None` for rows that are only to be scored.
    label: Option<usize>,
    /// The values of the label that are positive, if `data.keep` lists them.
    pub positives: Option<&'a [String]>,
    filters: Vec<ValueList>,
}

#[derive(Default)]
pub(super) struct Parsed {
    pub words: Vec<u64>,
    /// For each row that is kept, its place in the batch, its label's place in `labels`, and a hash.
    pub rows: Vec<(usize, usize, u64)>,
    pub labels: Vec<Vec<u8>>,
    /// Each with its line in the batch.
    pub bad_rows: Vec<(u32, String)>,
    pub rows_left_out: u64,
}

impl<'a> Parser<'a> {
    /// `filters` are given if the rows are to have labels. `earlier` has the names of the part before.
    pub fn new(
        (table, place): (&Table, &str),
        schema: &'a Schema,
        filters: Option<&'a TableSettings>,
        earlier: &mut Option<Vec<String>>,
    ) -> Result<Self, DataError> {
        let fault = |problem: String| DataError::unusable(place, problem);
        let names = names_in(table, schema, earlier.take()).map_err(fault)?;
        let names = earlier.insert(names);
        let lacks = |column: &str, role: &str| {
            let (column, all) = (shown(column.as_bytes()), listed(names));
            fault(format!("lacks the column {column}, {role}; it has {all}"))
        };
        let place_of = |column: &str| {
            find(names, &ColumnChoice::Name(column.into()))
                .ok_or_else(|| lacks(column, "a feature"))
        };
        let keyed = |column: &str| Ok((place_of(column)?, seed_of(column)));
        let numeric = schema.numeric.iter().map(|it| Ok((place_of(&it.column)?, it.decimal_comma)));
        let mut parser = Self {
            schema,
            numeric: numeric.collect::<Result<_, DataError>>()?,
            categorical: schema
                .categorical
                .iter()
                .map(|it| keyed(it))
                .collect::<Result<_, DataError>>()?,
            multi: schema
                .multi
                .iter()
                .map(|it| keyed(&it.column))
                .collect::<Result<_, DataError>>()?,
            label: None,
            positives: None,
            filters: Vec::new(),
        };
        parser.find_decimal_marks(table)?;
        let Some(settings) = filters else { return Ok(parser) };
        let label =
            place_of(&schema.label.column).map_err(|_| lacks(&schema.label.column, "the label"))?;
        parser.label = Some(label);
        for (lists, keeps) in [(&settings.keep, true), (&settings.drop, false)] {
            for (name, values) in lists {
                let role = "which data.keep or data.drop names";
                match find_listed(names, name).ok_or_else(|| lacks(name, role))? {
                    column if keeps && column == label => parser.positives = Some(values),
                    column => {
                        parser.filters.push(ValueList { column, values: values.clone(), keeps })
                    }
                }
            }
        }
        Ok(parser)
    }

    /// For rows whose cells are the features, in their order.
    pub fn of_features(schema: &'a Schema) -> Self {
        let mut places = 0..;
        let numeric = places.by_ref().take(schema.numeric.len()).map(|at| (at, false)).collect();
        let keyed = schema.features().skip(schema.numeric.len()).map(seed_of);
        let mut categorical = Vec::from_iter(places.zip(keyed));
        let multi = categorical.split_off(schema.categorical.len());
        Self {
            schema,
            numeric,
            categorical,
            multi,
            label: None,
            positives: None,
            filters: Vec::new(),
        }
    }

    /// A column that does not show its mark has that of the others, or else the one that goes with
    /// the separator: semicolons are there to leave the comma to the numbers.
    fn find_decimal_marks(&mut self, table: &Table) -> Result<(), DataError> {
        if table.form.separator.is_none() {
            self.numeric.iter_mut().for_each(|(_, has_commas)| *has_commas = false);
        } else if !self.numeric.is_empty() {
            let sample = table.sample()?;
            let cells =
                |at: usize| sample.iter().filter_map(move |row| row.get(at).map(|it| &**it));
            let of_all = numbers::mark_among(self.numeric.iter().flat_map(|&(at, _)| cells(at)));
            for (at, has_commas) in &mut self.numeric {
                let usual = match table.form.separator.as_deref() {
                    Some(",") => false,
                    Some(";") if cells(*at).any(|cell| cell.contains(',')) => true,
                    _ => *has_commas,
                };
                *has_commas = numbers::mark_among(cells(*at)).or(of_all).unwrap_or(usual);
            }
        }
        Ok(())
    }

    /// Those whose cells are needed.
    pub fn columns(&self) -> Vec<usize> {
        let keyed = self.categorical.iter().chain(&self.multi).map(|&(at, _)| at);
        let others = self.filters.iter().map(|list| list.column).chain(self.label);
        keyed.chain(self.numeric.iter().map(|&(at, _)| at)).chain(others).collect()
    }

    pub fn parse(&self, batch: &Batch) -> Parsed {
        let mut parsed = Parsed { bad_rows: batch.bad_rows.clone(), ..Parsed::default() };
        parsed.words.reserve(batch.rows() * (1 + self.schema.features().count()));
        for row in 0..batch.rows() {
            let is_left_out = |ValueList { column, values, keeps }: &ValueList| {
                let cell = batch.cell(row, *column).text();
                values.iter().any(|value| is_same(cell.trim_ascii(), value)) != *keeps
            };
            if self.filters.iter().any(is_left_out) {
                parsed.rows_left_out += 1;
                continue;
            }
            let start = parsed.words.len();
            if let Err(problem) = self.append(batch, row, &mut parsed.words) {
                parsed.words.truncate(start);
                parsed.bad_rows.push((batch.line(row), problem));
                continue;
            }
            let label = self.label.map_or(Cow::default(), |at| batch.cell(row, at).text());
            let known = parsed.labels.iter().take(8).position(|known| **known == *label);
            let label = known.unwrap_or_else(|| {
                parsed.labels.push(label.into());
                parsed.labels.len() - 1
            });
            parsed.rows.push((row, label, blocks::end_row(&mut parsed.words[start..])));
        }
        parsed.bad_rows.sort_by_key(|(line, _)| *line);
        parsed
    }

    fn append(&self, batch: &Batch, row: usize, words: &mut Vec<u64>) -> Result<(), String> {
        words.push(0);
        for (&(at, has_commas), numeric) in self.numeric.iter().zip(&self.schema.numeric) {
            let cell = batch.cell(row, at).text();
            let number = numbers::parse(cell.trim_ascii(), has_commas).ok_or_else(|| {
                let (cell, column) = (shown(&cell), shown(numeric.column.as_bytes()));
                format!("{cell} is not a finite number, and {column} is a numeric feature unless data.features.categorical lists it")
            })?;
            words.push(number.to_bits());
        }
        let text_of = |at: usize| match batch.cell(row, at) {
            Cell::Nested => Err("a feature is a list; join its values with |"),
            cell => Ok(cell.text()),
        };
        for &(at, seed) in &self.categorical {
            let text = text_of(at)?;
            let value = value_of(&text);
            words.push(absorb(seed, time_in(value).as_ref().map_or(value, String::as_bytes)));
        }
        for (&(at, seed), multi) in self.multi.iter().zip(&self.schema.multi) {
            let (cell, start) = (text_of(at)?, words.len());
            let cell = String::from_utf8_lossy(&cell);
            let values = cell.split(&multi.separator).map(|value| value_of(value.as_bytes()));
            words.push(0);
            words.extend(values.filter(|value| !value.is_empty()).map(|value| absorb(seed, value)));
            if words.len() == start + 1 {
                words.push(absorb(seed, b""));
            }
            words[start] = (words.len() - start - 1) as u64;
            if words[start] > MAX_VALUES_IN_CELL as u64 {
                let column = shown(multi.column.as_bytes());
                return Err(format!("{column} has more than {MAX_VALUES_IN_CELL} values"));
            }
        }
        Ok(())
    }

    pub fn rows_of<'w>(&self, parsed: &'w Parsed) -> impl Iterator<Item = Row<'w>> {
        let sizes = [self.numeric.len(), self.categorical.len()];
        blocks::rows_in(&parsed.words).map(move |words| Row::new(words, sizes, false))
    }
}

/// One spelling for a value that programs write in several: `7.0` is `7`, `TRUE` is `true`, and a
/// missing value is empty.
#[inline]
fn value_of(cell: &[u8]) -> &[u8] {
    match cell.trim_ascii() {
        text if is_missing(text) => b"",
        b"True" | b"TRUE" => b"true",
        b"False" | b"FALSE" => b"false",
        [whole @ .., b'.' | b',', b'0'] | [whole @ .., b'.' | b',', b'0', b'0']
            if is_whole_number(whole) =>
        {
            whole
        }
        text => text,
    }
}

/// One spelling for a time in ISO 8601, which a typed column and a text give differently: in UTC, and
/// at midnight only the date.
#[inline]
fn time_in(value: &[u8]) -> Option<String> {
    let [_, _, _, _, b'-', _, _, b'-', _, _, b'T' | b' ', _, _, b':', ..] = value else {
        return None;
    };
    let Date::YearFirst(nanos) = dates::parse(str::from_utf8(value).ok()?, false)? else {
        return None;
    };
    Some(dates::written(nanos).trim_end_matches("T00:00:00Z").into())
}

fn is_whole_number(text: &[u8]) -> bool {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    !digits.is_empty() && digits.iter().all(u8::is_ascii_digit)
}

/// What the part's columns go by. With no header they are the schema's, perhaps without its label.
fn names_in(
    table: &Table,
    schema: &Schema,
    earlier: Option<Vec<String>>,
) -> Result<Vec<String>, String> {
    let (own, width) = (column_names(&table.names), table.names.len());
    if table.form.has_header && schema.header {
        return Ok(own);
    }
    let unlabelled = schema.columns.iter().filter(|column| **column != schema.label.column);
    let usual = [schema.columns.clone(), unlabelled.cloned().collect()];
    let mut known = earlier.into_iter().chain(usual.into_iter().filter(|_| !schema.header));
    known.find(|names| names.len() == width).ok_or_else(|| match schema.header {
        true => format!(
            "has no header with the columns {}; add one, or set data.header to true",
            listed(&schema.columns)
        ),
        false => {
            format!("has {width} columns, but the training rows have {}", schema.columns.len())
        }
    })
}
