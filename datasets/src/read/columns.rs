//! Which column of a table has which role, and what the first layer is told of the table.

use sparsemill_columns::{HeaderHints, Options, shown};
use sparsemill_core::settings::{ColumnChoice, DataLayout, Quoting, TableSettings};
use sparsemill_core::text::escape_controls;

use super::filters::Filters;
use super::names::{self, Rank, Role, called, plain, recognize};

pub(super) const LISTS_FIX: &str = "if each line is a user and then that user's items, set \
                                    data.layout: lists (--set data.layout=lists)";

#[derive(Clone, Default)]
pub(super) struct Columns {
    /// One for each column, and empty for one that has no name.
    pub names: Vec<String>,
    pub user: usize,
    pub item: usize,
    pub rating: Option<usize>,
    /// One column, or several whose cells are joined: a date and a time of day, or a year, a month,
    /// a day and an hour.
    pub time: Vec<usize>,
    pub has_clock: bool,
    pub title: Option<usize>,
    /// It may be the rating column.
    pub weight: Option<usize>,
    /// Says whether the user liked the item, where there is no rating.
    pub like: Option<usize>,
    pub filters: Filters,
    /// Whether the user or the item was found by neither a setting nor a known name.
    pub has_guessed_ids: bool,
    pub warnings: Vec<String>,
    /// As a message shows them.
    pub first_rows: String,
}

/// How the first layer is to read the parts of a table.
pub(super) fn options(settings: &TableSettings) -> Options<'_> {
    let is_strict = settings.is_literal && settings.quoting == Quoting::Auto;
    let is_by_name = settings.columns.iter().any(|choice| matches!(choice, ColumnChoice::Name(_)));
    Options {
        separator: settings.separator.as_deref(),
        header: settings.header,
        encoding: settings.encoding.as_deref(),
        quoting: if is_strict { Quoting::Csv } else { settings.quoting },
        is_ragged: settings.layout == DataLayout::Lists,
        expects_header: is_by_name,
        legacy_encoding: settings.is_literal.then_some(encoding_rs::WINDOWS_1252),
        guesses_header: !settings.is_literal,
        ragged_fix: Some(LISTS_FIX),
        ..Options::default()
    }
}

/// The names that the settings and custom give to the roles.
pub(super) struct KnownNames<'a>(pub &'a TableSettings);

impl KnownNames<'_> {
    fn has(&self, role: Role, row: &[String]) -> bool {
        match &self.0.columns[role as usize] {
            ColumnChoice::Name(wanted) => !called(row, wanted).is_empty(),
            _ => {
                row.iter().filter_map(|name| recognize(role, name)).any(|it| it.rank < Rank::Likely)
            }
        }
    }
}

impl HeaderHints for KnownNames<'_> {
    fn is_header(&self, row: &[String]) -> bool {
        match self.0.layout {
            DataLayout::Rows => self.has(Role::User, row) && self.has(Role::Item, row),
            // `user:7` is an id, though `user:token` would be a column's name.
            DataLayout::Lists => {
                self.has(Role::User, &row[..1]) && !row[0].contains(char::is_numeric)
            }
        }
    }

    fn is_name(&self, cell: &str) -> bool {
        let is_likely = |role| recognize(role, cell).is_some() && names::is_id(cell);
        Role::ALL.iter().any(|&role| self.has(role, &[cell.into()]) || is_likely(role))
    }
}

impl Columns {
    /// Each line of lists is read as rows of its first cell and one other.
    pub fn of_lists() -> Self {
        Self { names: vec![String::new(); 2], item: 1, ..Self::default() }
    }

    pub fn role_of(&self, column: usize) -> Option<&'static str> {
        let clock = self.time.last().copied().filter(|_| self.has_clock);
        let time = Some(column).filter(|column| self.time.contains(column));
        let roles = [
            (Some(self.user), "user"),
            (Some(self.item), "item"),
            (self.rating, "rating"),
            (clock, "clock"),
            (time, "time"),
            (self.title, "title"),
            (self.weight, "weight"),
            (self.like, "like"),
        ];
        let role = roles.into_iter().find(|&(place, _)| place == Some(column));
        role.map(|(_, role)| role).or_else(|| self.filters.role_of(column))
    }

    /// Those whose cells are needed.
    pub fn used(&self) -> Vec<usize> {
        let is_used = |&at: &usize| self.role_of(at).is_some() || self.filters.watches(at);
        (0..self.names.len()).filter(is_used).collect()
    }

    /// Whether two parts can be of one table. The order of named columns may differ.
    pub fn agree_with(&self, other: &Self) -> bool {
        let optional = |columns: &Self| [columns.rating.is_some(), !columns.time.is_empty()];
        let is_same = |role: Role, at: [usize; 2]| {
            let [one, other] = [&self.names[at[0]], &other.names[at[1]]];
            let [one_match, other_match] = [one, other].map(|name| recognize(role, name));
            plain(one) == plain(other)
                || [one, other].iter().any(|name| names::is_placeholder(name))
                // `user` and `userId` are spellings of one name, while an e-mail address is no id.
                || one_match.zip(other_match).is_some_and(|(a, b)| a.noun.is_some() && a.noun == b.noun && a.rank.max(b.rank) <= Rank::Plain && role == Role::User)
        };
        optional(self) == optional(other)
            && is_same(Role::User, [self.user, other.user])
            && is_same(Role::Item, [self.item, other.item])
    }

    /// As in `user "Customer", item "SKU"`.
    pub fn describe(&self) -> String {
        let describe = |at: usize| Some(format!("{} {}", self.role_of(at)?, self.call(at)));
        Vec::from_iter((0..self.names.len()).filter_map(describe)).join(", ")
    }

    /// The column in a sentence.
    pub fn call(&self, column: usize) -> String {
        match self.names[column].as_str() {
            "" => format!("column {}", column + 1),
            name => shown(name.as_bytes()),
        }
    }

    /// Empty with no names at all.
    pub fn printable_names(&self) -> Vec<String> {
        let has_names = self.names.iter().any(|name| !name.is_empty());
        self.names.iter().filter(|_| has_names).map(|name| escape_controls(name)).collect()
    }
}
