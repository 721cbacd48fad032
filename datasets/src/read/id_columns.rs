//! Finds the user and the item: by a known name if the values bear it out, and else by the values.

use sparsemill_columns::listed;

use super::columns::LISTS_FIX;
use super::events::holds_events;
use super::names::{self, Rank, Role, recognize};
use super::profile::{FEW_ROWS, Kind};
use super::roles::{Roles, narrow};
use crate::advice;

const IDS: [Role; 2] = [Role::User, Role::Item];
const MAX_READINGS: usize = 6;
/// Consecutive ids can pass for the days of one month, but not for more.
const DAYS_IN_MONTH: usize = 31;

impl Roles<'_> {
    pub fn find_ids(&mut self) -> Result<[usize; 2], String> {
        for role in IDS {
            if self.is_open(role) && self.is_named {
                self.places[role as usize] = self.named_id(role)?;
            }
        }
        self.found.has_guessed_ids = self.places[..2].contains(&None);
        if self.found.has_guessed_ids && self.is_named && !self.settings.is_literal {
            self.infer_named_ids()?;
        } else if self.found.has_guessed_ids && !self.is_named {
            self.infer_unnamed_ids()?;
        }
        let lacks = |role: Role| {
            let (role, names) = (role.name(), listed(self.names));
            format!(
                "has no {role} column among {names}. It needs a row for each interaction; if it \
                 has that, set data.columns.{role} to the column's name or position. It starts with {}",
                self.found.first_rows
            )
        };
        let [user, item] = IDS.map(|role| self.places[role as usize].ok_or_else(|| lacks(role)));
        Ok([user?, item?])
    }

    fn named_id(&mut self, role: Role) -> Result<Option<usize>, String> {
        let free = || (0..self.names.len()).filter(|&at| self.is_free(at));
        if self.settings.is_literal {
            return self.only(role, &self.best_named(role));
        }
        let rank = |at: usize| recognize(role, &self.names[at]).map(|found| found.rank);
        let is_time =
            |at: usize| self.profiles[at].kind == Kind::Date && rank(at) != Some(Rank::Exact);
        // An item has one name, while the first line of an order has many.
        let is_line_number = |at: usize| {
            // Real ids may be 1, 2, 3 too, so one that is called an id gives way only to a name.
            let is_called_id = names::plain(&self.names[at]).ends_with("id");
            let is_rival = |other: usize| {
                let is_item = rank(other)
                    .is_some_and(|rank| !is_called_id || matches!(rank, Rank::Plain | Rank::Name));
                let is_title = names::plain(&self.names[other]) == "title";
                is_item
                    && !is_title
                    && self.profiles[at].determines(&self.profiles[other]) == Some(false)
            };
            role == Role::Item && self.profiles[at].is_line_numbers() && free().any(is_rival)
        };
        let mut named = Vec::from_iter(
            free().filter(|&at| rank(at).is_some() && !is_time(at) && !is_line_number(at)),
        );
        narrow(&mut named, |at| self.profiles[at].kind != Kind::Empty);
        let best = self.best_named_among(role, named.into_iter());
        let Some(column) = self.only(role, &best)? else { return Ok(None) };
        // A title that hardly repeats is that of a review, if some other id could be the item.
        let profile = &self.profiles[column];
        if rank(column) == Some(Rank::Name)
            && role == Role::Item
            && 10 * profile.distinct() > 8 * profile.filled.max(FEW_ROWS)
        {
            let is_rival = |&at: &usize| {
                names::is_id(&self.names[at])
                    && 3 * self.profiles[at].distinct() < 2 * profile.distinct()
            };
            let mut rivals = Vec::from_iter(self.id_candidates(role).into_iter().filter(is_rival));
            rivals.extend(
                [column]
                    .into_iter()
                    .filter(|_| !rivals.iter().any(|&at| rank(at).is_some()))
                    .collect::<Vec<_>>(),
            );
            return self.only(role, &rivals);
        }
        if role == Role::Item
            && profile.is_line_numbers()
            && profile.filled >= FEW_ROWS
            && self.names[column].contains('#')
        {
            let doubt = "has an item column that seems to number the lines of each order";
            return Err(self.doubt(
                role,
                doubt,
                &[self.id_candidates(role), vec![column]].concat(),
            ));
        }
        Ok(Some(column))
    }

    /// Whether the values are of a type that ids have.
    fn may_be_id(&self, column: usize) -> bool {
        let profile = &self.profiles[column];
        let is_whole = profile.share_of_numbers(|number| number.fract() != 0.0) < 0.1;
        let is_date = profile.distinct() > DAYS_IN_MONTH && profile.is_compact_date();
        matches!(profile.kind, Kind::Number | Kind::Text)
            && is_whole
            && !is_date
            && !holds_events(profile)
    }

    fn are_twins(&self, one: usize, other: usize) -> bool {
        self.is_determined_by(one, other) && self.is_determined_by(other, one)
    }

    /// Whether a column repeats as ids do, and has more values than one with a better name.
    fn is_finer_rival(&self, column: usize, named: usize, is_likely: bool) -> bool {
        let (name, profile) = (&self.names[column], &self.profiles[column]);
        let divides_it = self.is_determined_by(column, named);
        let is_plausible = match is_likely {
            true => divides_it && !names::is_of_event(name),
            false => divides_it || profile.kind == Kind::Text || names::is_id(name),
        };
        is_plausible
            && profile.distinct() > self.profiles[named].distinct()
            && 3 * profile.distinct() < 2 * profile.filled
            && !self.are_twins(column, named)
    }

    /// The free columns that could be the ids of a role, where no name settles it.
    fn id_candidates(&self, role: Role) -> Vec<usize> {
        let other = IDS[1 - role as usize];
        let is_likely =
            |at: usize| recognize(role, &self.names[at]).is_some_and(|it| it.rank == Rank::Likely);
        let is_candidate = |&at: &usize| {
            let (name, profile) = (&self.names[at], &self.profiles[at]);
            let is_said = is_likely(at) || names::is_id(name);
            let has_other_role = [other, Role::Rating, Role::Time, Role::Title]
                .iter()
                .any(|&it| recognize(it, name).is_some_and(|it| it.rank < Rank::Likely));
            let is_no_id = names::is_measure(name)
                || names::is_event(name)
                || names::may_be_rating(name)
                || profile.is_flags()
                || profile.is_unix_time()
                || profile.is_compact_date()
                || profile.is_counts();
            let describes_other =
                self.places[other as usize].is_some_and(|id| self.is_determined_by(id, at));
            let is_ruled_out =
                has_other_role || describes_other || role == Role::Item && names::is_of_event(name);
            self.may_be_id(at)
                && !is_ruled_out
                && (is_said || !is_no_id)
                && (profile.repeats() || is_likely(at) || profile.filled < FEW_ROWS)
        };
        let mut found = Vec::from_iter(self.free().filter(is_candidate));
        narrow(&mut found, |at| recognize(other, &self.names[at]).is_none());
        let all = found.clone();
        narrow(&mut found, |at| is_likely(at) || names::is_id(&self.names[at]));
        narrow(&mut found, |at| !names::is_of_event(&self.names[at]));
        narrow(&mut found, is_likely);
        // Stores and categories have ids too, so a name alone does not beat a finer column.
        let rivals = Vec::from_iter(all.into_iter().filter(|&at| {
            found.iter().all(|&named| self.is_finer_rival(at, named, is_likely(named)))
        }));
        found.extend(rivals);
        found.sort_unstable();
        // These are the ratings of a table that has a column for each item.
        if found.len() > 2
            && found.iter().all(|&at| {
                self.profiles[at].has_only(|it| it <= 10.0) && !names::is_id(&self.names[at])
            })
        {
            found.clear();
        }
        // Of an id and its name, the id will do.
        if found.iter().all(|&at| self.are_twins(found[0], at)) {
            narrow(&mut found, |at| names::is_id(&self.names[at]));
            found.truncate(1);
        }
        found
    }

    /// The id with an unknown name is the one other column that repeats as ids do.
    fn infer_named_ids(&mut self) -> Result<(), String> {
        let [users, items] =
            IDS.map(|role| if self.is_open(role) { self.id_candidates(role) } else { Vec::new() });
        if !users.is_empty() && users == items {
            let [user, item] = users[..] else { return Err(self.doubt_of_ids(&users)) };
            self.places[..2].copy_from_slice(&[Some(user), Some(item)]);
            let (user, item) = (self.found.call(user), self.found.call(item));
            self.found.warnings.push(format!(
                "{user} is taken as the user and {item} as the item, by their order alone; set \
                 data.columns.user and data.columns.item if it is the other way round"
            ));
            return Ok(());
        }
        // The role with one candidate goes first, which leaves fewer for the other.
        for role in if items.len() == 1 { [Role::Item, Role::User] } else { IDS } {
            if self.is_open(role) {
                self.places[role as usize] = self.only(role, &self.id_candidates(role))?;
            }
        }
        Ok(())
    }

    /// With no names, the first two columns are the ids, unless their values speak against it.
    fn infer_unnamed_ids(&mut self) -> Result<(), String> {
        let (first, rest) = self.own.split_at(self.own.len().min(2));
        let set = IDS.iter().find_map(|&role| self.places[role as usize]);
        let is_taken_otherwise = |&at: &usize| !self.is_free(at) && Some(at) != set;
        let is_usual_possible = rest.len() <= 2
            && set.is_none_or(|at| first.contains(&at))
            && !first.iter().any(is_taken_otherwise);
        let mut ids = if self.settings.is_literal || self.profiles.iter().all(|it| it.filled == 0) {
            Vec::from_iter(first.iter().copied().filter(|_| is_usual_possible))
        } else {
            self.unnamed_candidates(is_usual_possible)
        };
        ids.retain(|&at| self.is_free(at));
        let is_email = |at: usize| self.profiles[at].share(|id| id.contains('@')) > 0.5;
        match (set, &ids[..]) {
            (Some(_), &[other]) => self.places[usize::from(self.places[0].is_some())] = Some(other),
            (None, &[a, b]) => {
                let is_swapped = !self.settings.is_literal && is_email(b) && !is_email(a);
                self.places[..2]
                    .copy_from_slice(&if is_swapped { [b, a] } else { [a, b] }.map(Some));
            }
            (Some(_), [_, _, ..]) => {
                let role = IDS[usize::from(self.places[0].is_some())];
                self.only(role, &ids)?;
            }
            _ => return Err(self.doubt_of_ids(&ids)),
        }
        Ok(())
    }

    /// Two columns if there is one plausible reading.
    fn unnamed_candidates(&self, is_usual_possible: bool) -> Vec<usize> {
        let (first, rest) = self.own.split_at(self.own.len().min(2));
        let profile = |at: usize| &self.profiles[at];
        let is_small = |at: usize| {
            profile(at).has_only(|number| number.abs() <= 10.0) || profile(at).distinct() < 4
        };
        let is_sequence = |at: usize| {
            profile(at).is_unix_time()
                || profile(at).is_compact_date()
                || profile(at).is_row_numbers()
        };
        let mut ids = Vec::from_iter(first.iter().copied().filter(|&at| self.may_be_id(at)));
        // The later columns that look like ids, and do not merely describe one of the first two.
        let mut rivals = Vec::from_iter(rest.iter().copied().filter(|&at| {
            let is_id = self.may_be_id(at) && self.is_free(at) && !is_small(at) && !is_sequence(at);
            is_id
                && !profile(at).is_counts()
                && !ids.iter().any(|&id| self.is_determined_by(id, at))
        }));
        if ids.len() < 2 && rivals.is_empty() {
            rivals.extend(rest.iter().filter(|&&at| {
                self.may_be_id(at)
                    && self.is_free(at)
                    && !is_sequence(at)
                    && profile(at).distinct() > 1
            }));
        }
        if rivals.is_empty() {
            return if is_usual_possible || !ids.iter().all(|&at| is_small(at)) {
                ids
            } else {
                Vec::new()
            };
        }
        rivals.dedup_by(|later, earlier| self.are_twins(*earlier, *later));
        // Nor is a label an id, if there are enough others.
        let is_mixed =
            |at: usize, rows: usize| !profile(at).is_grouped() && profile(at).filled >= rows;
        ids.retain(|&at| !(profile(at).is_flags() && is_mixed(at, FEW_ROWS)));
        // Times and row numbers are no ids, but long ids may pass for times that repeat.
        let is_unsure = |at: usize| 4 * profile(at).distinct() <= profile(at).filled;
        ids.retain(|&at| !is_sequence(at) || is_unsure(at));
        if let [user, item] = ids[..]
            && is_usual_possible
        {
            let rows = profile(user).filled;
            let is_words = |at: usize| {
                profile(at).distinct() < 6
                    && profile(at).share(|it| it.contains(char::is_numeric)) == 0.0
            };
            let is_category = |at: usize| {
                is_words(at) && is_mixed(at, FEW_ROWS) || is_small(at) && is_mixed(at, 4 * FEW_ROWS)
            };
            let is_order =
                profile(user).determines(profile(item)) != Some(false) && rows >= FEW_ROWS;
            let is_odd = is_order || ids.iter().any(|&at| is_sequence(at) || is_category(at));
            if !is_odd || !rivals.iter().any(|&at| profile(at).repeats()) {
                return ids;
            }
        }
        [ids, rivals].concat()
    }

    fn doubt_of_ids(&self, candidates: &[usize]) -> String {
        let pairs = (0..candidates.len())
            .flat_map(|user| (user + 1..candidates.len()).map(move |item| [user, item]));
        let reading = |[user, item]: [usize; 2]| {
            let set = |role: &str, at: usize| advice::set_column(role, self.names, candidates[at]);
            format!("{} {}", set("user", user), set("item", item))
        };
        let mut readings = Vec::from_iter(pairs.take(MAX_READINGS).map(reading));
        if readings.is_empty() || candidates.len() > 4 {
            readings.push("data.columns.user and data.columns.item, with positions from 1".into());
        }
        if self.is_named {
            return advice::choose(
                "has no names that say which columns are the ids",
                &self.found.first_rows,
                &readings,
            );
        }
        let doubt = format!(
            "has {} columns and no names for them, so the user and the item are in doubt",
            self.own.len()
        );
        format!("{}. Or, {LISTS_FIX}", advice::choose(&doubt, &self.found.first_rows, &readings))
    }
}
