//! Reads a click log once, and writes its rows split and shuffled.
//!
//! The rows first go to temporary files in their own order. Then the training rows are read back in
//! windows of blocks from all over the log, and each window is shuffled. So even a log that is sorted
//! by its label ends up mixed, in fixed memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use sparsemill_columns::{Part, listed, shown};
use sparsemill_core::permutation::Permutation;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::DataSettings;

use super::blocks::{BlockWriter, Row, Section, rows_in};
use super::classes::{self, Classes, STRAY_ROWS};
use super::distinct::DistinctCount;
use super::log::{ClickLog, Description, Split};
use super::scaling::Scaling;
use super::schema::Schema;
use super::source::Reader;
use super::splitter::{Splitter, shares_of, unwritable};
use super::summary::LogSummary;
use super::{detect, leaks};
use crate::DataError;
use crate::read::filters::is_same;
use crate::read::sample::Files;
use crate::summary::counted;
use crate::synth::is_synthetic_log;

/// So many blocks make a window's share of positives right to about two in a hundred.
const WINDOW_BLOCKS: u64 = 512;

pub(super) struct Sources<'a> {
    pub settings: &'a DataSettings,
    /// A saved model's, which then decides what the columns are.
    pub schema: Option<&'a Schema>,
    pub source: Files,
    pub held_out: Vec<(Split, Files)>,
    /// For a file of a followed folder, the numbers of the rows that are wanted. There may be none.
    pub segment: Option<Range<u64>>,
}

impl Sources<'_> {
    pub fn paths(&self) -> Vec<PathBuf> {
        self.source.paths().chain(self.held_out.iter().flat_map(|(_, it)| it.paths())).collect()
    }

    /// Fills `out`. Temporary files go into `scratch`.
    pub fn build(&self, out: &File, scratch: &Path) -> Result<(), DataError> {
        let Self { settings, .. } = *self;
        let parts = self.source.parts(settings)?;
        parts.refuse_own_split(&settings.source)?;
        let (mut summary, classes) = self.describe(&parts.tables)?;
        if !parts.passed_over.is_empty() {
            let names = listed(&parts.passed_over);
            summary
                .warnings
                .push(format!("other files were not read as parts of the table: {names}"));
        }
        let temporary = || tempfile::tempfile_in(scratch).map_err(unwritable(scratch));
        let pair = || Ok::<_, DataError>([temporary()?, temporary()?]);
        let (spills, schema) = ([pair()?, pair()?, pair()?], summary.schema.clone());
        let mut splitter = Splitter {
            settings,
            scratch,
            writers: spills.each_ref().map(|files| BlockWriter::new(files.each_ref())),
            classes,
            counts: [[0; 2]; 3],
            fingerprints: [0; 2],
            summary,
            wanted: self.segment.clone().unwrap_or(0..u64::MAX),
            seen: 0,
        };
        splitter.read(&parts.tables, &schema, None)?;
        let (of_source, source_fingerprints) = (splitter.rows_by_class(), splitter.fingerprints);
        for (split, files) in &self.held_out {
            splitter.read(&files.parts(settings)?.tables, &schema, Some(*split))?;
        }
        let Splitter { mut writers, classes, counts, fingerprints, mut summary, .. } = splitter;
        let is_decided = self.schema.is_some() || classes.name(false).is_empty();
        let positive_class = is_decided || classes.positive(of_source);
        let label = &mut summary.schema.label;
        (label.negative, label.positive) =
            (classes.name(!positive_class), classes.name(positive_class));
        let positive = usize::from(positive_class);
        let totals = |counts: [u64; 2]| (counts[0] + counts[1], counts[positive]);
        (summary.rows, summary.positives) = totals(of_source);
        (summary.training_rows, summary.training_positives) = totals(counts[0]);
        (summary.validation_rows, summary.validation_positives) = totals(counts[1]);
        (summary.test_rows, summary.test_positives) = totals(counts[2]);
        self.check_classes(&summary)?;

        // With nothing held out, the two fingerprints are the same.
        let fingerprint = match shares_of(settings) {
            [0.0, 0.0] => fingerprints[positive],
            shares => Stream::new(fingerprints[positive], &format!("{shares:?} {}", settings.seed))
                .state(),
        };
        let description = Description {
            summary,
            positive_class,
            source_fingerprint: source_fingerprints[positive],
            fingerprint,
            source_files: self.paths(),
            ..Description::default()
        };
        let spilled = writers
            .iter_mut()
            .zip(&spills)
            .map(|(writer, files)| Ok((writer.end_section()?, files)));
        let spilled = spilled.collect::<io::Result<Vec<_>>>().map_err(unwritable(scratch))?;
        self.write(&spilled, [out, &temporary()?], description).map_err(unwritable(scratch))
    }

    /// What is known before the rows are read.
    fn describe(&self, parts: &[Part]) -> Result<(LogSummary, Classes), DataError> {
        let reader = Reader::new(self.settings, self.schema);
        let mut sample = reader.sample(parts)?;
        let (schema, ignored) = match self.schema {
            Some(schema) => (schema.clone(), Vec::new()),
            None => {
                reader.fill_gaps(parts, &mut sample);
                detect::schema(&sample, self.settings)?
            }
        };
        let label = sample.names.iter().position(|name| *name == schema.label.column);
        let classes = match label.filter(|_| self.schema.is_none()) {
            None => Classes::of_model(&schema.label),
            Some(at) => {
                let dropped = self.settings.table.drop.iter().flat_map(|(_, values)| values);
                let is_kept = |cell: &&str| !dropped.clone().any(|it| is_same(cell.as_bytes(), it));
                Classes::of_sample(&classes::count(sample.cells(at).filter(is_kept)))
            }
        };
        let synthetic = is_synthetic_log(&sample.rows[0]);
        Ok((LogSummary { schema, ignored, synthetic, ..LogSummary::default() }, classes))
    }

    /// Rows that are only scored may be of one class.
    fn check_classes(&self, summary: &LogSummary) -> Result<(), DataError> {
        let LogSummary { rows, positives, training_rows, training_positives, schema, .. } = summary;
        let label = shown(schema.label.column.as_bytes());
        let rarer = *positives.min(&(rows - positives));
        let problem = if *rows == 0 && self.segment.is_none() {
            "has no row left; check data.keep, data.drop and the rows that are skipped".into()
        } else if self.schema.is_some() {
            return Ok(());
        } else if [0, *rows].contains(positives) {
            let only =
                [&schema.label.negative, &schema.label.positive][usize::from(*positives > 0)];
            let only = if only.is_empty() {
                "on one side of data.keep".into()
            } else {
                shown(only.as_bytes())
            };
            format!(
                "has only one class: every label in {label} is {only}; a click model needs rows of both"
            )
        } else if rarer <= STRAY_ROWS && summary.rows_skipped > rarer {
            let class =
                [&schema.label.negative, &schema.label.positive][usize::from(*positives == rarer)];
            format!(
                "has {} with the label {}, and more that were skipped; if that label is a mistake, correct it",
                counted(rarer, "row"),
                shown(class.as_bytes())
            )
        } else if [0, *training_rows].contains(training_positives) {
            "has only one class left to train on; set data.holdout and data.validation to none"
                .into()
        } else {
            return Ok(());
        };
        Err(DataError::unusable(&self.settings.source, problem))
    }

    fn write(
        &self,
        spilled: &[(Section, &[File; 2])],
        out: [&File; 2],
        mut description: Description,
    ) -> io::Result<()> {
        let (mut writer, mut words, mut keys) =
            (BlockWriter::new(out), Vec::new(), DistinctCount::new());
        let Description { summary, sections, positive_class, .. } = &mut description;
        let sizes = [summary.schema.numeric.len(), summary.schema.categorical.len()];
        let (stream, mut key_count) = (Stream::new(self.settings.seed, "shuffle"), 0);
        for (split, (section, files)) in spilled.iter().enumerate() {
            let is_training = split == Split::Training as usize;
            let order = Permutation::new(section.blocks(), stream);
            for first in (0..section.blocks()).step_by(WINDOW_BLOCKS as usize) {
                words.clear();
                for block in first..section.blocks().min(first + WINDOW_BLOCKS) {
                    let block = if is_training { order.at(block) } else { block };
                    section.read(files.each_ref(), block, &mut words)?;
                }
                let mut rows = Vec::from_iter(rows_in(&words));
                if is_training {
                    let draws = stream.fork(first);
                    (1..rows.len()).for_each(|at| {
                        rows.swap(at, draws.below(at as u64, at as u32 + 1) as usize)
                    });
                    let parsed = rows_in(&words).map(|row| Row::new(row, sizes, *positive_class));
                    let parsed = Vec::from_iter(parsed);
                    for list in parsed.iter().flat_map(|row| row.lists().chain([row.keys])) {
                        list.iter().for_each(|&key| keys.add(key));
                        key_count += list.len();
                    }
                    if first == 0 && self.schema.is_none() {
                        study(&parsed, summary);
                    }
                }
                rows.into_iter().try_for_each(|row| writer.write(row, false))?;
            }
            sections[split] = writer.end_section()?;
        }
        (summary.keys, summary.keys_per_row) =
            (keys.estimate(), key_count as f64 / summary.training_rows.max(1) as f64);
        ClickLog::finish(out[0], out[1], description)
    }
}

/// Learns what a fair sample of the training rows shows.
fn study(rows: &[Row], summary: &mut LogSummary) {
    for (at, numeric) in summary.schema.numeric.iter_mut().enumerate() {
        numeric.scaling =
            Scaling::fit(&Vec::from_iter(rows.iter().flat_map(|row| row.numbers().nth(at))));
    }
    summary.warnings.extend(leaks::warning(&summary.schema, rows));
}
