//! Answers as Arrow's record batches, for Parquet files and for Python.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, FixedSizeListArray, Float32Array, Float64Array, Int32Array, RecordBatch, StringArray,
    UInt64Array,
};
use arrow_schema::{DataType, Field};
use sparsemill_core::{Failure, Result};
use sparsemill_family::{Names, Vectors};

use super::{Answer, Listing};

/// Takes a table a batch at a time. The first may be empty, so that even no rows have columns.
pub type TakeBatch<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<()>;

/// A name, the values, and whether any may be null.
type Column = (&'static str, ArrayRef, bool);

fn batch(columns: impl IntoIterator<Item = Column>) -> Result<RecordBatch> {
    RecordBatch::try_from_iter_with_nullable(columns).map_err(Failure::run)
}

fn text<'a>(name: &'static str, values: impl IntoIterator<Item = &'a str>) -> Column {
    (name, Arc::new(StringArray::from_iter_values(Vec::from_iter(values))), false)
}

/// Returns how many answers had fewer items than were asked for.
pub fn recommendations(listing: &Listing, take: TakeBatch) -> Result<usize> {
    take(of_answers(listing, &[])?)?;
    listing.stream(|answers| of_answers(listing, &answers), |batch| take(batch?).map(|()| true))
}

fn of_answers(listing: &Listing, answers: &[Answer]) -> Result<RecordBatch> {
    let rows = answers
        .iter()
        .flat_map(|of| of.items.iter().zip(1..).map(move |(item, rank)| (of, rank, item)));
    let subject = listing.column().map(|name| text(name, rows.clone().map(|(of, ..)| of.id)));
    let ranks = Int32Array::from_iter_values(rows.clone().map(|(_, rank, _)| rank));
    let scores = Float32Array::from_iter(
        rows.clone().map(|(of, _, item)| of.is_known.then_some(item.1 as f32)),
    );
    let items = Vec::from_iter(rows.map(|(.., item)| listing.item(item.0)));
    let titles = listing.has_titles().then(|| -> Column {
        ("title", Arc::new(StringArray::from_iter(items.iter().map(|(_, title)| *title))), true)
    });
    let item = text("item", items.iter().map(|(id, _)| *id));
    let always: [Column; 3] =
        [("rank", Arc::new(ranks), false), item, ("score", Arc::new(scores), true)];
    batch(subject.into_iter().chain(always).chain(titles))
}

pub fn probabilities(values: &[f64]) -> Result<RecordBatch> {
    batch([("probability", Arc::new(Float64Array::from(values.to_vec())) as ArrayRef, false)])
}

pub fn labels(rows: &[[&str; 2]]) -> Result<RecordBatch> {
    batch([
        text("node", rows.iter().map(|row| row[0])),
        text("label", rows.iter().map(|row| row[1])),
    ])
}

pub fn vectors(Vectors { names, width, values, biases }: Vectors) -> Result<RecordBatch> {
    let names = match names {
        Names::Ids(ids) => text("id", ids),
        Names::Keys(keys) => ("key", Arc::new(UInt64Array::from(keys.to_vec())) as ArrayRef, false),
    };
    let floats = |values: &[f32]| -> ArrayRef { Arc::new(Float32Array::from(values.to_vec())) };
    let element = Arc::new(Field::new_list_field(DataType::Float32, false));
    let lists = FixedSizeListArray::try_new(element, width as i32, floats(values), None)
        .map_err(Failure::run)?;
    let biases = biases.map(|biases| ("bias", floats(biases), false));
    batch([names, ("vector", Arc::new(lists), false)].into_iter().chain(biases))
}
