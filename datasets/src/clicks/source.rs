//! Reads the parts of a click log, and samples them.

use sparsemill_columns::{Batch, HeaderHints, Options, Part, Table, numbers::is_value};
use sparsemill_core::settings::{ColumnChoice, DataSettings};

use super::schema::{Schema, column_names};
use crate::DataError;
use crate::ids::is_missing;
use crate::read::names::plain;
use crate::read::sample::{Sample, find, table_options};

/// Further parts are sampled until there are this many rows.
pub(super) const AMPLE_ROWS: usize = 4096;
const MAX_SAMPLED_PARTS: usize = 64;

/// Reads parts under a job's settings.
pub(super) struct Reader<'a> {
    settings: &'a DataSettings,
    /// Those that the settings or the model have for columns.
    names: Vec<&'a str>,
    pub keeps_empty_rows: bool,
}

impl<'a> Reader<'a> {
    pub fn new(settings: &'a DataSettings, schema: Option<&'a Schema>) -> Self {
        let (features, [.., label]) = (&settings.features, &settings.table.columns);
        let lists =
            [&features.categorical, &features.numeric, &features.ignore].into_iter().flatten();
        let chosen = lists.chain(features.multi.iter().map(|(column, _)| column)).chain([label]);
        let mut names = Vec::from_iter(chosen.filter_map(|choice| match choice {
            ColumnChoice::Name(name) => Some(name.as_str()),
            _ => None,
        }));
        let named = schema.into_iter().filter(|schema| schema.header);
        names.extend(named.flat_map(|schema| schema.columns.iter().map(String::as_str)));
        Self { settings, names, keeps_empty_rows: false }
    }

    /// `None` for a part with nothing in it. A part may have been cut from one of `earlier_width`.
    pub fn read<T>(
        &self,
        part: &Part,
        earlier_width: Option<usize>,
        read: impl FnOnce(Table) -> Result<T, DataError>,
    ) -> Result<Option<T>, DataError> {
        let options = Options {
            keeps_empty_rows: self.keeps_empty_rows,
            hints: Some(self),
            earlier_width,
            ..table_options(&self.settings.table)
        };
        part.read(&options, read)
    }

    /// The first rows of the first parts that have the same columns.
    pub fn sample(&self, parts: &[Part]) -> Result<Sample, DataError> {
        let mut all: Option<Sample> = None;
        for part in parts.iter().take(MAX_SAMPLED_PARTS) {
            let found = self.read(part, None, |table| {
                let (names, has_header) = (column_names(&table.names), table.form.has_header);
                Ok(Sample { place: part.place.clone(), names, has_header, rows: table.sample()? })
            })?;
            match (&mut all, found) {
                (Some(all), Some(found)) if all.names == found.names => all.rows.extend(found.rows),
                (None, found) => all = found,
                _ => {}
            }
            if all.as_ref().is_some_and(|all| all.rows.len() >= AMPLE_ROWS) {
                break;
            }
        }
        let empty = || DataError::unusable(&self.settings.source, "has no rows; check the export");
        all.filter(|all| !all.rows.is_empty()).ok_or_else(empty)
    }

    /// Gives each column that is empty in the sample its first values, however late they come.
    pub fn fill_gaps(&self, parts: &[Part], sample: &mut Sample) {
        /// Enough has been read, or there is a fault, which the reading of the rows will report.
        struct Done;
        impl From<sparsemill_columns::Error> for Done {
            fn from(_: sparsemill_columns::Error) -> Self {
                Self
            }
        }
        let is_gap = |&at: &usize| sample.cells(at).all(|cell| is_missing(cell.as_bytes()));
        let columns = Vec::from_iter((0..sample.names.len()).filter(is_gap));
        let (Sample { rows, names, .. }, mut filled) = (sample, vec![0; columns.len()]);
        let mut take = |batch: &Batch, ()| {
            for (&column, filled) in columns.iter().zip(&mut filled) {
                let cells = (0..batch.rows()).map(|row| batch.cell(row, column).text());
                let values = cells.filter(|cell| !is_missing(cell.trim_ascii()));
                for (row, value) in rows[*filled..].iter_mut().zip(values) {
                    row[column] = String::from_utf8_lossy(value.trim_ascii()).into();
                    *filled += 1;
                }
            }
            if filled.iter().all(|&count| count == rows.len()) { Err(Done) } else { Ok(()) }
        };
        for part in parts.iter().filter(|_| !columns.is_empty()) {
            let is_done = self.read(part, None, |table| {
                Ok(column_names(&table.names) == *names
                    && table.for_each(&columns, |_| (), &mut take).is_err())
            });
            if is_done.map_or(true, |is_done| is_done == Some(true)) {
                return;
            }
        }
    }
}

impl HeaderHints for Reader<'_> {
    /// A label's name may be one of its values too, but a header has no numbers and no repeats.
    fn is_header(&self, row: &[String]) -> bool {
        let is_new = |at: usize| row[at].is_empty() || !row[..at].contains(&row[at]);
        let known = row.iter().filter(|cell| self.is_name(cell)).count();
        (2 * known > row.len() || known > 0 && !row.iter().any(|cell| is_value(cell)))
            && (0..row.len()).all(is_new)
    }

    fn is_name(&self, cell: &str) -> bool {
        let cell = plain(cell);
        let is_label = ["label", "target"].contains(&&*cell);
        is_label
            || !is_value(&cell) && !cell.is_empty() && self.names.iter().any(|it| plain(it) == cell)
    }
}

/// A column of `data.keep` or `data.drop`, which goes by its name or else by its position.
pub(super) fn find_listed(names: &[String], column: &str) -> Option<usize> {
    let position = || column.parse::<usize>().ok()?.checked_sub(1).filter(|&at| at < names.len());
    find(names, &ColumnChoice::Name(column.into())).or_else(position)
}
