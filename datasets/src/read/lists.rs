//! Text in which each line is a user, and then that user's items.

use sparsemill_core::settings::TableSettings;

use super::columns::{Columns, is_time};
use super::layout::{SAMPLE_ROWS, SEPARATORS, take_declared_separator};
use super::names::{Role, recognize};
use super::records::{BLANKS, Records};
use super::rows::{Rows, Step};
use super::text::Text;
use crate::DataError;
use crate::error::{Location, shown};

/// A header further down than this is taken for a user who has such a name.
const MAX_TITLE_ROWS: usize = 5;

/// Gives each item of a line as a row of a user and an item.
pub(super) struct ListRows<'a> {
    records: Records<'a>,
    /// The current item's place in the line.
    field: usize,
    lines_without_items: u64,
    pub separator: String,
    pub header: bool,
}

impl<'a> ListRows<'a> {
    pub fn open(
        mut text: Text<'a>,
        settings: &TableSettings,
    ) -> Result<(Self, Columns), DataError> {
        let (place, declared) = (text.place, take_declared_separator(&mut text.head));
        let unusable = |problem| DataError::unusable(place, problem);
        let separator = match settings.separator.clone().or(declared) {
            Some(separator) => separator,
            None => detect_separator(&text).map_err(unusable)?.into(),
        };
        let lines = sample(&text, &separator);
        if are_rows(&lines) {
            return Err(unusable(
                "has one interaction on each line, with other columns; remove data.layout".into(),
            ));
        }
        let header = lines.iter().take(MAX_TITLE_ROWS).position(|line| is_header(line));
        let header = settings.header.map_or(header, |has| has.then(|| header.unwrap_or(0)));
        let mut records = Records::new(text.into_lines(), &separator);
        for _ in 0..header.map_or(0, |title_rows| title_rows + 1) {
            records.advance()?;
        }
        let columns = Columns::assign(&[], 2, &[], &Default::default()).map_err(unusable)?;
        let (field, header) = (records.width(), header.is_some());
        Ok((Self { records, field, lines_without_items: 0, separator, header }, columns))
    }

    /// Spreadsheets pad the shorter lines with empty fields.
    fn next_item(&self) -> Option<usize> {
        let is_filled = |&at: &usize| !self.records.field(at).trim_ascii().is_empty();
        (self.field + 1..self.records.width()).find(is_filled)
    }

    fn field_of(&self, column: usize) -> usize {
        if column == 0 { 0 } else { self.field }
    }
}

impl Rows for ListRows<'_> {
    fn advance(&mut self) -> Result<Step, DataError> {
        let mut next = self.next_item();
        while next.is_none() {
            if !self.records.advance()? {
                return Ok(Step::End);
            }
            if self.records.is_misquoted() {
                self.field = self.records.width();
                let line = shown(self.records.raw());
                return Ok(Step::Bad(format!("text follows a closing quote in {line}")));
            }
            self.field = 0;
            let is_comment = self.records.raw().starts_with(b"# ");
            next = self.next_item().filter(|_| !is_comment);
            self.lines_without_items += u64::from(next.is_none());
        }
        self.field = next.unwrap_or_default();
        Ok(Step::Row)
    }

    fn cell(&self, column: usize) -> &[u8] {
        self.records.field(self.field_of(column))
    }

    fn location(&self) -> Location {
        self.records.location()
    }

    fn is_exact(&self, column: usize) -> bool {
        self.records.is_quoted(self.field_of(column))
    }

    fn empty_rows(&self) -> u64 {
        self.records.empty_rows + self.lines_without_items
    }
}

/// The first lines' fields that are not empty. A fault is left for the reading to report.
fn sample(text: &Text<'_>, separator: &str) -> Vec<Vec<String>> {
    let (mut records, mut lines) = (Records::new(text.head_lines(), separator), Vec::new());
    while lines.len() < SAMPLE_ROWS && records.advance().unwrap_or(false) {
        let fields = records.fields().map(|field| String::from_utf8_lossy(field).trim().to_owned());
        lines.push(fields.filter(|field| !field.is_empty()).collect());
    }
    lines
}

fn detect_separator(text: &Text<'_>) -> Result<&'static str, String> {
    let samples = SEPARATORS.map(|separator| (separator, sample(text, separator)));
    // Ids may hold spaces, so a mark comes first if it is also found between the items.
    let fit = |(separator, lines): &&(&str, Vec<Vec<String>>)| {
        let wider_than = |width| lines.iter().filter(|line| line.len() > width).count();
        let is_mark = *separator != BLANKS;
        let splits_items = 2 * wider_than(1) > lines.len() && wider_than(2) > 0;
        (splits_items && is_mark, lines.iter().map(Vec::len).sum::<usize>(), is_mark)
    };
    let (separator, lines) = samples.iter().max_by_key(fit).unwrap_or(&samples[0]);
    let others = SEPARATORS.iter().filter(|&other| other != separator && *other != BLANKS);
    for other in others {
        let mixed = lines.iter().filter(|line| line.iter().any(|id| id.contains(other)));
        if 2 * mixed.count() > lines.len() {
            return Err(format!(
                "has both {separator:?} and {other:?} in its lines; put the same separator after \
                 the user and between the items, or set data.separator if the other is part of the ids"
            ));
        }
    }
    Ok(separator)
}

/// `user:7` is an id, though `user:token` would be a column's name.
fn names(role: Role, field: &str) -> bool {
    !field.contains(|c: char| c.is_ascii_digit()) && recognize(role, field).is_some()
}

fn is_header(line: &[String]) -> bool {
    line.len() > 1 && names(Role::User, &line[0])
}

/// Whether the lines are a table with more than ids in it, which must not pass as items.
fn are_rows(lines: &[Vec<String>]) -> bool {
    let Some(first) = lines.first() else { return false };
    let names_value = |field: &String| names(Role::Rating, field) || names(Role::Time, field);
    let repeats_user = lines.windows(2).filter(|pair| pair[0].first() == pair[1].first());
    let is_even = first.len() > 2 && lines.iter().all(|line| line.len() == first.len());
    let is_timed =
        |line: &Vec<String>| !is_time(&line[1]) && line[2..].iter().any(|id| is_time(id));
    is_header(first) && first.iter().any(names_value)
        || is_even && (2 * repeats_user.count() > lines.len() || lines.iter().all(is_timed))
}
