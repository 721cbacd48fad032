//! Works out a text table's separator, title rows and header from its first rows.

use std::cmp::Reverse;
use std::collections::HashSet;

use sparsemill_core::settings::{ColumnChoice, TableSettings};

use super::columns::{Choices, Columns, LISTS_FIX, is_value, names_role};
use super::names::Role;
use super::records::{BLANKS, Records};
use super::text::Text;
use crate::DataError;
use crate::error::shown;

pub(super) const SEPARATORS: [&str; 6] = ["\t", ",", "::", ";", "|", BLANKS];
pub(super) const SAMPLE_ROWS: usize = 100;

pub(super) struct Layout {
    pub separator: String,
    /// Rows above the table that are not empty.
    pub title_rows: usize,
    pub header: bool,
    /// The number of fields in most rows, empty ones at the end included.
    pub usual_width: usize,
    pub columns: Columns,
}

impl Layout {
    /// `None` if the text has no rows. A part with no header may take the `earlier` part's.
    pub fn detect(
        text: &mut Text<'_>,
        settings: &TableSettings,
        earlier: Option<&Columns>,
    ) -> Result<Option<Self>, DataError> {
        let declared = take_declared_separator(&mut text.head);
        let unusable = |problem| DataError::unusable(text.place, problem);
        let candidates = match settings.separator.as_deref().or(declared.as_deref()) {
            Some(separator) => vec![separator],
            None => SEPARATORS.to_vec(),
        };
        let take = |separator| Sample::take(text, separator, settings);
        let mut samples: Vec<Sample> = candidates.into_iter().map(take).collect();
        if samples.iter().any(|sample| sample.rows.is_empty() && sample.fault.is_none()) {
            return Ok(None);
        }
        // Split at its tab alone, a user with a tab and a list of numbers would pass for a row.
        let has_number_lists = samples.iter().any(|sample| {
            sample.is_lists() && sample.rows.iter().flatten().all(|id| id.parse::<u64>().is_ok())
        });
        // Tabs are blanks too, but where they separate, spaces do not.
        if samples.iter().any(|sample| sample.separator == "\t" && sample.fit().splits_most_rows) {
            samples.retain(|sample| sample.separator != BLANKS);
        }
        samples.sort_by_cached_key(|sample| Reverse(sample.fit()));
        let best = samples.remove(0);
        if has_number_lists || best.is_lists() {
            return Err(unusable(format!("has lines of many different lengths; {LISTS_FIX}")));
        }
        if best.agreeing == 0 {
            return Err(best.into_failure(text.place));
        }
        if let Some(second) = samples.first().filter(|second| second.fit() == best.fit()) {
            let (one, other) = (best.separator, second.separator);
            return Err(unusable(format!(
                "could be split at {one:?} or {other:?}; set data.separator"
            )));
        }
        best.layout(settings, earlier).map(Some).map_err(unusable)
    }
}

/// Excel's `sep=;` on the first line. The line is left empty, so that line numbers hold.
pub(super) fn take_declared_separator(head: &mut Vec<u8>) -> Option<String> {
    let end = memchr::memchr2(b'\r', b'\n', head)?;
    let line = str::from_utf8(&head[..end]).ok()?.trim_matches('"');
    let (word, marks) = line.split_once('=')?;
    let mark = marks.chars().next().filter(|&mark| !mark.is_alphanumeric() && mark != '"')?;
    word.eq_ignore_ascii_case("sep").then(|| mark.to_string()).inspect(|_| drop(head.drain(..end)))
}

/// The first rows, as one separator splits them.
struct Sample<'a> {
    separator: &'a str,
    rows: Vec<Vec<String>>,
    /// The commonest number of fields above one, and how many rows have it.
    width: usize,
    agreeing: usize,
    /// The row that names both a user and an item column.
    named_header: Option<usize>,
    /// What ended the sample early.
    fault: Option<DataError>,
}

/// Greater is better, in the order of the fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    splits_something: bool,
    has_named_header: bool,
    splits_most_rows: bool,
    has_values_after_ids: bool,
    /// Ids and titles often hold spaces.
    is_not_blanks: bool,
    agreeing: usize,
    /// Ids often hold the other separators, and never a tab.
    is_tab: bool,
    width: usize,
}

impl<'a> Sample<'a> {
    fn take(text: &Text<'_>, separator: &'a str, settings: &TableSettings) -> Self {
        let mut records = Records::new(text.head_lines(), separator);
        let (mut rows, mut fault) = (Vec::<Vec<String>>::new(), None);
        while rows.len() < SAMPLE_ROWS {
            if !records.advance().map_err(|error| fault = Some(error)).unwrap_or(false) {
                break;
            }
            rows.push(records.fields().map(|f| String::from_utf8_lossy(f).trim().into()).collect());
        }
        let count = |width| rows.iter().filter(|row| row.len() == width).count();
        // Reversed so that a tie goes to the earlier row, and the later one is reported as bad.
        let widths = rows.iter().rev().map(Vec::len).filter(|&width| width > 1);
        let width = widths.max_by_key(|&width| count(width)).unwrap_or(0);
        let mut sample =
            Self { separator, width, agreeing: count(width), rows, named_header: None, fault };
        if settings.header != Some(false) {
            sample.named_header = sample.find_named_header(&settings.columns);
        }
        sample
    }

    fn find_named_header(&self, choices: &Choices) -> Option<usize> {
        // Split at blanks, a title or an item's name may have the words of a header in it.
        let is_prose = |row: &Vec<String>| {
            self.separator == BLANKS && (row.len() != self.width || holds_separator(row))
        };
        let names_ids = |&at: &usize| {
            let row = &self.rows[at];
            let names = |role| names_role(row, role, choices);
            row.len() > 1 && !is_prose(row) && names(Role::User) && names(Role::Item)
        };
        let mut headers = (0..self.rows.len()).filter(names_ids).peekable();
        let first = *headers.peek()?;
        Some(headers.find(|&at| self.rows[at].len() == self.width).unwrap_or(first))
    }

    /// Whether the rows differ in length too much for a table, and each starts with another id.
    fn is_lists(&self) -> bool {
        let has_column_names = self.named_header.is_some_and(|at| self.rows[at].len() > 2);
        let rows = Vec::from_iter(self.rows.iter().filter(|row| !is_remark(row)));
        let widths = HashSet::<usize>::from_iter(rows.iter().map(|row| row.len()));
        let users = HashSet::<&String>::from_iter(rows.iter().map(|row| &row[0]));
        let uneven = rows.iter().filter(|row| row.len() != self.width).count();
        !has_column_names
            && users.len() == rows.len()
            && widths.len() > 2
            && 4 * uneven > rows.len()
    }

    fn fit(&self) -> Fit {
        let is_blanks = self.separator == BLANKS;
        let has_value = |row: &&Vec<String>| {
            row.get(2).is_some_and(|cell| is_value(cell))
                && !(is_blanks && holds_separator(&row[..2]))
        };
        Fit {
            splits_something: self.agreeing > 0,
            has_named_header: self.named_header.is_some(),
            splits_most_rows: 2 * self.agreeing > self.rows.len(),
            has_values_after_ids: 2 * self.rows.iter().filter(has_value).count() > self.rows.len(),
            is_not_blanks: !is_blanks,
            agreeing: self.agreeing,
            is_tab: self.separator == "\t",
            width: self.width,
        }
    }

    fn into_failure(self, place: &str) -> DataError {
        self.fault.unwrap_or_else(|| {
            let row = self.rows.first().map(|row| row.concat()).unwrap_or_default();
            let problem = format!(
                "has only one field in {}; it needs a user and an item, so set data.separator to \
                 what is between them",
                shown(row.as_bytes())
            );
            DataError::unusable(place, problem)
        })
    }

    fn layout(
        &self,
        settings: &TableSettings,
        earlier: Option<&Columns>,
    ) -> Result<Layout, String> {
        let header = self.named_header.or_else(|| self.find_other_header(settings));
        let remarks = || self.rows.iter().take_while(|row| is_remark(row)).count();
        let title_rows = header.unwrap_or_else(remarks);
        let body = &self.rows[title_rows + usize::from(header.is_some())..];
        if self.rows[..title_rows].iter().any(|row| is_like(row, body.first())) {
            return Err("has rows of data above its header; move the header to the top, or set \
                        data.header to false"
                .into());
        }
        let usual = body.iter().filter(|row| row.len() == self.width);
        let filled_width = usual.map(|row| filled_width(row)).max().unwrap_or(self.width).max(2);
        let columns = match (header.map(|at| &self.rows[at]), earlier) {
            (Some(names), _) => Columns::assign(names, names.len(), body, &settings.columns)?,
            (None, Some(earlier)) if (filled_width..=self.width).contains(&earlier.width) => {
                earlier.clone()
            }
            (None, _) => Columns::assign(&[], filled_width, body, &settings.columns)?,
        };
        let (separator, usual_width) = (self.separator.into(), self.width);
        Ok(Layout { separator, title_rows, header: header.is_some(), usual_width, columns })
    }

    /// Words above numbers are a header even if none of them is known, and must not pass as ids.
    fn find_other_header(&self, settings: &TableSettings) -> Option<usize> {
        let is_full = |row: &Vec<String>| row.len() == self.width && filled_width(row) > 1;
        let at = self.rows.iter().position(is_full)?;
        let first = &self.rows[at];
        let body: Vec<_> = self.rows[at + 1..].iter().filter(|row| is_full(row)).collect();
        let is_above_values = |column: usize| {
            let values = body.iter().filter(|row| is_value(&row[column])).count();
            !first[column].is_empty() && values > 0 && 10 * values >= 9 * body.len()
        };
        let recurs = |column: usize| body.iter().any(|row| row[column] == first[column]);
        let is_known = |column: usize| {
            let name = &first[column..=column];
            Role::ALL.iter().any(|&role| names_role(name, role, &settings.columns))
                && !recurs(column)
        };
        let is_by_name =
            settings.columns.iter().any(|choice| matches!(choice, ColumnChoice::Name(_)));
        let is_header = !first.iter().any(|cell| is_value(cell))
            && (is_by_name || (0..self.width).any(|at| is_known(at) || is_above_values(at)));
        settings.header.unwrap_or(is_header).then_some(at)
    }
}

/// A comment, or words in one cell. An id may start with `#` too, but not with `# `.
fn is_remark(row: &[String]) -> bool {
    let is_alone = filled_width(row) == 1 && (row[0].starts_with('#') || row[0].contains(' '));
    is_alone || row[0] == "#" || row[0].starts_with("# ")
}

fn holds_separator(cells: &[String]) -> bool {
    cells.iter().any(|cell| SEPARATORS[..5].iter().any(|separator| cell.contains(separator)))
}

/// The number of cells, less empty ones at the end.
pub(super) fn filled_width(row: &[String]) -> usize {
    row.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
}

/// Whether `row` has numbers just where a row of data has them, and starts as that does.
fn is_like(row: &[String], data: Option<&Vec<String>>) -> bool {
    let shape = |row: &[String]| Vec::from_iter(row.iter().map(|c| (c.is_empty(), is_value(c))));
    let is_label = row[0].ends_with(':') || row[0].starts_with('#');
    !is_label
        && row.iter().any(|cell| is_value(cell))
        && data.is_some_and(|data| shape(data) == shape(row))
}
