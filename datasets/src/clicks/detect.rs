//! What each column of a click log is, from the settings or else from its name and a sample.

use sparsemill_columns::shown;
use sparsemill_core::settings::DataSettings;

use super::label_column::{self, CRITEO_COLUMNS};
use super::schema::{Label, Multi, Numeric, Schema};
use super::source::AMPLE_ROWS;
use crate::DataError;
use crate::read::names::{Role, has_word, is_id, is_index, plain, recognize};
use crate::read::numbers;
use crate::read::profile::{Kind, Profile};
use crate::read::sample::Sample;

/// A window of the shuffle holds this many words for each of its rows, at most.
const MAX_COLUMNS: usize = 1024;
const CRITEO_NUMBERS: std::ops::RangeInclusive<usize> = 1..=13;
const CODE_WORDS: &str = "id ids code key uuid guid hash sku idx zip zipcode postcode type kind \
    category cat segment group campaign ad advertiser creative site app publisher device brand \
    shop store seller city country region";
const QUANTITY_WORDS: &str = "age count cnt num number total sum mean avg min max price cost amount \
    income salary balance spend revenue value duration seconds minutes hours days weeks months \
    years tenure length size weight height distance score rate ratio views clicks visits orders";
const SEPARATORS: [&str; 4] = ["|", ";", ",", "^"];
/// Fewer rows than this may all differ by chance.
const FEW_ROWS: usize = 20;
/// A quantity with no more values than this is learnt value by value too.
const FEW_VALUES: usize = 12;

#[derive(Clone, PartialEq)]
enum Use {
    Categorical,
    Numeric,
    /// Whole numbers that may be codes or quantities. Taking them as both loses neither meaning.
    Both,
    Multi(String),
    /// With the reason.
    Ignored(&'static str),
}

/// Also returns the ignored columns, each with the reason. The classes and the scalings are left
/// for when the rows have been read.
pub(super) fn schema(
    sample: &Sample,
    settings: &DataSettings,
) -> Result<(Schema, Vec<(String, String)>), DataError> {
    if sample.names.len() > MAX_COLUMNS {
        let count = sample.names.len();
        return Err(sample.fault(format!("has {count} columns, and the limit is {MAX_COLUMNS}")));
    }
    let label = label_column::find(sample, &settings.table)?;
    let listed = listed_uses(sample, settings, label)?;
    let mut schema = Schema {
        columns: sample.names.clone(),
        header: sample.has_header,
        label: Label { column: sample.names[label].clone(), ..Label::default() },
        ..Schema::default()
    };
    let mut ignored = Vec::new();
    for (at, listed) in listed.into_iter().enumerate().filter(|(at, _)| *at != label) {
        let (column, found) =
            (sample.names[at].clone(), listed.unwrap_or_else(|| detect(sample, at)));
        if matches!(found, Use::Numeric | Use::Both) {
            let decimal_comma = numbers::mark_among(sample.cells(at)) == Some(true);
            schema.numeric.push(Numeric {
                column: column.clone(),
                decimal_comma,
                ..Numeric::default()
            });
        }
        match found {
            Use::Categorical | Use::Both => schema.categorical.push(column),
            Use::Multi(separator) => schema.multi.push(Multi { column, separator }),
            Use::Ignored(reason) => ignored.push((column, reason.into())),
            Use::Numeric => {}
        }
    }
    if schema.features().next().is_none() {
        return Err(sample.fault("has no column to learn from; list some under data.features"));
    }
    Ok((schema, ignored))
}

fn listed_uses(
    sample: &Sample,
    DataSettings { features, .. }: &DataSettings,
    label: usize,
) -> Result<Vec<Option<Use>>, DataError> {
    let lists = [
        ("categorical", &features.categorical, Use::Categorical),
        ("numeric", &features.numeric, Use::Numeric),
        ("ignore", &features.ignore, Use::Ignored("data.features.ignore lists it")),
    ];
    let plain =
        lists.iter().flat_map(|(key, list, it)| list.iter().map(|of| (*key, of, it.clone())));
    let multi =
        features.multi.iter().map(|(of, separator)| ("multi", of, Use::Multi(separator.clone())));
    let mut uses = vec![None; sample.names.len()];
    for (key, choice, listed) in plain.chain(multi) {
        let at = sample.find(&format!("data.features.{key}"), choice)?;
        let name = shown(sample.names[at].as_bytes());
        uses[at] = Some(match (uses[at].take(), listed) {
            _ if at == label => {
                return Err(sample.fault(format!(
                    "has {name} as its label; take it out of data.features.{key}"
                )));
            }
            (Some(Use::Categorical), Use::Numeric) => Use::Both,
            (Some(earlier), listed) if earlier != listed => {
                return Err(
                    sample.fault(format!("has {name} in two lists of data.features; keep one"))
                );
            }
            (_, listed) => listed,
        });
    }
    Ok(uses)
}

fn detect(sample: &Sample, column: usize) -> Use {
    let name = if sample.has_header { &sample.names[column] } else { "" };
    let profile = Profile::of(sample.cells(column));
    let number = |value: &str| numbers::parse(value.as_bytes(), false);
    let all = profile.values.iter().filter_map(|(value, _)| number(value));
    // Hexadecimal codes are now and then all digits, and a column of numbers may have a bad row.
    let is_numbers = 5 * all.clone().count() >= 4 * profile.distinct()
        && profile.share(|it| number(it).is_none()) < 0.2;
    let is_whole = all.clone().all(|number| number.fract() == 0.0);
    let is_unique = profile.filled >= FEW_ROWS && !profile.repeats();
    let is_numbered = |letter| {
        let name = plain(name);
        name.strip_prefix(letter).is_some_and(|digits| digits.parse::<u8>().is_ok())
    };
    let is_criteo = !sample.has_header && sample.names.len() == CRITEO_COLUMNS;
    let is_row_name =
        sample.has_header && (is_index(name) || is_id(name) || name == (column + 1).to_string());
    match () {
        _ if profile.share(|value| value == "[...]") > 0.5 => {
            Use::Ignored("it holds lists; join each with | to use them")
        }
        _ if is_numbers && !is_whole => Use::Numeric,
        _ if profile.is_row_numbers() && !is_numbered('c') || is_unique && is_row_name => {
            Use::Ignored("no two rows have the same value")
        }
        _ if !is_numbers => of_words(&profile, is_unique),
        _ if is_numbered('i') || is_criteo && CRITEO_NUMBERS.contains(&column) => Use::Numeric,
        _ if is_numbered('c') || is_criteo => Use::Categorical,
        _ if profile.filled == 0 => Use::Ignored("it has no values"),
        _ => of_whole_numbers(name, &profile),
    }
}

fn of_words(profile: &Profile, is_unique: bool) -> Use {
    let is_list = |separator: &&&str| {
        let parts = |value: &str| value.split(**separator).count();
        let first = parts(&profile.values[0].0);
        profile.share(|value| parts(value) > 1) > 0.1
            && profile.share(|it| parts(it) == first) < 0.9
    };
    let is_prose = profile.share(|value| value.split(' ').count() > 2) > 0.5;
    match SEPARATORS.iter().find(is_list) {
        _ if profile.kind == Kind::Date && 2 * profile.distinct() > profile.filled => {
            Use::Ignored("its times hardly repeat; the hour and the weekday would")
        }
        Some(separator) if *separator == "|" || !is_prose => Use::Multi((*separator).into()),
        _ if is_unique && profile.share(|value| value.contains([' ', '@'])) > 0.5 => {
            Use::Ignored("no two rows have the same value")
        }
        _ => Use::Categorical,
    }
}

fn of_whole_numbers(name: &str, profile: &Profile) -> Use {
    let (distinct, filled) = (profile.distinct(), profile.filled);
    let is_quantity = has_word(QUANTITY_WORDS, name) && !has_word("id code", name);
    let is_code = has_word(CODE_WORDS, name)
        || [Role::User, Role::Item].iter().any(|&role| recognize(role, name).is_some())
        || profile.share(|value| value.len() > 1 && value.starts_with('0') && !value.contains('.'))
            > 0.01
        || profile.share_of_numbers(|number| number.abs() > 1e9) > 0.5 && !profile.is_unix_time();
    let repeats =
        if filled >= AMPLE_ROWS { 10 * distinct <= 7 * filled } else { 3 * distinct <= filled };
    match () {
        _ if is_quantity && distinct > FEW_VALUES => Use::Numeric,
        _ if !is_quantity && (is_code || distinct <= 2) => Use::Categorical,
        _ if repeats => Use::Both,
        _ => Use::Numeric,
    }
}
