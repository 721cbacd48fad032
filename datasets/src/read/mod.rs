//! Columns to interactions. `sparsemill-columns` has already turned the bytes into columns.
//!
//! - Files: `locate`, `selection` and `parts` find those that make up a table.
//! - Roles: `roles`, `id_columns` and `events` choose them from `names` and from each column's
//!   `profile`. The result is the `columns`.
//! - Rows: `rows` reads a batch on any core, with `filters`, `ratings` and `times`. Then `table`
//!   takes the rows in order, and counts each that it leaves out.

mod columns;
mod events;
pub(crate) mod filters;
mod given;
mod id_columns;
mod id_list;
mod lists;
pub(crate) mod locate;
mod movies;
pub(crate) mod names;
pub(crate) mod numbers;
pub(crate) mod parts;
pub(crate) mod profile;
pub(crate) mod ratings;
mod roles;
mod rows;
pub(crate) mod sample;
mod selection;
mod table;
mod times;

use sparsemill_columns::listed;
use sparsemill_core::settings::{DataSettings, Holdout};

pub use id_list::read_id_list;
pub use locate::is_given_split;
pub(crate) use locate::{HeldOutFiles, Input, is_pipe};

use crate::{DataError, Dataset};
use locate::TableFiles;
use parts::Parts;
use table::Table;

pub(crate) fn parse(
    input: &Input,
    held_out: &HeldOutFiles,
    settings: &DataSettings,
) -> Result<Dataset, DataError> {
    let data = match input {
        Input::Table(files) => parse_table(files, held_out, settings),
        Input::Split(files) => given::parse(files, held_out, settings),
    }?;
    match why_unusable(&data, settings) {
        Some(problem) => Err(DataError::unusable(&settings.source, problem)),
        None => Ok(data),
    }
}

fn parse_table(
    files: &TableFiles,
    held_out: &HeldOutFiles,
    settings: &DataSettings,
) -> Result<Dataset, DataError> {
    let parts = Parts::of(files, &settings.table)?;
    if !settings.table.is_literal {
        parts.refuse_own_split(&settings.source)?;
    }
    let Table { mut all, mut summary, advice, .. } =
        Table::read(&parts.tables, held_out, settings)?;
    summary.warnings.extend(advice);
    summary.warnings.extend(parts.titles.and_then(|part| movies::add_titles(&part, &mut all)));
    if !parts.passed_over.is_empty() {
        let names = listed(&parts.passed_over);
        summary.warnings.push(format!("other files were not read as parts of the table: {names}"));
    }
    Ok(all.into_dataset(settings, summary))
}

/// Completes a sentence about the source, if a split that was asked for has come out empty.
fn why_unusable(data: &Dataset, settings: &DataSettings) -> Option<String> {
    let (summary, is_untrained) = (data.summary(), data.train_items().is_empty());
    Some(match &settings.holdout {
        _ if summary.interactions == 0 && settings.adds_to_history => return None,
        _ if summary.interactions == 0 => {
            "has no row left: each pair's latest rating is below data.min_rating; lower it".into()
        }
        Holdout::After(time) if is_untrained => {
            format!("has no row before {time} to train on; give data.holdout a later time")
        }
        Holdout::After(time) if summary.test_items == 0 => {
            format!("has no new pair from {time} on to test; give data.holdout an earlier time")
        }
        Holdout::Share(_) if summary.test_items == 0 => {
            "has too few items for each user to hold out that share; raise data.holdout".into()
        }
        Holdout::File(_) if summary.test_items == 0 => {
            "rates every pair of data.test low at a later time; lower data.min_rating".into()
        }
        Holdout::File(_) if is_untrained => {
            "has no pair to train on that is not held out; give data.test other rows".into()
        }
        _ if is_untrained && matches!(settings.validation, Holdout::File(_)) => {
            "has no pair to train on that is not held out; give data.validation other rows".into()
        }
        _ => return None,
    })
}
