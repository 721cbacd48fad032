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
/// No more values of a column such as `cancelled at` are listed.
const MAX_MARKS: usize = 4;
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
    unavailable storn annul annull anulad rembours reembols devuelt retourn erstatt";

fn is_among(words: &str, value: &str) -> bool {
    let value = plain(value);
    words.split_whitespace().any(|word| word == value)
}

fn is_negative(value: &str) -> bool {
    let value = plain(value);
    let value = value.strip_prefix("wc").or(value.strip_prefix("order")).unwrap_or(&value);
    // What follows the start is an ending such as `ed`, and not more words as in a title.
    value != "returning"
        && NEGATIVE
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
        // Some exports give a refund a positive quantity and a negative amount.
        for at in amounts {
            if filters.misses_negatives(roles, at) {
                filters.quantities.push((at, false));
            }
        }

        let has_verdict =
            filters.label.or(roles.places[Role::Rating as usize]).or(roles.found.like).is_some()
                || is_decided;
        let suspicion = |&at: &usize| {
            let (name, profile) = (&roles.names[at], &roles.profiles[at]);
            let is_of_row = || !roles.describes_an_id(at);
            let is_explained = names::is_circumstance(name)
                || free.len() > 1 && (names::is_id(name) || names::is_measure(name));
            let is_unnamed_flag = !roles.is_named || !has_verdict && !is_explained && is_of_row();
            let is_mark = profile.is_flags()
                || profile.has_gaps()
                || profile.kind == Kind::Number && is_of_row();
            let suspicion = match () {
                _ if filters.label == Some(at) => return None,
                _ if is_mark && names::is_objection(name) => Suspicion::Objection,
                _ if profile.distinct() > MAX_EVENTS => return None,
                _ if names::is_event(name) => Suspicion::Events,
                _ if holds_events(profile) => Suspicion::Category,
                _ if names::label_rank(name) == Some(0)
                    && (profile.kind == Kind::Number || is_of_row())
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
                _ if profile.share(is_negative) > 0.0 && is_of_row() => Suspicion::Negatives,
                _ => return None,
            };
            Some((at, suspicion))
        };
        filters.watched = free.iter().filter_map(suspicion).collect();
        let users = &roles.profiles[roles.found.user];
        let watched = filters.watched.iter().map(|it| it.0);
        filters.on_first_lines =
            watched.filter(|&at| roles.profiles[at].has_gaps_only_within(users)).collect();
        match free.iter().find(|&&at| !has_verdict && filters.may_hold_returns(roles, at)) {
            Some(&column) => Err(doubt_of_returns(roles, column)),
            None => Ok(filters),
        }
    }

    /// Whether the column is negative in a row of the sample that is not yet left out as a return.
    fn misses_negatives(&self, roles: &Roles<'_>, column: usize) -> bool {
        let returns = |at: usize, zero_too: bool| {
            roles.profiles[at].rows_where(|it| is_return(it.as_bytes(), zero_too))
        };
        let known = Vec::from_iter(self.quantities.iter().map(|it| returns(it.0, it.1)));
        let mut rows = returns(column, false).into_iter().enumerate();
        rows.any(|(row, is_negative)| is_negative && !known.iter().any(|it| it[row]))
    }

    /// Whether an ignored column may be a quantity or a sum of money, of which a few are negative.
    fn may_hold_returns(&self, roles: &Roles<'_>, column: usize) -> bool {
        let (name, profile) = (&roles.names[column], &roles.profiles[column]);
        // Coordinates and computed features have more than two decimals.
        let is_cents = |number: f64| (100.0 * number - (100.0 * number).round()).abs() < 0.01;
        let negative = profile.share_of_numbers(|it| it < 0.0);
        negative > 0.0
            && negative < 0.5
            && profile.share_of_numbers(is_cents) > 0.9
            && !(self.watches(column) || names::is_id(name) || names::is_signed(name))
            && !roles.describes_an_id(column)
            && self.misses_negatives(roles, column)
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
            let is_mark = suspicion == Suspicion::Objection;
            let Some(counts) = seen.0.get(&column).filter(|it| is_mark || it.len() <= MAX_EVENTS)
            else {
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
                self.on_first_lines.contains(&column),
            );
            if !readings.is_empty() {
                let count = |(value, rows): &(String, u64)| {
                    format!("{} in {}", shown(value.as_bytes()), counted(*rows, "row"))
                };
                let most = if is_mark { MAX_MARKS } else { MAX_EVENTS };
                let mut counts = Vec::from_iter(values.iter().take(most).map(count));
                counts.extend((values.len() > most).then(|| "and so on".into()));
                let (name, counts) = (columns.call(column), counts.join(", "));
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
    let label = roles.only(Role::Label, &Vec::from_iter(found.into_iter().chain(like)))?;
    // A column that is called the label outranks the ratings, but `purchased` or `views` need not.
    if let Some((label, rating)) = label.zip(roles.places[Role::Rating as usize])
        && best >= Some(3)
    {
        let [labelled, rated] = [label, rating].map(|at| roles.profiles[at].rows_where(is_true));
        if labelled.into_iter().zip(rated).any(|(is_yes, is_rated)| is_rated && !is_yes) {
            let doubt = "has ratings in rows where another column says that nothing happened";
            return Err(roles.doubt(Role::Label, doubt, &[label]));
        }
    }
    Ok(label)
}

fn is_true(value: &str) -> bool {
    parse_flag(value.as_bytes()).is_some_and(|it| it > 0.0)
}

fn doubt_of_returns(roles: &Roles<'_>, column: usize) -> String {
    let label = advice::set_column("label", roles.names, column);
    let all = advice::set_values("drop", roles.names, column, &[]);
    let readings = [
        format!("{label} if only the rows above 0 are positives"),
        format!("{all} if every row is a positive"),
    ];
    let doubt =
        format!("has negative numbers in {}, which may be returns", roles.found.call(column));
    advice::choose(&doubt, &roles.found.first_rows, &readings)
}

/// The settings for each plausible reading of a column; none if every row is plainly a positive.
fn readings(
    values: &[&str],
    suspicion: Suspicion,
    columns: &Columns,
    column: usize,
    is_on_first_lines: bool,
) -> Vec<String> {
    let having =
        |test: &dyn Fn(&str) -> bool| Vec::from_iter(values.iter().copied().filter(|it| test(it)));
    let filled = having(&|value| !is_missing(value.as_bytes()));
    let set = |key, values: &[&str]| advice::set_values(key, &columns.names, column, values);
    let all = format!("{} if every row is a positive", set("drop", &[]));
    let (trues, negatives) = (having(&is_true), having(&is_negative));
    let is_plain = filled.len() < 2 && negatives.is_empty()
        || filled.iter().all(|value| is_among(STRONG, value));
    let unmarked = having(&|value| {
        parse_flag(value.as_bytes()).map_or_else(|| is_missing(value.as_bytes()), |it| it <= 0.0)
    });
    // Where a column has only such values as `refunded`, an empty cell says that all went well.
    let has_open_gaps = filled.len() < values.len() && (1..filled.len()).contains(&negatives.len());
    let fill_down = "a copy in which the status is filled down first";
    let mut readings = match suspicion {
        Suspicion::Objection if unmarked.is_empty() || unmarked.len() == values.len() => Vec::new(),
        Suspicion::Objection if trues.len() == 1 && unmarked.len() + 1 == values.len() => {
            vec![set("drop", &trues), all]
        }
        Suspicion::Objection => vec![set("keep", &unmarked), all],
        _ if has_open_gaps && is_on_first_lines => {
            return vec![format!(
                "{fill_down}: it seems to be only on each order's first line, and no setting \
                 leaves out the order's other lines"
            )];
        }
        _ if is_plain || negatives.len() == values.len() => Vec::new(),
        Suspicion::Negatives if negatives.is_empty() => Vec::new(),
        Suspicion::Negatives => vec![set("drop", &negatives), all],
        Suspicion::Flags if filled.len() > 2 => Vec::new(),
        Suspicion::Flags => vec![format!("{} if it is a label", set("keep", &trues)), all],
        Suspicion::Category
            if negatives.is_empty() && 2 * having(&is_event).len() <= filled.len() =>
        {
            Vec::new()
        }
        Suspicion::Events | Suspicion::Category => {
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
    };
    if has_open_gaps && !readings.is_empty() {
        readings.push(format!("{fill_down}, if it is only on each order's first line"));
    }
    readings
}
