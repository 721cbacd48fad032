//! Finds a feature that is the label in disguise, such as the time of the click.

use foldhash::HashMap;
use sparsemill_columns::shown;

use super::blocks::Row;
use super::schema::Schema;
use crate::advice;

/// With fewer rows of a class, a feature may tell them by chance.
const MIN_CLASS_ROWS: usize = 20;
/// The share of each class that such a feature tells rightly.
const MIN_RECALL: f64 = 0.995;

/// A warning that names them, if there are any. `rows` are a fair sample.
pub(super) fn warning(schema: &Schema, rows: &[Row]) -> Option<String> {
    let positives = rows.iter().filter(|row| row.is_positive).count();
    let totals = [rows.len() - positives, positives];
    if totals.iter().any(|&rows| rows < MIN_CLASS_ROWS) {
        return None;
    }
    let is_told = |wrong: [usize; 2]| {
        (0..2).all(|class| wrong[class] as f64 <= (1.0 - MIN_RECALL) * totals[class] as f64)
    };
    let labelled = |row: &Row| usize::from(row.is_positive);
    let numeric = (0..schema.numeric.len()).map(|at| {
        let values = rows.iter().filter_map(|row| Some((row.numbers().nth(at)?, labelled(row))));
        is_told_by_threshold(values.collect(), totals, is_told)
    });
    let categorical = (0..schema.categorical.len())
        .map(|at| is_told(wrong_by_value(rows.iter().map(|row| (row.keys[at], labelled(row))))));
    let multi = (0..schema.multi.len()).map(|at| {
        let keys =
            rows.iter().filter_map(|row| Some((*row.lists().nth(at)?.first()?, labelled(row))));
        is_told(wrong_by_value(keys))
    });
    let found = schema.features().zip(numeric.chain(categorical).chain(multi));
    let mut found = Vec::from_iter(found.filter(|(_, leaks)| *leaks).map(|(column, _)| column));
    found.sort_unstable();
    found.dedup();
    let names = Vec::from_iter(found.iter().map(|name| shown(name.as_bytes()))).join(" and ");
    (!found.is_empty()).then(|| {
        format!(
            "{names} gives the label away, so the figures mean nothing unless it is known before \
             the label is; leave it out with {}",
            advice::set_columns("data.features.ignore", &found, schema.header)
        )
    })
}

/// Of each class, the rows that their value's commoner class gets wrong. The values that come only
/// once count as one, since each would be right about itself.
fn wrong_by_value(rows: impl Iterator<Item = (u64, usize)>) -> [usize; 2] {
    let mut counts = HashMap::<u64, [usize; 2]>::default();
    rows.for_each(|(key, class)| counts.entry(key).or_default()[class] += 1);
    let (mut wrong, mut rare) = ([0; 2], [0; 2]);
    let mut judge = |[negatives, positives]: [usize; 2]| match negatives < positives {
        true => wrong[0] += negatives,
        false => wrong[1] += positives,
    };
    for counts in counts.into_values() {
        match counts[0] + counts[1] {
            ..=2 => rare = [rare[0] + counts[0], rare[1] + counts[1]],
            _ => judge(counts),
        }
    }
    judge(rare);
    wrong
}

/// Missing values count as the least, and then as the greatest.
fn is_told_by_threshold(
    mut values: Vec<(f64, usize)>,
    totals: [usize; 2],
    is_told: impl Fn([usize; 2]) -> bool,
) -> bool {
    [f64::NEG_INFINITY, f64::INFINITY].into_iter().any(|missing| {
        let filled = |value: f64| if value.is_nan() { missing } else { value };
        values.sort_unstable_by(|first, second| filled(first.0).total_cmp(&filled(second.0)));
        let mut below = [0; 2];
        values.chunk_by(|first, second| filled(first.0) == filled(second.0)).any(|equal| {
            equal.iter().for_each(|&(_, class)| below[class] += 1);
            is_told([totals[0] - below[0], below[1]]) || is_told([below[0], totals[1] - below[1]])
        })
    })
}
