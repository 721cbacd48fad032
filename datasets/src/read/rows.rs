//! What the formats have in common: a cursor over rows of cells.

use crate::DataError;
use crate::error::{Location, shown};
use crate::ids::Id;

use super::names::Role;

pub(super) enum Step {
    Row,
    /// What is wrong with the row as a whole. Its cells must not be read.
    Bad(String),
    /// The header again, as when files are joined.
    Header,
    End,
}

/// Cells are there only for the columns that have a role. A missing value is an empty cell.
pub(super) trait Rows {
    fn advance(&mut self) -> Result<Step, DataError>;

    fn cell(&self, column: usize) -> &[u8];

    fn location(&self) -> Location;

    /// Whether spaces around the cell's text are part of it.
    fn is_exact(&self, _column: usize) -> bool {
        true
    }

    /// Nanoseconds since 1970, if the format itself says that the cell is a time.
    fn moment(&self, _column: usize) -> Option<i64> {
        None
    }

    /// How many have been passed over.
    fn empty_rows(&self) -> u64;

    /// The id, and whether spaces were taken from around it.
    #[inline]
    fn id(&self, role: Role, column: usize) -> Result<(Id<'_>, bool), String> {
        let cell = self.cell(column);
        let is_padded = cell
            .first()
            .zip(cell.last())
            .is_some_and(|(first, last)| !first.is_ascii_graphic() || !last.is_ascii_graphic());
        let text = if is_padded && !self.is_exact(column) { trimmed(cell) } else { cell };
        Ok((parse_id(role.name(), text)?, text.len() < cell.len()))
    }
}

pub(super) fn trimmed(cell: &[u8]) -> &[u8] {
    str::from_utf8(cell).map_or(cell, |text| text.trim().as_bytes())
}

#[inline]
pub(super) fn parse_id<'a>(role: &str, field: &'a [u8]) -> Result<Id<'a>, String> {
    Id::parse(field).map_err(|fault| format!("the {role} id {} {fault}", shown(field)))
}
