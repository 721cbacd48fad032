//! Reads the cells of a batch as ids, ratings, weights and times. It needs no other batch, so it
//! runs on any core.

use sparsemill_columns::{Batch, Cell, shown};
use sparsemill_core::settings::{DataLayout, DataSettings, Order};

use super::columns::Columns;
use super::filters::Seen;
use super::names::{Role, plain, recognize};
use super::ratings::{Ratings, TOP_LEVEL, parse_flag, parse_rating, parse_weight, tenths};
use super::times::Stamp;
use crate::builder::Split;
use crate::ids::{Id, SMALL_IDS, is_missing, small_decimal};
use crate::interactions::Row;

/// Marks an id that is a place in `Parsed::ends`, and no small number.
const TEXT: u32 = 1 << 31;
const TOTALS: [&str; 10] = [
    "total",
    "totals",
    "grand total",
    "subtotal",
    "sum",
    "summe",
    "gesamt",
    "gesamtergebnis",
    "totale",
    "totaal",
];
/// Unlike `Total`, these are the names of no product, so they mark a row wherever it is.
const SUBTOTALS: [&str; 5] = ["subtotal", "sub-total", "sub total", "grand total", "zwischensumme"];

pub(super) struct Parsed {
    /// The ids are small numbers or places in `ends`, and no codes yet.
    pub rows: Vec<Row>,
    /// For each row, its place in the batch, and its weight if there are any.
    pub places: Vec<u32>,
    pub weights: Vec<f32>,
    /// The times that depend on the rows before, each with its place in `rows`.
    pub stamps: Vec<(u32, Stamp)>,
    pub ratings: Ratings,
    /// The ids that are text, end to end.
    text: String,
    ends: Vec<u32>,
    /// Each with its line in the batch.
    pub bad_rows: Vec<(u32, String)>,
    /// The line of a second header whose columns are not those of the first.
    pub other_header: Option<u32>,
    pub counts: Counts,
    pub seen: Seen,
    pub has_decimal_commas: bool,
}

/// Of the rows and lines that are not in `Parsed::rows`, but for the last two.
#[derive(Default)]
pub(super) struct Counts {
    pub missing_id: u64,
    pub totals: u64,
    /// By `Reason`.
    pub filtered: [u64; 4],
    pub headers: u64,
    /// Lines of lists that have no items.
    pub empty: u64,
    pub comments: u64,
    pub unrated: u64,
    pub trimmed_ids: u64,
}

pub(super) struct RowReader<'a> {
    pub columns: &'a Columns,
    pub settings: &'a DataSettings,
    /// Whether the first column is read, in which a row of totals may say so.
    pub has_first_column: bool,
    pub has_unix_times: bool,
    pub split: Split,
}

impl Parsed {
    #[inline]
    pub fn id(&self, id: u32) -> Id<'_> {
        let Some(at) = id.checked_sub(TEXT).map(|at| at as usize) else { return Id::Small(id) };
        let start = at.checked_sub(1).map_or(0, |before| self.ends[before]);
        Id::Text(&self.text[start as usize..self.ends[at] as usize])
    }
}

impl RowReader<'_> {
    pub fn reads_times(&self) -> bool {
        !self.columns.time.is_empty()
            && matches!(self.settings.table.order, Order::Auto | Order::Time)
    }

    pub fn read(&self, batch: &Batch) -> Parsed {
        let mut parsed = Parsed {
            rows: Vec::with_capacity(batch.rows()),
            places: Vec::with_capacity(batch.rows()),
            weights: Vec::new(),
            stamps: Vec::new(),
            ratings: Ratings::new(self.settings.min_rating),
            text: String::new(),
            ends: Vec::new(),
            bad_rows: batch.bad_rows.clone(),
            other_header: None,
            counts: Counts::default(),
            seen: Seen::default(),
            has_decimal_commas: false,
        };
        let Columns { filters, weight, like, time, .. } = self.columns;
        if self.settings.table.layout == DataLayout::Lists {
            (0..batch.rows()).for_each(|row| self.read_list(batch, row, &mut parsed));
        } else if filters.is_empty() && weight.or(*like).is_none() && time.len() < 2 {
            self.read_numbers(batch, &mut parsed);
        } else {
            (0..batch.rows())
                .for_each(|row| self.read_any(batch, row, self.columns.item, &mut parsed));
        }
        parsed
    }

    /// The fast path, for rows of small numbers as ids, a short rating and a Unix time.
    fn read_numbers(&self, batch: &Batch, parsed: &mut Parsed) {
        let Columns { user, item, rating, time, .. } = self.columns;
        let (users, items) = (batch.integers(*user), batch.integers(*item));
        let times = time.first().filter(|_| self.reads_times()).map(|&at| batch.integers(at));
        let typed_ratings = rating.and_then(|at| batch.tenths(at));
        let levels: [u8; 100] =
            std::array::from_fn(|tenths| parsed.ratings.level(tenths as f64 / 10.0));
        let (mut counts, mut known_unit) = ([0; 100], None);
        for (row, (&user, &item)) in users.iter().zip(&items).enumerate() {
            let unix =
                times.as_ref().map(|times| Stamp::unix(times[row]).filter(|_| self.has_unix_times));
            let rating = rating.map(|at| match &typed_ratings {
                Some(all) => usize::try_from(all[row]).ok().filter(|&it| it < levels.len()),
                None => match batch.cell(row, at) {
                    Cell::Bare(text) | Cell::Text(text) => tenths(text),
                    _ => None,
                },
            });
            let is_plain = (0..SMALL_IDS).contains(&user)
                && (0..SMALL_IDS).contains(&item)
                && rating != Some(None);
            let is_known =
                unix.is_none_or(|unix| unix.is_some_and(|(unit, _)| Some(unit) == known_unit));
            // The last row may be one of totals.
            if !is_plain || !is_known || row + 1 == users.len() {
                let stamps = parsed.stamps.len();
                self.read_any(batch, row, self.columns.item, parsed);
                known_unit =
                    unix.flatten().filter(|_| parsed.stamps.len() > stamps).map(|(unit, _)| unit);
                continue;
            }
            let level =
                rating.flatten().inspect(|&it| counts[it] += 1).map_or(TOP_LEVEL, |it| levels[it]);
            let time = unix.flatten().map_or(0, |(_, nanos)| nanos);
            parsed.rows.push(Row::new(user as u32, item as u32, time, self.split, level));
            parsed.places.push(row as u32);
        }
        for (tenths, rows) in counts.into_iter().enumerate().filter(|&(_, rows)| rows > 0) {
            parsed.ratings.count(tenths as f64 / 10.0, rows);
        }
    }

    #[inline(never)]
    fn read_any(&self, batch: &Batch, row: usize, item: usize, parsed: &mut Parsed) {
        if let Err(problem) = self.read_row(batch, row, item, parsed) {
            parsed.bad_rows.push((batch.line(row), problem));
        }
    }

    fn read_list(&self, batch: &Batch, row: usize, parsed: &mut Parsed) {
        let first = batch.cell(row, 0);
        if matches!(first, Cell::Bare(b"#" | [b'#', b' ', ..])) {
            return parsed.counts.comments += 1;
        }
        // Spreadsheets pad the shorter lines with empty fields.
        let is_filled = |&at: &usize| !batch.cell(row, at).text().trim_ascii().is_empty();
        let mut items = (1..batch.width(row)).filter(is_filled).peekable();
        parsed.counts.empty += u64::from(items.peek().is_none());
        items.for_each(|item| self.read_any(batch, row, item, parsed));
    }

    fn read_row(
        &self,
        batch: &Batch,
        row: usize,
        item: usize,
        parsed: &mut Parsed,
    ) -> Result<(), String> {
        let (columns, cell) = (self.columns, |column| batch.cell(row, column));
        let small = |cell| {
            if let Cell::Bare(text) | Cell::Text(text) = cell { small_decimal(text) } else { None }
        };
        let cells = [cell(columns.user), cell(item)];
        let ids = match [small(cells[0]), small(cells[1])] {
            [Some(user), Some(item)] if row + 1 < batch.rows() => [user, item],
            _ => match self.read_ids(batch, row, cells, parsed)? {
                Some(ids) => ids,
                None => return Ok(()),
            },
        };
        if !columns.filters.is_empty()
            && let Some(reason) = columns.filters.apply(batch, row, &mut parsed.seen)?
        {
            parsed.counts.filtered[reason as usize] += 1;
            return Ok(());
        }
        let rating = match (columns.rating, columns.like) {
            (Some(at), _) => parse_rating(
                &cell(at).text(),
                self.settings.min_rating,
                &mut parsed.has_decimal_commas,
            )?,
            // A like column is found by its name alone, so a cell that says nothing clear is no bad row.
            (_, like) => like.and_then(|at| parse_flag(&cell(at).text())),
        };
        let weight = columns.weight.map_or(Ok(1.0), |at| parse_weight(&cell(at).text()))?;
        let format = self.settings.table.time_format.as_ref();
        let stamp = match columns.time[..] {
            _ if !self.reads_times() => None,
            [at] => Some(match cell(at) {
                Cell::Time(nanos) => Stamp::Typed(nanos),
                other => Stamp::parse(&other.text(), format)?,
            }),
            _ => Some(Stamp::parse(&self.time_text(batch, row), format)?),
        };
        parsed.counts.unrated += u64::from(columns.rating.is_some() && rating.is_none());
        let level = rating
            .inspect(|&it| parsed.ratings.count(it, 1))
            .map_or(TOP_LEVEL, |it| parsed.ratings.level(it));
        parsed.stamps.extend(stamp.map(|stamp| (parsed.rows.len() as u32, stamp)));
        parsed.weights.extend(columns.weight.map(|_| weight));
        parsed.rows.push(Row::new(ids[0], ids[1], 0, self.split, level));
        parsed.places.push(row as u32);
        Ok(())
    }

    /// The cells of the time, joined.
    pub fn time_text(&self, batch: &Batch, row: usize) -> Vec<u8> {
        let Columns { time, has_clock, .. } = self.columns;
        let mut cells = Vec::from_iter(time.iter().map(|&at| batch.cell(row, at).to_plain()));
        if *has_clock {
            // A date that has a type of its own is written with midnight after it.
            let midnight =
                ["T00:00:00Z", " 00:00:00.000"].iter().find_map(|it| cells[0].strip_suffix(it));
            cells[0] = midnight.unwrap_or(&cells[0]).into();
        } else if time.len() == 2 {
            cells.push("1".into());
        }
        cells.join(" ").into()
    }

    /// `None` for a row that has no ids, which is counted as what it is.
    fn read_ids(
        &self,
        batch: &Batch,
        row: usize,
        cells: [Cell<'_>; 2],
        parsed: &mut Parsed,
    ) -> Result<Option<[u32; 2]>, String> {
        let texts = [id_text(Role::User, cells[0])?, id_text(Role::Item, cells[1])?];
        let infers = !self.settings.table.is_literal;
        let lacks = texts.map(|text| text.trim_ascii().is_empty() || infers && is_missing(text));
        if infers && self.is_totals(batch, row, texts, lacks) {
            parsed.counts.totals += 1;
        } else if lacks.contains(&true) {
            parsed.counts.missing_id += 1;
        } else if self.is_header(texts) {
            parsed.counts.headers += 1;
            if !self.has_same_columns(batch, row) {
                parsed.other_header.get_or_insert(batch.line(row));
            }
        } else {
            let ids = [parse_id("user", texts[0])?, parse_id("item", texts[1])?];
            let is_trimmed = |&at: &usize| texts[at].len() < cells[at].text().len();
            parsed.counts.trimmed_ids += (0..2).filter(is_trimmed).count() as u64;
            return Ok(Some(ids.map(|id| match id {
                Id::Small(value) => value,
                Id::Text(text) => {
                    parsed.text.push_str(text);
                    parsed.ends.push(parsed.text.len() as u32);
                    TEXT + (parsed.ends.len() as u32 - 1)
                }
            })));
        }
        Ok(None)
    }

    /// A word such as `Total` in the place of both ids, or of one in the last row; or `Subtotal`.
    fn is_totals(&self, batch: &Batch, row: usize, ids: [&[u8]; 2], lacks: [bool; 2]) -> bool {
        let says_so = |text: &[u8]| is_word_of(&TOTALS, text);
        let [user, item] = ids.map(says_so);
        let is_last = row + 1 == batch.rows();
        user && (item || lacks[1] || is_last)
            || item && lacks[0]
            || ids.iter().any(|id| is_word_of(&SUBTOTALS, id))
            || (is_last || lacks[0])
                && self.has_first_column
                && says_so(batch.cell(row, 0).text().trim_ascii())
    }

    /// Whether both ids are names of columns, as where files were joined.
    fn is_header(&self, ids: [&[u8]; 2]) -> bool {
        let is_name = |id: &[u8]| {
            let is_known = |name: &str| {
                [Role::User, Role::Item].iter().any(|&it| recognize(it, name).is_some())
            };
            let is_respelled = || {
                let is_words = id.len() < 32
                    && !id.iter().any(|byte| byte.is_ascii_digit() || b":([@".contains(byte));
                is_words
                    && !self.settings.table.is_literal
                    && str::from_utf8(id).is_ok_and(is_known)
            };
            !id[0].is_ascii_digit()
                && (self.columns.names.iter().any(|name| name.as_bytes() == id) || is_respelled())
        };
        self.settings.table.header != Some(false)
            && self.settings.table.layout == DataLayout::Rows
            && ids.into_iter().all(is_name)
    }

    /// Whether each column that is used has its old name, or another name for its role.
    fn has_same_columns(&self, batch: &Batch, row: usize) -> bool {
        let Columns { user, item, rating, time, names, .. } = self.columns;
        let places = [Some(*user), Some(*item), *rating, time.first().copied()];
        Role::ALL.iter().zip(places).filter_map(|(role, at)| Some((*role, at?))).all(
            |(role, at)| {
                let name = batch.cell(row, at).to_plain();
                plain(&name) == plain(&names[at])
                    || recognize(role, &name).is_some()
                    || name == names[at]
            },
        )
    }
}

/// Less a colon, or a remark such as `(120 rows)`. A title's `(1995)` is no such remark.
fn is_word_of(words: &[&str], text: &[u8]) -> bool {
    let mut text = text.strip_suffix(b":").unwrap_or(text);
    if text.ends_with(b")")
        && let Some(at) = text.iter().position(|&byte| byte == b'(')
        && text[at..].iter().any(u8::is_ascii_alphabetic)
    {
        text = text[..at].trim_ascii();
    }
    words.iter().any(|word| text.eq_ignore_ascii_case(word.as_bytes()))
}

fn id_text(role: Role, cell: Cell<'_>) -> Result<&[u8], String> {
    let role = role.name();
    match cell {
        Cell::Bare(text) => Ok(trimmed(text)),
        Cell::Text(text) => Ok(text),
        Cell::Rounded(text) => Err(format!(
            "the id {} is a floating-point number that may have lost digits",
            shown(text)
        )),
        Cell::Time(_) => {
            Err(format!("the {role} id is a time (data.columns.{role} names another column)"))
        }
        Cell::Nested => Err(format!("the {role} id holds neither text nor a number")),
    }
}

#[inline]
pub(super) fn trimmed(cell: &[u8]) -> &[u8] {
    let is_plain = cell.first().into_iter().chain(cell.last()).all(u8::is_ascii_graphic);
    if is_plain { cell } else { str::from_utf8(cell).map_or(cell, |text| text.trim().as_bytes()) }
}

/// The id in a cell of a file that has nothing but ids.
pub(super) fn id_in(role: Role, cell: Cell<'_>) -> Result<Id<'_>, String> {
    parse_id(role.name(), id_text(role, cell)?)
}

#[inline]
pub(super) fn parse_id<'a>(role: &str, field: &'a [u8]) -> Result<Id<'a>, String> {
    Id::parse(field).map_err(|fault| format!("the {role} id {} {fault}", shown(field)))
}

/// For the small files beside a table: gives `take` each row in turn, and stops at any bad one.
pub(super) fn each_row(
    table: sparsemill_columns::Table<'_>,
    columns: &[usize],
    mut take: impl FnMut(&Batch, usize) -> Result<(), String>,
) -> Result<(), crate::DataError> {
    let consume = |batch: &Batch, ()| {
        let bad = batch.bad_rows.first();
        for row in
            (0..batch.rows()).take_while(|&row| bad.is_none_or(|bad| batch.line(row) < bad.0))
        {
            take(batch, row).map_err(|problem| batch.location(batch.line(row)).fault(problem))?;
        }
        bad.map_or(Ok(()), |(line, problem)| {
            Err(batch.location(*line).fault(format!("{problem}; correct the row")))
        })
    };
    Ok(table.for_each(columns, |_| (), consume).map(drop)?)
}
