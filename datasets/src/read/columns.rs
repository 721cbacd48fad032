//! Gives a table's columns their roles: by the settings, then by their names or their order.

use sparsemill_core::settings::ColumnChoice;
use sparsemill_core::text::escape_controls;

use super::dates;
use super::names::{Match, Rank, Role, is_like, plain, recognize};
use crate::error::{listed, shown};
use crate::numbers::is_number;

/// A third column of numbers this large holds Unix times, and not ratings.
const SMALLEST_UNIX_TIME: f64 = 1e8;

pub(super) const LISTS_FIX: &str =
    "if each line is a user and then that user's items, set data.layout: lists";

pub(super) type Choices = [ColumnChoice; 6];

#[derive(Clone)]
pub(super) struct Columns {
    /// Empty with no header.
    pub names: Vec<String>,
    pub width: usize,
    pub user: usize,
    pub item: usize,
    pub rating: Option<usize>,
    pub time: Option<usize>,
    /// The time of day, where `time` has only the date.
    pub clock: Option<usize>,
    pub title: Option<usize>,
    /// It may be the rating column.
    pub weight: Option<usize>,
    /// Says whether the user liked the item, where there is no rating.
    pub like: Option<usize>,
    pub warning: Option<String>,
}

/// The roles given so far.
struct RoleAssignment<'a> {
    names: &'a [String],
    width: usize,
    /// The first rows, where the format allows a look at them.
    sample: &'a [Vec<String>],
    choices: &'a Choices,
    places: [Option<usize>; 6],
    clock: Option<usize>,
    warning: Option<String>,
}

impl Columns {
    /// `names` is empty with no header. An error completes a sentence about the file.
    pub fn assign(
        names: &[String],
        width: usize,
        sample: &[Vec<String>],
        choices: &Choices,
    ) -> Result<Self, String> {
        let places = [None; 6];
        let mut roles =
            RoleAssignment { names, width, sample, choices, places, clock: None, warning: None };
        roles.follow_settings()?;
        if names.is_empty() { roles.follow_order() } else { roles.follow_names() }?;
        let [user, item, rating, time, title, weight] = roles.places;
        let like = (0..names.len()).find(|&at| roles.is_free(at) && is_like(&names[at]));
        Ok(Self {
            names: names.to_vec(),
            width,
            user: user.ok_or_else(|| roles.lacks(Role::User))?,
            item: item.ok_or_else(|| roles.lacks(Role::Item))?,
            rating,
            time,
            clock: roles.clock,
            title,
            weight,
            like: like.filter(|_| roles.is_open(Role::Rating)),
            warning: roles.warning,
        })
    }

    pub fn role_of(&self, column: usize) -> Option<&'static str> {
        let places =
            [Some(self.user), Some(self.item), self.rating, self.time, self.title, self.weight];
        let role = places.iter().position(|&place| place == Some(column));
        let other = [(self.clock, "clock"), (self.like, "like")];
        let other = other.into_iter().find(|&(place, _)| place == Some(column));
        role.map(|role| Role::ALL[role].name()).or(other.map(|(_, role)| role))
    }

    /// Whether two parts can be of one table. The order of named columns may differ.
    pub fn agree_with(&self, other: &Self) -> bool {
        let optional = |columns: &Self| [columns.rating.is_some(), columns.time.is_some()];
        let ids = |columns: &Self| {
            let name = |column: usize| columns.names.get(column).map(|name| plain(name));
            name(columns.user).zip(name(columns.item))
        };
        optional(self) == optional(other) && ids(self).zip(ids(other)).is_none_or(|(a, b)| a == b)
    }

    /// As in `user "Customer", item "SKU"`.
    pub fn describe(&self) -> String {
        let describe = |column: usize| {
            let role = self.role_of(column)?;
            Some(match self.names.get(column) {
                Some(name) => format!("{role} {}", shown(name.as_bytes())),
                None => format!("{role} in column {}", column + 1),
            })
        };
        Vec::from_iter((0..self.width).filter_map(describe)).join(", ")
    }

    pub fn printable_names(&self) -> Vec<String> {
        self.names.iter().map(|name| escape_controls(name)).collect()
    }
}

/// Whether `row` has a name for the role, by the settings or by custom.
pub(super) fn names_role(row: &[String], role: Role, choices: &Choices) -> bool {
    match &choices[role as usize] {
        ColumnChoice::Name(wanted) => !called(row, wanted).is_empty(),
        _ => row.iter().any(|name| recognize(role, name).is_some()),
    }
}

/// The columns with exactly this name, or else with the same letters.
fn called(names: &[String], wanted: &str) -> Vec<usize> {
    let having = |test: &dyn Fn(&str) -> bool| {
        Vec::from_iter((0..names.len()).filter(|&column| test(&names[column])))
    };
    let (exact, letters) = (having(&|name| name.trim() == wanted.trim()), plain(wanted));
    if exact.is_empty() && !letters.is_empty() {
        having(&|name| plain(name) == letters)
    } else {
        exact
    }
}

impl RoleAssignment<'_> {
    fn follow_settings(&mut self) -> Result<(), String> {
        for role in Role::ALL {
            let key = format!("data.columns.{}", role.name());
            let Some(column) = self.chosen(&self.choices[role as usize], &key)? else { continue };
            let is_rating = self.places[Role::Rating as usize] == Some(column);
            if role != Role::Title && !self.is_free(column) && !(role == Role::Weight && is_rating)
            {
                return Err(format!("would give column {} two roles; change {key}", column + 1));
            }
            self.places[role as usize] = Some(column);
        }
        Ok(())
    }

    fn chosen(&self, choice: &ColumnChoice, key: &str) -> Result<Option<usize>, String> {
        match choice {
            ColumnChoice::Detect | ColumnChoice::Ignore => Ok(None),
            ColumnChoice::Index(column) if *column < self.width => Ok(Some(*column)),
            ColumnChoice::Index(column) => {
                let (width, position) = (self.width, column + 1);
                Err(format!("has {width} columns, but {key} is {position}; lower it"))
            }
            ColumnChoice::Name(wanted) => self.only_called(wanted, key).map(Some),
            ColumnChoice::IfPresent(choice) => Ok(self.chosen(choice, key).unwrap_or(None)),
        }
    }

    fn only_called(&self, wanted: &str, key: &str) -> Result<usize, String> {
        match called(self.names, wanted)[..] {
            [column] => Ok(column),
            [] if self.names.is_empty() => {
                Err(format!("has no header with {wanted:?} in it; set {key} to a position from 1"))
            }
            [] => {
                Err(format!("has no column {wanted:?}; set {key} to one of {}", listed(self.names)))
            }
            _ => Err(format!("has several columns {wanted:?}; set {key} to a position from 1")),
        }
    }

    fn follow_order(&mut self) -> Result<(), String> {
        let is_misplaced = |role: usize| self.places[role].is_some_and(|at| (at < 2) != (role < 2));
        if self.width > 4 || (0..6).any(is_misplaced) {
            // The usual order says nothing about the rest of such a file.
            if self.places[..2].contains(&None) {
                return Err(format!(
                    "has {} columns and no names for them; {LISTS_FIX}. Otherwise set \
                     data.columns.user and data.columns.item to their positions from 1, or add a \
                     header",
                    self.width
                ));
            }
            self.warn_of_unused_time();
            return Ok(());
        }
        let is_third_last = self.width == 3 || self.places[Role::Weight as usize] == Some(3);
        let ends_in_time = is_third_last && self.is_open(Role::Time) && self.mostly(2, is_time);
        let third = if ends_in_time { Role::Time } else { Role::Rating };
        for (role, usual) in
            [(Role::User, 0..2), (Role::Item, 0..2), (third, 2..3), (Role::Time, 3..4)]
        {
            if self.is_open(role) {
                let free =
                    usual.into_iter().find(|&at| at < self.width && self.is_free_for(role, at));
                self.places[role as usize] = free;
            }
        }
        Ok(())
    }

    fn follow_names(&mut self) -> Result<(), String> {
        for role in Role::ALL {
            if !self.is_open(role) {
                continue;
            }
            let mut candidates = self.candidates(role);
            if role == Role::Time {
                self.set_clock_aside(&mut candidates);
            }
            // A title changes no result, so the first will do.
            if candidates.len() > 1 && role != Role::Title {
                let names =
                    Vec::from_iter(candidates.iter().map(|&column| self.names[column].clone()));
                let (role, names) = (role.name(), listed(&names));
                return Err(format!(
                    "has several {role} columns ({names}); set data.columns.{role} to the right one"
                ));
            }
            self.places[role as usize] = candidates.first().copied();
        }
        self.warn_of_unused_time();
        Ok(())
    }

    /// The free columns whose names match the role best.
    fn candidates(&self, role: Role) -> Vec<usize> {
        let matching = |column: usize| Some((column, recognize(role, &self.names[column])?));
        let free = (0..self.names.len()).filter(|&column| self.is_free_for(role, column));
        let matches: Vec<(usize, Match)> = free.filter_map(matching).collect();
        let Some((_, best)) = matches.iter().min_by_key(|(_, found)| found.rank) else {
            return Vec::new();
        };
        // Beside `product id`, `product` is its name; but `user` need not be `customer id`'s.
        let is_other_thing = |found: &Match| {
            found.rank == Rank::Plain && best.noun.is_some() && found.noun != best.noun
        };
        let is_candidate = |found: &Match| found.rank == best.rank || is_other_thing(found);
        matches.iter().filter(|(_, found)| is_candidate(found)).map(|&(column, _)| column).collect()
    }

    fn set_clock_aside(&mut self, candidates: &mut Vec<usize>) {
        let clock = candidates.iter().position(|&column| self.mostly(column, dates::is_clock));
        if let (Some(at), 2) = (clock, candidates.len()) {
            self.clock = Some(candidates.remove(at));
        }
    }

    fn warn_of_unused_time(&mut self) {
        // Under a name that says nothing of time, large numbers are more likely ids.
        let test = if self.names.is_empty() { is_time } else { dates::is_date };
        let holds_times = |&column: &usize| {
            let name = self.names.get(column).map(|name| plain(name)).unwrap_or_default();
            let is_named_so = name.contains("date") || name.contains("time");
            self.is_free(column) && (is_named_so || self.mostly(column, test))
        };
        let unused = (0..self.width).find(holds_times).filter(|_| self.is_open(Role::Time));
        self.warning = unused.map(|column| {
            format!(
                "column {0} seems to hold times and is ignored, so the order of events is unknown; \
                 set data.columns.time to {0}, or to none",
                column + 1
            )
        });
    }

    fn mostly(&self, column: usize, test: impl Fn(&str) -> bool) -> bool {
        let cells = self.sample.iter().filter_map(|row| row.get(column));
        2 * cells.filter(|cell| test(cell)).count() > self.sample.len()
    }

    fn is_open(&self, role: Role) -> bool {
        self.choices[role as usize] == ColumnChoice::Detect && self.places[role as usize].is_none()
    }

    fn is_free(&self, column: usize) -> bool {
        !self.places.contains(&Some(column)) && self.clock != Some(column)
    }

    /// Ratings that are used as weights are still ratings.
    fn is_free_for(&self, role: Role, column: usize) -> bool {
        self.is_free(column)
            || role == Role::Rating && self.places[Role::Weight as usize] == Some(column)
    }

    fn lacks(&self, role: Role) -> String {
        let role = role.name();
        format!(
            "has no {role} column that is known by its name among {}; set data.columns.{role} to \
             its name or position",
            listed(self.names)
        )
    }
}

pub(super) fn is_time(cell: &str) -> bool {
    dates::is_date(cell)
        || cell.trim().parse().is_ok_and(|number: f64| number >= SMALLEST_UNIX_TIME)
}

/// Whether the cell is a number or a date, as no column's name is.
pub(super) fn is_value(cell: &str) -> bool {
    is_number(cell) || dates::is_date(cell)
}
