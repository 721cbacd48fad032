//! Cuts text into rows and fields.
//!
//! The `csv` crate would not do: it cannot split on `::`, has no bound on a row's length, and
//! reads past a stray quote without a word.

use std::io::{BufRead, BufReader, Read};
use std::ops::Range;

use super::text::damaged;
use crate::DataError;

pub(super) const MAX_ROW_BYTES: usize = 1 << 20;
const BUFFER_BYTES: usize = 1 << 16;

pub(super) type Separator = &'static str;

/// Where the scan of a row with quotes in it stands.
#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    FieldStart,
    Bare,
    Open,
    Closed,
}

/// A cursor over the rows that are not empty.
pub(super) struct Records<R> {
    place: String,
    reader: BufReader<R>,
    separator: &'static [u8],
    lines_read: u64,
    first_line: u64,
    /// The row as written, less its line end.
    raw: Vec<u8>,
    /// The row's fields with their quoting undone; empty if it had no quotes.
    unquoted: Vec<u8>,
    fields: Vec<Range<usize>>,
    misquoted: bool,
}

impl<R: Read> Records<R> {
    pub fn new(place: String, reader: R, separator: Separator) -> Self {
        Self {
            place,
            reader: BufReader::with_capacity(BUFFER_BYTES, reader),
            separator: separator.as_bytes(),
            lines_read: 0,
            first_line: 0,
            raw: Vec::new(),
            unquoted: Vec::new(),
            fields: Vec::new(),
            misquoted: false,
        }
    }

    /// Moves to the next row; false at the end of the text.
    pub fn advance(&mut self) -> Result<bool, DataError> {
        loop {
            self.raw.clear();
            self.unquoted.clear();
            self.misquoted = false;
            self.first_line = self.lines_read + 1;
            if !self.append_line()? {
                return Ok(false);
            }
            if !self.split_plain() {
                self.split_quoted()?;
            }
            if self.misquoted || self.fields().any(|field| !field.trim_ascii().is_empty()) {
                return Ok(true);
            }
        }
    }

    #[inline]
    pub fn width(&self) -> usize {
        self.fields.len()
    }

    #[inline]
    pub fn field(&self, index: usize) -> &[u8] {
        let bytes = if self.unquoted.is_empty() { &self.raw } else { &self.unquoted };
        &bytes[self.fields[index].clone()]
    }

    pub fn fields(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.width()).map(|index| self.field(index))
    }

    /// Whether text follows a closing quote, which makes the fields unreliable.
    pub fn is_misquoted(&self) -> bool {
        self.misquoted
    }

    pub fn raw(&self) -> &[u8] {
        &self.raw
    }

    pub fn place(&self) -> &str {
        &self.place
    }

    /// The line on which the row starts, from 1.
    pub fn line(&self) -> u64 {
        self.first_line
    }

    pub fn fault(&self, problem: impl Into<String>) -> DataError {
        DataError::BadLine { place: self.place.clone(), line: self.line(), problem: problem.into() }
    }

    fn append_line(&mut self) -> Result<bool, DataError> {
        let mut bounded = self.reader.by_ref().take(MAX_ROW_BYTES as u64 + 1);
        let read = bounded.read_until(b'\n', &mut self.raw);
        let count = read.map_err(|cause| damaged(&self.place, &cause))?;
        if self.raw.len() > MAX_ROW_BYTES {
            return Err(self.fault(format!(
                "the row is longer than {MAX_ROW_BYTES} bytes; look for a missing line end or \
                 closing quote"
            )));
        }
        while self.raw.pop_if(|byte| matches!(byte, b'\n' | b'\r')).is_some() {}
        self.lines_read += 1;
        Ok(count > 0)
    }

    /// The fast path, which gives up at the first quote.
    fn split_plain(&mut self) -> bool {
        self.fields.clear();
        let (lead, length) = (self.separator[0], self.separator.len());
        let mut start = 0;
        for (at, &byte) in self.raw.iter().enumerate() {
            if byte == b'"' {
                return false;
            }
            if byte == lead
                && (length == 1 || at >= start && self.raw[at..].starts_with(self.separator))
            {
                self.fields.push(start..at);
                start = at + length;
            }
        }
        self.fields.push(start..self.raw.len());
        true
    }

    /// Quoting as in RFC 4180, so a field may run over several lines.
    fn split_quoted(&mut self) -> Result<(), DataError> {
        self.fields.clear();
        let mut state = self.scan(0, Quoting::FieldStart);
        while state == Quoting::Open {
            let resume = self.raw.len();
            self.raw.push(b'\n');
            let more = self.append_line()?;
            state = self.scan(resume, state);
            // Not a row to skip: there is no telling how many rows the quote has swallowed.
            if !more || self.misquoted {
                return Err(self.fault("a quote is opened and not closed; close or remove it"));
            }
        }
        self.end_field();
        Ok(())
    }

    fn scan(&mut self, mut at: usize, mut state: Quoting) -> Quoting {
        while let Some(&byte) = self.raw.get(at) {
            if state != Quoting::Open && self.raw[at..].starts_with(self.separator) {
                self.end_field();
                (at, state) = (at + self.separator.len(), Quoting::FieldStart);
                continue;
            }
            let (next, keep) = match (state, byte) {
                (Quoting::FieldStart, b'"') => (Quoting::Open, false),
                (Quoting::Open, b'"') => (Quoting::Closed, false),
                (Quoting::Open, _) | (Quoting::Closed, b'"') => (Quoting::Open, true),
                _ => (Quoting::Bare, true),
            };
            self.misquoted |= state == Quoting::Closed && next == Quoting::Bare;
            self.unquoted.extend(keep.then_some(byte));
            (at, state) = (at + 1, next);
        }
        state
    }

    fn end_field(&mut self) {
        let start = self.fields.last().map_or(0, |field| field.end);
        self.fields.push(start..self.unquoted.len());
    }
}
