//! A batch of Arrow's whose columns are all numbers. Most readers want them as numbers, so they are
//! written as text only where a cell is asked for, a few rows at a time.

use std::sync::OnceLock;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use arrow_array::{Array, ArrayRef, downcast_integer_array};
use arrow_schema::DataType;

use crate::arrow::as_text;
use crate::batch::{Batch, Cell};

const CHUNK_ROWS: usize = 128;
/// As for text, which has up to 16 digits.
const INTEGER_LIMIT: i64 = 10_000_000_000_000_000;

pub(crate) struct NumericColumns {
    columns: Vec<ArrayRef>,
    rows: usize,
    chunks: Vec<OnceLock<Batch>>,
}

impl NumericColumns {
    pub fn of(columns: &[Option<ArrayRef>], rows: usize) -> Option<Self> {
        let is_numeric = |it: &ArrayRef| {
            it.data_type().is_integer()
                || matches!(it.data_type(), DataType::Float32 | DataType::Float64)
        };
        let columns = columns
            .iter()
            .map(|column| column.clone().filter(is_numeric))
            .collect::<Option<_>>()?;
        Some(Self {
            columns,
            rows,
            chunks: (0..rows.div_ceil(CHUNK_ROWS)).map(|_| OnceLock::new()).collect(),
        })
    }

    #[inline(never)]
    pub fn cell(&self, row: usize, slot: usize) -> Cell<'_> {
        let first = row - row % CHUNK_ROWS;
        let chunk = self.chunks[row / CHUNK_ROWS].get_or_init(|| {
            let len = CHUNK_ROWS.min(self.rows - first);
            as_text(
                &Vec::from_iter(self.columns.iter().map(|it| Some(it.slice(first, len)))),
                len,
                false,
            )
            .batch
        });
        chunk.cell(row - first, slot)
    }

    /// Each value times `scale`, which is 1 or 10, or -1 where that is not a whole number that the
    /// cell's text would give exactly.
    pub fn scaled(&self, slot: usize, scale: u8) -> Vec<i64> {
        let (array, factor) = (&*self.columns[slot], f64::from(scale));
        let of_float = |value: f64, bits: u32, is_exact: fn(f64, f64) -> bool| {
            let whole = (value * factor + 0.5) as i64;
            let is_plain = value.is_sign_positive()
                && whole < 1 << (bits - 4)
                && is_exact(whole as f64 / factor, value);
            if is_plain { whole } else { -1 }
        };
        let mut values: Vec<i64> = downcast_integer_array!(
            array => array.values().iter().map(|&value| {
                let scaled = i128::from(value) * i128::from(scale);
                if (0..INTEGER_LIMIT.into()).contains(&scaled) { scaled as i64 } else { -1 }
            }).collect(),
            DataType::Float32 => (array.as_primitive::<Float32Type>().values().iter())
                .map(|&value| of_float(value.into(), f32::MANTISSA_DIGITS, |near, value| near as f32 == value as f32))
                .collect(),
            _ => (array.as_primitive::<Float64Type>().values().iter())
                .map(|&value| of_float(value, f64::MANTISSA_DIGITS, |near, value| near == value))
                .collect(),
        );
        if let Some(nulls) = array.nulls() {
            values
                .iter_mut()
                .zip(nulls)
                .filter(|(_, is_valid)| !is_valid)
                .for_each(|(value, _)| *value = -1);
        }
        values
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{Float32Array, Float64Array, Int64Array, UInt64Array};

    use super::*;

    #[test]
    fn a_number_is_what_its_text_says() {
        let odd =
            [-0.0, -1.0, 0.05, 4.25, 0.1 + 0.2, 16_777_217.0, 1e15, 1e300, f64::NAN, f64::INFINITY];
        let floats =
            (0..300).map(|tenths| f64::from(tenths) / 10.0).chain(odd).map(Some).chain([None]);
        let arrays: [ArrayRef; 4] = [
            Arc::new(Float64Array::from_iter(floats.clone())),
            Arc::new(Float32Array::from_iter(floats.clone().map(|it| it.map(|it| it as f32)))),
            Arc::new(Int64Array::from_iter(floats.clone().map(|it| it.map(|it| it as i64)))),
            Arc::new(UInt64Array::from_iter(floats.map(|it| it.map(|it| it as u64)))),
        ];
        let numeric = NumericColumns::of(&arrays.clone().map(Some), arrays[0].len()).unwrap();
        for slot in 0..arrays.len() {
            let [whole, tenths] = [1, 10].map(|scale| numeric.scaled(slot, scale));
            assert!(tenths[..300].iter().all(|&it| it >= 0) && whole[290] == 29);
            for row in 0..arrays[0].len() {
                let text = numeric.cell(row, slot).to_plain();
                let written = format!("{}.{}", tenths[row] / 10, tenths[row] % 10);
                assert!(whole[row] == -1 || whole[row].to_string() == text, "{text}");
                assert!(tenths[row] == -1 || written.trim_end_matches(".0") == text, "{text}");
            }
        }
    }
}
