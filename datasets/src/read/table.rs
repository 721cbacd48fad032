//! Reads a table of interactions: checks each row's values, then keeps, filters or skips it.

use std::ops::Range;

use sparsemill_columns::{Batch, Error, Form, Options, Part, shown};
use sparsemill_core::settings::{
    ColumnChoice, DataLayout, DataSettings, Holdout, MinRating, OnBadRow, Order, TableSettings,
};

use super::columns::{self, Columns, KnownNames, LISTS_FIX};
use super::filters::Seen;
use super::lists;
use super::locate::HeldOutFiles;
use super::names::Role;
use super::parts::Parts;
use super::ratings::{Ratings, TOP_LEVEL};
use super::roles;
use super::rows::{Counts, Parsed, RowReader};
use super::times::{Fault, Times};
use crate::builder::Split;
use crate::interactions::{Interactions, Row, WeightedRow};
use crate::summary::{ReadAs, counted};
use crate::{DataError, Summary};

const PARTS_FIX: &str = "keep only the parts of one table together, or pass one file";
/// With this many bad rows and more than a tenth of all, the file is not what it was taken for.
const MANY_BAD_ROWS: u64 = 10;

/// Why the reading of a part ended early.
enum Halt {
    /// The times must be read again from the start.
    Stale,
    Failed(DataError),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error.into())
    }
}

impl From<DataError> for Halt {
    fn from(error: DataError) -> Self {
        Self::Failed(error)
    }
}

/// The source, or a table of validation or test rows.
struct SplitParts<'a> {
    split: Split,
    /// Stands for all the parts in a message.
    place: String,
    parts: &'a [Part],
}

impl<'a> SplitParts<'a> {
    fn new(split: Split, path: impl ToString, parts: &'a [Part]) -> Self {
        let place = if let [only] = parts { only.place.clone() } else { path.to_string() };
        Self { split, place, parts }
    }
}

pub(super) struct Table<'a> {
    pub all: Interactions,
    pub summary: Summary,
    /// A warning about how the ratings are used.
    pub advice: Option<String>,
    settings: &'a DataSettings,
    ratings: Ratings,
    times: Times<'a>,
    has_decimal_commas: bool,
    /// By split, the rows at each level of rating.
    by_level: [[u64; TOP_LEVEL as usize + 1]; 4],
    /// The values in the split's watched columns.
    seen: Seen,
    /// The rating column's name or position.
    rating_name: Option<String>,
    /// The split that is being read.
    split: Split,
    read_as: Option<ReadAs>,
    /// The name and columns of the split's first part that has any.
    first: Option<(String, Columns)>,
    /// Those of the part before, for one that has the same header, or none.
    previous: Option<Columns>,
    has_parts: bool,
}

impl<'a> Table<'a> {
    /// The held-out files are read with the source, so that all have one scale of ratings and one
    /// order of day and month.
    pub fn read(
        source: &[Part],
        held_out: &HeldOutFiles,
        settings: &'a DataSettings,
    ) -> Result<Self, DataError> {
        let opened = held_out.0.iter().map(|(.., files)| {
            Parts::of(files, &TableSettings { sheet: None, ..settings.table.clone() })
        });
        let opened = opened.collect::<Result<Vec<_>, _>>()?;
        let mut splits = vec![SplitParts::new(Split::Train, &settings.source, source)];
        for ((split, path, _), parts) in held_out.0.iter().zip(&opened) {
            splits.push(SplitParts::new(*split, path.display(), &parts.tables));
        }
        let mut times = Times::new(settings.table.time_format.as_ref());
        loop {
            let mut table = Self {
                all: Interactions::default(),
                summary: Summary::default(),
                advice: None,
                settings,
                ratings: Ratings::new(settings.min_rating),
                times,
                has_decimal_commas: false,
                by_level: Default::default(),
                seen: Seen::default(),
                rating_name: None,
                split: Split::Train,
                read_as: None,
                first: None,
                previous: None,
                has_parts: false,
            };
            table.all.users.joins_spellings = !settings.table.is_literal;
            table.all.items.joins_spellings = !settings.table.is_literal;
            match splits.iter().try_for_each(|split| table.read_split(split)) {
                Ok(()) => return table.finish(&splits),
                Err(Halt::Failed(error)) => return Err(error),
                Err(Halt::Stale) => times = table.times.refreshed(),
            }
        }
    }

    fn read_split(&mut self, split: &SplitParts<'_>) -> Result<(), Halt> {
        let (before, mut settings) = (self.summary.clone(), self.settings.table.clone());
        let rows_before = self.all.rows.len();
        (self.split, self.has_parts) = (split.split, split.parts.len() > 1);
        if self.split != Split::Train {
            for role in [Role::Weight, Role::Label] {
                let choice = &mut settings.columns[role as usize];
                if role == Role::Weight
                    || matches!(choice, ColumnChoice::Name(_) | ColumnChoice::Index(_))
                {
                    *choice = ColumnChoice::IfPresent(Box::new(choice.clone()));
                }
            }
        }
        split.parts.iter().try_for_each(|part| self.read_part(part, &settings))?;
        let unusable = |problem: String| DataError::unusable(&split.place, problem);
        let (Some((_, columns)), Some(mut read_as)) = (self.first.take(), self.read_as.take())
        else {
            return Err(unusable("is empty; it needs rows of a user and an item".into()).into());
        };
        let warnings =
            columns.filters.check(&std::mem::take(&mut self.seen), &columns).map_err(unusable)?;
        let taken = (self.all.rows.len() - rows_before) as u64;
        self.check_rows_left(&before, taken, &read_as, &warnings).map_err(unusable)?;
        let mut ignore = |role: &str| {
            read_as
                .columns
                .iter_mut()
                .filter(|it| *it == role)
                .for_each(|it| *it = "ignored".into());
        };
        if self.summary.rows_returned == before.rows_returned {
            ignore("quantity");
        }
        if settings.columns[Role::Title as usize] == ColumnChoice::Detect
            && self.all.titles.belong_to_rows()
        {
            self.all.titles = Default::default();
            ignore("title");
        }
        if self.split == Split::Train {
            self.summary.warnings.extend(columns.warnings.into_iter().chain(warnings));
            self.summary.read_as = Some(read_as);
        } else {
            self.summary.held_out_read_as.push(read_as);
        }
        Ok(())
    }

    /// Refuses a split of which nothing is left, or of which most rows are bad.
    fn check_rows_left(
        &mut self,
        before: &Summary,
        taken: u64,
        read_as: &ReadAs,
        warnings: &[String],
    ) -> Result<(), String> {
        let added = |count: fn(&Summary) -> u64| count(&self.summary) - count(before);
        let (read, skipped, missing) =
            (added(|it| it.rows_read), added(|it| it.rows_skipped), added(|it| it.rows_missing_id));
        let first = self.summary.first_skipped.as_deref().unwrap_or_default();
        Err(match taken {
            _ if skipped >= MANY_BAD_ROWS && 2 * skipped > read => {
                format!(
                    "has {skipped} bad rows of {read}, which are too many to skip; the first is at {first}"
                )
            }
            1.. => {
                self.summary.warnings.extend((missing >= MANY_BAD_ROWS && 2 * missing > read).then(|| {
                    format!(
                        "most rows ({missing} of {read}) lack a user or an item, and are left out; check \
                         data.columns, and fill any merged cells"
                    )
                }));
                return Ok(());
            }
            0 if skipped > 0 => format!("has only bad rows, the first at {first}; correct them"),
            0 if read == 0 && read_as.format == "lists" => {
                "has no line with a user and an item; if it \
                should, set data.separator to what is between them"
                    .into()
            }
            0 if read == 0 => "has a header and no rows; export it again with its rows".into(),
            0 if missing == read => {
                "has no row with both a user and an item; check data.columns".into()
            }
            0 => format!(
                "has no positive among its {}; {}",
                counted(read, "row"),
                warnings
                    .first()
                    .map_or("check data.keep, data.drop and data.columns.label", |it| it)
            ),
        })
    }

    fn read_part(&mut self, part: &Part, settings: &TableSettings) -> Result<(), Halt> {
        let earlier_width = self.previous.as_ref().map(|columns| columns.names.len());
        let options = Options {
            hints: Some(&KnownNames(settings)),
            earlier_width,
            ..columns::options(settings)
        };
        let mut is_begun = false;
        let read = part.read(&options, |table| {
            let columns = self.columns_of(&table, settings, part)?;
            is_begun = true;
            self.check_columns(part, &columns)
                .map_err(|why| DataError::unusable(&part.place, why))?;
            let is_text = matches!(table.form.format, "text" | "a sheet");
            let reader = RowReader {
                columns: &columns,
                settings: self.settings,
                has_first_column: is_text,
                has_unix_times: self.times.are_unix(),
                split: self.split,
            };
            let hint = if table.form.has_header || settings.layout == DataLayout::Lists {
                String::new()
            } else {
                format!(" ({LISTS_FIX})")
            };
            let take = |batch: &Batch, parsed| self.take(part, batch, parsed, &reader, &hint);
            let form = table.for_each(&columns.used(), |batch| reader.read(batch), take)?;
            self.add_part(part, form, columns);
            Ok(())
        });
        read.map(drop).map_err(|halt| match halt {
            Halt::Failed(DataError::Unusable { place, problem }) if self.has_parts && !is_begun => {
                let problem = format!("{problem}. If it is no part of the table, {PARTS_FIX}");
                DataError::unusable(place, problem).into()
            }
            halt => halt,
        })
    }

    /// The columns are profiled once, unless a part has other ones than the part before.
    fn columns_of(
        &self,
        table: &sparsemill_columns::Table<'_>,
        settings: &TableSettings,
        part: &Part,
    ) -> Result<Columns, DataError> {
        let is_same = |earlier: &&Columns| {
            let mut names = earlier.names.iter().zip(&table.names);
            earlier.names.len() == table.names.len()
                && names.all(|(earlier, own)| {
                    own == earlier || own.is_empty() && !table.form.has_header
                })
        };
        match self.previous.as_ref().filter(is_same) {
            _ if settings.layout == DataLayout::Lists => lists::columns(table, &part.place),
            Some(earlier) => Ok(earlier.clone()),
            None => roles::assign(table, settings, &part.place),
        }
    }

    fn add_part(&mut self, part: &Part, form: Form, columns: Columns) {
        let (summary, passed_over) = (&mut self.summary, form.passed_over);
        summary.rows_empty += passed_over.empty;
        summary.title_rows += passed_over.notes;
        summary.headers_repeated += passed_over.headers;
        summary.lines_continued += passed_over.continued;
        summary.rows_with_stray_quotes += passed_over.stray_quotes;
        let is_lists = self.settings.table.layout == DataLayout::Lists;
        let role_of = |column| columns.role_of(column).unwrap_or("ignored").to_string();
        let read_as = ReadAs {
            file: part.name.clone(),
            parts: 1,
            format: if is_lists { "lists" } else { form.format }.into(),
            encoding: form.encoding.map(Into::into),
            line_ends: form.line_ends.map(Into::into),
            separator: form.separator,
            header: form.has_header,
            columns: (0..columns.names.len()).map(role_of).collect(),
            column_names: columns.printable_names(),
            ..ReadAs::default()
        };
        match &mut self.read_as {
            Some(first) => first.add_part(&read_as),
            first => *first = Some(read_as),
        }
        self.previous = Some(columns);
    }

    fn check_columns(&mut self, part: &Part, columns: &Columns) -> Result<(), String> {
        let (rating, settings) = (columns.rating.or(columns.like), self.settings);
        if self.split == Split::Train {
            let lacks_time =
                |key| Err(format!("has no time column; remove {key}, or set data.columns.time"));
            match (settings.min_rating, &settings.holdout, settings.table.order) {
                (MinRating::AtLeast(_), ..) if rating.is_none() => {
                    let fix = "remove data.min_rating, or set data.columns.rating";
                    return Err(format!("has no rating column; {fix}"));
                }
                (_, Holdout::After(_), _) if columns.time.is_empty() => {
                    return lacks_time("data.holdout");
                }
                (.., Order::Time) if columns.time.is_empty() => return lacks_time("data.order"),
                _ => self.summary.weighted = columns.weight.is_some(),
            }
        }
        let name = |at: usize| {
            columns.printable_names().into_iter().nth(at).unwrap_or((at + 1).to_string())
        };
        self.rating_name = self.rating_name.take().or(rating.map(name));
        let (name, first) = self.first.get_or_insert_with(|| (part.name.clone(), columns.clone()));
        if first.agree_with(columns) {
            return Ok(());
        }
        Err(format!("has {}, but {name} has {}; {PARTS_FIX}", columns.describe(), first.describe()))
    }

    /// Takes a batch's rows. Ids get their codes here, and the times their unit and order of day
    /// and month, since both depend on the rows before.
    fn take(
        &mut self,
        part: &Part,
        batch: &Batch,
        mut parsed: Parsed,
        reader: &RowReader<'_>,
        hint: &str,
    ) -> Result<(), Halt> {
        let (columns, rows_before) = (reader.columns, self.all.rows.len());
        let mut untimed = Vec::new();
        for (at, stamp) in &parsed.stamps {
            let place = parsed.places[*at as usize] as usize;
            match self.times.take(stamp, &|| shown(&reader.time_text(batch, place))) {
                Ok(time) => parsed.rows[*at as usize].time = time,
                Err(Fault::Column(problem)) => {
                    return Err(batch.location(batch.line(place)).fault(problem).into());
                }
                Err(Fault::Row(problem)) => {
                    parsed.bad_rows.push((batch.line(place), problem));
                    untimed.push(*at as usize);
                }
            }
        }
        let starts = [0].into_iter().chain(untimed.iter().map(|at| at + 1));
        for (start, &end) in starts.zip(untimed.iter().chain([&parsed.rows.len()])) {
            self.add_rows(batch, &parsed, start..end, columns.title);
        }
        self.ratings.merge(&parsed.ratings);
        if self.times.is_stale() {
            return Err(Halt::Stale);
        }
        if let Some(line) = parsed.other_header {
            let problem = "a second header has other columns than the first; keep the tables as \
                           separate files in one folder";
            return Err(batch.location(line).fault(problem).into());
        }
        self.has_decimal_commas |= parsed.has_decimal_commas;
        let first_names = self.first.as_ref().map_or(&columns.names, |(_, first)| &first.names);
        self.seen.merge(parsed.seen, &columns.names, first_names);

        let (taken, bad) =
            ((self.all.rows.len() - rows_before) as u64, parsed.bad_rows.len() as u64);
        self.count(&parsed.counts, taken + bad);
        let Some((line, mut problem)) = parsed.bad_rows.into_iter().min() else { return Ok(()) };
        if problem.starts_with("expected") {
            problem += hint;
        }
        let location = batch.location(line);
        match self.settings.on_bad_row {
            // Skipping so many rows would give a wrong result, so it is not offered.
            OnBadRow::Error if bad >= MANY_BAD_ROWS && 10 * bad > taken + bad => {
                let problem = format!(
                    "{problem}; {bad} of the {} rows here are bad, so check how the file is read",
                    taken + bad
                );
                return Err(location.fault(problem).into());
            }
            OnBadRow::Error => return Err(DataError::BadRow { location, problem }.into()),
            OnBadRow::Skip => self.summary.rows_skipped += bad,
        }
        let is_one_file = !self.has_parts && self.split == Split::Train;
        let of_part = if is_one_file { String::new() } else { format!(" of {}", part.name) };
        self.summary
            .first_skipped
            .get_or_insert(format!("{} {}{of_part}: {problem}", location.unit, location.number));
        Ok(())
    }

    fn add_rows(
        &mut self,
        batch: &Batch,
        parsed: &Parsed,
        range: Range<usize>,
        title: Option<usize>,
    ) {
        let (Interactions { users, items, rows, weights, titles, .. }, table) =
            (&mut self.all, &self.settings.table);
        let first = rows.len();
        rows.extend_from_slice(&parsed.rows[range.clone()]);
        let rows = &mut rows[first..];
        let by_level = &mut self.by_level[self.split as usize];
        for row in rows.iter_mut() {
            by_level[usize::from(row.level())] += 1;
            (row.user, row.item) =
                (users.code(parsed.id(row.user)), items.code(parsed.id(row.item)));
        }
        if matches!(
            (table.order, table.layout),
            (Order::Rows, _) | (Order::Auto, DataLayout::Lists)
        ) {
            rows.iter_mut().zip(first as i64..).for_each(|(row, place)| row.time = place);
        }
        if self.summary.weighted {
            weights.extend(rows.iter().zip(range.clone()).map(|(&Row { user, item, .. }, at)| {
                WeightedRow {
                    user,
                    item,
                    weight: parsed.weights.get(at).map_or(1.0, |&weight| weight),
                }
            }));
        }
        if let Some(column) = title {
            for (row, &place) in rows.iter().zip(&parsed.places[range]) {
                titles.insert(row.item, row.time, &batch.cell(place as usize, column).text());
            }
        }
    }

    /// `others` are the rows that were taken, and the bad ones.
    fn count(&mut self, counts: &Counts, others: u64) {
        let summary = &mut self.summary;
        let [labelled_no, returned, not_kept, dropped] = counts.filtered;
        summary.rows_read +=
            others + counts.missing_id + counts.totals + counts.filtered.iter().sum::<u64>();
        summary.rows_missing_id += counts.missing_id;
        summary.rows_of_totals += counts.totals;
        summary.rows_labelled_no += labelled_no;
        summary.rows_returned += returned;
        summary.rows_not_kept += not_kept;
        summary.rows_dropped += dropped;
        summary.headers_repeated += counts.headers;
        summary.rows_empty += counts.empty;
        summary.title_rows += counts.comments;
        summary.rows_unrated += counts.unrated;
        summary.ids_trimmed += counts.trimmed_ids;
    }

    fn finish(mut self, splits: &[SplitParts<'_>]) -> Result<Self, DataError> {
        self.settle_times().map_err(|problem| DataError::unusable(&splits[0].place, problem))?;
        let name = self.rating_name.as_deref().unwrap_or_default();
        let decision = self.ratings.decide(name, self.summary.weighted);
        (self.summary.min_rating, self.summary.rating_rule) = (decision.min_rating, decision.rule);
        self.advice = decision.advice;
        let counts = self.mark_dislikes(decision.min_level);
        for split in splits {
            let problem = match (counts[split.split as usize], decision.min_rating) {
                _ if self.settings.adds_to_history && split.split == Split::Train => continue,
                (RowCounts { liked: 0, low: low @ 1.., .. }, Some(lowest)) => format!(
                    "has no row left: all {low} are below data.min_rating, which is {lowest}; \
                     lower it, or set it to none"
                ),
                (RowCounts { liked: 0, .. }, _) => {
                    "has no row left: every weight is 0; check data.columns.weight".into()
                }
                _ => continue,
            };
            return Err(DataError::unusable(&split.place, problem));
        }
        Ok(self)
    }

    fn settle_times(&mut self) -> Result<(), String> {
        let reads_times = matches!(self.settings.table.order, Order::Auto | Order::Time);
        for read_as in self.summary.read_as.iter_mut().chain(&mut self.summary.held_out_read_as) {
            read_as.decimal_commas = self.has_decimal_commas;
            let has_times = reads_times && read_as.columns.iter().any(|role| role == "time");
            read_as.time_format = has_times.then(|| self.times.settle()).transpose()?;
        }
        self.summary.warnings.extend(self.times.rounded.iter().map(|time| {
            format!(
                "times such as {time} have been rounded by a spreadsheet, so the order of events \
                 is partly lost; export them in full"
            )
        }));
        if let Holdout::After(time) = &self.settings.holdout {
            self.all.test_from = Some(self.times.cutoff(time)?);
        }
        Ok(())
    }

    /// Lets the rows below `min_level` be dislikes, and drops the others of weight 0. Returns the
    /// counts by split.
    fn mark_dislikes(&mut self, min_level: u8) -> [RowCounts; 4] {
        self.all.min_level = min_level;
        let mut counts = self.by_level.map(|levels| {
            let (low, liked) = levels.split_at(min_level.into());
            RowCounts { liked: liked.iter().sum(), low: low.iter().sum() }
        });
        self.summary.rows_filtered = counts.iter().map(|counts| counts.low).sum();
        if self.summary.weighted {
            let mut weights = self.all.weights.iter_mut();
            self.all.rows.retain(|row| {
                let (Some(weighted), is_low) = (weights.next(), row.level() < min_level) else {
                    return true;
                };
                let is_weightless = !is_low && weighted.weight == 0.0;
                weighted.weight = if is_low { 0.0 } else { weighted.weight };
                counts[row.split() as usize].liked -= u64::from(is_weightless);
                self.summary.rows_without_weight += u64::from(is_weightless);
                !is_weightless
            });
        }
        counts
    }
}

#[derive(Clone, Copy)]
struct RowCounts {
    liked: u64,
    low: u64,
}
