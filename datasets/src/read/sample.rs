//! The files of a table that is not of interactions, and the sample by which its columns are judged.

use std::path::{Path, PathBuf};

use sparsemill_columns::{Options, listed};
use sparsemill_core::settings::{ColumnChoice, DataSettings, TableSettings};

use super::locate::{Input, TableFiles};
use super::names::called;
use super::parts::Parts;
use crate::DataError;

pub(crate) struct Files(TableFiles);

impl Files {
    pub fn locate(path: &Path) -> Result<Self, DataError> {
        match Input::locate(path)? {
            Input::Table(files) => Ok(Self(files)),
            Input::Split(_) => {
                Err(DataError::unusable(path.display(), "holds ratings, and no table with a label"))
            }
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.0.parts.iter().map(|(_, path)| path.clone())
    }

    /// In the order of their names, with `part2` before `part10`.
    pub fn parts(&self, settings: &DataSettings) -> Result<Parts, DataError> {
        let mut parts = Parts::of(&self.0, &settings.table)?;
        parts.tables.sort_by_cached_key(|part| natural_order(&part.place));
        Ok(parts)
    }
}

/// A key that sorts `part2` before `part10`.
pub(crate) fn natural_order(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let digits = |run: &[u8]| if run[0].is_ascii_digit() { run.len() } else { 0 };
    runs.map(|run| (digits(run), run.to_vec())).collect()
}

pub(crate) fn table_options(table: &TableSettings) -> Options<'_> {
    Options {
        separator: table.separator.as_deref(),
        header: table.header,
        encoding: table.encoding.as_deref(),
        quoting: table.quoting,
        guesses_header: true,
        ..Options::default()
    }
}

pub(crate) struct Sample {
    /// Of the first part.
    pub place: String,
    pub names: Vec<String>,
    pub has_header: bool,
    pub rows: Vec<Vec<String>>,
}

impl Sample {
    pub fn cells(&self, column: usize) -> impl Iterator<Item = &str> {
        self.rows.iter().map(move |row| row.get(column).map_or("", String::as_str))
    }

    /// The column that the setting `key` names.
    pub fn find(&self, key: &str, choice: &ColumnChoice) -> Result<usize, DataError> {
        find(&self.names, choice).ok_or_else(|| {
            let wanted = match choice {
                ColumnChoice::Name(name) => format!("{name:?}"),
                ColumnChoice::Index(at) => (at + 1).to_string(),
                _ => "at all".into(),
            };
            let fix = match self.has_header {
                true => format!("it has {}", listed(&self.names)),
                false => {
                    format!("it has {} and no header, so give positions from 1", self.names.len())
                }
            };
            self.fault(format!("has no column {wanted} for {key}; {fix}"))
        })
    }

    pub fn fault(&self, problem: impl Into<String>) -> DataError {
        DataError::unusable(&self.place, problem)
    }
}

pub(crate) fn find(names: &[String], choice: &ColumnChoice) -> Option<usize> {
    match choice {
        ColumnChoice::Name(name) => match called(names, name)[..] {
            [only] => Some(only),
            _ => None,
        },
        &ColumnChoice::Index(at) => (at < names.len()).then_some(at),
        _ => None,
    }
}
