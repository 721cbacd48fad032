//! Rows of separated text.

use super::columns::LISTS_FIX;
use super::layout::{Layout, filled_width};
use super::records::Records;
use super::rows::{Rows, Step};
use super::text::Text;
use crate::DataError;
use crate::error::{Location, shown};

pub(super) struct DelimitedRows<'a> {
    records: Records<'a>,
    layout: &'a Layout,
    /// A row has at least this many fields, and more only if they are empty.
    fewest_fields: usize,
    most_fields: usize,
}

impl<'a> DelimitedRows<'a> {
    /// Starts past any title rows and header.
    pub fn new<'t: 'a>(text: Text<'t>, layout: &'a Layout) -> Result<Self, DataError> {
        let mut records = Records::new(text.into_lines(), &layout.separator);
        for _ in 0..layout.title_rows + usize::from(layout.header) {
            records.advance()?;
        }
        let columns = &layout.columns;
        let used = (0..columns.width).rfind(|&column| columns.role_of(column).is_some());
        let named =
            if columns.names.is_empty() { columns.width } else { filled_width(&columns.names) };
        let fewest_fields = named.max(used.map_or(0, |last| last + 1));
        // Where the last column may be empty, a field too many may be a stray separator, which
        // has moved the cells after it.
        let last_is_filled = columns.role_of(fewest_fields - 1).is_some_and(|role| role != "title");
        let most_fields = if last_is_filled { usize::MAX } else { layout.usual_width };
        Ok(Self { records, layout, fewest_fields, most_fields })
    }

    #[cold]
    fn is_only_padded(&self) -> bool {
        let mut extra = self.records.fields().skip(self.fewest_fields);
        (self.fewest_fields..=self.most_fields).contains(&self.records.width())
            && extra.all(|field| field.trim_ascii().is_empty())
    }

    #[inline]
    fn has_header_words(&self) -> bool {
        let columns = &self.layout.columns;
        let is_name = |column: usize| {
            let cell = self.records.field(column).trim_ascii();
            // Numbers are the common case, and never a name.
            !cell.first().is_some_and(u8::is_ascii_digit)
                && columns.names.iter().any(|name| name.as_bytes() == cell)
        };
        is_name(columns.user) && is_name(columns.item)
    }

    #[cold]
    fn repeated_header(&self) -> Result<Step, DataError> {
        let names = self.layout.columns.names.iter().map(String::as_bytes);
        if self.records.fields().zip(names).all(|(field, name)| field.trim_ascii() == name) {
            return Ok(Step::Header);
        }
        Err(self.location().fault(
            "a second header has other columns than the first; keep the tables as separate files \
             in one folder",
        ))
    }
}

impl Rows for DelimitedRows<'_> {
    #[inline]
    fn advance(&mut self) -> Result<Step, DataError> {
        if !self.records.advance()? {
            return Ok(Step::End);
        }
        let row = || shown(self.records.raw());
        if self.records.is_misquoted() {
            return Ok(Step::Bad(format!("text follows a closing quote in {}", row())));
        }
        let (expected, found) = (self.layout.columns.width, self.records.width());
        if found != expected && !self.is_only_padded() {
            let hint = if self.layout.header { String::new() } else { format!(" ({LISTS_FIX})") };
            return Ok(Step::Bad(format!(
                "expected {expected} fields, found {found} in {}{hint}",
                row()
            )));
        }
        if self.has_header_words() { self.repeated_header() } else { Ok(Step::Row) }
    }

    #[inline]
    fn cell(&self, column: usize) -> &[u8] {
        self.records.field(column)
    }

    fn location(&self) -> Location {
        self.records.location()
    }

    fn is_exact(&self, column: usize) -> bool {
        self.records.is_quoted(column)
    }

    fn empty_rows(&self) -> u64 {
        self.records.empty_rows
    }
}
