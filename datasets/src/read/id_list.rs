//! A file with one id on each line.

use std::path::Path;

use super::layout::take_declared_separator;
use super::locate::{TableFiles, file_name, regular_file};
use super::names::{Role, plain, recognize};
use super::part::Parts;
use super::records::Records;
use super::rows::{parse_id, trimmed};
use super::text::{Text, with_text};
use crate::DataError;
use crate::error::shown;

/// The ids in the file's order. A first line that is a usual name for users or items is a header.
pub fn read_id_list(path: &Path) -> Result<Vec<String>, DataError> {
    let parts = vec![(file_name(path), regular_file(path)?)];
    let mut ids = Vec::new();
    for part in Parts::of(&TableFiles { parts, ..TableFiles::default() })?.tables {
        ids.extend(with_text(&part, None, read)?.0);
    }
    Ok(ids)
}

fn read(mut text: Text<'_>) -> Result<Vec<String>, DataError> {
    take_declared_separator(&mut text.head);
    // No id holds a tab, while one may well hold a comma.
    let (mut rows, mut ids) = (Records::new(text.into_lines(), "\t"), Vec::new());
    while rows.advance()? {
        // A spreadsheet writes an empty row of a wider sheet as its separators alone.
        if !rows.is_quoted(0) && rows.raw().iter().all(|byte| b",; ".contains(byte)) {
            continue;
        }
        if rows.is_misquoted() || rows.fields().skip(1).any(|field| !trimmed(field).is_empty()) {
            let problem = format!("expected one id, found {}; keep one column", shown(rows.raw()));
            return Err(rows.location().fault(problem));
        }
        let id = if rows.is_quoted(0) { rows.field(0) } else { trimmed(rows.field(0)) };
        parse_id("listed", id)
            .map_err(|problem| rows.location().fault(format!("{problem}; correct it")))?;
        ids.push(String::from_utf8_lossy(id).into_owned());
    }
    let names_ids =
        |name: &str| [Role::User, Role::Item].iter().any(|&role| recognize(role, name).is_some());
    // `user:7` is an id, though `user:token` would be a table's header.
    let is_header = |name: &String| {
        let singular = name.strip_suffix('s').unwrap_or(name);
        !name.contains([':', '(', '['])
            && (plain(singular) == "id" || names_ids(name) || names_ids(singular))
    };
    if ids.first().is_some_and(is_header) {
        ids.remove(0);
    }
    Ok(ids)
}
