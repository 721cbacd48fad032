//! Titles from MovieLens's movies.csv, movies.dat or u.item.

use super::layout::take_declared_separator;
use super::part::Part;
use super::records::Records;
use super::rows::trimmed;
use super::text::{Text, with_text};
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
    match with_text(part, None, |text| read(text, &mut insert)) {
        Err(error) => Some(format!("titles are missing because of {error}")),
        Ok(_) if titled == 0 => Some(format!("{} has a title for none of the items", part.name)),
        Ok(_) => None,
    }
}

/// Each row has an id and then a title. A header names no item, so it needs no care.
fn read(mut text: Text<'_>, insert: &mut impl FnMut(&[u8], &[u8])) -> Result<(), DataError> {
    take_declared_separator(&mut text.head);
    let first_place = |separator: &str| memchr::memmem::find(&text.head, separator.as_bytes());
    let separators = UNQUOTED_SEPARATORS.into_iter().chain(QUOTED_SEPARATORS);
    let first = separators.filter_map(|separator| Some((first_place(separator)?, separator))).min();
    let separator = first.map_or(",", |(_, separator)| separator);
    let mut rows = Records::new(text.into_lines(), separator);
    if UNQUOTED_SEPARATORS.contains(&separator) {
        rows.ignore_quotes();
    }
    let mut first_fault = None;
    while rows.advance()? {
        if rows.width() < 2 || rows.is_misquoted() {
            first_fault.get_or_insert_with(|| rows.location().fault("expected an id and a title"));
        } else {
            insert(rows.field(0), rows.field(1));
        }
    }
    first_fault.map_or(Ok(()), Err)
}
