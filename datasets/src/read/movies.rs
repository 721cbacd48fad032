//! Titles from MovieLens's movies.csv, movies.dat or u.item.

use sparsemill_columns::{Options, Part, Table};
use sparsemill_core::settings::Quoting;

use super::rows::{each_row, trimmed};
use crate::DataError;
use crate::ids::Id;
use crate::interactions::Interactions;

/// The separators of the older files, which have no quoting, and titles with quotes in them.
const UNQUOTED_SEPARATORS: [&str; 2] = ["::", "|"];
const QUOTED_SEPARATORS: [&str; 3] = [",", ";", "\t"];

/// Returns a warning if the file is broken, since a model needs no titles.
pub(super) fn add_titles(part: &Part, all: &mut Interactions) -> Option<String> {
    let mut titled = 0u64;
    let mut insert = |id: &[u8], title: &[u8]| {
        if let Some(item) = Id::parse(trimmed(id)).ok().and_then(|id| all.items.find(id)) {
            // The table's own titles come first.
            all.titles.insert(item, i64::MIN, title);
            titled += 1;
        }
    };
    match read(part, &mut insert) {
        Err(error) => Some(format!("titles are missing because of {error}")),
        Ok(_) if titled == 0 => Some(format!("{} has a title for none of the items", part.name)),
        Ok(_) => None,
    }
}

/// Each row has an id and then a title. A header names no item, so it needs no care.
fn read(part: &Part, insert: &mut impl FnMut(&[u8], &[u8])) -> Result<(), DataError> {
    let lines = Options {
        separator: Some("\0"),
        quoting: Quoting::None,
        is_ragged: true,
        ..Options::default()
    };
    let start =
        part.read(&lines, |table: Table<'_>| table.sample())?.unwrap_or_default().concat().concat();
    let separators = UNQUOTED_SEPARATORS.into_iter().chain(QUOTED_SEPARATORS);
    let first = separators.filter_map(|separator| Some((start.find(separator)?, separator))).min();
    let separator = first.map_or(",", |(_, separator)| separator);
    let quoting =
        if UNQUOTED_SEPARATORS.contains(&separator) { Quoting::None } else { Quoting::Auto };
    let mut first_fault = None;
    part.read(&Options { separator: Some(separator), quoting, ..lines }, |table| {
        each_row(table, &[0, 1], |batch, row| {
            if batch.width(row) < 2 {
                first_fault.get_or_insert_with(|| {
                    batch.location(batch.line(row)).fault("expected an id and a title")
                });
            } else {
                insert(&batch.cell(row, 0).text(), &batch.cell(row, 1).text());
            }
            Ok(())
        })
    })?;
    first_fault.map_or(Ok(()), |fault| Err(fault.into()))
}
