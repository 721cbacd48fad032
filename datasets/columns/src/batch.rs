//! Some rows of a table, whatever format they came from.

use std::borrow::Cow;
use std::ops::AddAssign;
use std::sync::Arc;

use crate::Location;
use crate::numeric::NumericColumns;

pub(crate) const MAX_ROW_BYTES: usize = 1 << 20;

/// A missing value is empty text. A number is text too, with the digits that were written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell<'a> {
    /// Unquoted text, around which spaces mean nothing.
    Bare(&'a [u8]),
    Text(&'a [u8]),
    /// A floating-point number so large that it may have lost digits.
    Rounded(&'a [u8]),
    /// Nanoseconds since 1970.
    Time(i64),
    /// A list, or another value that is no single one.
    Nested,
}

impl<'a> Cell<'a> {
    /// With a time in ISO 8601.
    #[inline]
    pub fn text(self) -> Cow<'a, [u8]> {
        match self {
            Self::Bare(text) | Self::Text(text) | Self::Rounded(text) => text.into(),
            Self::Time(nanos) => crate::dates::written(nanos).into_bytes().into(),
            Self::Nested => b"[...]".into(),
        }
    }

    /// For a look at the value: trimmed, and as well as it can be decoded.
    pub fn to_plain(self) -> String {
        String::from_utf8_lossy(&self.text()).trim().into()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Bare,
    Text,
    Rounded,
    Time,
    Nested,
}

/// Where a cell is in its batch's bytes.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub start: u32,
    pub end: u32,
    pub kind: Kind,
}

impl Span {
    #[inline]
    pub fn new(start: usize, end: usize, kind: Kind) -> Self {
        Self { start: start as u32, end: end as u32, kind }
    }
}

/// Lines that are no rows, and rows that were read in an unusual way.
#[derive(Clone, Copy, Default)]
pub struct PassedOver {
    pub empty: u64,
    /// Titles above the table, and comments.
    pub notes: u64,
    pub headers: u64,
    /// Lines that go on with a quoted cell of the line before.
    pub continued: u64,
    /// Rows in which a quote mark was taken as a character like any other.
    pub stray_quotes: u64,
}

impl AddAssign for PassedOver {
    fn add_assign(&mut self, more: Self) {
        self.empty += more.empty;
        self.notes += more.notes;
        self.headers += more.headers;
        self.continued += more.continued;
        self.stray_quotes += more.stray_quotes;
    }
}

/// What the batches of one pass over a part have in common.
#[derive(Default)]
pub(crate) struct Shape {
    pub place: String,
    pub unit: &'static str,
    /// By column, its place among a row's cells. It is empty if each is in its own place.
    pub slots: Vec<usize>,
    /// The columns from this one on have one value for the whole part.
    pub first_constant: usize,
    pub constants: Vec<String>,
}

#[derive(Default)]
pub struct Batch {
    pub(crate) bytes: Vec<u8>,
    /// Row after row.
    pub(crate) cells: Vec<Span>,
    /// It takes the place of `bytes` and `cells`.
    pub(crate) numeric: Option<NumericColumns>,
    /// For each row, where its cells start and end, and its line in the batch from 0.
    pub(crate) rows: Vec<[u32; 3]>,
    /// Rows that could not be split into cells: each one's line in the batch, and what is wrong.
    pub bad_rows: Vec<(u32, String)>,
    pub passed_over: PassedOver,
    pub(crate) lines: u32,
    /// It is known only once the batches before this one have been read.
    pub(crate) lines_before: u64,
    pub(crate) shape: Arc<Shape>,
}

impl Batch {
    /// Adds a row that comes from no file.
    pub fn push_row(&mut self, cells: impl Iterator<Item = impl AsRef<str>>) {
        let first = self.cells.len();
        for cell in cells {
            let start = self.bytes.len();
            self.bytes.extend_from_slice(cell.as_ref().as_bytes());
            self.cells.push(Span::new(start, self.bytes.len(), Kind::Text));
        }
        self.end_row(first);
        self.lines += 1;
    }

    #[inline]
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// The number of cells in a row of a ragged table.
    #[inline]
    pub fn width(&self, row: usize) -> usize {
        (self.rows[row][1] - self.rows[row][0]) as usize
    }

    /// The column must be one of those that were asked for.
    #[inline(always)]
    pub fn cell(&self, row: usize, column: usize) -> Cell<'_> {
        let Shape { slots, first_constant, constants, .. } = &*self.shape;
        if column >= *first_constant && !constants.is_empty() {
            return Cell::Text(constants[column - first_constant].as_bytes());
        }
        let slot = *slots.get(column).unwrap_or(&column);
        if let Some(numeric) = &self.numeric {
            return numeric.cell(row, slot);
        }
        let span = self.cells[self.rows[row][0] as usize + slot];
        let bytes = &self.bytes[span.start as usize..span.end as usize];
        match span.kind {
            Kind::Bare => Cell::Bare(bytes),
            Kind::Text => Cell::Text(bytes),
            Kind::Rounded => Cell::Rounded(bytes),
            Kind::Time => Cell::Time(i64::from_le_bytes(bytes.try_into().unwrap_or_default())),
            Kind::Nested => Cell::Nested,
        }
    }

    /// A column's whole numbers, with -1 for each cell that is not up to 16 digits and nothing else,
    /// or that has a zero in front.
    pub fn integers(&self, column: usize) -> Vec<i64> {
        if column >= self.shape.first_constant {
            return vec![-1; self.rows()];
        }
        let slot = *self.shape.slots.get(column).unwrap_or(&column);
        if let Some(numeric) = &self.numeric {
            return numeric.scaled(slot, 1);
        }
        let integer = |row: &[u32; 3]| {
            let Span { start, end, kind } = self.cells[row[0] as usize + slot];
            let (before, count) = (self.bytes[..end as usize].last_chunk::<16>()?, end - start);
            let is_plain = (1..=16).contains(&count) && matches!(kind, Kind::Bare | Kind::Text);
            (is_plain && (count == 1) | (self.bytes[start as usize] != b'0')).then_some(())?;
            let [high, low] = before.as_chunks().0 else { return None };
            let high = if count > 8 { last_digits(*high, count - 8)? } else { 0 };
            Some(high * 100_000_000 + last_digits(*low, count.min(8))?)
        };
        self.rows.iter().map(|row| integer(row).unwrap_or(-1)).collect()
    }

    /// If the column is held as numbers: each in tenths, or -1 where that is no whole number.
    pub fn tenths(&self, column: usize) -> Option<Vec<i64>> {
        let numeric = self.numeric.as_ref().filter(|_| column < self.shape.first_constant)?;
        Some(numeric.scaled(*self.shape.slots.get(column).unwrap_or(&column), 10))
    }

    /// A row's line in the batch.
    #[inline]
    pub fn line(&self, row: usize) -> u32 {
        self.rows[row][2]
    }

    pub fn location(&self, line: u32) -> Location {
        let number = self.lines_before + u64::from(line) + 1;
        Location { place: self.shape.place.clone(), unit: self.shape.unit, number }
    }

    /// Makes a row of the cells from `first` on.
    #[inline]
    pub(crate) fn end_row(&mut self, first: usize) {
        self.rows.push([first as u32, self.cells.len() as u32, self.lines]);
    }

    pub(crate) fn plain_rows(&self) -> Vec<Vec<String>> {
        let row = |row| (0..self.width(row)).map(|at| self.cell(row, at).to_plain()).collect();
        (0..self.rows()).map(row).collect()
    }
}

/// The value of the last 1 to 8 of the bytes, with no branch on how many they are.
#[inline(always)]
fn last_digits(bytes: [u8; 8], count: u32) -> Option<i64> {
    const ONES: u64 = u64::MAX / 255;
    let digits = (u64::from_le_bytes(bytes) ^ (ONES * 0x30)) & (u64::MAX << (64 - 8 * count));
    let pairs = digits.wrapping_mul(10).wrapping_add(digits >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = pairs.wrapping_mul(100).wrapping_add(pairs >> 16) & 0x0000_ffff_0000_ffff;
    let value = fours.wrapping_mul(10_000).wrapping_add(fours >> 32) as u32;
    ((digits.wrapping_add(ONES * 0x76) | digits) & (ONES * 0x80) == 0).then_some(value.into())
}
