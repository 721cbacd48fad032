//! Reads the time column, and settles from the whole of it what single values leave open.

use std::ops::Range;

use sparsemill_columns::dates::{self, Date, SECOND_NANOS};
use sparsemill_columns::numbers::{finite, is_scientific, standard};
use sparsemill_columns::shown;
use sparsemill_core::settings::TimeFormat;

/// Each order as `data.time_format` names it, and as the summary does.
const ORDERS: [(&str, &str); 3] =
    [("dmy", "day-month-year"), ("mdy", "month-day-year"), ("ymd", "year-month-day")];
const UNITS: [(i64, &str); 4] = [
    (SECOND_NANOS, "Unix seconds"),
    (1_000_000, "Unix milliseconds"),
    (1_000, "Unix microseconds"),
    (1, "Unix nanoseconds"),
];
/// A number is in the coarsest unit in which it comes before the year 2255.
const UNIT_LIMITS: [u64; 3] = [9_000_000_000, 9_000_000_000_000, 9_000_000_000_000_000];
/// From 1973 to 2103. Numbers outside it count something else, and only their order matters.
const UNIX_NANOS: Range<i64> = 100_000_000 * SECOND_NANOS..4_200_000_000 * SECOND_NANOS;
/// A spreadsheet shows no more than `1.23457E+12` of a long number.
const ROUNDED_BYTES: usize = 11;

pub(super) enum Fault {
    Row(String),
    /// Skipping the row would hide that the other rows are in doubt.
    Column(String),
}

impl From<String> for Fault {
    fn from(problem: String) -> Self {
        Self::Row(problem)
    }
}

type Shown<'a> = &'a dyn Fn() -> String;

/// A time as far as its own cell says.
pub(super) enum Stamp {
    Number {
        whole: i64,
        fraction: f64,
        is_rounded: bool,
    },
    Date(Date),
    /// Nanoseconds since 1970, by the file's format or by a pattern.
    Typed(i64),
}

impl Stamp {
    /// The unit of a Unix time and its nanoseconds. Only the first in each unit need be taken.
    #[inline]
    pub fn unix(whole: i64) -> Option<(usize, i64)> {
        let unit = UNIT_LIMITS.iter().filter(|&&limit| whole.unsigned_abs() >= limit).count();
        Some((unit, whole.checked_mul(UNITS[unit].0).filter(|nanos| UNIX_NANOS.contains(nanos))?))
    }

    #[inline]
    pub fn parse(cell: &[u8], format: Option<&TimeFormat>) -> Result<Self, String> {
        // Eighteen digits cannot overflow.
        if format.is_none() && (1..=18).contains(&cell.len()) {
            let add = |time: i64, byte: &u8| {
                byte.is_ascii_digit().then(|| time * 10 + i64::from(byte - b'0'))
            };
            if let Some(whole) = cell.iter().try_fold(0, add) {
                return Ok(Self::Number { whole, fraction: 0.0, is_rounded: false });
            }
        }
        Self::parse_any(cell, format)
    }

    fn parse_any(cell: &[u8], format: Option<&TimeFormat>) -> Result<Self, String> {
        let text = str::from_utf8(cell).unwrap_or_default().trim();
        if let Some(TimeFormat::Pattern(pattern)) = format {
            return dates::parse_as(text, pattern)
                .map(Self::Typed)
                .ok_or_else(|| misfit(&|| shown(cell)));
        }
        let is_digits = text.bytes().all(|byte| byte.is_ascii_digit());
        let year_first = format == Some(&TimeFormat::YearFirst);
        // Some numbers, such as 20240105.5, would pass for a date.
        let may_be_date = if is_digits { year_first } else { text.parse::<f64>().is_err() };
        if let Some(date) = may_be_date.then(|| dates::parse(text, year_first)).flatten() {
            return Ok(Self::Date(date));
        }
        let (whole, fraction) = whole_and_fraction(&standard(text).0).ok_or_else(|| {
            format!(
                "the time {} is not a number or a date in a known form (data.time_format takes a \
                 pattern; data.columns.time: none ignores it)",
                shown(cell)
            )
        })?;
        let is_rounded = text.len() <= ROUNDED_BYTES && is_scientific(text);
        Ok(Self::Number { whole, fraction, is_rounded })
    }
}

#[derive(Clone, Default)]
pub(super) struct Times<'a> {
    format: Option<&'a TimeFormat>,
    /// For each order, the first date that it does not fit.
    misfits: [Option<String>; 3],
    /// For each two orders, the first date that they read differently.
    disputes: [[Option<String>; 3]; 3],
    /// Whether numbers are kept as they are, with no unit.
    is_unitless: bool,
    is_stale: bool,
    seen: Seen,
    pub rounded: Option<String>,
}

#[derive(Clone, Default)]
struct Seen {
    units: [bool; UNITS.len()],
    other_numbers: bool,
    year_first: bool,
    month_names: bool,
    ordered_dates: bool,
    typed: bool,
}

impl Seen {
    fn has_dates(&self) -> bool {
        self.year_first | self.month_names | self.ordered_dates | self.typed
    }
}

impl<'a> Times<'a> {
    pub fn new(format: Option<&'a TimeFormat>) -> Self {
        Self { format, ..Self::default() }
    }

    /// Whether earlier rows were read in a way that a later one has ruled out.
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// Whether a number in the range of Unix times is one.
    pub fn are_unix(&self) -> bool {
        self.format.is_none() && !self.is_unitless
    }

    /// For reading the rows again with what has been learned, which can happen three times.
    pub fn refreshed(self) -> Self {
        Self { is_stale: false, seen: Seen::default(), ..self }
    }

    /// The time of the next row. `cell` gives it as a message shows it.
    #[inline]
    pub fn take(&mut self, stamp: &Stamp, cell: Shown<'_>) -> Result<i64, Fault> {
        match stamp {
            &Stamp::Number { whole, fraction, is_rounded } => {
                if is_rounded {
                    self.rounded.get_or_insert_with(cell);
                }
                self.number(whole, fraction, cell)
            }
            Stamp::Date(date) => self.date(date, cell),
            Stamp::Typed(_) if self.seen.other_numbers => {
                Err(Fault::Column("the times are dates here, but plain numbers before".into()))
            }
            &Stamp::Typed(nanos) => {
                self.seen.typed = true;
                Ok(nanos)
            }
        }
    }

    #[inline]
    fn number(&mut self, whole: i64, fraction: f64, cell: Shown<'_>) -> Result<i64, Fault> {
        if self.is_unitless {
            self.seen.other_numbers = true;
            return Ok(whole);
        }
        let unit = match self.format {
            Some(TimeFormat::Seconds) => 0,
            Some(TimeFormat::Milliseconds) => 1,
            _ => UNIT_LIMITS.iter().filter(|&&limit| whole.unsigned_abs() >= limit).count(),
        };
        let nanos = whole.checked_mul(UNITS[unit].0).ok_or_else(|| misfit(cell))?;
        let nanos = nanos.saturating_add((fraction * UNITS[unit].0 as f64) as i64);
        if self.seen.units[unit] && UNIX_NANOS.contains(&nanos) || nanos == 0 {
            return Ok(nanos);
        }
        self.note_number(unit, nanos, cell).map(|()| nanos)
    }

    fn note_number(&mut self, unit: usize, nanos: i64, cell: Shown<'_>) -> Result<(), Fault> {
        let has_unit = matches!(self.format, Some(TimeFormat::Seconds | TimeFormat::Milliseconds));
        if !has_unit && !UNIX_NANOS.contains(&nanos) {
            if self.seen.has_dates() {
                return Err(format!("the time {} is a plain number among dates", cell()).into());
            }
            self.seen.other_numbers = true;
        }
        self.seen.units[unit] = true;
        // A count that grows past a limit has not changed its unit.
        let units = self.seen.units.iter().filter(|&&seen| seen).count();
        self.is_unitless = self.seen.other_numbers && units > 1;
        self.is_stale |= self.is_unitless;
        Ok(())
    }

    fn date(&mut self, date: &Date, cell: Shown<'_>) -> Result<i64, Fault> {
        if self.seen.other_numbers {
            return Err(format!("the time {} is a date among plain numbers", cell()).into());
        }
        let (seen, nanos) = match date {
            Date::YearFirst(nanos) => (&mut self.seen.year_first, *nanos),
            Date::MonthNamed(nanos) => (&mut self.seen.month_names, *nanos),
            Date::ByOrder(readings) => {
                let nanos = self.choose(**readings, cell)?;
                (&mut self.seen.ordered_dates, nanos)
            }
        };
        *seen = true;
        Ok(nanos)
    }

    fn chosen_order(&self) -> Option<usize> {
        let orders = [TimeFormat::DayFirst, TimeFormat::MonthFirst, TimeFormat::YearFirst];
        orders.iter().position(|order| Some(order) == self.format)
    }

    /// Those that fit every date so far. Dates are read in the first.
    fn fitting_orders(&self) -> impl Iterator<Item = usize> {
        (0..ORDERS.len()).filter(|&order| self.misfits[order].is_none())
    }

    fn choose(&mut self, readings: [Option<i64>; 3], cell: Shown<'_>) -> Result<i64, Fault> {
        if let Some(order) = self.chosen_order() {
            return readings[order].ok_or_else(|| misfit(cell).into());
        }
        let before = self.fitting_orders().next().unwrap_or(0);
        let reading = self.fitting_orders().find_map(|order| Some((order, readings[order]?)));
        let Some((order, nanos)) = reading else {
            let own = readings.iter().position(Option::is_some).unwrap_or(0);
            return Err(Fault::Column(format!(
                "the date {} is {}, but the earlier {} is not; make them agree, or set \
                 data.time_format to {} or {}",
                cell(),
                ORDERS[own].1,
                self.misfits[own].as_deref().unwrap_or_default(),
                ORDERS[before].0,
                ORDERS[own].0
            )));
        };
        self.is_stale |= self.disputes[before][order].is_some();
        for (one, reading) in readings.iter().enumerate() {
            if reading.is_none() {
                self.misfits[one].get_or_insert_with(cell);
            }
            for other in (one + 1..ORDERS.len()).filter(|&other| readings[other] != *reading) {
                self.disputes[one][other].get_or_insert_with(cell);
            }
        }
        Ok(nanos)
    }

    /// The time of `data.holdout: {after: ...}`, once the column has been read. The error
    /// completes a sentence about the file.
    pub fn cutoff(&self, text: &str) -> Result<i64, String> {
        let time = match dates::parse(text, false).filter(|_| text.parse::<f64>().is_err()) {
            Some(Date::YearFirst(_)) if self.seen.other_numbers => {
                return Err(format!(
                    "has plain numbers as its times, which cannot be compared with {text}; give \
                     data.holdout such a number, or set data.time_format"
                ));
            }
            Some(Date::YearFirst(nanos)) => Some(nanos),
            _ => Stamp::parse(text.as_bytes(), self.format)
                .ok()
                .and_then(|stamp| self.clone().take(&stamp, &String::new).ok()),
        };
        time.ok_or_else(|| {
            format!(
                "cannot be split at {text}; give data.holdout a date such as {{after: 2024-06-01}}"
            )
        })
    }

    /// How the column was read. The error completes a sentence about the file.
    pub fn settle(&self) -> Result<String, String> {
        if let Some(TimeFormat::Pattern(pattern)) = self.format {
            return Ok(format!("{pattern:?}"));
        }
        let first = self.chosen_order().or(self.fitting_orders().next()).unwrap_or(0);
        for other in self.fitting_orders() {
            if let Some(date) = &self.disputes[first][other] {
                let [(one_key, one), (other_key, other)] = [ORDERS[first], ORDERS[other]];
                return Err(format!(
                    "has dates such as {date} that could be {one} or {other}; use --set \
                     data.time_format={one_key} or --set data.time_format={other_key}"
                ));
            }
        }
        let Seen { units, other_numbers, year_first, month_names, ordered_dates, typed } =
            self.seen;
        let units = UNITS.iter().zip(units).map(|(unit, seen)| (seen && !other_numbers, unit.1));
        let forms = units.chain([
            (year_first, "ISO 8601"),
            (month_names, "dates with month names"),
            (ordered_dates, ORDERS[first].1),
            (typed, "timestamps"),
        ]);
        let forms: Vec<&str> = forms.filter_map(|(seen, form)| seen.then_some(form)).collect();
        Ok(if forms.is_empty() { "plain numbers".into() } else { forms.join(" and ") })
    }
}

fn misfit(cell: Shown<'_>) -> String {
    format!("the time {} does not fit data.time_format", cell())
}

/// Apart, because a float cannot hold all the digits of a time in nanoseconds.
fn whole_and_fraction(number: &str) -> Option<(i64, f64)> {
    let value = finite(number).filter(|value| value.abs() < i64::MAX as f64)?;
    let (whole, fraction) = number.split_at(number.find('.').unwrap_or(number.len()));
    match whole.parse() {
        Ok(whole) if !fraction.contains(['e', 'E']) => {
            Some((whole, finite(fraction).unwrap_or(0.0).copysign(value)))
        }
        _ => Some((value as i64, value.fract())),
    }
}
