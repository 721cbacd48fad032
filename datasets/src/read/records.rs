//! Cuts lines into rows and fields.
//!
//! The `csv` crate would not do: it cannot split on `::`, has no bound on a row's length, and
//! reads past a stray quote without a word.

use std::ops::Range;

use super::lines::Lines;
use crate::DataError;
use crate::error::Location;

/// As a separator, any run of spaces and tabs.
pub(super) const BLANKS: &str = " ";

/// Where the scan of a row with quotes in it stands.
#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    FieldStart,
    Bare,
    Open,
    Closed,
    /// In blanks after a closing quote.
    Trailing,
}

/// A cursor over the rows that are not empty.
pub(super) struct Records<'a> {
    lines: Lines<'a>,
    separator: Box<[u8]>,
    splits_at_blanks: bool,
    heeds_quotes: bool,
    /// The row's fields with their quoting undone.
    unquoted: Vec<u8>,
    /// Whether each field was in quotes; empty if the fields lie in the row as written.
    quoted: Vec<bool>,
    fields: Vec<Range<usize>>,
    misquoted: bool,
    pub empty_rows: u64,
}

impl<'a> Records<'a> {
    pub fn new(lines: Lines<'a>, separator: &str) -> Self {
        Self {
            lines,
            separator: separator.as_bytes().into(),
            splits_at_blanks: separator == BLANKS,
            heeds_quotes: true,
            unquoted: Vec::new(),
            quoted: Vec::new(),
            fields: Vec::new(),
            misquoted: false,
            empty_rows: 0,
        }
    }

    pub fn ignore_quotes(&mut self) {
        self.heeds_quotes = false;
    }

    /// Moves to the next row; false at the end of the text.
    #[inline]
    pub fn advance(&mut self) -> Result<bool, DataError> {
        while self.lines.advance()? {
            self.quoted.clear();
            self.misquoted = false;
            if self.splits_at_blanks || !self.split_plain() {
                self.split_quoted()?;
            }
            if self.misquoted || self.fields().any(|field| !field.trim_ascii().is_empty()) {
                return Ok(true);
            }
            self.empty_rows += 1;
        }
        Ok(false)
    }

    #[inline]
    pub fn width(&self) -> usize {
        self.fields.len()
    }

    #[inline]
    pub fn field(&self, index: usize) -> &[u8] {
        let bytes = if self.quoted.is_empty() { self.raw() } else { &self.unquoted };
        &bytes[self.fields[index].clone()]
    }

    pub fn fields(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.width()).map(|index| self.field(index))
    }

    pub fn is_quoted(&self, index: usize) -> bool {
        self.quoted.get(index) == Some(&true)
    }

    /// Whether text follows a closing quote, which makes the fields unreliable.
    #[inline]
    pub fn is_misquoted(&self) -> bool {
        self.misquoted
    }

    /// The row as written, less its line end.
    #[inline]
    pub fn raw(&self) -> &[u8] {
        self.lines.row()
    }

    pub fn location(&self) -> Location {
        self.lines.location()
    }

    /// The fast path, which gives up at the first quote.
    #[inline]
    fn split_plain(&mut self) -> bool {
        self.fields.clear();
        let (raw, lead, length) = (self.lines.row(), self.separator[0], self.separator.len());
        let mut start = 0;
        for (at, &byte) in raw.iter().enumerate() {
            if byte == b'"' && self.heeds_quotes {
                return false;
            }
            if byte == lead
                && (length == 1 || at >= start && raw[at..].starts_with(&self.separator))
            {
                self.fields.push(start..at);
                start = at + length;
            }
        }
        self.fields.push(start..raw.len());
        true
    }

    /// Quoting as in RFC 4180, so a field may run over several lines. Blanks may surround quotes.
    fn split_quoted(&mut self) -> Result<(), DataError> {
        self.fields.clear();
        self.unquoted.clear();
        let mut state = self.scan(0, Quoting::FieldStart);
        while state == Quoting::Open {
            let resume = self.raw().len();
            let more = self.lines.extend()?;
            state = self.scan(resume, state);
            // Not a row to skip: there is no telling how many rows the quote has swallowed.
            if !more || self.misquoted {
                return Err(self
                    .location()
                    .fault("a quote is opened and not closed; close or remove it"));
            }
        }
        self.end_field(state);
        Ok(())
    }

    fn scan(&mut self, mut at: usize, mut state: Quoting) -> Quoting {
        use Quoting::*;
        while let Some(&byte) = self.raw().get(at) {
            let is_blank = matches!(byte, b' ' | b'\t');
            let separates =
                || byte == self.separator[0] && self.raw()[at..].starts_with(&self.separator);
            if state != Open && (self.splits_at_blanks && is_blank || separates()) {
                self.end_field(state);
                (at, state) = (at + self.separator.len(), FieldStart);
                continue;
            }
            let (next, keep) = match (state, byte) {
                (FieldStart, b'"') => {
                    self.unquoted.truncate(self.field_start());
                    (Open, false)
                }
                (FieldStart, _) if is_blank => (FieldStart, true),
                (Open, b'"') => (Closed, false),
                (Open, _) | (Closed, b'"') => (Open, true),
                (Closed | Trailing, _) if is_blank => (Trailing, false),
                _ => (Bare, true),
            };
            self.misquoted |= matches!(state, Closed | Trailing) && next == Bare;
            self.unquoted.extend(keep.then_some(byte));
            (at, state) = (at + 1, next);
        }
        state
    }

    fn field_start(&self) -> usize {
        self.fields.last().map_or(0, |field| field.end)
    }

    fn end_field(&mut self, state: Quoting) {
        if !(self.splits_at_blanks && state == Quoting::FieldStart) {
            self.fields.push(self.field_start()..self.unquoted.len());
            self.quoted.push(matches!(state, Quoting::Closed | Quoting::Trailing));
        }
    }
}
