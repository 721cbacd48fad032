//! Reads a table of interactions: checks each row's values, then keeps, filters or skips it.

use sparsemill_core::settings::{DataSettings, OnBadRow};

use super::columns::Columns;
use super::delimited::DelimitedRows;
use super::json::{self, JsonRows};
use super::layout::Layout;
use super::names::Role;
use super::parquet::{ParquetRows, is_parquet};
use super::part::{Part, peek};
use super::ratings::Ratings;
use super::rows::{Rows, Step};
use super::text::{Text, with_text};
use super::times::{Fault, Times};
use crate::split::{Interactions, Row};
use crate::summary::ReadAs;
use crate::{DataError, Summary};

const PARTS_FIX: &str = "keep only the parts of one table together, or pass one file";

pub(super) struct Table<'a> {
    pub all: Interactions,
    pub summary: Summary,
    pub ratings: Ratings,
    settings: &'a DataSettings,
    times: Times<'a>,
    /// The name and columns of the first part that has any.
    first: Option<(String, Columns)>,
    /// Those of the part before, for one that was cut from it and has no header.
    previous: Option<Columns>,
    has_parts: bool,
}

impl<'a> Table<'a> {
    /// `place` stands for all the parts.
    pub fn read(
        place: &str,
        parts: &[Part],
        settings: &'a DataSettings,
    ) -> Result<Self, DataError> {
        let mut times = Times::new(settings.table.time_format.as_ref());
        loop {
            let mut table = Self {
                all: Interactions::default(),
                summary: Summary::default(),
                ratings: Ratings::new(settings.min_rating),
                settings,
                times,
                first: None,
                previous: None,
                has_parts: parts.len() > 1,
            };
            for part in parts {
                if !table.times.is_stale() {
                    table.read_part(part)?;
                }
            }
            if !table.times.is_stale() {
                return table.finish().map_err(|problem| DataError::unusable(place, problem));
            }
            times = table.times.refreshed();
        }
    }

    fn read_part(&mut self, part: &Part) -> Result<(), DataError> {
        let settings = &self.settings.table;
        let start = part.with_bytes(|bytes| Ok(peek(bytes, 8, &part.place)?.0))?;
        let read_as = if is_parquet(&start) {
            let (mut rows, columns) = ParquetRows::open(part, &settings.columns)?;
            Some(self.read_rows(part, "Parquet", &mut rows, &columns)?)
        } else {
            let (read_as, encoding) =
                with_text(part, settings.encoding.as_deref(), |text| self.read_text(part, text))?;
            read_as.map(|read_as| ReadAs { encoding: Some(encoding.into()), ..read_as })
        };
        match (&mut self.summary.read_as, read_as) {
            (Some(first), Some(later)) => first.add_part(&later),
            (first @ None, read_as) => *first = read_as,
            (Some(_), None) => {}
        }
        Ok(())
    }

    /// `None` for an empty part.
    fn read_text(&mut self, part: &Part, mut text: Text<'_>) -> Result<Option<ReadAs>, DataError> {
        let (settings, line_ends) = (&self.settings.table, Some(text.line_ends().into()));
        if settings.separator.is_none() && json::is_json(&text.head) {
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
        if self.settings.min_rating.is_some() && columns.rating.is_none() {
            return Err(
                "has no rating column; remove data.min_rating, or set data.columns.rating".into()
            );
        }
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
        let rating = columns.rating.map(|at| self.ratings.parse(rows.cell(at))).transpose()?;
        let time = columns.time.map_or(Ok(0), |at| self.time_of(rows, at, columns.clock))?;
        if let Some(rating) = rating {
            if !self.ratings.keeps(rating) {
                self.summary.rows_filtered += 1;
                return Ok(());
            }
            self.ratings.count(rating);
        }
        self.summary.ids_trimmed += u64::from(user_was_padded) + u64::from(item_was_padded);
        let row = Row { user: self.all.users.code(user), item: self.all.items.code(item), time };
        if let Some(column) = columns.title {
            self.all.titles.insert(row.item, time, rows.cell(column));
        }
        self.all.rows.push(row);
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
            let of_part = if self.has_parts { format!(" of {name}") } else { String::new() };
            format!("{} {}{of_part}: {problem}", location.unit, location.number)
        });
        Ok(())
    }

    fn finish(mut self) -> Result<Self, String> {
        let (Some((_, columns)), Some(read_as)) = (&self.first, &mut self.summary.read_as) else {
            return Err("is empty; it needs rows of a user and an item".into());
        };
        read_as.decimal_commas = self.ratings.has_decimal_commas;
        read_as.time_format = columns.time.map(|_| self.times.settle()).transpose()?;
        self.summary.warnings.extend(columns.warning.clone());
        self.summary.warnings.extend(self.times.rounded.iter().map(|time| {
            format!(
                "times such as {time} have been rounded by a spreadsheet, so the order of events \
                 is partly lost; export them in full"
            )
        }));
        if self.all.rows.is_empty() { Err(why_nothing_is_left(&self.summary)) } else { Ok(self) }
    }
}

fn why_nothing_is_left(summary: &Summary) -> String {
    match (summary.rows_filtered, &summary.first_skipped) {
        (0, None) => "has a header and no rows; export it again with its rows".into(),
        (0, Some(first)) => format!("has only bad rows, the first at {first}; correct them"),
        (count, _) => format!("has no row left: all {count} are below data.min_rating; lower it"),
    }
}
