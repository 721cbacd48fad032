//! Leaves out the rows that are no positives: by a label, a signed quantity, `data.keep` and
//! `data.drop`. It also counts the values of the ignored columns that may say so.

use std::collections::BTreeMap;

use sparsemill_columns::numbers::finite;
use sparsemill_columns::{Batch, shown};

use super::names::called;
use super::ratings::parse_flag;
use crate::ids::is_missing;

/// No more of a column's values are counted.
const MAX_VALUES: usize = 10_000;
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reason {
    Label,
    Return,
    NotKept,
    Dropped,
}

#[derive(Clone, Default)]
pub(super) struct Filters {
    pub label: Option<usize>,
    /// Each with whether a 0 too means that nothing was bought.
    pub quantities: Vec<(usize, bool)>,
    pub lists: Vec<ValueList>,
    pub watched: Vec<(usize, Suspicion)>,
    /// The watched columns that seem to be filled only on the first line of each order.
    pub on_first_lines: Vec<usize>,
}

#[derive(Clone)]
pub(crate) struct ValueList {
    pub column: usize,
    pub values: Vec<String>,
    pub keeps: bool,
}

/// Why an ignored column is watched.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Suspicion {
    /// Its name is that of events or states, so any values but plain positives are in doubt.
    Events,
    /// It is in doubt only if its values are known as events.
    Category,
    /// Nothing but a value such as `refunded` says that it holds states.
    Negatives,
    /// Its name is such as `returned` or `cancelled at`, so any value but 0 or false is in doubt.
    Objection,
    /// Flags with no other column to tell the positives by.
    Flags,
}

/// By column, the rows of each value in a watched column, and of each listed value that has come.
#[derive(Default)]
pub(super) struct Seen(pub BTreeMap<usize, BTreeMap<Vec<u8>, u64>>);

impl Filters {
    pub fn role_of(&self, column: usize) -> Option<&'static str> {
        match () {
            _ if self.label == Some(column) => Some("label"),
            _ if self.lists.iter().any(|list| list.column == column) => Some("filter"),
            _ => self.quantities.iter().any(|it| it.0 == column).then_some("quantity"),
        }
    }

    pub fn watches(&self, column: usize) -> bool {
        self.watched.iter().any(|it| it.0 == column)
    }

    pub fn is_empty(&self) -> bool {
        self.label.is_none()
            && self.quantities.is_empty()
            && self.lists.is_empty()
            && self.watched.is_empty()
    }

    /// Why the row is left out, if it is.
    pub fn apply(
        &self,
        batch: &Batch,
        row: usize,
        seen: &mut Seen,
    ) -> Result<Option<Reason>, String> {
        let mut reason = None;
        for ValueList { column, values, keeps } in &self.lists {
            let cell = batch.cell(row, *column).text();
            let listed = values.iter().find(|value| is_same(cell.trim_ascii(), value));
            listed.inspect(|value| seen.add(*column, value.as_bytes(), 1));
            if listed.is_some() != *keeps {
                reason = reason.or(Some(if *keeps { Reason::NotKept } else { Reason::Dropped }));
            }
        }
        if let Some(cell) =
            self.label.filter(|_| reason.is_none()).map(|at| batch.cell(row, at).text())
        {
            let label = parse_flag(&cell).or(is_missing(cell.trim_ascii()).then_some(0.0));
            let label = label.ok_or_else(|| {
                format!("the label {} is neither a number, nor true or false", shown(&cell))
            })?;
            reason = (label <= 0.0).then_some(Reason::Label);
        }
        let is_returned =
            |&(at, zero_too): &(usize, bool)| is_return(&batch.cell(row, at).text(), zero_too);
        let reason =
            reason.or_else(|| self.quantities.iter().any(is_returned).then_some(Reason::Return));
        for &(column, _) in self.watched.iter().filter(|_| reason.is_none()) {
            seen.add(column, batch.cell(row, column).text().trim_ascii(), 1);
        }
        Ok(reason)
    }
}

/// Whether a cell has a listed value. `1.0` is `1` and `TRUE` is `true`, but `007` is not `7`.
pub(crate) fn is_same(cell: &[u8], value: &str) -> bool {
    let is_same_number = || {
        let number = str::from_utf8(cell).ok().and_then(finite);
        number.is_some() && number == finite(value)
    };
    cell == value.as_bytes()
        || matches!(value, "true" | "false") && cell.eq_ignore_ascii_case(value.as_bytes())
        || (cell.contains(&b'.') || value.contains('.')) && is_same_number()
}

/// Whether a quantity or a sum of money is negative, as in `-2`, `$-5.00`, `2-` or `(2)`.
pub(super) fn is_return(cell: &[u8], zero_too: bool) -> bool {
    let (Some(first), Some(last)) =
        (cell.iter().position(u8::is_ascii_digit), cell.iter().rposition(u8::is_ascii_digit))
    else {
        return false;
    };
    let (before, digits) = (&cell[..first], &cell[first..=last]);
    let has_sign = before.iter().any(|byte| b"-(".contains(byte))
        || before.starts_with("\u{2212}".as_bytes())
        || cell[last + 1..].starts_with(b"-");
    if digits.iter().all(|byte| b"0.,".contains(byte)) {
        zero_too && !before.contains(&b'#')
    } else {
        has_sign
    }
}

impl Seen {
    fn add(&mut self, column: usize, value: &[u8], rows: u64) {
        let counts = self.0.entry(column).or_default();
        if let Some(count) = counts.get_mut(value) {
            *count += rows;
        } else if counts.len() <= MAX_VALUES {
            counts.insert(value.into(), rows);
        }
    }

    /// Adds what was seen in a part whose columns have the `names`, under the first part's numbers.
    pub fn merge(&mut self, more: Self, names: &[String], first_names: &[String]) {
        for (column, counts) in more.0 {
            let is_same = first_names.get(column) == names.get(column);
            let place = if is_same {
                Some(column)
            } else {
                called(first_names, &names[column]).first().copied()
            };
            place
                .into_iter()
                .for_each(|at| counts.iter().for_each(|(value, &rows)| self.add(at, value, rows)));
        }
    }
}
