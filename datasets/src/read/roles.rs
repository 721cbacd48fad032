//! Gives a table's columns their roles: by the settings, and then by names and profiles together.

use sparsemill_columns::{Table, listed, shown};
use sparsemill_core::settings::{ColumnChoice, TableSettings};

use super::columns::Columns;
use super::names::{self, Rank, Role, called, plain, recognize};
use super::profile::{FEW_ROWS, Kind, Profile};
use crate::{DataError, advice};

/// The roles given so far. An error of its methods completes a sentence about the file.
pub(super) struct Roles<'a> {
    pub settings: &'a TableSettings,
    pub names: &'a [String],
    pub profiles: Vec<Profile>,
    /// The file's own columns, less a data frame's index and empty ones at the start.
    pub own: Vec<usize>,
    /// Whether any of those has a name that someone chose.
    pub is_named: bool,
    pub places: [Option<usize>; 7],
    pub found: Columns,
}

pub(super) fn assign(
    table: &Table<'_>,
    settings: &TableSettings,
    place: &str,
) -> Result<Columns, DataError> {
    let (names, sample) = (&table.names, table.sample()?);
    let profile = |at: usize| Profile::of(sample.iter().map(|row| row[at].as_str()));
    let profiles = Vec::from_iter((0..names.len()).map(profile));
    let is_no_data = |&at: &usize| {
        let is_index =
            table.form.has_header && names::is_index(&names[at]) && !profiles[at].repeats();
        !settings.is_literal
            && !sample.is_empty()
            && at + 2 < names.len()
            && (is_index || profiles[at].kind == Kind::Empty)
    };
    let own = Vec::from_iter((0..table.first_derived).skip_while(is_no_data));
    let is_named = (0..names.len()).any(|at| {
        !names::is_placeholder(&names[at]) && (at < table.first_derived || own.len() < 2)
    });
    let header = Some(names).filter(|_| table.form.has_header);
    let first_rows =
        header.into_iter().chain(sample.iter().take(3)).map(|row| shown(row.join(", ").as_bytes()));
    let first_rows = Vec::from_iter(first_rows).join(" / ");
    let found = Columns { names: names.clone(), first_rows, ..Columns::default() };
    let roles = Roles { settings, names, profiles, own, is_named, places: [None; 7], found };
    roles.assign().map_err(|problem| DataError::unusable(place, problem))
}

impl Roles<'_> {
    fn assign(mut self) -> Result<Columns, String> {
        self.follow_settings()?;
        let [user, item] = self.find_ids()?;
        (self.found.user, self.found.item) = (user, item);
        let has_usual_order = !self.is_named && self.follow_order();
        if self.is_open(Role::Rating) && !has_usual_order {
            self.places[Role::Rating as usize] = self.find_rating()?;
        }
        self.find_time()?;
        // A title changes no result, so the first will do.
        let title =
            self.best_named(Role::Title).first().copied().filter(|_| self.is_open(Role::Title));
        self.places[Role::Title as usize] = self.places[Role::Title as usize].or(title);
        let like = self.free().find(|&at| names::is_like(&self.names[at]));
        let has_label = self.places[Role::Label as usize].is_some();
        self.found.like = like.filter(|_| self.is_open(Role::Rating) && !has_label);
        self.found.filters = self.find_filters()?;
        let [_, _, rating, _, title, weight, _] = self.places;
        Ok(Columns { rating, title, weight, ..self.found })
    }

    fn follow_settings(&mut self) -> Result<(), String> {
        for role in Role::ALL {
            let key = format!("data.columns.{}", role.name());
            let Some(column) = self.chosen(&self.settings.columns[role as usize], &key)? else {
                continue;
            };
            let is_rating = self.places[Role::Rating as usize] == Some(column);
            let may_share =
                matches!(role, Role::Title | Role::Label) || role == Role::Weight && is_rating;
            if !self.is_free(column) && !may_share {
                return Err(format!("would give column {} two roles; change {key}", column + 1));
            }
            self.places[role as usize] = Some(column);
        }
        Ok(())
    }

    pub fn chosen(&self, choice: &ColumnChoice, key: &str) -> Result<Option<usize>, String> {
        let width = self.names.len();
        match choice {
            ColumnChoice::Detect | ColumnChoice::Ignore => Ok(None),
            ColumnChoice::Index(column) if *column < width => Ok(Some(*column)),
            ColumnChoice::Index(column) => {
                Err(format!("has {width} columns, but {key} is {}; lower it", column + 1))
            }
            ColumnChoice::IfPresent(choice) => Ok(self.chosen(choice, key).unwrap_or(None)),
            ColumnChoice::Name(wanted) => match called(self.names, wanted)[..] {
                [column] => Ok(Some(column)),
                [] if self.names.iter().all(String::is_empty) => Err(format!(
                    "has no header with {wanted:?} in it; set {key} to a position from 1"
                )),
                [] => Err(format!(
                    "has no column {wanted:?}; set {key} to one of {}",
                    listed(self.names)
                )),
                _ => Err(format!("has several columns {wanted:?}; set {key} to a position from 1")),
            },
        }
    }

    /// Up to four columns that start with the ids go on with a rating and a time, in either order.
    fn follow_order(&mut self) -> bool {
        let is_first =
            |place: &Option<usize>| self.own.iter().take(2).any(|at| Some(*at) == *place);
        if self.own.len() > 4 || !self.places[..2].iter().all(is_first) {
            return false;
        }
        let (mut rating, mut time) = (self.own.get(2).copied(), self.own.get(3).copied());
        let is = |column: Option<usize>, test: &dyn Fn(&Profile) -> bool| {
            column.is_some_and(|at| test(&self.profiles[at]))
        };
        let is_last = time.is_none() || time == self.places[Role::Weight as usize];
        let infers = !self.settings.is_literal;
        let may_be_time = |it: &Profile| it.may_be_time() || infers && it.is_compact_date();
        let is_no_time = infers && !is(time, &may_be_time);
        if self.is_open(Role::Time) && is(rating, &may_be_time) && (is_last || is_no_time) {
            (rating, time) = (time.filter(|_| !is_last), rating);
        } else if is_no_time && is(rating, &|it| it.kind == Kind::Text) {
            (rating, time) = (time, None);
        } else if is_no_time
            && is(time, &|it| {
                it.kind != Kind::Number
                    || it.is_flags() && it.distinct() > 1 && it.filled >= 2 * FEW_ROWS
            })
        {
            time = None;
        }
        let rating = rating.filter(|&at| {
            !infers
                || matches!(self.profiles[at].kind, Kind::Number | Kind::Empty)
                    && !self.is_price(at)
        });
        for (role, usual) in [(Role::Rating, rating), (Role::Time, time)] {
            if self.is_open(role) {
                self.places[role as usize] = usual.filter(|&at| self.is_free_for(role, at));
            }
        }
        true
    }

    fn find_rating(&self) -> Result<Option<usize>, String> {
        let mut found = self.best_named(Role::Rating);
        if found.is_empty() && !self.settings.is_literal {
            found.extend(self.free().filter(|&at| self.may_be_rating(at)));
            narrow(&mut found, |at| names::says_rating(&self.names[at]));
            // Only their names tell a rating from a quantity or a category.
            let is_sure = |at: usize| match self.is_named {
                true => self.is_called_rating(at),
                false => self.own.len() <= 4,
            };
            if found.len() > 1 || !found.iter().copied().all(is_sure) {
                return Err(self.doubt(Role::Rating, "has numbers that may be ratings", &found));
            }
        }
        self.only(Role::Rating, &found)
    }

    /// The less a name says, the more the values must look like ratings.
    fn may_be_rating(&self, column: usize) -> bool {
        let (name, profile) = (&self.names[column], &self.profiles[column]);
        let is_scale = |top: f64| profile.has_only(|it| (0.0..=top).contains(&it));
        let is_graded = profile.has_only(|it| it > 0.0) && profile.distinct() > 2;
        let fits = match () {
            _ if !self.is_named => is_scale(10.0) && is_graded,
            _ if !names::may_be_rating(name) => false,
            _ if names::says_rating(name) => is_scale(100.0),
            _ if names::is_own_score(name) => profile.is_points(10.0),
            _ => !names::is_rate(name) && profile.is_points(5.0) && is_graded,
        };
        fits && !self.describes_an_id(column)
    }

    fn is_called_rating(&self, column: usize) -> bool {
        let name = &self.names[column];
        // Beside a quantity, a rate is as likely the price of one unit.
        let may_be_price =
            names::is_rate(name) && self.names.iter().any(|it| names::is_quantity(it));
        names::says_rating(name) || names::is_own_score(name) && !may_be_price
    }

    /// Whether the numbers belong to the item, and are on no scale of points.
    fn is_price(&self, column: usize) -> bool {
        let profile = &self.profiles[column];
        profile.filled >= 2 * FEW_ROWS
            && profile.distinct() > 2
            && !profile.is_points(10.0)
            && self.is_determined_by(self.found.item, column)
    }

    fn find_time(&mut self) -> Result<(), String> {
        let is_clock = |at: &usize| self.profiles[*at].kind == Kind::Clock;
        let mut time = Vec::from_iter(self.places[Role::Time as usize]);
        let mut clock = None;
        if self.is_open(Role::Time) {
            let (clocks, named): (Vec<_>, Vec<_>) =
                self.best_named(Role::Time).into_iter().partition(is_clock);
            time.extend(self.only(Role::Time, &named)?);
            clock = clocks.first().copied();
        }
        if time.is_empty() && self.is_open(Role::Time) && !self.settings.is_literal {
            time = self.infer_time()?;
        }
        if !self.is_named && !self.settings.is_literal {
            clock = self.free().find(is_clock);
        }
        let clock =
            clock.filter(|_| matches!(time[..], [date] if self.profiles[date].kind == Kind::Date));
        if time.is_empty() && self.is_open(Role::Time) {
            self.warn_of_unused_time();
        }
        time.extend(clock);
        (self.found.time, self.found.has_clock) = (time, clock.is_some());
        Ok(())
    }

    /// The one column of times that vary within both a user's and an item's rows.
    fn infer_time(&self) -> Result<Vec<usize>, String> {
        let is_time = |&at: &usize| {
            let (name, profile) = (&self.names[at], &self.profiles[at]);
            let is_plain = !names::is_id(name) && !names::is_measure(name);
            let is_numbered =
                names::speaks_of_time(name) && profile.share_of_numbers(|it| it > 1.9e7) == 1.0;
            let is_date =
                profile.kind == Kind::Date || profile.is_compact_date() && !names::is_id(name);
            // A log in the order of time starts with a few days, on one of which each user came.
            let is_start_of_log = profile.is_grouped()
                && 4 * profile.distinct() <= self.profiles[self.found.user].distinct();
            let is_of_user = self.is_determined_by(self.found.user, at) && !is_start_of_log;
            (is_date || profile.is_unix_time() && is_plain || is_numbered)
                && !profile.has_gaps()
                && !names::is_other_time(name)
                && (profile.distinct() == 1
                    || !(is_of_user || self.is_determined_by(self.found.item, at)))
        };
        let mut found = Vec::from_iter(self.free().filter(is_time));
        narrow(&mut found, |at| !names::is_later_time(&self.names[at]));
        narrow(&mut found, |at| !self.is_determined_by(self.found.user, at));
        narrow(&mut found, |at| self.own.contains(&at));
        if let Some(time) = self.only(Role::Time, &found)? {
            return Ok(vec![time]);
        }
        let part = |name| {
            self.free().find(|&at| {
                plain(&self.names[at]) == name && self.profiles[at].has_only(|it| it >= 0.0)
            })
        };
        let parts = Vec::from_iter(["year", "month", "day", "hour"].into_iter().map_while(part));
        Ok(if parts.len() > 1 { parts } else { Vec::new() })
    }

    fn warn_of_unused_time(&mut self) {
        let holds_times = |&at: &usize| {
            let (name, profile) = (&self.names[at], &self.profiles[at]);
            // Under a name that says nothing of time, large numbers are more likely ids.
            let is_named_so = names::speaks_of_time(name) && profile.distinct() > 2 * FEW_ROWS;
            let is_time = profile.kind == Kind::Date
                || is_named_so
                || !self.is_named && profile.may_be_time();
            is_time && !names::is_other_time(name) && !names::is_objection(name)
        };
        let Some(column) = self.free().find(holds_times) else { return };
        self.found.warnings.push(format!(
            "column {0} seems to hold times and is ignored, so the order of events is unknown; \
             set data.columns.time to {0}, or to none",
            column + 1
        ));
    }

    /// The free columns whose names match the role best. The file's own come before derived ones.
    pub fn best_named(&self, role: Role) -> Vec<usize> {
        self.best_named_among(role, (0..self.names.len()).filter(|&at| self.is_free_for(role, at)))
    }

    pub fn best_named_among(&self, role: Role, columns: impl Iterator<Item = usize>) -> Vec<usize> {
        let matching = |at: usize| Some((at, recognize(role, &self.names[at])?));
        let mut matches =
            Vec::from_iter(columns.filter_map(matching).filter(|(_, it)| it.rank < Rank::Likely));
        let is_own = |at: usize| self.own.last().is_some_and(|&last| at <= last);
        if self.settings.is_literal || matches.iter().any(|&(at, _)| is_own(at)) {
            matches.retain(|&(at, _)| is_own(at));
        }
        let Some(&(_, best)) = matches.iter().min_by_key(|(_, found)| found.rank) else {
            return Vec::new();
        };
        // Beside `product id`, `product` is its name; but `user` need not be `customer id`'s.
        matches.retain(|(_, found)| {
            found.rank == best.rank
                || found.rank == Rank::Plain && best.noun.is_some() && found.noun != best.noun
        });
        matches.into_iter().map(|(column, _)| column).collect()
    }

    /// The one candidate, if there is any.
    pub fn only(&self, role: Role, candidates: &[usize]) -> Result<Option<usize>, String> {
        match candidates {
            [] | [_] => Ok(candidates.first().copied()),
            _ => Err(self.doubt(role, &format!("has several {} columns", role.name()), candidates)),
        }
    }

    pub fn doubt(&self, role: Role, doubt: &str, candidates: &[usize]) -> String {
        const MAX_READINGS: usize = 8;
        let candidates = candidates.iter().take(MAX_READINGS);
        let called = Vec::from_iter(candidates.clone().map(|&at| self.found.call(at))).join(", ");
        let mut readings =
            Vec::from_iter(candidates.map(|&at| advice::set_column(role.name(), self.names, at)));
        if !matches!(role, Role::User | Role::Item) {
            readings.push(format!("--set data.columns.{}=none", role.name()));
        }
        advice::choose(&format!("{doubt} ({called})"), &self.found.first_rows, &readings)
    }

    pub fn is_determined_by(&self, id: usize, column: usize) -> bool {
        self.profiles[id].determines(&self.profiles[column]) == Some(true)
    }

    /// Whether the column varies, and yet says something of the user or the item alone.
    pub fn describes_an_id(&self, column: usize) -> bool {
        let is_determined = |id| self.is_determined_by(id, column);
        self.profiles[column].distinct() > 1
            && [self.found.user, self.found.item].into_iter().any(is_determined)
    }

    pub fn is_open(&self, role: Role) -> bool {
        self.settings.columns[role as usize] == ColumnChoice::Detect
            && self.places[role as usize].is_none()
    }

    /// The columns with no role, less a data frame's index.
    pub fn free(&self) -> impl Iterator<Item = usize> + Clone {
        (self.own.first().map_or(0, |&first| first)..self.names.len())
            .filter(|&at| self.is_free(at))
    }

    pub fn is_free(&self, column: usize) -> bool {
        !self.places.contains(&Some(column))
            && !self.found.time.contains(&column)
            && self.found.like != Some(column)
    }

    /// Ratings that are used as weights are still ratings.
    fn is_free_for(&self, role: Role, column: usize) -> bool {
        self.is_free(column)
            || role == Role::Rating && self.places[Role::Weight as usize] == Some(column)
    }
}

/// Keeps the columns that pass, unless none does.
pub(super) fn narrow(columns: &mut Vec<usize>, test: impl Fn(usize) -> bool) {
    if columns.iter().any(|&at| test(at)) {
        columns.retain(|&at| test(at));
    }
}
