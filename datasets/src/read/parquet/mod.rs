//! Rows of a Parquet file. Only the columns that have a role are read.

mod cells;

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, Length, SerializedFileReader};

use super::columns::{Choices, Columns};
use super::part::{Part, damaged};
use super::rows::{Rows, Step};
use crate::DataError;
use crate::error::{Location, shown};
use cells::{Cells, Kind};

const BATCH_ROWS: usize = 4096;
/// What a row counts for against the limit on expansion, since a run of them takes no room.
const BYTES_PER_ROW: u64 = 4;

/// In text, an id that starts with these letters goes on with a printable one.
pub(super) fn is_parquet(start: &[u8]) -> bool {
    matches!(start, [b'P', b'A', b'R', b'1', next, ..] if next.is_ascii_control() && *next != b'\t')
}

pub(super) struct ParquetRows<'a> {
    place: &'a str,
    file: SerializedFileReader<File>,
    /// By column; `None` for one with no role.
    cells: Vec<Option<Cells>>,
    next_group: usize,
    left_in_group: usize,
    batch_rows: usize,
    /// One past the current row's place in the batch.
    rows_taken: usize,
    row_number: u64,
}

impl<'a> ParquetRows<'a> {
    pub fn open(part: &'a Part, choices: &Choices) -> Result<(Self, Columns), DataError> {
        let (place, file) = (part.place.as_str(), part.seekable()?);
        let packed_bytes = file.len();
        let file = guarded(place, || SerializedFileReader::new(file))?;
        let leaves = file.metadata().file_metadata().schema_descr().columns();
        let names: Vec<String> = leaves.iter().map(|leaf| leaf.path().string()).collect();
        let mut columns = Columns::assign(&names, names.len(), &[], choices)
            .map_err(|problem| DataError::unusable(place, problem))?;
        let kind_of = |column: usize, role| Kind::of(&leaves[column]).filter(|k| k.suits(role));
        columns.like = columns.like.filter(|&column| kind_of(column, "like").is_some());
        let cells_of = |column: usize| {
            let Some(role) = columns.role_of(column) else { return Ok(None) };
            let kind = kind_of(column, role).ok_or_else(|| {
                let name = shown(names[column].as_bytes());
                let problem =
                    format!("has {name} in a type that is no {role}; set data.columns.{role}");
                DataError::unusable(place, problem)
            })?;
            let is_id = column == columns.user || column == columns.item;
            Ok(Some(Cells::new(kind, leaves[column].max_def_level(), is_id)))
        };
        let cells = (0..names.len()).map(cells_of).collect::<Result<_, DataError>>()?;
        let rows = Self {
            place,
            file,
            cells,
            next_group: 0,
            left_in_group: 0,
            batch_rows: 0,
            rows_taken: 0,
            row_number: 0,
        };
        part.decoded
            .check(packed_bytes, rows.unpacked_bytes())
            .map_err(|why| damaged(place, &why))?;
        Ok((rows, columns))
    }

    fn unpacked_bytes(&self) -> u64 {
        let sizes = self.file.metadata().row_groups().iter().flat_map(|group| {
            let read = group.columns().iter().zip(&self.cells).filter(|(_, cells)| cells.is_some());
            let rows = group.num_rows().unsigned_abs().saturating_mul(BYTES_PER_ROW);
            read.map(|(chunk, _)| chunk.uncompressed_size().unsigned_abs()).chain([rows])
        });
        sizes.fold(0, u64::saturating_add)
    }

    /// False at the end of the file.
    fn read_batch(&mut self) -> Result<bool, ParquetError> {
        while self.left_in_group == 0 {
            if self.next_group == self.file.num_row_groups() {
                return Ok(false);
            }
            let group = self.file.get_row_group(self.next_group)?;
            self.next_group += 1;
            self.left_in_group = usize::try_from(group.metadata().num_rows())?;
            for (column, cells) in self.cells.iter_mut().enumerate() {
                if let Some(cells) = cells {
                    cells.start_group(group.get_column_reader(column)?);
                }
            }
        }
        (self.batch_rows, self.rows_taken) = (self.left_in_group.min(BATCH_ROWS), 0);
        self.left_in_group -= self.batch_rows;
        self.cells.iter_mut().flatten().try_for_each(|cells| cells.read(self.batch_rows))?;
        Ok(true)
    }
}

impl Rows for ParquetRows<'_> {
    fn advance(&mut self) -> Result<Step, DataError> {
        if self.rows_taken == self.batch_rows && !guarded(self.place, || self.read_batch())? {
            return Ok(Step::End);
        }
        let row = self.rows_taken;
        self.rows_taken += 1;
        self.row_number += 1;
        let inexact = self.cells.iter().flatten().find(|cells| cells.is_inexact_id(row));
        Ok(inexact.map_or(Step::Row, |cells| {
            let id = shown(cells.text(row));
            Step::Bad(format!("the id {id} is a floating-point number that may have lost digits"))
        }))
    }

    fn cell(&self, column: usize) -> &[u8] {
        self.cells[column].as_ref().map_or(&[], |cells| cells.text(self.rows_taken - 1))
    }

    fn moment(&self, column: usize) -> Option<i64> {
        self.cells[column].as_ref()?.moment(self.rows_taken - 1)
    }

    fn location(&self) -> Location {
        Location { place: self.place.into(), unit: "row", number: self.row_number }
    }

    fn empty_rows(&self) -> u64 {
        0
    }
}

/// The library panics on some damaged files.
fn guarded<T>(place: &str, read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, DataError> {
    let result = catch_unwind(AssertUnwindSafe(read))
        .unwrap_or_else(|_| Err(ParquetError::General("its contents do not add up".into())));
    result.map_err(|cause| {
        let problem = format!(
            "cannot be read as Parquet ({cause}); get it again, or write it with snappy, gzip, \
             zstd or lz4"
        );
        DataError::unusable(place, problem)
    })
}
