//! Finds the columns that say which rows are positives. One whose meaning is not plain must not pass
//! without the user's choice.

use sparsemill_columns::{listed, shown};
use sparsemill_core::settings::{ColumnChoice, ColumnValues};

use super::columns::Columns;
use super::filters::{Filters, Seen, Suspicion, ValueList, is_return};
use super::names::{self, Role, called, plain};
use super::profile::{Kind, Profile};
use super::ratings::parse_flag;
use super::roles::Roles;
use crate::advice;
use crate::ids::is_missing;
use crate::summary::counted;

/// A column with more values than this names no events.
const MAX_EVENTS: usize = 40;
/// Events and states that plainly make a row a positive.
const STRONG: &str = "purchase purchased buy bought order ordered transaction checkout sale sold \
    like liked love favorite favourite fav star starred read play played listen listened watch \
    watched share rate rated rating review comment bookmark follow download install upvote paid \
    complete completed delivered shipped fulfilled unfulfilled invoiced processing approved \
    confirmed success succeeded ok";
/// Those that some count as positives, and others do not.
const WEAK: &str = "view viewed pv pageview detail viewitem productview click clicked cart addtocart \
    addcart wishlist addtowishlist search open visit pending";
/// How the words start for those that are no positives.
const NEGATIVE: &str = "dislike unlike unfav unfollow downvote thumbsdown hate hide skip remove \
    delete return refund cancel void fail declin reject chargeback abandon impression notinterested \
    unavailable storn";

fn is_among(words: &str, value: &str) -> bool {
    let value = plain(value);
    words.split_whitespace().any(|word| word == value)
}

fn is_negative(value: &str) -> bool {
    let value = plain(value);
    let value = value.strip_prefix("wc").or(value.strip_prefix("order")).unwrap_or(&value);
    // What follows the start is an ending such as `ed`, and not more words as in a title.
    NEGATIVE
        .split_whitespace()
        .filter_map(|start| value.strip_prefix(start))
        .any(|rest| rest.len() < 4 || rest.starts_with("from"))
}

fn is_event(value: &str) -> bool {
    is_among(STRONG, value) || is_among(WEAK, value) || is_negative(value)
}

pub(super) fn holds_events(profile: &Profile) -> bool {
    profile.distinct() <= MAX_EVENTS && profile.share(is_event) > 0.6
}

impl Roles<'_> {
    pub fn find_filters(&self) -> Result<Filters, String> {
        Filters::find(self)
    }
}

impl Filters {
    fn find(roles: &Roles<'_>) -> Result<Self, String> {
        let (settings, mut filters) = (roles.settings, Self::default());
        filters.label = roles.places[Role::Label as usize];
        filters.add_lists(roles, "data.keep", &settings.keep)?;
        filters.add_lists(roles, "data.drop", &settings.drop)?;
        let choice = &settings.columns[Role::Label as usize];
        if settings.is_literal || *choice == ColumnChoice::Ignore {
            return Ok(filters);
        }
        let is_listed = |at: usize| filters.lists.iter().any(|list| list.column == at);
        let free = Vec::from_iter(roles.free().filter(|&at| !is_listed(at)));
        let is_decided = filters.label.is_some()
            || filters
                .lists
                .iter()
                .any(|it| roles.is_free(it.column) && roles.profiles[it.column].is_flags());
        if !is_decided {
            filters.label = find_label(roles, &free)?;
        }
        let having = |test: fn(&str) -> bool| {
            let columns = free.iter().copied().chain(roles.places[Role::Weight as usize]);
            Vec::from_iter(columns.filter(|&at| {
                let profile = &roles.profiles[at];
                test(&roles.names[at])
                    && profile.kind != Kind::Date
                    && profile.share(|it| is_return(it.as_bytes(), false)) < 0.5
            }))
        };
        let (quantities, amounts) = (having(names::is_quantity), having(names::is_amount));
        let signed = quantities.first().map(|&at| {
            (at, roles.is_free(at) && roles.profiles[at].share_of_numbers(|it| it == 0.0) < 0.5)
        });
        filters.quantities =
            signed.map_or_else(|| amounts.iter().map(|&at| (at, false)).collect(), |it| vec![it]);

        let has_verdict =
            filters.label.or(roles.places[Role::Rating as usize]).or(roles.found.like).is_some()
                || is_decided;
        let suspicion = |&at: &usize| {
            let (name, profile) = (&roles.names[at], &roles.profiles[at]);
            let is_unnamed_flag =
                !roles.is_named || free.len() == 1 && !has_verdict && !roles.describes_an_id(at);
            let suspicion = match () {
                _ if filters.label == Some(at) || profile.distinct() > MAX_EVENTS => return None,
                _ if profile.is_flags() && names::is_objection(name) => Suspicion::Objection,
                _ if names::is_event(name) => Suspicion::Events,
                _ if holds_events(profile) => Suspicion::Category,
                _ if names::label_rank(name) == Some(0)
                    && profile.kind == Kind::Number
                    && !has_verdict =>
                {
                    Suspicion::Events
                }
                _ if profile.is_flags()
                    && is_unnamed_flag
                    && filters.label.is_none()
                    && !is_decided =>
                {
                    Suspicion::Flags
                }
                _ if names::is_category(name) => Suspicion::Category,
                _ => return None,
            };
            Some((at, suspicion))
        };
        filters.watched = free.iter().filter_map(suspicion).collect();
        Ok(filters)
    }

    fn add_lists(
        &mut self,
        roles: &Roles<'_>,
        key: &str,
        lists: &ColumnValues,
    ) -> Result<(), String> {
        for (name, values) in lists {
            let position = name.parse::<usize>().ok().and_then(|it| it.checked_sub(1));
            let choice = match position
                .filter(|_| !roles.is_named || called(roles.names, name).is_empty())
            {
                Some(column) => ColumnChoice::Index(column),
                None => ColumnChoice::Name(name.clone()),
            };
            // A file of test rows may lack the column, as it may lack the weights.
            let is_held_out =
                matches!(roles.settings.columns[Role::Weight as usize], ColumnChoice::IfPresent(_));
            let choice = if is_held_out { ColumnChoice::IfPresent(choice.into()) } else { choice };
            let list =
                |column| ValueList { column, values: values.clone(), keeps: key == "data.keep" };
            self.lists.extend(roles.chosen(&choice, &format!("the column in {key}"))?.map(list));
        }
        Ok(())
    }

    /// Refuses a watched column whose values leave open which rows are positives. It returns a
    /// warning for each list with a value that never came.
    pub fn check(&self, seen: &Seen, columns: &Columns) -> Result<Vec<String>, String> {
        for &(column, suspicion) in &self.watched {
            let Some(counts) = seen.0.get(&column).filter(|it| it.len() <= MAX_EVENTS) else {
                continue;
            };
            let mut values = Vec::from_iter(
                counts
                    .iter()
                    .map(|(value, &rows)| (String::from_utf8_lossy(value).into_owned(), rows)),
            );
            values.sort_by_key(|&(_, rows)| std::cmp::Reverse(rows));
            let readings = readings(
                &Vec::from_iter(values.iter().map(|it| it.0.as_str())),
                suspicion,
                columns,
                column,
            );
            if !readings.is_empty() {
                let count = |(value, rows): &(String, u64)| {
                    format!("{} in {}", shown(value.as_bytes()), counted(*rows, "row"))
                };
                let (name, counts) =
                    (columns.call(column), Vec::from_iter(values.iter().map(count)).join(", "));
                let doubt = format!(
                    "has a column that may say which rows are positives: {name} is {counts}"
                );
                return Err(advice::choose(&doubt, &columns.first_rows, &readings));
            }
        }
        let unseen = |list: &ValueList| {
            let has_come = |value: &&String| {
                seen.0.get(&list.column).is_some_and(|it| it.contains_key(value.as_bytes()))
            };
            let values =
                Vec::from_iter(list.values.iter().filter(|value| !has_come(value)).cloned());
            let (key, name) =
                (if list.keeps { "data.keep" } else { "data.drop" }, columns.call(list.column));
            (!values.is_empty()).then(|| {
                format!(
                    "{key} lists {}, which {name} never is; check the spelling",
                    listed(&values)
                )
            })
        };
        Ok(self.lists.iter().filter_map(unseen).collect())
    }
}

/// The one column of flags, or of counts with zeros, whose name says that it tells the positives.
fn find_label(roles: &Roles<'_>, free: &[usize]) -> Result<Option<usize>, String> {
    // An odd value is then a bad row, or is in a row of totals.
    let is_flag = |number: f64| [-1.0, 0.0, 1.0].contains(&number);
    let rank = |at: usize| {
        let (name, profile) = (&roles.names[at], &roles.profiles[at]);
        let is_counted = names::is_event_count(name)
            && !roles.describes_an_id(at)
            && profile.share_of_numbers(|it| it == 0.0) > 0.0;
        names::label_rank(name)
            .filter(|_| profile.share_of_numbers(is_flag) > 0.9)
            .or(is_counted.then_some(usize::MAX))
    };
    let mut found = Vec::from_iter(free.iter().copied().filter(|&at| rank(at).is_some()));
    let best = found.iter().filter_map(|&at| rank(at)).min();
    found.retain(|&at| best >= Some(3) || rank(at) == best);
    // Beside clicks, a like of 0 is no dislike, so the two cannot both decide.
    let like = roles.found.like.filter(|_| !found.is_empty());
    roles.only(Role::Label, &Vec::from_iter(found.into_iter().chain(like)))
}

/// The settings for each plausible reading of a column; none if every row is plainly a positive.
fn readings(
    values: &[&str],
    suspicion: Suspicion,
    columns: &Columns,
    column: usize,
) -> Vec<String> {
    let having =
        |test: &dyn Fn(&str) -> bool| Vec::from_iter(values.iter().copied().filter(|it| test(it)));
    let filled = having(&|value| !is_missing(value.as_bytes()));
    let set = |key, values: &[&str]| advice::set_values(key, &columns.names, column, values);
    let all = format!("{} if every row is a positive", set("drop", &[]));
    let is_true = |value: &str| parse_flag(value.as_bytes()).is_some_and(|it| it > 0.0);
    let (trues, negatives) = (having(&is_true), having(&is_negative));
    let is_plain = filled.len() < 2 && negatives.is_empty()
        || filled.iter().all(|value| is_among(STRONG, value));
    match suspicion {
        Suspicion::Objection if trues.is_empty() || trues.len() == values.len() => Vec::new(),
        Suspicion::Objection => vec![set("drop", &trues), all],
        _ if is_plain || negatives.len() == values.len() => Vec::new(),
        Suspicion::Flags if filled.len() > 2 => Vec::new(),
        Suspicion::Flags => vec![format!("{} if it is a label", set("keep", &trues)), all],
        Suspicion::Category
            if negatives.is_empty() && 2 * having(&is_event).len() <= filled.len() =>
        {
            Vec::new()
        }
        Suspicion::Events | Suspicion::Category => {
            // Some exports state an order's status only on its first line.
            let strong = having(&|value| is_among(STRONG, value) || is_missing(value.as_bytes()));
            let others = having(&|value| !is_negative(value));
            let mut readings = vec![if negatives.is_empty() { all } else { set("keep", &others) }];
            if strong.len() < others.len() && strong.iter().any(|value| filled.contains(value)) {
                readings.insert(0, set("keep", &strong));
            } else if negatives.is_empty() {
                readings.insert(
                    0,
                    format!("{} with the values of the positives", set("keep", &["VALUE"])),
                );
            }
            readings
        }
    }
}
