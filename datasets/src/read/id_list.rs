//! A file with one id on each line.

use std::path::Path;

use sparsemill_columns::{Cell, Options, Table, shown};

use super::locate::{TableFiles, file_name, regular_file};
use super::names::{Rank, Role, plain, recognize};
use super::parts::Parts;
use super::rows::{each_row, parse_id, trimmed};
use crate::DataError;

/// The ids in the file's order. A first line that is a usual name for users or items is a header.
pub fn read_id_list(path: &Path) -> Result<Vec<String>, DataError> {
    let files =
        TableFiles { parts: vec![(file_name(path), regular_file(path)?)], ..TableFiles::default() };
    // No id holds a tab, while one may well hold a comma.
    let options = Options { separator: Some("\t"), is_ragged: true, ..Options::default() };
    let mut ids = Vec::new();
    for part in Parts::of(&files, &Default::default())?.tables {
        ids.extend(part.read(&options, read)?.unwrap_or_default());
    }
    Ok(ids)
}

fn read(table: Table<'_>) -> Result<Vec<String>, DataError> {
    let (columns, mut ids) = (Vec::from_iter(0..table.names.len()), Vec::new());
    each_row(table, &columns, |batch, row| {
        let (cell, text) = (batch.cell(row, 0), batch.cell(row, 0).text());
        if let Some(more) =
            (1..batch.width(row)).find(|&at| !batch.cell(row, at).to_plain().is_empty())
        {
            let more = shown(&batch.cell(row, more).text());
            return Err(format!(
                "expected one id, found {} and {more}; keep one column",
                shown(&text)
            ));
        }
        let id = match cell {
            // A spreadsheet writes an empty row of a wider sheet as its separators alone.
            Cell::Bare(text) if text.iter().all(|byte| b",; ".contains(byte)) => return Ok(()),
            Cell::Bare(text) => trimmed(text),
            _ => &text,
        };
        parse_id("listed", id).map_err(|problem| format!("{problem}; correct it"))?;
        ids.push(String::from_utf8_lossy(id).into_owned());
        Ok(())
    })?;
    let names_ids = |name: &str| {
        [Role::User, Role::Item]
            .iter()
            .any(|&role| recognize(role, name).is_some_and(|it| it.rank < Rank::Likely))
    };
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
