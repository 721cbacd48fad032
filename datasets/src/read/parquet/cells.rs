//! One Parquet column, a batch at a time, as the text that a CSV file would have.

use std::io::Write;

use parquet::basic::{ConvertedType, LogicalType, TimeUnit, Type as Physical};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{DataType, Int96};
use parquet::errors::ParquetError;
use parquet::schema::types::ColumnDescriptor;

use crate::read::dates::{DAY_NANOS, SECOND_NANOS};
use crate::read::lines::MAX_ROW_BYTES;

const JULIAN_DAY_OF_1970: i64 = 2_440_588;
const MAX_DECIMAL_DIGITS: i32 = 38;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Text, or a signed or floating-point number.
    Plain,
    Unsigned,
    Decimal {
        scale: usize,
    },
    Uuid,
    Flag,
    Time {
        unit_nanos: i64,
    },
}

impl Kind {
    /// `None` for lists, times of day and the like.
    pub fn of(column: &ColumnDescriptor) -> Option<Self> {
        use ConvertedType as Old;
        let time = |unit_nanos| Some(Self::Time { unit_nanos });
        match (column.logical_type_ref(), column.converted_type(), column.physical_type()) {
            _ if column.max_rep_level() > 0 => None,
            (_, _, Physical::BOOLEAN) => Some(Self::Flag),
            (_, _, Physical::INT96) => time(1),
            (Some(LogicalType::Timestamp(stamp)), ..) => match stamp.unit {
                TimeUnit::MILLIS => time(1_000_000),
                TimeUnit::MICROS => time(1_000),
                TimeUnit::NANOS => time(1),
            },
            (_, Old::TIMESTAMP_MILLIS, _) => time(SECOND_NANOS / 1_000),
            (_, Old::TIMESTAMP_MICROS, _) => time(1_000),
            (_, Old::DATE, _) => time(DAY_NANOS),
            (Some(LogicalType::Uuid), ..) => Some(Self::Uuid),
            (Some(LogicalType::Time(_) | LogicalType::Float16), ..) => None,
            (_, Old::TIME_MILLIS | Old::TIME_MICROS | Old::INTERVAL, _) => None,
            (_, Old::DECIMAL, _) => (column.type_precision() <= MAX_DECIMAL_DIGITS)
                .then(|| Self::Decimal { scale: column.type_scale().max(0) as usize }),
            (_, Old::UINT_8 | Old::UINT_16 | Old::UINT_32 | Old::UINT_64, _) => {
                Some(Self::Unsigned)
            }
            _ => Some(Self::Plain),
        }
    }

    pub fn suits(self, role: &str) -> bool {
        match self {
            Self::Time { .. } => role == "time",
            Self::Flag => role == "rating" || role == "like",
            _ => true,
        }
    }
}

pub(super) struct Cells {
    reader: Option<ColumnReader>,
    batch: Batch,
}

struct Batch {
    kind: Kind,
    /// The definition level of a value that is not null.
    full_level: i16,
    is_id: bool,
    text: Vec<u8>,
    cells: Vec<Cell>,
}

#[derive(Default)]
struct Cell {
    text: std::ops::Range<usize>,
    moment: Option<i64>,
    is_inexact: bool,
}

impl Cells {
    pub fn new(kind: Kind, full_level: i16, is_id: bool) -> Self {
        let batch = Batch { kind, full_level, is_id, text: Vec::new(), cells: Vec::new() };
        Self { reader: None, batch }
    }

    pub fn start_group(&mut self, reader: ColumnReader) {
        self.reader = Some(reader);
    }

    pub fn read(&mut self, rows: usize) -> Result<(), ParquetError> {
        use ColumnReader::*;
        let batch = &mut self.batch;
        match &mut self.reader {
            Some(Int32ColumnReader(reader)) => batch.fill(reader, rows, |batch, &value| {
                batch.integer(value.into(), value.cast_unsigned().into())
            }),
            Some(Int64ColumnReader(reader)) => batch
                .fill(reader, rows, |batch, &value| batch.integer(value, value.cast_unsigned())),
            Some(Int96ColumnReader(reader)) => batch.fill(reader, rows, |_, value| int96(value)),
            Some(FloatColumnReader(reader)) => batch.fill(reader, rows, |batch, value| {
                batch.float(value, (*value).into(), f32::MANTISSA_DIGITS)
            }),
            Some(DoubleColumnReader(reader)) => batch.fill(reader, rows, |batch, value| {
                batch.float(value, *value, f64::MANTISSA_DIGITS)
            }),
            Some(ByteArrayColumnReader(reader)) => {
                batch.fill(reader, rows, |batch, value| batch.bytes(value.data()))
            }
            Some(FixedLenByteArrayColumnReader(reader)) => {
                batch.fill(reader, rows, |batch, value| batch.bytes(value.data()))
            }
            Some(BoolColumnReader(reader)) => {
                batch.fill(reader, rows, |batch, &flag| batch.integer(flag.into(), flag.into()))
            }
            None => Err(general("a column is not of its stated type")),
        }
    }

    pub fn text(&self, row: usize) -> &[u8] {
        &self.batch.text[self.batch.cells[row].text.clone()]
    }

    pub fn moment(&self, row: usize) -> Option<i64> {
        self.batch.cells[row].moment
    }

    pub fn is_inexact_id(&self, row: usize) -> bool {
        self.batch.is_id && self.batch.cells[row].is_inexact
    }
}

impl Batch {
    /// `convert` adds a value's text to the batch.
    fn fill<T: DataType>(
        &mut self,
        reader: &mut ColumnReaderImpl<T>,
        rows: usize,
        convert: impl Fn(&mut Self, &T::T) -> Cell,
    ) -> Result<(), ParquetError> {
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        if reader.read_records(rows, Some(&mut levels), None, &mut values)?.0 != rows {
            return Err(general("a column is shorter than its row group"));
        }
        self.text.clear();
        self.cells.clear();
        let mut values = values.iter();
        for row in 0..rows {
            let is_null = levels.get(row).is_some_and(|&level| level < self.full_level);
            let value = if is_null { None } else { values.next() };
            let start = self.text.len();
            let cell = value.map(|value| convert(self, value)).unwrap_or_default();
            if self.text.len() - start > MAX_ROW_BYTES || self.text.len() > 256 * MAX_ROW_BYTES {
                return Err(general("its values are too long for ids or titles"));
            }
            self.cells.push(Cell { text: start..self.text.len(), ..cell });
        }
        Ok(())
    }

    fn integer(&mut self, signed: i64, unsigned: u64) -> Cell {
        let mut digits = itoa::Buffer::new();
        match self.kind {
            Kind::Time { unit_nanos } => return moment(signed.saturating_mul(unit_nanos)),
            Kind::Decimal { scale } => self.decimal(signed.into(), scale),
            Kind::Unsigned => self.text.extend(digits.format(unsigned).as_bytes()),
            Kind::Plain | Kind::Uuid | Kind::Flag => {
                self.text.extend(digits.format(signed).as_bytes())
            }
        }
        Cell::default()
    }

    /// A data frame turns a column of whole ids into floats when one is missing, and NaN is null.
    fn float(&mut self, written: impl std::fmt::Display, value: f64, bits: u32) -> Cell {
        if !value.is_nan() {
            // Writing to memory cannot fail.
            let _ = write!(self.text, "{written}");
        }
        Cell { is_inexact: value.abs() >= (1u64 << bits) as f64, ..Cell::default() }
    }

    fn bytes(&mut self, bytes: &[u8]) -> Cell {
        match self.kind {
            Kind::Decimal { scale } => {
                let sign = bytes.first().map_or(0, |&first| i128::from(first.cast_signed() >> 7));
                let value = bytes.iter().fold(sign, |value, &byte| value << 8 | i128::from(byte));
                self.decimal(value, scale);
            }
            Kind::Uuid if bytes.len() == 16 => {
                let groups = [0..4, 4..6, 6..8, 8..10, 10..16];
                let groups = groups.map(|group| crate::archive::hex(&bytes[group]));
                self.text.extend(groups.join("-").as_bytes());
            }
            _ => self.text.extend(bytes),
        }
        Cell::default()
    }

    /// With no zeros after the last digit that counts, so that a whole id has no point.
    fn decimal(&mut self, value: i128, scale: usize) {
        let digits = format!("{:01$}", value.unsigned_abs(), scale + 1);
        let (whole, fraction) = digits.split_at(digits.len() - scale);
        let fraction = fraction.trim_end_matches('0');
        let (sign, point) =
            (if value < 0 { "-" } else { "" }, if fraction.is_empty() { "" } else { "." });
        self.text.extend([sign, whole, point, fraction].concat().as_bytes());
    }
}

/// The library's own conversion wraps around outside the years 1678 to 2262.
fn int96(value: &Int96) -> Cell {
    let &[low, high, day] = value.data() else { return Cell::default() };
    let nanos = (u64::from(high) << 32 | u64::from(low)).cast_signed();
    let days = i64::from(day.cast_signed()) - JULIAN_DAY_OF_1970;
    moment(days.saturating_mul(DAY_NANOS).saturating_add(nanos))
}

fn moment(nanos: i64) -> Cell {
    Cell { moment: Some(nanos), ..Cell::default() }
}

fn general(problem: &str) -> ParquetError {
    ParquetError::General(problem.into())
}
