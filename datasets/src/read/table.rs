//! Reads a table of interactions: checks each row's values, then keeps, filters or skips it.

use sparsemill_core::settings::{
    ColumnChoice, DataLayout, DataSettings, Holdout, MinRating, OnBadRow, Order, TableSettings,
};

use super::columns::Columns;
use super::delimited::DelimitedRows;
use super::json::{self, JsonRows};
use super::layout::Layout;
use super::lists::ListRows;
use super::locate::HeldOutFiles;
use super::names::Role;
use super::parquet::{ParquetRows, is_parquet};
use super::part::{Part, Parts, peek};
use super::ratings::{Ratings, TOP_LEVEL, parse_like, parse_weight};
use super::rows::{Rows, Step};
use super::text::{Text, with_text};
use super::times::{Fault, Times};
use crate::builder::Split;
use crate::interactions::{Interactions, Row, WeightedRow};
use crate::summary::ReadAs;
use crate::{DataError, Summary};

const PARTS_FIX: &str = "keep only the parts of one table together, or pass one file";
const NOT_LISTS: &str = "is not separated text, so it cannot be read as lists; remove data.layout";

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
    /// Each row's level of rating, unless no rating is too low.
    levels: Vec<u8>,
    /// The rating column's name or position.
    rating_name: Option<String>,
    /// The split that is being read.
    split: Split,
    read_as: Option<ReadAs>,
    /// The name and columns of the split's first part that has any.
    first: Option<(String, Columns)>,
    /// Those of the part before, for one that was cut from it and has no header.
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
        let opened = held_out.0.iter().map(|(.., files)| Parts::of(files));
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
                levels: Vec::new(),
                rating_name: None,
                split: Split::Train,
                read_as: None,
                first: None,
                previous: None,
                has_parts: false,
            };
            splits.iter().try_for_each(|split| table.read_split(split))?;
            if !table.times.is_stale() {
                return table.finish(&splits);
            }
            times = table.times.refreshed();
        }
    }

    fn read_split(&mut self, split: &SplitParts<'_>) -> Result<(), DataError> {
        let (rows_before, mut settings) = (self.all.rows.len(), self.settings.table.clone());
        (self.split, self.has_parts) = (split.split, split.parts.len() > 1);
        if self.split != Split::Train {
            let weight = &mut settings.columns[Role::Weight as usize];
            *weight = ColumnChoice::IfPresent(Box::new(weight.clone()));
        }
        for part in split.parts {
            if !self.times.is_stale() {
                self.read_part(part, &settings)?;
            }
        }
        if self.times.is_stale() {
            return Ok(());
        }
        let unusable = |problem: &str| Err(DataError::unusable(&split.place, problem));
        let (Some((_, columns)), Some(read_as)) = (self.first.take(), self.read_as.take()) else {
            return unusable("is empty; it needs rows of a user and an item");
        };
        if self.all.rows.len() == rows_before {
            return unusable(&match &self.summary.first_skipped {
                None if read_as.format == "lists" => "has no line with a user and an item; if it \
                    should, set data.separator to what is between them"
                    .into(),
                None => "has a header and no rows; export it again with its rows".into(),
                Some(first) => format!("has only bad rows, the first at {first}; correct them"),
            });
        }
        if self.split == Split::Train {
            self.summary.warnings.extend(columns.warning);
            self.summary.read_as = Some(read_as);
        } else {
            self.summary.held_out_read_as.push(read_as);
        }
        Ok(())
    }

    fn read_part(&mut self, part: &Part, settings: &TableSettings) -> Result<(), DataError> {
        let start = part.with_bytes(|bytes| Ok(peek(bytes, 8, &part.place)?.0))?;
        let read_as = if is_parquet(&start) {
            if settings.layout == DataLayout::Lists {
                return Err(DataError::unusable(&part.place, NOT_LISTS));
            }
            let (mut rows, columns) = ParquetRows::open(part, &settings.columns)?;
            Some(self.read_rows(part, "Parquet", &mut rows, &columns)?)
        } else {
            let (read_as, encoding) = with_text(part, settings.encoding.as_deref(), |text| {
                self.read_text(part, text, settings)
            })?;
            read_as.map(|read_as| ReadAs { encoding: Some(encoding.into()), ..read_as })
        };
        match (&mut self.read_as, read_as) {
            (Some(first), Some(later)) => first.add_part(&later),
            (first @ None, read_as) => *first = read_as,
            (Some(_), None) => {}
        }
        Ok(())
    }

    /// `None` for an empty part.
    fn read_text(
        &mut self,
        part: &Part,
        mut text: Text<'_>,
        settings: &TableSettings,
    ) -> Result<Option<ReadAs>, DataError> {
        let line_ends = Some(text.line_ends().into());
        let is_json = settings.separator.is_none() && json::is_json(&text.head);
        if settings.layout == DataLayout::Lists {
            if is_json {
                return Err(DataError::unusable(&part.place, NOT_LISTS));
            }
            let (mut rows, columns) = ListRows::open(text, settings)?;
            let read_as = self.read_rows(part, "lists", &mut rows, &columns)?;
            let (separator, header) = (Some(rows.separator), rows.header);
            return Ok(Some(ReadAs { line_ends, separator, header, ..read_as }));
        }
        if is_json {
            let columns = json::columns(&text, &settings.columns)?;
            let mut rows = JsonRows::new(text, &columns);
            let read_as = self.read_rows(part, "JSON Lines", &mut rows, &columns)?;
            return Ok(Some(ReadAs { line_ends, ..read_as }));
        }
        let earlier = self.previous.as_ref();
        let layout = Layout::detect(&mut text, settings, earlier).map_err(|error| match error {
            DataError::Unusable { place, problem } if self.has_parts => DataError::unusable(
                place,
                format!("{problem}. If it is no part of the table, {PARTS_FIX}"),
            ),
            error => error,
        })?;
        let Some(layout) = layout else { return text.into_lines().expect_blank().map(|()| None) };
        self.summary.title_rows += layout.title_rows as u64;
        let mut rows = DelimitedRows::new(text, &layout)?;
        let read_as = self.read_rows(part, "text", &mut rows, &layout.columns)?;
        self.previous = Some(layout.columns.clone());
        let separator = Some(layout.separator.clone());
        Ok(Some(ReadAs { line_ends, separator, header: layout.header, ..read_as }))
    }

    fn read_rows(
        &mut self,
        part: &Part,
        format: &str,
        rows: &mut impl Rows,
        columns: &Columns,
    ) -> Result<ReadAs, DataError> {
        self.check_columns(part, columns).map_err(|why| DataError::unusable(&part.place, why))?;
        while !self.times.is_stale() {
            let fault = match rows.advance()? {
                Step::Row => self.take_row(rows, columns).err(),
                Step::Bad(problem) => Some(Fault::Row(problem)),
                Step::Header => {
                    self.summary.headers_repeated += 1;
                    None
                }
                Step::End => break,
            };
            if let Some(fault) = fault {
                self.reject(part, rows, fault)?;
            }
        }
        self.summary.rows_empty += rows.empty_rows();
        let role_of = |column| columns.role_of(column).unwrap_or("ignored").to_string();
        Ok(ReadAs {
            file: part.name.clone(),
            parts: 1,
            format: format.into(),
            header: true,
            columns: (0..columns.width).map(role_of).collect(),
            column_names: columns.printable_names(),
            ..ReadAs::default()
        })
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
                (_, Holdout::After(_), _) if columns.time.is_none() => {
                    return lacks_time("data.holdout");
                }
                (.., Order::Time) if columns.time.is_none() => return lacks_time("data.order"),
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

    #[inline]
    fn take_row(&mut self, rows: &impl Rows, columns: &Columns) -> Result<(), Fault> {
        let (user, user_was_padded) = rows.id(Role::User, columns.user)?;
        let (item, item_was_padded) = rows.id(Role::Item, columns.item)?;
        let rating = match columns.rating {
            Some(at) => Some(self.ratings.parse(rows.cell(at))?),
            None => columns.like.and_then(|at| parse_like(rows.cell(at))),
        };
        let weight = columns.weight.map_or(Ok(1.0), |at| parse_weight(rows.cell(at)))?;
        let time = match (self.settings.table.order, self.settings.table.layout, columns.time) {
            (Order::Rows, ..) | (Order::Auto, DataLayout::Lists, _) => self.all.rows.len() as i64,
            (Order::None, ..) | (.., None) => 0,
            (.., Some(at)) => self.time_of(rows, at, columns.clock)?,
        };
        let level = rating.map_or(TOP_LEVEL, |rating| self.ratings.count(rating));
        if self.settings.min_rating != MinRating::None {
            self.levels.push(level);
        }
        self.summary.ids_trimmed += u64::from(user_was_padded) + u64::from(item_was_padded);
        let (user, item) = (self.all.users.code(user), self.all.items.code(item));
        if self.summary.weighted {
            self.all.weights.push(WeightedRow { user, item, weight });
        }
        if let Some(column) = columns.title {
            self.all.titles.insert(item, time, rows.cell(column));
        }
        self.all.rows.push(Row { user, item, time, split: self.split });
        Ok(())
    }

    #[inline]
    fn time_of(&mut self, rows: &impl Rows, at: usize, clock: Option<usize>) -> Result<i64, Fault> {
        match (rows.moment(at), clock) {
            (Some(nanos), _) => self.times.typed(nanos),
            (None, None) => self.times.parse(rows.cell(at)),
            (None, Some(clock)) => self.times.parse(&[rows.cell(at), rows.cell(clock)].join(&b' ')),
        }
    }

    #[cold]
    fn reject(&mut self, part: &Part, rows: &impl Rows, fault: Fault) -> Result<(), DataError> {
        let problem = match fault {
            Fault::Column(problem) => return Err(rows.location().fault(problem)),
            Fault::Row(problem) if self.settings.on_bad_row == OnBadRow::Error => {
                return Err(DataError::BadRow { location: rows.location(), problem });
            }
            Fault::Row(problem) => problem,
        };
        self.summary.rows_skipped += 1;
        self.summary.first_skipped.get_or_insert_with(|| {
            let (location, name) = (rows.location(), &part.name);
            let of_part = if self.has_parts || self.split != Split::Train {
                format!(" of {name}")
            } else {
                String::new()
            };
            format!("{} {}{of_part}: {problem}", location.unit, location.number)
        });
        Ok(())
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
            read_as.decimal_commas = self.ratings.has_decimal_commas;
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

    /// Makes dislikes of the rows below `min_level`, and drops the others of weight 0. Returns the
    /// counts by split.
    fn mark_dislikes(&mut self, min_level: u8) -> [RowCounts; 4] {
        let mut counts = [RowCounts::default(); 4];
        let (mut levels, mut weights) =
            (std::mem::take(&mut self.levels).into_iter(), self.all.weights.iter_mut());
        self.all.rows.retain_mut(|row| {
            let (counts, weighted) = (&mut counts[row.split as usize], weights.next());
            if levels.next().is_some_and(|level| level < min_level) {
                counts.low += 1;
                row.split = Split::Disliked;
                weighted.into_iter().for_each(|row| row.weight = 0.0);
                return true;
            }
            let is_liked = weighted.is_none_or(|row| row.weight > 0.0);
            counts.liked += u64::from(is_liked);
            self.summary.rows_without_weight += u64::from(!is_liked);
            is_liked
        });
        self.summary.rows_filtered = counts.iter().map(|counts| counts.low).sum();
        counts
    }
}

#[derive(Clone, Copy, Default)]
struct RowCounts {
    liked: u64,
    low: u64,
}
