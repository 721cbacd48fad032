//! Parquet and Arrow files, which the libraries both give as Arrow's record batches.

use std::fs::File;
use std::io::{BufReader, Seek, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{
    Array, ArrayRef, RecordBatch, RecordBatchReader, downcast_integer_array,
    downcast_temporal_array,
};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, DataType, FieldRef, Schema, TimeUnit};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type as Physical;
use parquet::errors::ParquetError;

use crate::batch::{Batch, Kind, MAX_ROW_BYTES, Span};
use crate::bytes::{FREE_BYTES, MAX_EXPANSION};
use crate::dates::{DAY_NANOS, SECOND_NANOS};
use crate::error::{Error, guarded};
use crate::numeric::NumericColumns;
use crate::part::{Part, SizeCheck};
use crate::records::{Split, too_long};

const BATCH_ROWS: usize = 8192;
/// A dictionary lets a small file repeat a long value in every row.
const MAX_BATCH_BYTES: usize = 256 * MAX_ROW_BYTES;
/// What a row counts for against the limit on expansion, since a run of them takes no room.
const BYTES_PER_ROW: u64 = 4;
const FILE_MARK: &[u8] = b"ARROW1\0\0";
/// Each message of an Arrow stream starts with it.
const MESSAGE_MARK: [u8; 4] = [0xff; 4];

pub(crate) struct Arrays<'a> {
    part: &'a Part,
    file: File,
    check_size: SizeCheck<'a>,
    /// `None` for an Arrow file.
    parquet: Option<ArrowReaderMetadata>,
    pub format: &'static str,
    /// A field of a struct is named as in `user.id`.
    pub names: Vec<String>,
}

pub(crate) fn format_of(start: &[u8]) -> Option<&'static str> {
    match start {
        // In text, an id that starts with these letters goes on with a printable one.
        [b'P', b'A', b'R', b'1', next, ..] if next.is_ascii_control() && *next != b'\t' => {
            Some("Parquet")
        }
        _ => (start.starts_with(FILE_MARK) || start.starts_with(&MESSAGE_MARK)).then_some("Arrow"),
    }
}

impl<'a> Arrays<'a> {
    pub fn open(part: &'a Part, format: &'static str) -> Result<Self, Error> {
        let (file, check_size) = part.container()?;
        let mut arrays = Self { part, file, check_size, parquet: None, format, names: Vec::new() };
        if format == "Parquet" {
            let metadata = guarded(&part.place, format, || parquet_metadata(&arrays.file))?;
            let leaves = metadata.parquet_schema().columns().iter();
            arrays.names = leaves.map(|leaf| leaf.path().string()).collect();
            arrays.parquet = Some(metadata);
        } else {
            (arrays.check_size)(declared_bytes(&arrays.file))?;
            let schema =
                guarded(&part.place, format, || arrays.reader(&[])?.schema().normalize(".", None))?;
            arrays.names = schema.fields().iter().map(|field| field.name().clone()).collect();
        }
        Ok(arrays)
    }

    /// The first rows, less the columns that would expand beyond the limit.
    pub fn sample(&self) -> Result<Batch, Error> {
        let mut free_bytes = FREE_BYTES;
        let is_small = |&column: &usize| {
            let (packed, unpacked) = self.sizes(column);
            let left = free_bytes
                .checked_sub(unpacked.saturating_sub(packed.saturating_mul(MAX_EXPANSION)));
            left.inspect(|left| free_bytes = *left).is_some()
        };
        let small = Vec::from_iter((0..self.names.len()).filter(is_small));
        let Some(first) = self.slices(&small)?.next() else { return Ok(Batch::default()) };
        Ok(split(&first?, &Vec::from_iter(self.names.iter().map(String::as_str)), true).batch)
    }

    pub fn batches(
        &self,
        columns: &[usize],
    ) -> Result<impl Iterator<Item = Result<RecordBatch, Error>> + Send + use<'a>, Error> {
        let groups = self.parquet.iter().flat_map(|it| it.metadata().row_groups());
        let rows =
            groups.map(|group| group.num_rows().unsigned_abs().saturating_mul(BYTES_PER_ROW));
        (self.check_size)(
            columns.iter().map(|&at| self.sizes(at).1).chain(rows).fold(0, u64::saturating_add),
        )?;
        self.slices(columns)
    }

    /// The packed and unpacked bytes of a Parquet column.
    fn sizes(&self, column: usize) -> (u64, u64) {
        let groups = self.parquet.iter().flat_map(|it| it.metadata().row_groups());
        let add = |sum: u64, size: i64| sum.saturating_add(size.unsigned_abs());
        groups.filter_map(|group| group.columns().get(column)).fold((0, 0), |sums, chunk| {
            (add(sums.0, chunk.compressed_size()), add(sums.1, chunk.uncompressed_size()))
        })
    }

    fn slices(
        &self,
        columns: &[usize],
    ) -> Result<impl Iterator<Item = Result<RecordBatch, Error>> + Send + use<'a>, Error> {
        let (place, format) = (self.part.place.as_str(), self.format);
        let mut reader = guarded(place, format, || self.reader(columns))?;
        let mut rest = RecordBatch::new_empty(Schema::empty().into());
        let mut next = move || {
            while rest.num_rows() == 0 {
                let Some(batch) = reader.next() else { return Ok(None) };
                rest = batch?.normalize(".", None)?;
            }
            let count = rest.num_rows().min(BATCH_ROWS);
            let first = rest.slice(0, count);
            rest = rest.slice(count, rest.num_rows() - count);
            Ok::<_, ArrowError>(Some(first))
        };
        Ok(std::iter::from_fn(move || guarded(place, format, &mut next).transpose()))
    }

    /// Of a Parquet file, it decodes only the `columns`, and no lists.
    fn reader(&self, columns: &[usize]) -> Result<Box<dyn RecordBatchReader + Send>, ArrowError> {
        let (mut file, mut start) = (self.file.try_clone()?, [0; 8]);
        file.rewind().and_then(|()| file.read_exact_at(&mut start, 0))?;
        Ok(match &self.parquet {
            Some(metadata) => {
                let schema = metadata.parquet_schema();
                let single =
                    columns.iter().copied().filter(|&at| schema.column(at).max_rep_level() == 0);
                let builder =
                    ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata.clone());
                let mask = ProjectionMask::leaves(schema, single);
                Box::new(builder.with_projection(mask).with_batch_size(BATCH_ROWS).build()?)
            }
            None if start == FILE_MARK => {
                Box::new(FileReader::try_new(BufReader::new(file), None)?)
            }
            None => Box::new(StreamReader::try_new(BufReader::new(file), None)?),
        })
    }
}

fn parquet_metadata(file: &File) -> Result<ArrowReaderMetadata, ParquetError> {
    let plain =
        ArrowReaderMetadata::load(file, ArrowReaderOptions::new().with_skip_arrow_metadata(true))?;
    let leaves = plain.parquet_schema().columns();
    let is_int96 =
        |name| leaves.iter().any(|it| it.name() == name && it.physical_type() == Physical::INT96);
    // A view does not copy a dictionary's value for each row. Nanoseconds wrap around after 2262.
    let mut fields = Vec::<FieldRef>::new();
    for field in plain.schema().fields() {
        let kind = match field.data_type() {
            DataType::Utf8 => DataType::Utf8View,
            DataType::Binary => DataType::BinaryView,
            DataType::Timestamp(..) if is_int96(field.name()) => {
                DataType::Timestamp(TimeUnit::Microsecond, None)
            }
            other => other.clone(),
        };
        fields.push(field.as_ref().clone().with_data_type(kind).into());
    }
    let options = ArrowReaderOptions::new().with_schema(Schema::new(fields).into());
    ArrowReaderMetadata::try_new(Arc::clone(plain.metadata()), options)
}

/// What the buffers of an Arrow file say that they unpack to, which the library takes on trust.
fn declared_bytes(file: &File) -> u64 {
    let word = |at: u64| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, at).ok().map(|()| bytes)
    };
    let mut total = 0u64;
    let mut add_message = |at: u64| {
        let length = u32::from_le_bytes(word(at)?.strip_prefix(&MESSAGE_MARK)?.try_into().ok()?);
        let mut bytes = vec![0; (length as usize).min(FREE_BYTES as usize)];
        file.read_exact_at(&mut bytes, at + 8).ok()?;
        let (message, body) =
            (arrow_ipc::root_as_message(&bytes).ok()?, at + 8 + u64::from(length));
        let batch = message
            .header_as_record_batch()
            .or_else(|| message.header_as_dictionary_batch()?.data());
        let packed = batch.filter(|batch| batch.compression().is_some());
        for buffer in
            packed.and_then(|it| it.buffers()).into_iter().flatten().filter(|it| it.length() > 0)
        {
            let size = i64::from_le_bytes(word(body.checked_add_signed(buffer.offset())?)?);
            total = total.saturating_add(size.max(0).unsigned_abs());
        }
        total = total.saturating_add(batch.map_or(0, |batch| batch.length().unsigned_abs()));
        body.checked_add(message.bodyLength().unsigned_abs())
    };
    // Writers differ in what they put between the file's mark and its first message.
    let first = (0..MAX_ROW_BYTES as u64)
        .step_by(8)
        .find(|&at| word(at).is_none_or(|it| it.starts_with(&MESSAGE_MARK)));
    std::iter::successors(first, |&at| add_message(at)).for_each(drop);
    total
}

/// Each row has a cell for each of the `names`. A sample keeps only the start of a long value.
pub(crate) fn split(arrays: &RecordBatch, names: &[&str], is_sample: bool) -> Split {
    let columns = Vec::from_iter(names.iter().map(|name| arrays.column_by_name(name).cloned()));
    let (numeric, lines) =
        (NumericColumns::of(&columns, arrays.num_rows()), arrays.num_rows() as u32);
    if is_sample || numeric.is_none() {
        return as_text(&columns, arrays.num_rows(), is_sample);
    }
    let rows = (0..lines).map(|line| [0, columns.len() as u32, line]).collect();
    Split { batch: Batch { numeric, rows, lines, ..Batch::default() }, rest: 0..0, fault: None }
}

/// A column that is missing counts as nested.
pub(crate) fn as_text(columns: &[Option<ArrayRef>], rows: usize, is_sample: bool) -> Split {
    let nested = || -> Writer<'_> { Box::new(|_, _| Kind::Nested) };
    let writers =
        Vec::from_iter(columns.iter().map(|column| column.as_deref().map_or_else(nested, writer)));
    let mut batch = Batch::default();
    for row in 0..rows {
        let (first, row_start) = (batch.cells.len(), batch.bytes.len());
        for write in &writers {
            let (start, kind) = (batch.bytes.len(), write(row, &mut batch.bytes));
            batch.bytes.truncate(if is_sample { start + 256 } else { usize::MAX });
            batch.cells.push(Span::new(start, batch.bytes.len(), kind));
        }
        if batch.bytes.len() - row_start > MAX_ROW_BYTES || batch.bytes.len() > MAX_BATCH_BYTES {
            return Split { batch, rest: 0..0, fault: Some(too_long()) };
        }
        batch.end_row(first);
        batch.lines += 1;
    }
    Split { batch, rest: 0..0, fault: None }
}

/// Adds a row's value to the bytes.
type Writer<'a> = Box<dyn Fn(usize, &mut Vec<u8>) -> Kind + 'a>;

fn writer(array: &dyn Array) -> Writer<'_> {
    let (nulls, write) = (array.logical_nulls(), value_writer(array));
    Box::new(move |row, out| {
        if nulls.as_ref().is_some_and(|it| it.is_null(row)) { Kind::Text } else { write(row, out) }
    })
}

fn value_writer<'a>(array: &'a dyn Array) -> Writer<'a> {
    fn text<'a, T: AsRef<[u8]>>(value: impl Fn(usize) -> T + 'a) -> Writer<'a> {
        Box::new(move |row, out| put(out, value(row).as_ref(), Kind::Text))
    }
    fn time<T: ArrowPrimitiveType<Native: Into<i64>>>(
        array: &dyn Array,
        unit_nanos: i64,
    ) -> Writer<'_> {
        let values = array.as_primitive::<T>();
        Box::new(move |row, out| {
            put(out, &values.value(row).into().saturating_mul(unit_nanos).to_le_bytes(), Kind::Time)
        })
    }
    // A data frame turns a column of whole ids into floats when one is missing, and NaN is null.
    fn float<T: ArrowPrimitiveType<Native: Into<f64> + std::fmt::Display>>(
        array: &dyn Array,
        bits: u32,
    ) -> Writer<'_> {
        let values = array.as_primitive::<T>();
        Box::new(move |row, out| {
            let value: f64 = values.value(row).into();
            // The quick way gives the same digits, where it needs no exponent.
            if bits > 11 && (1e-4..1e7).contains(&value.abs()) {
                let mut buffer = zmij::Buffer::new();
                let digits = match bits {
                    f32::MANTISSA_DIGITS => buffer.format_finite(value as f32),
                    _ => buffer.format_finite(value),
                };
                out.extend_from_slice(digits.strip_suffix(".0").unwrap_or(digits).as_bytes());
            } else if !value.is_nan() {
                // Writing to memory cannot fail.
                let _ = write!(out, "{}", values.value(row));
            }
            if value.abs() >= (1u64 << bits) as f64 { Kind::Rounded } else { Kind::Text }
        })
    }
    // With no zeros after the last digit that counts, so that a whole id has no point.
    fn decimal<T: DecimalType>(array: &dyn Array) -> Writer<'_> {
        text(move |row| {
            let digits = array.as_primitive::<T>().value_as_string(row);
            if digits.contains('.') {
                digits.trim_end_matches('0').trim_end_matches('.').into()
            } else {
                digits
            }
        })
    }
    use {DataType as D, TimeUnit as U};
    downcast_integer_array!(
        array => Box::new(move |row, out| put(out, itoa::Buffer::new().format(array.value(row)).as_bytes(), Kind::Text)),
        D::Utf8 => text(|row| array.as_string::<i32>().value(row)),
        D::LargeUtf8 => text(|row| array.as_string::<i64>().value(row)),
        D::Utf8View => text(|row| array.as_string_view().value(row)),
        D::Binary => text(|row| array.as_binary::<i32>().value(row)),
        D::LargeBinary => text(|row| array.as_binary::<i64>().value(row)),
        D::BinaryView => text(|row| array.as_binary_view().value(row)),
        D::FixedSizeBinary(_) => text(|row| uuid_or_text(array.as_fixed_size_binary().value(row))),
        D::Boolean => text(|row| if array.as_boolean().value(row) { "true" } else { "false" }),
        D::Float16 => float::<Float16Type>(array, 11),
        D::Float32 => float::<Float32Type>(array, f32::MANTISSA_DIGITS),
        D::Float64 => float::<Float64Type>(array, f64::MANTISSA_DIGITS),
        D::Decimal32(..) => decimal::<Decimal32Type>(array),
        D::Decimal64(..) => decimal::<Decimal64Type>(array),
        D::Decimal128(..) => decimal::<Decimal128Type>(array),
        D::Decimal256(..) => decimal::<Decimal256Type>(array),
        D::Date32 => time::<Date32Type>(array, DAY_NANOS),
        D::Date64 => time::<Date64Type>(array, 1_000_000),
        D::Timestamp(U::Second, _) => time::<TimestampSecondType>(array, SECOND_NANOS),
        D::Timestamp(U::Millisecond, _) => time::<TimestampMillisecondType>(array, 1_000_000),
        D::Timestamp(U::Microsecond, _) => time::<TimestampMicrosecondType>(array, 1_000),
        D::Timestamp(U::Nanosecond, _) => time::<TimestampNanosecondType>(array, 1),
        D::Time32(_) | D::Time64(_) => text(move |row| {
            let clock = downcast_temporal_array!(array => array.value_as_time(row), _ => None);
            clock.map(|clock| clock.to_string()).unwrap_or_default()
        }),
        D::Dictionary(..) if !array.as_any_dictionary().values().is_empty() => {
            let dictionary = array.as_any_dictionary();
            let (keys, write) = (dictionary.normalized_keys(), value_writer(dictionary.values()));
            Box::new(move |row, out| write(keys[row], out))
        }
        _ => Box::new(|_, _| Kind::Nested),
    )
}

fn put(out: &mut Vec<u8>, value: &[u8], kind: Kind) -> Kind {
    out.extend_from_slice(&value[..value.len().min(MAX_ROW_BYTES + 1)]);
    kind
}

fn uuid_or_text(bytes: &[u8]) -> Vec<u8> {
    let is_text = bytes.iter().all(|byte| (b' '..=b'~').contains(byte));
    let Some(uuid) = bytes.try_into().ok().filter(|_| !is_text) else { return bytes.into() };
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-").into()
}
