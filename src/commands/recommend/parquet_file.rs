//! Recommendations as a Parquet file, with CSV's columns and the exact ids.

use std::fs::File;
use std::sync::Arc;

use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType, DataType, FloatType, Int32Type};
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;

use super::listing::{Answer, Listing};

/// A row group is written once it has this many rows.
const GROUP_ROWS: usize = 1 << 18;

pub struct ParquetFile<'a> {
    writer: SerializedFileWriter<&'a mut File>,
    listing: &'a Listing<'a>,
    /// Each item's id and title, which its rows share.
    items: Vec<(ByteArray, Option<ByteArray>)>,
    waiting: Vec<Answer<'a>>,
    waiting_rows: usize,
}

impl<'a> ParquetFile<'a> {
    pub fn new(file: &'a mut File, listing: &'a Listing) -> Result<Self> {
        let subject = listing.column().map(|name| format!("required binary {name} (UTF8);"));
        let schema = parse_message_type(&format!(
            "message schema {{ {} required int32 rank; required binary item (UTF8); optional float score; {} }}",
            subject.unwrap_or_default(),
            if listing.has_titles() { "optional binary title (UTF8);" } else { "" }
        ))?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let items = (0..listing.items().count() as u32).map(|row| listing.item(row));
        Ok(Self {
            writer: SerializedFileWriter::new(file, Arc::new(schema), Arc::new(properties))?,
            listing,
            items: items.map(|(id, title)| (id.into(), title.map(Into::into))).collect(),
            waiting: Vec::new(),
            waiting_rows: 0,
        })
    }

    pub fn append(&mut self, answers: Vec<Answer<'a>>) -> Result<()> {
        self.waiting_rows += answers.iter().map(|answer| answer.items.len()).sum::<usize>();
        self.waiting.extend(answers);
        if self.waiting_rows < GROUP_ROWS { Ok(()) } else { self.write_group() }
    }

    pub fn finish(mut self) -> Result<()> {
        if self.waiting_rows > 0 {
            self.write_group()?;
        }
        self.writer.close().map(drop)
    }

    fn write_group(&mut self) -> Result<()> {
        let (answers, mut group) = (self.waiting.iter(), self.writer.next_row_group()?);
        if self.listing.column().is_some() {
            let ids = answers.clone().flat_map(|of| vec![Some(of.id.into()); of.items.len()]);
            write_column::<ByteArrayType>(&mut group, ids)?;
        }
        let ranks = answers.clone().flat_map(|of| (1..).take(of.items.len()).map(Some));
        write_column::<Int32Type>(&mut group, ranks)?;
        let items =
            answers.clone().flat_map(|of| &of.items).map(|&(row, _)| &self.items[row as usize]);
        write_column::<ByteArrayType>(&mut group, items.clone().map(|(id, _)| Some(id.clone())))?;
        let scores = answers
            .flat_map(|of| of.items.iter().map(|&(_, score)| of.is_known.then_some(score as f32)));
        write_column::<FloatType>(&mut group, scores)?;
        if self.listing.has_titles() {
            write_column::<ByteArrayType>(&mut group, items.map(|(_, title)| title.clone()))?;
        }
        group.close()?;
        (self.waiting, self.waiting_rows) = Default::default();
        Ok(())
    }
}

fn write_column<T: DataType>(
    group: &mut SerializedRowGroupWriter<&mut File>,
    cells: impl Iterator<Item = Option<T::T>>,
) -> Result<()> {
    let mut levels = Vec::new();
    let values = Vec::from_iter(cells.inspect(|cell| levels.push(cell.is_some().into())).flatten());
    let mut column = group.next_column()?.expect("the schema has this column");
    column.typed::<T>().write_batch(&values, Some(&levels), None)?;
    column.close()
}
