//! Files to rows, in layers.
//!
//! - Files: `locate` and `selection` find them, `part` unpacks one within the limit on
//!   `expansion`, and `text` decodes it.
//! - Formats: `delimited` (over `layout`, `records` and `lines`), `json` and `parquet` are `rows`.
//! - Meaning: `columns` gives roles by `names`, `ratings` and `times` read the values, and `table`
//!   keeps, filters or skips each row.

mod columns;
mod dates;
mod delimited;
mod expansion;
mod given;
mod id_list;
mod json;
mod layout;
mod lines;
mod locate;
mod movies;
mod names;
mod parquet;
mod part;
mod ratings;
mod records;
mod rows;
mod selection;
mod table;
mod text;
mod times;

use sparsemill_core::settings::DataSettings;

pub use id_list::read_id_list;
pub(crate) use locate::Input;

use crate::error::listed;
use crate::split::Split;
use crate::{DataError, Dataset};
use locate::TableFiles;
use part::Parts;
use table::Table;

pub(crate) fn parse(input: &Input, settings: &DataSettings) -> Result<Dataset, DataError> {
    match input {
        Input::Table(files) => parse_table(files, settings),
        Input::Split(files) => given::parse(files, settings),
    }
}

fn parse_table(files: &TableFiles, settings: &DataSettings) -> Result<Dataset, DataError> {
    let parts = Parts::of(files)?;
    let place = match parts.tables.as_slice() {
        [only] => only.place.clone(),
        _ => settings.source.to_string(),
    };
    let Table { mut all, mut summary, ratings, .. } = Table::read(&place, &parts.tables, settings)?;
    summary.warnings.extend(ratings.warning());
    summary.warnings.extend(parts.titles.and_then(|part| movies::add_titles(&part, &mut all)));
    if !parts.passed_over.is_empty() {
        let names = listed(&parts.passed_over);
        summary.warnings.push(format!("other files were not read as parts of the table: {names}"));
    }
    Ok(all.into_dataset(Split::of(settings.holdout), settings, summary))
}
