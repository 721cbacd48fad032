//! The `data` section.

mod features;
mod graph;
mod split;
mod table;

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::features::FeatureSettings;
pub use self::split::{Holdout, MinRating};
pub use self::table::{
    ColumnChoice, ColumnValues, DataLayout, Order, Quoting, TableSettings, TimeFormat,
};
use super::check::{Check, any, choice, parsed};
use super::entry::show;
use super::section::defaults;
use super::{Key, Resolver, Section};
use crate::{Result, section};

pub(super) const SECTIONS: [&[Key]; 6] = [
    DataSettings::KEYS,
    graph::Tables::KEYS,
    split::TestFile::KEYS,
    table::Columns::KEYS,
    TableSettings::KEYS,
    FeatureSettings::KEYS,
];

/// As `data.negatives` or `eval.negatives`: every item.
pub const ALL_NEGATIVES: u32 = u32::MAX;
const MAX_NEGATIVES: u64 = 100_000;

/// The path that `-` stands for.
pub const STANDARD_INPUT: &str = "/dev/stdin";

/// The MovieLens archives that can be fetched by name.
pub const ARCHIVE_NAMES: [&str; 7] =
    ["ml-100k", "ml-latest-small", "ml-1m", "ml-10m", "ml-20m", "ml-25m", "ml-32m"];

/// The graph that can be fetched by name.
pub const OGB_PRODUCTS: &str = "ogbn-products";

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// The built-in synthetic data.
    Demo,
    /// One of [`ARCHIVE_NAMES`], or [`OGB_PRODUCTS`].
    Archive(&'static str),
    /// An absolute path to a file or a folder.
    Path(PathBuf),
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
        pub negatives: u32 = 4 => negatives(),
        pub min_rating: MinRating = none => split::min_rating(),
        /// What the test items are. With `data.test`, this is that file.
        pub holdout: Holdout = last => split::holdout(),
        /// What is set aside from the rest, to choose the epoch by.
        pub validation: Holdout = none => split::validation(),
        pub seed: u64 = 0 => any("a whole number, 0 or more"),
        pub on_bad_row: OnBadRow = error => choice(&["error", "skip"]),
        /// Whether the job trains on files as they appear in the source, and never ends.
        pub follow: bool => parsed("true or false", |value| value.as_bool().or(value.is_null().then_some(false))),
    } derived {
        pub table: TableSettings,
        pub features: FeatureSettings,
        /// The table of a graph's nodes. The source is then the table of its edges.
        pub nodes: Option<PathBuf>,
        /// Whether the rows are added to a saved model's history, so that all may be dislikes.
        pub adds_to_history: bool,
        /// Under `follow`, what a checkpoint says of the columns.
        pub known_columns: Option<serde_json::Value>,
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
    pub fn has_weights(&self) -> bool {
        let [.., weight, _] = &self.table.columns;
        !matches!(weight, ColumnChoice::Detect | ColumnChoice::Ignore)
    }

    pub fn has_test(&self) -> bool {
        self.holdout != Holdout::None
    }

    pub fn has_validation(&self) -> bool {
        self.validation != Holdout::None
    }

    pub(super) fn read(job: &mut Resolver) -> Result<Self> {
        let mut data: Self = job.read()?;
        if let Source::Path(path) = &mut data.source {
            *path = job.locate("data.source", path)?;
        }
        job.record("data.source", data.source.to_string());
        graph::read_tables(job, &mut data)?;
        if data.source == Source::Demo {
            let of_files = SECTIONS[1..].iter().copied().flatten();
            let keys = of_files.map(|key| key.name).filter(|key| *key != table::LABEL_KEY);
            let reason = "to demo, which is not a file";
            job.exclude(&Vec::from_iter(keys), reason)?;
            job.exclude_unless(table::LABEL_KEY, "auto", reason)?;
        } else {
            (data.table, data.features) = (TableSettings::read(job)?, job.read()?);
            if let Some(path) = job.read::<split::TestFile>()?.test {
                job.exclude_unless(
                    "data.holdout",
                    "none",
                    "with data.test, which has the test rows",
                )?;
                data.holdout = Holdout::File(path);
            }
        }
        for (key, rows) in
            [("data.test", &mut data.holdout), ("data.validation", &mut data.validation)]
        {
            if let Holdout::File(path) = rows {
                *path = job.locate(key, path)?;
                job.record(key, &path);
            }
        }
        let has_times = data.table.layout == DataLayout::Rows
            && matches!(data.table.order, Order::Auto | Order::Time);
        if matches!(data.holdout, Holdout::After(_)) && !has_times {
            let problem = "but that needs the times of a time column; hold out a share instead, \
                           or remove data.layout and data.order";
            return Err(job.complain("data.holdout", problem));
        }
        Ok(data)
    }
}

fn negatives() -> impl Check<u32> {
    let expected = format!("all, or a whole number from 0 to {MAX_NEGATIVES}");
    parsed(expected, |value| match value.as_u64() {
        Some(count @ 0..=MAX_NEGATIVES) => Some(count as u32),
        _ => (value == "all").then_some(ALL_NEGATIVES),
    })
}

fn source() -> impl Check<Source> {
    parsed(format!("demo, {}, {OGB_PRODUCTS}, or a path", ARCHIVE_NAMES.join(", ")), |value| {
        let text = (value.is_string() || value.is_number()).then(|| show(value))?;
        match ARCHIVE_NAMES.iter().chain([&OGB_PRODUCTS]).find(|name| **name == text) {
            Some(name) => Some(Source::Archive(name)),
            None if text == "demo" => Some(Source::Demo),
            None if text == "-" => Some(Source::Path(STANDARD_INPUT.into())),
            None => (!text.is_empty()).then(|| Source::Path(text.into())),
        }
    })
}
