//! Writes a click log in the layout of Criteo's Kaggle set: a label, 13 counts and 26 codes, with
//! tabs, gaps and no header. Each field has as many values as Criteo's, drawn by Zipf's law. The
//! labels follow a made-up model, so there is something to learn, but nothing about real quality.

use std::io::{self, Write};

use sparsemill_columns::map_in_order;
use sparsemill_core::random::{Stream, mix};

const ROWS: f64 = 45_840_617.0;
const BATCH_ROWS: u64 = 4096;
/// For each field, its number of values and its share of gaps, in hundredths.
const CODES: [(u32, u32); 26] = [
    (1460, 0),
    (583, 0),
    (10_131_227, 3),
    (2_202_608, 3),
    (305, 0),
    (24, 12),
    (12_517, 0),
    (633, 0),
    (3, 0),
    (93_145, 0),
    (5683, 0),
    (8_351_593, 3),
    (3194, 0),
    (27, 0),
    (14_992, 0),
    (5_461_306, 3),
    (10, 0),
    (5652, 0),
    (2173, 44),
    (4, 44),
    (7_046_547, 3),
    (18, 76),
    (15, 0),
    (286_181, 3),
    (105, 44),
    (142_572, 44),
];
/// For each count, the log of its usual size and its share of gaps, in hundredths.
const COUNTS: [(f32, u32); 13] = [
    (0.5, 45),
    (1.5, 0),
    (2.0, 21),
    (1.5, 22),
    (7.0, 3),
    (3.5, 22),
    (1.5, 4),
    (2.0, 0),
    (3.5, 4),
    (-0.5, 45),
    (0.5, 4),
    (-1.0, 77),
    (1.5, 22),
];
/// The second count goes down to this, as Criteo's does.
const LEAST_COUNT: i64 = -3;
/// It makes about a quarter of the labels positive.
const BIAS: f32 = -1.4;

/// Returns the number of rows. A smaller log is the start of a larger one.
pub(super) fn write_rows(scale: f64, mut out: impl Write) -> io::Result<u64> {
    let rows = (scale * ROWS).round().max(1.0) as u64;
    let batch = |first: u64| {
        let mut text = Vec::new();
        (first..rows.min(first + BATCH_ROWS)).for_each(|row| append_row(row, &mut text));
        text
    };
    map_in_order((0..rows).step_by(BATCH_ROWS as usize), batch, |text| out.write_all(&text))?;
    Ok(rows)
}

/// Whether a table's first row is the one that this writes.
pub(crate) fn is_synthetic_log(first_row: &[String]) -> bool {
    let mut text = Vec::new();
    append_row(0, &mut text);
    text == (first_row.join("\t") + "\n").as_bytes()
}

fn append_row(row: u64, text: &mut Vec<u8>) {
    let (draws, label_place) = (Stream::new(0, "synthetic clicks").fork(row), text.len());
    let is_gap = |field: u64, gaps: u32| draws.below(2 * field + 1, 100) < gaps;
    // Evenly between -1 and 1, and the same wherever the value comes.
    let effect = |bits: u64| bits as i32 as f32 / i32::MAX as f32;
    let (mut logit, mut digits, mut previous) = (BIAS, itoa::Buffer::new(), 0.0);
    text.push(b'0');
    for (field, (size, gaps)) in (0..).zip(COUNTS) {
        text.push(b'\t');
        if !is_gap(field, gaps) {
            let [normal, _] = draws.normal_pair(2 * field);
            let count =
                libm::expf(size + 1.5 * normal) as i64 + if field == 1 { LEAST_COUNT } else { 0 };
            text.extend_from_slice(digits.format(count).as_bytes());
            logit += 0.3 * normal * effect(mix(1 + field));
        }
    }
    for (field, (values, gaps)) in (COUNTS.len() as u64..).zip(CODES) {
        text.push(b'\t');
        if !is_gap(field, gaps) {
            let rank = libm::pow(f64::from(values + 1), draws.unit(2 * field)) as u32;
            // An odd factor keeps the codes of a field distinct.
            let code = (rank + ((field as u32) << 24)).wrapping_mul(0x9E37_79B1);
            text.extend(
                (0..8).rev().map(|at| b"0123456789abcdef"[(code >> (4 * at)) as usize & 15]),
            );
            let bits = mix(code.into());
            logit += 0.3 * effect(bits) + 0.4 * previous * effect(bits >> 32);
            previous = effect(bits >> 32);
        }
    }
    text.push(b'\n');
    let is_positive = draws.unit(u64::MAX - 1) * f64::from(1.0 + libm::expf(-logit)) < 1.0;
    text[label_place] += u8::from(is_positive);
}
