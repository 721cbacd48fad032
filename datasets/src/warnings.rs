//! Warnings about a finished dataset that would give misleading results.

use sparsemill_core::settings::Holdout;

use crate::Dataset;
use crate::error::shown;
use crate::ids::IdList;
use crate::numbers::is_scientific;
use crate::summary::counted;

const QUOTES: [char; 6] = ['"', '\'', '\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}'];
const PLACEHOLDERS: [&str; 8] = ["null", "nan", "none", "na", "n/a", "#n/a", "\\n", "undefined"];

/// A test of an id, and what to say of those that meet it.
type IdCheck = (fn(&str) -> bool, &'static str);

const ID_CHECKS: [IdCheck; 4] = [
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

pub(crate) fn about(data: &Dataset) -> Vec<String> {
    let of_ids = [("user id", &data.user_ids), ("item id", &data.item_ids)]
        .into_iter()
        .flat_map(|(noun, ids)| ID_CHECKS.iter().filter_map(move |s| about_ids(noun, ids, s)));
    let tests_everyone = data.summary.holdout == Holdout::Last && !data.summary.merged;
    let coverage = about_coverage(data).filter(|_| tests_everyone);
    let others = [about_repeats(data), coverage, about_untrained(data), about_sorted_lists(data)];
    of_ids.chain(others.into_iter().flatten()).collect()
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
