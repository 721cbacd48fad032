//! Cuts text into lines of bounded length, at LF, CRLF or a lone CR.

use std::io::{BufRead, BufReader, Read};

use super::part::damaged;
use crate::DataError;
use crate::error::Location;

pub(super) const MAX_ROW_BYTES: usize = 1 << 20;
const BUFFER_BYTES: usize = 1 << 16;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Some old programs end a file with Ctrl-Z.
const END_MARK: &[u8] = b"\x1a";

pub(super) struct Lines<'a> {
    place: &'a str,
    reader: BufReader<Box<dyn Read + 'a>>,
    /// One line, or the several of a row that was extended, less the last line end.
    row: Vec<u8>,
    first_line: u64,
    lines_read: u64,
    is_after_cr: bool,
    pub has_dropped_mark: bool,
}

impl<'a> Lines<'a> {
    pub fn new(place: &'a str, reader: impl Read + 'a) -> Self {
        let reader = BufReader::with_capacity(BUFFER_BYTES, Box::new(reader) as Box<dyn Read>);
        Self {
            place,
            reader,
            row: Vec::new(),
            first_line: 0,
            lines_read: 0,
            is_after_cr: false,
            has_dropped_mark: false,
        }
    }

    /// Starts a row with the next line; false at the end of the text.
    #[inline]
    pub fn advance(&mut self) -> Result<bool, DataError> {
        self.row.clear();
        self.first_line = self.lines_read + 1;
        let more = self.append_line()?;
        // Files that were joined keep their marks.
        if self.row.starts_with(BYTE_ORDER_MARK) {
            self.row.drain(..BYTE_ORDER_MARK.len());
            self.has_dropped_mark = true;
        } else if self.row == END_MARK {
            self.row.clear();
        }
        Ok(more)
    }

    /// Adds the next line to the row.
    pub fn extend(&mut self) -> Result<bool, DataError> {
        self.row.push(b'\n');
        self.append_line()
    }

    /// For a text whose start has no rows, which must not pass as empty if it has some later.
    pub fn expect_blank(mut self) -> Result<(), DataError> {
        while self.advance()? {
            if self.row.iter().any(u8::is_ascii_alphanumeric) {
                return Err(self
                    .location()
                    .fault("the first row is too far down; delete the empty ones"));
            }
        }
        Ok(())
    }

    #[inline]
    pub fn row(&self) -> &[u8] {
        &self.row
    }

    /// Where the row starts.
    pub fn location(&self) -> Location {
        Location { place: self.place.into(), unit: "line", number: self.first_line }
    }

    #[inline]
    fn append_line(&mut self) -> Result<bool, DataError> {
        let start = self.row.len();
        self.lines_read += 1;
        loop {
            let buffer = self.reader.fill_buf().map_err(|cause| damaged(self.place, &cause))?;
            let Some(&first) = buffer.first() else { return Ok(self.row.len() > start) };
            if std::mem::take(&mut self.is_after_cr) && first == b'\n' {
                self.reader.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let length = end.unwrap_or(buffer.len());
            self.row.extend_from_slice(&buffer[..length]);
            self.is_after_cr = end.is_some_and(|end| buffer[end] == b'\r');
            self.reader.consume(length + usize::from(end.is_some()));
            if self.row.len() > MAX_ROW_BYTES {
                return Err(self.location().fault(format!(
                    "the row is longer than {MAX_ROW_BYTES} bytes; look for a missing line end or \
                     closing quote"
                )));
            }
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}
