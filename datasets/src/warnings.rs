//! Warnings about a finished dataset that would give misleading results.

use std::collections::HashSet;

use sparsemill_columns::numbers::is_scientific;
use sparsemill_columns::shown;
use sparsemill_core::settings::Holdout;

use crate::Dataset;
use crate::advice;
use crate::ids::IdList;
use crate::summary::{Summary, counted};

const QUOTES: [char; 6] = ['"', '\'', '\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}'];
const PLACEHOLDERS: [&str; 8] = ["null", "nan", "none", "na", "n/a", "#n/a", "\\n", "undefined"];
const GUESTS: [&str; 5] = ["-1", "guest", "gast", "anon", "unknown"];

/// A test of an id, and what to say of those that meet it.
type IdCheck = (fn(&str) -> bool, &'static str);

const ID_CHECKS: [IdCheck; 5] = [
    (
        |id| id.contains(char::REPLACEMENT_CHARACTER),
        "a character that was lost in decoding, so different ids may have become one; check \
         data.encoding",
    ),
    (
        is_whole_float,
        "a \".0\" as data frames add it, so that 7.0 is not 7; export the column as text",
    ),
    (has_stray_quote, "stray quotes, which are kept as part of the id; check the file's quoting"),
    (
        is_scientific,
        "the form that a spreadsheet gives a long number, so different ids may have become one; \
         export the column as text",
    ),
    (is_placeholder, "the look of a missing value, but such rows count as one id's; remove them"),
];

/// The other spelling that an id may have, and what to say if both occur.
type TwinCheck = (fn(&str) -> Option<String>, &'static str);

const TWIN_CHECKS: [TwinCheck; 2] = [
    (
        |id| {
            let bare = id.strip_prefix('0')?.trim_start_matches('0');
            bare.bytes().all(|byte| byte.is_ascii_digit()).then(|| bare.into())
        },
        "if a spreadsheet took the leading zeros off, export the column as text",
    ),
    (
        |id| {
            let is_odd = id.trim() != id || id.contains("  ") || id.contains('\u{a0}');
            is_odd.then(|| Vec::from_iter(id.split_whitespace()).join(" "))
        },
        "they differ only in their spaces, so clean the column if they are one",
    ),
];

pub(crate) fn about(data: &Dataset) -> Vec<String> {
    let of_ids = [("user id", &data.user_ids), ("item id", &data.item_ids)].into_iter().flat_map(
        |(noun, ids)| {
            let checks = ID_CHECKS.iter().filter_map(move |check| about_ids(noun, ids, check));
            checks.chain(TWIN_CHECKS.iter().filter_map(move |check| about_twins(noun, ids, check)))
        },
    );
    let tests_everyone = data.summary.holdout == Holdout::Last && !data.summary.merged;
    let coverage = about_coverage(data).filter(|_| tests_everyone);
    let others = [about_repeats(data), coverage, about_untrained(data), about_sorted_lists(data)];
    of_ids.chain(others.into_iter().flatten()).collect()
}

/// One id that stands for all guests has far more rows than any other. `rows` are by user.
pub(crate) fn about_guests<'a>(
    summary: &Summary,
    rows: impl Iterator<Item = (u64, &'a str)>,
) -> Option<String> {
    let ([(most, id), (second, _)], users) = rows.fold(([(0, ""); 2], 0), |(top, users), user| {
        (if user > top[0] { [user, top[0]] } else { [top[0], top[1].max(user)] }, users + 1)
    });
    let is_placeholder = id.bytes().all(|byte| b"0.-".contains(&byte))
        || id.len() > 3 && id.bytes().all(|byte| byte == b'9')
        || GUESTS.iter().any(|word| id.to_lowercase().starts_with(word));
    let is_outsized = most >= 5 * second && 10 * most >= summary.rows_read;
    let read = summary.read_as.as_ref().filter(|read| read.format != "lists")?;
    let column = read.columns.iter().position(|role| role == "user")?;
    (users >= 5 && most >= 10 && (is_outsized || is_placeholder && most >= 2 * second)).then(|| {
        format!(
            "the user {} has {}, far more than any other; if that id stands for all guests, leave \
             it out with {}",
            shown(id.as_bytes()),
            counted(most, "row"),
            advice::set_values("drop", &read.column_names, column, &[id])
        )
    })
}

fn about_twins(noun: &str, ids: &IdList, (twin_of, reason): &TwinCheck) -> Option<String> {
    let suspects = Vec::from_iter(ids.iter().filter_map(|id| Some((id, twin_of(id)?))));
    let all = HashSet::<&str>::from_iter(ids.iter().filter(|_| !suspects.is_empty()));
    let mut twins =
        suspects.into_iter().filter(|(id, twin)| id != twin && all.contains(twin.as_str()));
    let (id, twin) = twins.next()?;
    let (id, twin, count) =
        (shown(id.as_bytes()), shown(twin.as_bytes()), twins.count() as u64 + 1);
    Some(format!(
        "two spellings count as different for {}, such as {id} and {twin}; {reason}",
        counted(count, noun)
    ))
}

fn about_untrained(data: &Dataset) -> Option<String> {
    let (untrained, tested) = (data.summary.untrained_users, data.summary.evaluated_users);
    let cause = match data.summary.holdout {
        Holdout::After(_) => "they are new since the time in data.holdout, so try a later one",
        _ => "check that the test rows have the training rows' user ids",
    };
    (untrained > tested / 2).then(|| {
        format!(
            "most tested users have nothing to train on, so the figures say little about the \
             model; {cause}"
        )
    })
}

/// Lists that were written out from a matrix are sorted by id, which says nothing of time.
fn about_sorted_lists(data: &Dataset) -> Option<String> {
    const MIN_LISTS: usize = 100;
    let is_lists = data.summary.read_as.as_ref().is_some_and(|read| read.format == "lists");
    let lists = (0..data.users()).map(|user| data.history_of(user)).filter(|list| list.len() > 2);
    let is_sorted = || lists.clone().count() >= MIN_LISTS && lists.clone().all(<[u32]>::is_sorted);
    (is_lists && data.has_order() && is_sorted()).then(|| {
        "every list is sorted by item id; if that is not the order of events, set data.order to none"
            .into()
    })
}

fn about_repeats(data: &Dataset) -> Option<String> {
    let (items, interactions) = (u64::from(data.items()), data.summary.interactions);
    (interactions >= 100 && 10 * items > 9 * interactions).then(|| {
        "almost every item occurs once, which leaves nothing to learn; check that the item column \
         is not a row's or an order's number, and set data.columns.item"
            .into()
    })
}

fn about_ids(noun: &str, ids: &IdList, (is_suspect, reason): &IdCheck) -> Option<String> {
    let mut suspects = ids.iter().filter(|id| is_suspect(id));
    let example = shown(suspects.next()?.as_bytes());
    Some(match suspects.count() as u64 {
        0 => format!("the {noun} {example} has {reason}"),
        others => format!("{}, such as {example}, have {reason}", counted(others + 1, noun)),
    })
}

/// A mark at the end alone may be inches, or a possessive, but not after a bare code.
fn has_stray_quote(id: &str) -> bool {
    let ends_code = id.ends_with(QUOTES) && !id.contains(' ');
    id.starts_with(QUOTES) || ends_code
}

fn is_whole_float(id: &str) -> bool {
    id.strip_suffix(".0").is_some_and(|whole| whole.parse::<u64>().is_ok())
}

fn is_placeholder(id: &str) -> bool {
    PLACEHOLDERS.iter().any(|word| id.eq_ignore_ascii_case(word))
}

fn about_coverage(data: &Dataset) -> Option<String> {
    let (evaluated, users) = (u64::from(data.summary.evaluated_users), u64::from(data.users()));
    let reason = match data.given_negative_count() {
        Some(_) => "the given split tests no others",
        None => {
            "a user needs two different items; check that the user column is not an order number"
        }
    };
    match evaluated {
        0 => Some(format!("no user can be evaluated: {reason}")),
        _ if 2 * evaluated < users => {
            let [evaluated, users] = [evaluated, users].map(|count| counted(count, "user"));
            Some(format!("the evaluation covers only {evaluated} of {users}: {reason}"))
        }
        _ => None,
    }
}
