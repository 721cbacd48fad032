//! Rows of a log, as a network's input.

use std::hint::select_unpredictable;
use std::sync::{Arc, Mutex};

use sparsemill_core::Failure;
use sparsemill_core::metrics::Counts;
use sparsemill_datasets::clicks::{Numeric, Row, Scaling, Schema, key_of};
use sparsemill_kernels::Dropout;

use crate::architecture::Architecture;

/// What a numeric column's two keys are hashed from: the one for a number, and the one for a gap.
const NUMERIC_VALUES: [&[u8]; 2] = [b"\0number", b"\0missing"];

/// Each field of each sample is a bag of weighted keys.
#[derive(Clone, Default)]
pub struct Batch {
    pub keys: Vec<u64>,
    pub weights: Vec<f32>,
    /// Where each bag's keys start, and then where the last one's end.
    pub starts: Vec<u32>,
    /// The same for each sample's.
    pub sample_starts: Vec<u32>,
    /// The input of `dlrm`'s bottom layers.
    pub numbers: Vec<f32>,
    pub labels: Vec<f32>,
    /// Each sample's position in the epoch, which fixes its dropout.
    pub serials: Vec<u64>,
    pub dropout: Option<Dropout>,
    /// Why the rows could not be read. The step reports it, since sampling cannot fail.
    pub fault: Option<Failure>,
    /// If its rows are to be scored before they are trained on: where to count them, and how many rows
    /// are counted there in all.
    pub scores: Option<(Arc<Mutex<Counts>>, u64)>,
    /// Room for a block of the log.
    pub buffer: Vec<u64>,
}

impl sparsemill_worker::Batch for Batch {
    type Key = u64;

    fn samples(&self) -> u64 {
        self.labels.len().max(self.fault.iter().len()) as u64
    }

    fn keys(&self, _: usize) -> &[u64] {
        &self.keys
    }
}

impl Batch {
    pub fn clear(&mut self) {
        let Self { keys, weights, starts, sample_starts, numbers, labels, serials, .. } = self;
        [keys, serials].into_iter().for_each(Vec::clear);
        [weights, numbers, labels].into_iter().for_each(Vec::clear);
        for list in [starts, sample_starts] {
            list.clear();
            list.push(0);
        }
        self.fault = None;
    }

    /// Adds a field with these keys, each of which has this weight.
    pub fn add_bag(&mut self, keys: &[u64], weight: f32) {
        self.keys.extend_from_slice(keys);
        self.weights.resize(self.keys.len(), weight);
        self.starts.push(self.keys.len() as u32);
    }

    pub fn end_sample(&mut self, is_positive: bool) {
        self.sample_starts.push(self.keys.len() as u32);
        self.labels.push(u8::from(is_positive).into());
    }
}

/// Most numbers in a log are small counts, so those below this are scaled once, beforehand.
const SCALED_COUNTS: u16 = 512;

struct NumericColumn {
    scaling: Scaling,
    scaled_counts: Vec<f32>,
    keys: [u64; 2],
}

impl NumericColumn {
    fn new(Numeric { column, scaling, .. }: &Numeric) -> Self {
        Self {
            scaling: scaling.clone(),
            scaled_counts: (0..SCALED_COUNTS)
                .map(|count| scaling.apply(count.into()) as f32)
                .collect(),
            keys: NUMERIC_VALUES.map(|value| key_of(column, value)),
        }
    }

    /// Gives `gap` for a missing number. Gaps come at random, so they take no branch.
    #[inline]
    fn scale(&self, number: f64, gap: f32) -> f32 {
        let present = f64::from_bits(select_unpredictable(number.is_nan(), 0, number.to_bits()));
        let count = present as u16;
        let scaled = match self.scaled_counts.get(usize::from(count)) {
            Some(&scaled) if f64::from(count) == present => scaled,
            _ => self.scaling.apply(present) as f32,
        };
        f32::from_bits(select_unpredictable(number.is_nan(), gap.to_bits(), scaled.to_bits()))
    }
}

pub struct Encoder {
    numeric: Vec<NumericColumn>,
    /// Whether a number weighs its column's row, or else goes to the bottom layers.
    numbers_are_fields: bool,
}

impl Encoder {
    pub fn new(schema: &Schema, architecture: &Architecture) -> Self {
        Self {
            numeric: schema.numeric.iter().map(NumericColumn::new).collect(),
            numbers_are_fields: architecture.numbers == 0,
        }
    }

    /// The fields are the numeric columns, the categorical ones, and then the multi-valued ones.
    pub fn append(&self, row: Row, batch: &mut Batch) {
        let first = batch.keys.len() as u32;
        let numbers = || row.numbers().zip(&self.numeric);
        if self.numbers_are_fields {
            batch.keys.extend(
                numbers().map(|(number, column)| column.keys[usize::from(number.is_nan())]),
            );
            batch.weights.extend(numbers().map(|(number, column)| column.scale(number, 1.0)));
        } else {
            for (number, column) in numbers() {
                batch.numbers.push(column.scale(number, 0.0));
                batch.numbers.extend(column.scaling.has_gaps.then_some(f32::from(number.is_nan())));
            }
        }
        batch.keys.extend_from_slice(row.keys);
        batch.weights.resize(batch.keys.len(), 1.0);
        batch.starts.extend(first + 1..batch.keys.len() as u32 + 1);
        row.lists().for_each(|keys| batch.add_bag(keys, 1.0 / keys.len() as f32));
        batch.end_sample(row.is_positive);
    }
}
