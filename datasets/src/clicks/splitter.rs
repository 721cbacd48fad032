//! Gives each parsed row its class and its split.

use std::io;
use std::ops::Range;
use std::path::Path;

use sparsemill_columns::{Batch, Form, Part, shown};
use sparsemill_core::random::{Stream, mix};
use sparsemill_core::settings::{DataSettings, Holdout, OnBadRow};

use super::blocks::{BlockWriter, rows_in};
use super::classes::{self, Classes, STRAY_ROWS};
use super::log::Split;
use super::parse::{Parsed, Parser};
use super::schema::Schema;
use super::source::Reader;
use super::summary::LogSummary;
use crate::DataError;
use crate::read::filters::is_same;
use crate::summary::counted;

/// Its multiples spread evenly over the 64-bit numbers, so each split gets its share of any run of rows.
const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;

/// Of the test, and of validation.
pub(super) fn shares_of(settings: &DataSettings) -> [f64; 2] {
    [&settings.holdout, &settings.validation].map(|rows| match *rows {
        Holdout::Share(share) => share,
        _ => 0.0,
    })
}

pub(super) fn unwritable(folder: &Path) -> impl Fn(io::Error) -> DataError {
    move |cause| {
        let fix = "set SPARSEMILL_CACHE to a folder with room for three times the unpacked log";
        DataError::Write { path: folder.into(), cause, fix }
    }
}

/// Takes the rows in order, and sends each to its split.
pub(super) struct Splitter<'a> {
    pub settings: &'a DataSettings,
    pub scratch: &'a Path,
    pub writers: [BlockWriter<'a>; 3],
    pub classes: Classes,
    /// By split, the rows of each class.
    pub counts: [[u64; 2]; 3],
    /// One for either class being the positive one.
    pub fingerprints: [u64; 2],
    pub summary: LogSummary,
    /// The numbers of the rows that are wanted, and how many good rows there have been.
    pub wanted: Range<u64>,
    pub seen: u64,
}

impl Splitter<'_> {
    pub fn rows_by_class(&self) -> [u64; 2] {
        [0, 1].map(|class| self.counts.iter().map(|counts| counts[class]).sum())
    }

    /// `split` is `None` for the source.
    pub fn read(
        &mut self,
        parts: &[Part],
        schema: &Schema,
        split: Option<Split>,
    ) -> Result<(), DataError> {
        let (settings, mut names) = (self.settings, None::<Vec<String>>);
        let reader = Reader::new(settings, Some(schema));
        for part in parts {
            let form = reader.read(part, Some(schema.columns.len()), |table| {
                let parser =
                    Parser::new((&table, &part.place), schema, Some(&settings.table), &mut names)?;
                if parser.positives.is_some() {
                    self.classes = Classes::of_sample(&[]);
                }
                let take = |batch: &Batch, parsed| self.take((batch, &parser), parsed, split);
                table.for_each(&parser.columns(), |batch| parser.parse(batch), take)
            })?;
            let Some(Form { format, encoding, separator, passed_over, .. }) =
                form.filter(|_| split.is_none())
            else {
                continue;
            };
            let summary = &mut self.summary;
            summary.lines_passed_over +=
                passed_over.empty + passed_over.notes + passed_over.headers;
            if summary.format.is_empty() {
                (summary.format, summary.encoding, summary.separator) =
                    (format.into(), encoding.map(String::from), separator);
            }
        }
        Ok(())
    }

    /// What to add to a bad label's message, if an earlier label may be the bad one.
    fn doubt(&self) -> String {
        match self.rows_by_class() {
            [common, rare @ 1..=STRAY_ROWS] if common > 10 * rare => {
                let class = shown(self.classes.name(true).as_bytes());
                format!(
                    "; only {} before it had {class}, so the mistake may be there",
                    counted(rare, "row")
                )
            }
            _ => String::new(),
        }
    }

    fn take(
        &mut self,
        (batch, parser): (&Batch, &Parser),
        mut parsed: Parsed,
        split: Option<Split>,
    ) -> Result<(), DataError> {
        let classes = Vec::from_iter(parsed.labels.iter().map(|label| match parser.positives {
            None => self.classes.place_of(label),
            Some(_) if classes::class_of(label).is_none() => Err("the label is missing".into()),
            Some(values) => Ok(values.iter().any(|value| is_same(label.trim_ascii(), value))),
        }));
        let [test, validation] =
            shares_of(self.settings).map(|share| (share * u64::MAX as f64) as u64);
        let start = Stream::new(self.settings.seed, "split").state();
        let mut number = self.rows_by_class().iter().sum::<u64>();
        for (words, &(row, label, hash)) in rows_in(&parsed.words).zip(&parsed.rows) {
            let class = match &classes[label] {
                Ok(class) => *class,
                Err(problem) => {
                    parsed.bad_rows.push((batch.line(row), problem.clone() + &self.doubt()));
                    continue;
                }
            };
            self.seen += 1;
            if !self.wanted.contains(&(self.seen - 1)) {
                continue;
            }
            let place = start.wrapping_add(number.wrapping_mul(GOLDEN_RATIO));
            let to = split.unwrap_or(match place.checked_sub(test) {
                None => Split::Test,
                Some(rest) if rest < validation => Split::Validation,
                Some(_) => Split::Training,
            }) as usize;
            self.writers[to].write(words, class).map_err(unwritable(self.scratch))?;
            self.counts[to][usize::from(class)] += 1;
            number += 1;
            for (fingerprint, positive) in self.fingerprints.iter_mut().zip([false, true]) {
                let marks = u64::from(class == positive) | split.map_or(0, |it| 2 * it as u64);
                *fingerprint = mix(*fingerprint ^ hash).wrapping_add(marks);
            }
        }
        // What follows the wanted rows may be half written.
        parsed.bad_rows.retain(|_| self.seen < self.wanted.end);
        self.summary.rows_left_out += if split.is_none() { parsed.rows_left_out } else { 0 };
        self.summary.rows_skipped += parsed.bad_rows.len() as u64;
        let Some((line, problem)) = parsed.bad_rows.into_iter().min() else { return Ok(()) };
        let location = batch.location(line);
        if self.settings.on_bad_row == OnBadRow::Error {
            return Err(DataError::BadRow { location, problem });
        }
        self.summary.first_skipped.get_or_insert_with(|| format!("{location}: {problem}"));
        Ok(())
    }
}
