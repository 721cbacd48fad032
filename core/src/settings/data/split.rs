//! The keys that say which pairs are held out, and which rows are positives.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_yaml::Value;

use crate::section;
use crate::settings::check::{Check, as_path, parsed};
use crate::settings::entry::show;

/// Which pairs are set aside, for the test or for validation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Holdout {
    /// Each user's latest item.
    Last,
    #[default]
    None,
    /// The latest of each user's items, as a fraction above 0 and below 1.
    Share(f64),
    /// The pairs that first occur at this date or time, or later. It is for the test alone.
    After(String),
    /// The rows of `data.test`, or of the file that `data.validation` names. The path is absolute.
    File(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MinRating {
    None,
    /// Decided from the ratings' scale.
    Auto,
    AtLeast(f64),
    /// The same, but the table may have no ratings. A later job gets this for a model's `auto`.
    IfRated(f64),
}

section! {
    pub(super) struct TestFile in "data" {
        pub test: Option<PathBuf> => parsed("a path", |path| {
            if path.is_null() { Some(None) } else { as_path(path).map(Some) }
        }),
    }
}

pub(super) fn holdout() -> impl Check<Holdout> {
    let expected = "last, none, a share such as 10%, or {after: 2024-06-01}";
    parsed(expected, |value| match value.as_mapping() {
        Some(form) if form.len() == 1 => after(form.get("after")?),
        _ => named(value).or_else(|| share(value)),
    })
}

pub(super) fn validation() -> impl Check<Holdout> {
    parsed("none, last, a share such as 10%, or a path", |value| {
        let path = value.as_str().filter(|text| !text.is_empty() && !text.ends_with('%'));
        named(value).or_else(|| share(value)).or(path.map(|path| Holdout::File(path.into())))
    })
}

fn named(value: &Value) -> Option<Holdout> {
    match value.as_str()? {
        "last" => Some(Holdout::Last),
        "none" => Some(Holdout::None),
        _ => None,
    }
}

fn share(value: &Value) -> Option<Holdout> {
    let percent = || value.as_str()?.strip_suffix('%')?.trim().parse::<f64>().ok();
    let share = value.as_f64().or_else(|| Some(percent()? / 100.0))?;
    (share > 0.0 && share < 1.0).then_some(Holdout::Share(share))
}

/// A date must start with its year, since 01/06/2024 could be either of two days.
fn after(time: &Value) -> Option<Holdout> {
    let year = time.as_str().and_then(|date| Some(date.split_once('-')?.0));
    let is_date = year.is_some_and(|year| year.len() == 4 && year.parse::<u32>().is_ok());
    (is_date || time.is_number()).then(|| Holdout::After(show(time)))
}

pub(super) fn min_rating() -> impl Check<MinRating> {
    |value: Value| match (value.as_str(), value.as_f64()) {
        (Some("none"), _) => Ok((MinRating::None, value)),
        (Some("auto"), _) => Ok((MinRating::Auto, value)),
        (_, Some(lowest)) if lowest.is_finite() => Ok((MinRating::AtLeast(lowest), lowest.into())),
        _ => match value["if_rated"].as_f64().filter(|lowest| lowest.is_finite()) {
            Some(lowest) if value.as_mapping().is_some_and(|form| form.len() == 1) => {
                Ok((MinRating::IfRated(lowest), value))
            }
            _ => Err("auto, none, or a number".into()),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Result;
    use crate::settings::data::table::tests::resolve;
    use crate::settings::{Settings, differences};

    fn with(keys: &str) -> Result<Settings> {
        resolve(&format!("data: {{source: a.csv, {keys}}}"))
    }

    #[test]
    fn every_form_of_a_split_reads_back_the_same() {
        let file = |path: &str| Holdout::File(path.into());
        for (keys, holdout, validation) in [
            ("holdout: 10%, validation: 0.25", Holdout::Share(0.1), Holdout::Share(0.25)),
            ("holdout: {after: 2024-06-01}", Holdout::After("2024-06-01".into()), Holdout::None),
            ("test: t.csv, validation: v.csv", file("/jobs/t.csv"), file("/jobs/v.csv")),
            ("test: t.csv, holdout: none, min_rating: auto", file("/jobs/t.csv"), Holdout::None),
        ] {
            let settings = with(keys).unwrap();
            assert_eq!(
                [&settings.data.holdout, &settings.data.validation],
                [&holdout, &validation]
            );
            assert_eq!(resolve(&settings.to_yaml().unwrap()).unwrap().data, settings.data);
        }
    }

    #[test]
    fn impossible_splits_are_refused() {
        for (keys, expected) in [
            ("holdout: 100%", "a share such as 10%"),
            ("holdout: {after: 01/06/2024}", "{after: 2024-06-01}"),
            ("validation: 10", "a share such as 10%"),
            ("validation: 0%", "a share such as 10%"),
            ("holdout: last, test: t.csv", "does not apply with data.test"),
            ("holdout: {after: 2024-06-01}, order: rows", "needs the times"),
            ("layout: lists, order: time", "lists have no times"),
            ("layout: lists, columns: {weight: 3}", "does not apply to lists"),
            ("min_rating: high", "auto, none, or a number"),
        ] {
            let message = with(keys).unwrap_err().message;
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn paths_may_differ_between_processes_and_null_is_the_same_as_none() {
        let [mut one, other] = ["test: a, validation: b", "test: c, validation: d"]
            .map(|keys| with(keys).unwrap().shared());
        one.insert("data.min_rating".into(), "null".into());
        assert_eq!(differences([&one, &other]), [].into());
        let last = with("test: a, validation: last").unwrap().shared();
        assert!(differences([&last, &other]).contains_key("data.validation"));
    }
}
