//! The `data` section.

mod table;

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::table::{ColumnChoice, TableSettings, TimeFormat};
use super::check::{Check, any, choice, count, parsed, valid};
use super::entry::show;
use super::section::defaults;
use super::{Key, Resolver, Section};
use crate::{Result, section};

pub(super) const SECTIONS: [&[Key]; 3] =
    [DataSettings::KEYS, table::Columns::KEYS, TableSettings::KEYS];

/// The MovieLens archives that can be fetched by name.
pub const ARCHIVE_NAMES: [&str; 7] =
    ["ml-100k", "ml-latest-small", "ml-1m", "ml-10m", "ml-20m", "ml-25m", "ml-32m"];

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// The built-in synthetic data.
    Demo,
    /// One of [`ARCHIVE_NAMES`].
    Archive(&'static str),
    /// An absolute path to a file or a folder.
    Path(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Holdout {
    Last,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnBadRow {
    Error,
    Skip,
}

section! {
    #[derive(Clone, Debug, PartialEq)]
    pub struct DataSettings in "data" {
        pub source: Source = demo => source(),
        pub negatives: u32 = 4 => count(0..=1000),
        pub min_rating: Option<f64> = null =>
            valid("a number", |rating: &Option<f64>| rating.is_none_or(f64::is_finite)),
        pub holdout: Holdout = last => choice(&["last", "none"]),
        /// Whether each user's latest training item is set aside as well.
        pub validation: Holdout = none => choice(&["none", "last"]),
        pub seed: u64 = 0 => any("a whole number, 0 or more"),
        pub on_bad_row: OnBadRow = error => choice(&["error", "skip"]),
    } derived {
        pub table: TableSettings,
    }
}

impl Default for DataSettings {
    fn default() -> Self {
        defaults()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Demo => f.write_str("demo"),
            Self::Archive(name) => f.write_str(name),
            Self::Path(path) => path.display().fmt(f),
        }
    }
}

impl DataSettings {
    pub(super) fn read(job: &mut Resolver) -> Result<Self> {
        let mut data: Self = job.read()?;
        if let Source::Path(path) = &mut data.source {
            *path = job.locate("data.source", path)?;
        }
        job.record("data.source", data.source.to_string());
        if data.source == Source::Demo {
            let of_tables = table::Columns::KEYS.iter().chain(TableSettings::KEYS);
            let keys = Vec::from_iter(of_tables.map(|key| key.name));
            job.exclude(&keys, "to demo, which is not a file")?;
        } else {
            data.table = TableSettings::read(job)?;
        }
        Ok(data)
    }
}

fn source() -> impl Check<Source> {
    parsed(format!("demo, {}, or a path", ARCHIVE_NAMES.join(", ")), |value| {
        let text = (value.is_string() || value.is_number()).then(|| show(value))?;
        match ARCHIVE_NAMES.iter().find(|name| **name == text) {
            Some(name) => Some(Source::Archive(name)),
            None if text == "demo" => Some(Source::Demo),
            None => (!text.is_empty()).then(|| Source::Path(text.into())),
        }
    })
}
