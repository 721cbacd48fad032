//! Text in which each line is a user, and then that user's items.

use sparsemill_columns::Table;

use super::columns::Columns;
use super::names::{Role, recognize};
use super::profile::Profile;
use crate::DataError;

/// Refuses a table with more than ids in it, which must not pass as items.
pub(super) fn columns(table: &Table<'_>, place: &str) -> Result<Columns, DataError> {
    if !matches!(table.form.format, "text" | "a sheet") {
        let problem = "is not separated text, so it cannot be read as lists; remove data.layout";
        return Err(DataError::unusable(place, problem));
    }
    let mut lines = table.sample()?;
    lines.iter_mut().for_each(|line| line.retain(|field| !field.is_empty()));
    let names_value =
        |name: &String| [Role::Rating, Role::Time].iter().any(|&it| recognize(it, name).is_some());
    let width = lines.first().map_or(0, Vec::len);
    let is_even = width > 2 && lines.iter().all(|line| line.len() == width);
    let repeats_user = lines.windows(2).filter(|pair| pair[0].first() == pair[1].first());
    let is_time = |at: usize| Profile::of(lines.iter().map(|line| line[at].as_str())).may_be_time();
    if table.names.iter().any(names_value)
        || is_even
            && (2 * repeats_user.count() > lines.len() || !is_time(1) && (2..width).any(is_time))
    {
        let problem = "has one interaction on each line, with other columns; remove data.layout";
        return Err(DataError::unusable(place, problem));
    }
    Ok(Columns::of_lists())
}
