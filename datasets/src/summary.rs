//! What a dataset holds and how it was read, for programs and for people.

use std::fmt;

use serde::{Deserialize, Serialize};
use sparsemill_columns::{listed, shown};
use sparsemill_core::Notice;
use sparsemill_core::settings::Holdout;
use sparsemill_core::text::escape_controls;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// `demo`, an archive's name, or a path.
    pub source: String,
    pub synthetic: bool,
    /// Whose data it is, where that is known.
    pub credit: Option<String>,
    pub users: u32,
    pub items: u32,
    /// Distinct positive pairs, the test and validation ones included.
    pub interactions: u64,
    /// Whether some user has training rows at different times, or in a known order.
    pub has_order: bool,
    /// The first and the last value of the time column, in its own unit.
    pub time_span: Option<(i64, i64)>,
    pub weighted: bool,
    pub holdout: Holdout,
    pub validation: Holdout,
    pub test_items: u64,
    pub validation_items: u64,
    /// Users with a test item.
    pub evaluated_users: u32,
    /// Users with a validation item.
    pub validated_users: u32,
    /// Users with a test item and nothing to train on.
    pub untrained_users: u32,
    /// Items with a title.
    pub titled_items: u32,
    /// The longest list of evaluation negatives in a given split.
    pub given_negatives: Option<u32>,
    /// `None` for generated data. For a given split, this describes the training file.
    pub read_as: Option<ReadAs>,
    /// The same for the files of `data.validation` and `data.test`.
    pub held_out_read_as: Vec<ReadAs>,
    /// The lowest rating of a positive, as it was set or decided.
    pub min_rating: Option<f64>,
    /// What `data.min_rating: auto` decided and why, as a sentence.
    pub rating_rule: Option<String>,
    /// Distinct pairs whose latest rating is below `min_rating`.
    pub dislikes: u64,
    /// Those among them that had been positives.
    pub pairs_rerated: u64,
    /// Rows that are no positives because their weight is 0.
    pub rows_without_weight: u64,
    /// Whether it was joined with what a model of `train.init_from` knows.
    pub merged: bool,
    /// Positives that only the model in `train.init_from` had.
    pub earlier_pairs: u64,
    /// Pairs that are not held out because that model was trained on them.
    pub already_trained: u64,
    /// The rows of all the files, or the items in all their lists. Each is a positive, or is in one
    /// of the other counts of rows from `rows_without_weight` to `rows_skipped`.
    pub rows_read: u64,
    /// Rows whose user or item is empty, or is written as `NULL` or the like.
    pub rows_missing_id: u64,
    pub rows_of_totals: u64,
    /// Rows whose label is 0, false or empty.
    pub rows_labelled_no: u64,
    /// Rows whose quantity is 0 or less, or whose amount is negative.
    pub rows_returned: u64,
    /// Rows that `data.keep` does not list.
    pub rows_not_kept: u64,
    /// Rows that `data.drop` lists.
    pub rows_dropped: u64,
    /// Rows of a positive pair that was later rated low, or that a held-out file has too.
    pub rows_overruled: u64,
    /// Rows that repeat an earlier pair.
    pub rows_merged: u64,
    /// Rows below `data.min_rating`.
    pub rows_filtered: u64,
    /// Bad rows passed over under `data.on_bad_row: skip`.
    pub rows_skipped: u64,
    /// Where the first skipped row is and what is wrong with it.
    pub first_skipped: Option<String>,
    /// Pairs of a test or validation file that were taken out of the training rows.
    pub held_out_in_training: u64,
    pub rows_empty: u64,
    /// Rows above the table, and comments.
    pub title_rows: u64,
    /// Copies of the header among the rows, as in files that were joined.
    pub headers_repeated: u64,
    /// Lines that go on with a quoted cell of the line before.
    pub lines_continued: u64,
    /// Rows that were read with a quote mark as a plain character.
    pub rows_with_stray_quotes: u64,
    /// Rows that are positives because they have no rating.
    pub rows_unrated: u64,
    /// Unquoted ids that had spaces taken from around them.
    pub ids_trimmed: u64,
    /// What would mislead, each with its fix.
    pub warnings: Vec<String>,
}

/// Of the first part, where there are several.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReadAs {
    pub file: String,
    /// Files that were not empty.
    pub parts: u64,
    /// Whether the parts differ in format, encoding, separator or header.
    pub parts_differ: bool,
    /// `text`, `lists`, `Matrix Market`, `a sheet`, `JSON Lines`, `JSON`, `Parquet` or `Arrow`.
    pub format: String,
    pub encoding: Option<String>,
    /// `LF`, `CRLF` or `CR`.
    pub line_ends: Option<String>,
    pub separator: Option<String>,
    pub header: bool,
    /// For each column: `user`, `item`, `rating`, `like`, `time`, `clock`, `title`, `weight`, `label`,
    /// `quantity`, `filter` or `ignored`.
    pub columns: Vec<String>,
    /// Empty with no header.
    pub column_names: Vec<String>,
    pub decimal_commas: bool,
    /// `None` with no time column.
    pub time_format: Option<String>,
}

impl ReadAs {
    pub(crate) fn add_part(&mut self, part: &Self) {
        self.parts += 1;
        self.parts_differ |= (&self.format, &self.encoding, &self.separator, self.header)
            != (&part.format, &part.encoding, &part.separator, part.header);
    }

    fn describe_column(&self, column: usize) -> String {
        let role = self.columns[column].as_str();
        let name = self.column_names.get(column).filter(|name| *name != role && !name.is_empty());
        let name = name.map(|name| format!(" {}", shown(name.as_bytes()))).unwrap_or_default();
        let form = match role {
            "time" => self.time_format.as_deref(),
            "rating" => self.decimal_commas.then_some("decimal commas"),
            _ => None,
        };
        format!("{role}{name}{}", form.map(|form| format!(" ({form})")).unwrap_or_default())
    }
}

impl Summary {
    pub(crate) fn generated(source: &str) -> Self {
        Self { source: source.into(), synthetic: true, ..Self::default() }
    }

    /// The lines of its description, and then its warnings.
    pub fn notices(&self) -> Vec<Notice> {
        let warnings = self.warnings.iter().map(Notice::warning);
        self.to_string().lines().map(Notice::info).chain(warnings).collect()
    }

    fn write_test(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (users, items) =
            (counted(self.evaluated_users.into(), "user"), counted(self.test_items, "item"));
        let is_timed = |read: &ReadAs| read.columns.iter().any(|role| role == "time");
        let lacks = match &self.read_as {
            Some(read) if !is_timed(read) && read.format != "lists" => "With no time column",
            _ => "With no order among a user's items",
        };
        match (self.given_negatives, &self.holdout) {
            _ if self.evaluated_users == 0 => write!(f, "Nothing is held out"),
            (Some(count), _) => {
                write!(f, "The given split tests {users} on {}", counted(count.into(), "negative"))
            }
            (_, Holdout::File(path)) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                write!(f, "The test is {items} of {users}, from {}", escape_controls(&name))
            }
            (_, Holdout::After(time)) => {
                write!(f, "The test is {items} of {users}, from {} on", escape_controls(time))
            }
            (_, Holdout::Share(share)) => {
                let which = if self.has_order { "the latest" } else { "a random" };
                let percent = (share * 100.0) as f32;
                write!(f, "The test is {items} of {users}, {which} {percent}% of each history")
            }
            _ if self.has_order => write!(f, "The latest item is held out for {users}"),
            _ => write!(f, "{lacks}, a random item is held out for {users}"),
        }
    }

    fn write_split(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_test(f)?;
        for (count, noun, fate) in [
            (self.untrained_users.into(), "tested user", "with nothing to train on"),
            (self.validation_items, "item", "set aside for validation"),
            (if self.weighted { self.interactions } else { 0 }, "pair", "weighted"),
            (self.rows_merged, "repeated row", "merged"),
            (self.rows_filtered, "row", "below data.min_rating"),
            (self.pairs_rerated, "pair", "liked and then rated low"),
            (self.rows_overruled, "row", "overruled by a later or held-out one"),
            (self.rows_unrated, "row", "with no rating taken as positive"),
            (self.rows_without_weight, "row", "of weight 0 left out"),
            (self.rows_labelled_no, "row", "left out, as a label of 0 or false is not a positive"),
            (self.rows_returned, "row", "left out as returns, with a negative or zero quantity"),
            (self.rows_not_kept, "row", "left out by data.keep"),
            (self.rows_dropped, "row", "left out by data.drop"),
            (self.rows_missing_id, "row", "with a missing user or item left out"),
            (self.rows_of_totals, "row", "of totals left out"),
            (self.held_out_in_training, "held-out pair", "taken out of training"),
            (self.earlier_pairs, "pair", "kept from the earlier model"),
            (
                self.already_trained,
                "pair",
                "not held out, as the earlier model may have been trained on them",
            ),
            (self.title_rows, "title row", "passed over"),
            (self.rows_empty, "empty row", "passed over"),
            (self.headers_repeated, "repeated header", "passed over"),
            (self.lines_continued, "line", "continued from a quoted cell"),
            (self.rows_with_stray_quotes, "row", "read with a quote mark as a plain character"),
            (self.ids_trimmed, "unquoted id", "trimmed of spaces"),
            (self.rows_skipped, "bad row", "skipped"),
        ] {
            if count > 0 {
                write!(f, "; {} {fate}", counted(count, noun))?;
            }
        }
        self.first_skipped.iter().try_for_each(|first| write!(f, " (first at {first})"))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", escape_controls(&self.source))?;
        if let Some(label) = self.credit.as_deref().or(self.synthetic.then_some("synthetic")) {
            write!(f, " ({label})")?;
        }
        let (users, items) =
            (counted(self.users.into(), "user"), counted(self.items.into(), "item"));
        writeln!(f, ": {users}, {items}, {}", counted(self.interactions, "interaction"))?;
        for read_as in self.read_as.iter().chain(&self.held_out_read_as) {
            writeln!(f, "{read_as}")?;
        }
        self.rating_rule.iter().try_for_each(|rule| writeln!(f, "{rule}"))?;
        self.write_split(f)
    }
}

impl fmt::Display for ReadAs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts {
            1 => write!(f, "Read {} as ", self.file)?,
            _ if self.parts_differ => write!(
                f,
                "Read {} in differing forms, {} as ",
                counted(self.parts, "part"),
                self.file
            )?,
            parts => write!(f, "Read {}, from {}, as ", counted(parts, "part"), self.file)?,
        }
        self.encoding.iter().try_for_each(|encoding| write!(f, "{encoding} "))?;
        write!(f, "{}", self.format)?;
        if let Some(separator) = &self.separator {
            let header = if self.header { "a header" } else { "no header" };
            write!(f, " separated by {separator:?}, with {header}")?;
        }
        let (ignored, used): (Vec<usize>, _) =
            (0..self.columns.len()).partition(|&column| self.columns[column] == "ignored");
        // With no names, only its place in the list says which column has a role.
        let described =
            if self.column_names.is_empty() { (0..self.columns.len()).collect() } else { used };
        if self.format == "lists" {
            return write!(f, ": a user, then that user's items");
        }
        let described =
            Vec::from_iter(described.iter().map(|&column| self.describe_column(column)));
        write!(f, ": {}", described.join(", "))?;
        if described.len() < self.columns.len() {
            let names = Vec::from_iter(ignored.iter().map(|&at| self.column_names[at].clone()));
            write!(
                f,
                "; {} ignored: {}",
                counted(names.len() as u64, "other column"),
                listed(&names)
            )?;
        }
        Ok(())
    }
}

/// "1 user", "6,040 users".
pub(crate) fn counted(count: u64, noun: &str) -> String {
    let mut digits = count.to_string();
    for at in (1..digits.len().saturating_sub(2)).rev().step_by(3) {
        digits.insert(at, ',');
    }
    format!("{digits} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_grouped_in_threes() {
        assert_eq!(
            [0, 1, 999, 1_000, 162_541, 25_000_095].map(|count| counted(count, "row")),
            ["0 rows", "1 row", "999 rows", "1,000 rows", "162,541 rows", "25,000,095 rows"]
        );
    }
}
