//! The keys that say how a table is read. What is not set is detected.

use serde_yaml::Value;

use crate::settings::check::{Check, parsed};
use crate::settings::entry::show;
use crate::settings::{Resolver, Section};
use crate::{Result, section};

/// Most separators mean something in YAML or to a shell, so each has a name.
const SEPARATOR_NAMES: [(&str, &str); 7] = [
    ("comma", ","),
    ("semicolon", ";"),
    ("tab", "\t"),
    ("\\t", "\t"),
    ("pipe", "|"),
    ("colons", "::"),
    ("space", " "),
];
const MAX_SEPARATOR_CHARS: usize = 3;
pub(super) const LABEL_KEY: &str = "data.columns.label";

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ColumnChoice {
    #[default]
    Detect,
    Ignore,
    /// From 0.
    Index(usize),
    Name(String),
    /// A column that a file may lack, as a file of test rows may lack the weights.
    IfPresent(Box<ColumnChoice>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DataLayout {
    /// Each line is one interaction.
    #[default]
    Rows,
    /// Each line is a user, and then that user's items, oldest first.
    Lists,
}

/// What says which of a user's items came first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// A time column, or the order of a list.
    #[default]
    Auto,
    Time,
    Rows,
    None,
}

/// What a quote mark at the start of a cell means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quoting {
    /// As in CSV, except in a row where that cannot be meant.
    #[default]
    Auto,
    /// It opens a quoted cell, in which a quote mark is doubled.
    Csv,
    /// It opens a quoted cell, in which a quote mark follows a backslash.
    Backslash,
    None,
}

/// Columns, each by its name or its position from 1, and some of their values.
pub type ColumnValues = Vec<(String, Vec<String>)>;

#[derive(Clone, Debug, PartialEq)]
pub enum TimeFormat {
    DayFirst,
    MonthFirst,
    YearFirst,
    Seconds,
    Milliseconds,
    /// As for `strftime`.
    Pattern(String),
}

section! {
    #[derive(Clone, Debug, Default, PartialEq)]
    pub struct TableSettings in "data" {
        pub layout: DataLayout => layout(),
        pub order: Order => order(),
        pub separator: Option<String> => separator(),
        pub header: Option<bool> => if_set("true or false", Value::as_bool),
        /// A label, which is checked when the data is read.
        pub encoding: Option<String> =>
            if_set("a name such as windows-1252", |value| value.as_str().map(str::to_owned)),
        pub time_format: Option<TimeFormat> => time_format(),
        pub quoting: Quoting => quoting(),
        pub sheet: Option<String> => if_set("a sheet's name", scalar),
        /// Only rows with one of the values, in each of the columns, are positives.
        pub keep: ColumnValues => column_values(),
        /// Rows with one of the values, in any of the columns, are left out.
        pub drop: ColumnValues => column_values(),
    } derived {
        /// User, item, rating, time, title, weight and label.
        pub columns: [ColumnChoice; 7],
        /// Whether only names and positions give columns their roles, and every row counts. It is
        /// so where `data.columns.label` is unset: for a benchmark, and in what the first release
        /// stored.
        pub is_literal: bool,
    }
}

section! {
    pub(super) struct Columns in "data.columns" {
        user: ColumnChoice => column(false),
        item: ColumnChoice => column(false),
        rating: ColumnChoice => column(true),
        time: ColumnChoice => column(true),
        title: ColumnChoice => column(true),
        weight: ColumnChoice => column(true),
        label: ColumnChoice => column(true),
    }
}

impl TableSettings {
    pub(super) fn read(job: &mut Resolver) -> Result<Self> {
        let Columns { user, item, rating, time, title, weight, label } = job.read()?;
        let columns = [user, item, rating, time, title, weight, label];
        let table = Self { columns, is_literal: !job.is_set(LABEL_KEY), ..job.read()? };
        if table.layout == DataLayout::Lists {
            let keys = Columns::KEYS.iter().map(|key| key.name);
            let is_implied =
                |key: &&str| *key == LABEL_KEY && table.columns[6] == ColumnChoice::Detect;
            let keys = keys.filter(|key| !is_implied(key));
            let keys = keys.chain(["data.time_format", "data.keep", "data.drop"]);
            job.exclude(&Vec::from_iter(keys), "to lists, which have no columns")?;
            if table.order == Order::Time {
                return Err(job.complain("data.order", "but lists have no times; remove it"));
            }
        }
        // `auto` resolves as an unset key does, so that the two count as the same job.
        let keys = || Columns::KEYS.iter().chain(Self::KEYS).filter(|key| key.name != LABEL_KEY);
        job.resolved
            .retain(|(name, value)| !(value == "auto" && keys().any(|key| key.name == *name)));
        Ok(table)
    }
}

/// `None` for what is to be detected.
fn if_set<T>(expected: &str, parse: impl FnOnce(&Value) -> Option<T>) -> impl Check<Option<T>> {
    parsed(expected, |value| {
        if *value == Value::Null || value == "auto" { Some(None) } else { parse(value).map(Some) }
    })
}

fn column(is_optional: bool) -> impl Check<ColumnChoice> {
    let or_none = if is_optional { ", or none" } else { "" };
    let expected = format!("a name in the header, or a position from 1{or_none}");
    parsed(expected, move |value| match value.as_str() {
        _ if *value == Value::Null => Some(ColumnChoice::Detect),
        Some("auto") => Some(ColumnChoice::Detect),
        Some("none") => is_optional.then_some(ColumnChoice::Ignore),
        Some(name) => (!name.trim().is_empty()).then(|| ColumnChoice::Name(name.into())),
        None => usize::try_from(value.as_u64()?).ok()?.checked_sub(1).map(ColumnChoice::Index),
    })
}

fn layout() -> impl Check<DataLayout> {
    parsed("rows or lists", |value| match value.as_str().or(value.is_null().then_some("rows"))? {
        "rows" => Some(DataLayout::Rows),
        "lists" => Some(DataLayout::Lists),
        _ => None,
    })
}

fn order() -> impl Check<Order> {
    let expected = "auto, time, rows or none";
    parsed(expected, |value| match value.as_str().or(value.is_null().then_some("auto"))? {
        "auto" => Some(Order::Auto),
        "time" => Some(Order::Time),
        "rows" => Some(Order::Rows),
        "none" => Some(Order::None),
        _ => None,
    })
}

fn quoting() -> impl Check<Quoting> {
    let expected = "auto, csv, backslash or none";
    parsed(expected, |value| match value.as_str().or(value.is_null().then_some("auto"))? {
        "auto" => Some(Quoting::Auto),
        "csv" => Some(Quoting::Csv),
        "backslash" => Some(Quoting::Backslash),
        "none" => Some(Quoting::None),
        _ => None,
    })
}

fn column_values() -> impl Check<ColumnValues> {
    parsed("columns and their values, such as {event: [purchase, like]}", |value| {
        if value.is_null() {
            return Some(Vec::new());
        }
        let listed = |values: &Value| {
            let list = values.as_sequence().map_or(std::slice::from_ref(values), Vec::as_slice);
            list.iter()
                .map(|it| if it.is_null() { Some(String::new()) } else { scalar(it) })
                .collect()
        };
        let columns = value.as_mapping()?.iter().filter(|(_, values)| !values.is_null());
        columns.map(|(column, values)| scalar(column).zip(listed(values))).collect()
    })
}

pub(super) fn scalar(value: &Value) -> Option<String> {
    (value.is_string() || value.is_number() || value.is_bool()).then(|| show(value))
}

fn separator() -> impl Check<Option<String>> {
    let expected = "comma, semicolon, tab, pipe, colons, space, or up to 3 marks in quotes";
    if_set(expected, |value| {
        let text = value.as_str()?;
        if let Some((_, separator)) = SEPARATOR_NAMES.iter().find(|(name, _)| *name == text) {
            return Some((*separator).into());
        }
        let is_mark = |c: char| !c.is_alphanumeric() && !matches!(c, '"' | '\r' | '\n');
        let is_short = (1..=MAX_SEPARATOR_CHARS).contains(&text.chars().count());
        (is_short && text.chars().all(is_mark)).then(|| text.into())
    })
}

fn time_format() -> impl Check<Option<TimeFormat>> {
    let expected = "dmy, mdy, ymd, seconds, milliseconds, or a pattern such as \"%d%m%Y\"";
    if_set(expected, |value| match value.as_str()? {
        "dmy" => Some(TimeFormat::DayFirst),
        "mdy" => Some(TimeFormat::MonthFirst),
        "ymd" => Some(TimeFormat::YearFirst),
        "seconds" => Some(TimeFormat::Seconds),
        "milliseconds" => Some(TimeFormat::Milliseconds),
        pattern => pattern.contains('%').then(|| TimeFormat::Pattern(pattern.into())),
    })
}

#[cfg(test)]
pub(super) mod tests {
    use std::path::Path;

    use super::*;
    use crate::settings::model::TEST_FAMILY;
    use crate::settings::{RawSettings, Settings};

    pub fn resolve(yaml: &str) -> Result<Settings> {
        let mut raw = RawSettings::new(&[TEST_FAMILY]);
        raw.read_text(yaml, Path::new("/jobs/job.yaml"))?;
        raw.resolve()
    }

    #[test]
    fn what_is_set_reads_back_the_same() {
        for separator in ["tab", "\"\\t\"", "'::'", "' '", "'|'", "\"\\x01\""] {
            let settings = resolve(&format!(
                "data: {{source: a.csv, columns: {{user: '7', item: 2, time: none}}, header: true, \
                 separator: {separator}, encoding: latin1, time_format: '%d%m%Y', \
                 keep: {{a.b: [1, x, null]}}, drop: {{2: y}}, quoting: none, sheet: 2024}}"
            ))
            .unwrap();
            let [user, item, rating, time, ..] = settings.data.table.columns.clone();
            assert_eq!([user, item], [ColumnChoice::Name("7".into()), ColumnChoice::Index(1)]);
            assert_eq!([rating, time], [ColumnChoice::Detect, ColumnChoice::Ignore]);
            assert_eq!(resolve(&settings.to_yaml().unwrap()).unwrap().data, settings.data);
        }
    }

    #[test]
    fn impossible_values_are_refused() {
        for (setting, expected) in [
            ("source: a, columns: {user: none}", "a position from 1"),
            ("source: a, columns: {time: 0}", "a position from 1, or none"),
            ("source: a, separator: tabs", "comma, semicolon, tab"),
            ("source: a, time_format: dd/mm", "dmy, mdy"),
            ("source: a, keep: [buy]", "such as {event: [purchase, like]}"),
            ("source: a, layout: lists, drop: {1: [0]}", "does not apply to lists"),
            ("header: true", "does not apply to demo"),
        ] {
            let message = resolve(&format!("data: {{{setting}}}")).unwrap_err().message;
            assert!(message.contains(expected), "{message}");
        }
    }
}
