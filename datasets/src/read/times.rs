//! Reads the time column, and settles from the whole of it what single values leave open.

use std::ops::Range;

use sparsemill_core::settings::TimeFormat;

use super::dates::{self, Date, SECOND_NANOS};
use crate::error::shown;
use crate::numbers::{finite, is_scientific, standard};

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

    /// For reading the rows again with what has been learned, which can happen three times.
    pub fn refreshed(self) -> Self {
        Self { is_stale: false, seen: Seen::default(), ..self }
    }

    /// For a time that the format gives as such.
    pub fn typed(&mut self, nanos: i64) -> Result<i64, Fault> {
        if self.seen.other_numbers {
            return Err(Fault::Column("the times are dates here, but plain numbers before".into()));
        }
        self.seen.typed = true;
        Ok(nanos)
    }

    #[inline]
    pub fn parse(&mut self, cell: &[u8]) -> Result<i64, Fault> {
        // Eighteen digits cannot overflow.
        let is_short = self.format.is_none() && (1..=18).contains(&cell.len());
        if is_short && cell.iter().all(u8::is_ascii_digit) {
            let whole = cell.iter().fold(0, |time, &digit| time * 10 + i64::from(digit - b'0'));
            return self.number(whole, 0.0, cell);
        }
        self.parse_any(cell)
    }

    fn parse_any(&mut self, cell: &[u8]) -> Result<i64, Fault> {
        let text = str::from_utf8(cell).unwrap_or_default().trim();
        if let Some(TimeFormat::Pattern(pattern)) = self.format {
            return dates::parse_as(text, pattern).ok_or_else(|| misfit(cell));
        }
        let is_digits = text.bytes().all(|byte| byte.is_ascii_digit());
        let year_first = self.format == Some(&TimeFormat::YearFirst);
        // Some numbers, such as 20240105.5, would pass for a date.
        let may_be_date = if is_digits { year_first } else { text.parse::<f64>().is_err() };
        if let Some(date) = may_be_date.then(|| dates::parse(text, year_first)).flatten() {
            return self.date(date, cell);
        }
        let (whole, fraction) = whole_and_fraction(&standard(text).0).ok_or_else(|| {
            format!(
                "the time {} is not a number or a date in a known form (data.time_format takes a \
                 pattern; data.columns.time: none ignores it)",
                shown(cell)
            )
        })?;
        if text.len() <= ROUNDED_BYTES && is_scientific(text) {
            self.rounded.get_or_insert_with(|| shown(cell));
        }
        self.number(whole, fraction, cell)
    }

    #[inline]
    fn number(&mut self, whole: i64, fraction: f64, cell: &[u8]) -> Result<i64, Fault> {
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

    fn note_number(&mut self, unit: usize, nanos: i64, cell: &[u8]) -> Result<(), Fault> {
        let has_unit = matches!(self.format, Some(TimeFormat::Seconds | TimeFormat::Milliseconds));
        if !has_unit && !UNIX_NANOS.contains(&nanos) {
            if self.seen.has_dates() {
                return Err(
                    format!("the time {} is a plain number among dates", shown(cell)).into()
                );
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

    fn date(&mut self, date: Date, cell: &[u8]) -> Result<i64, Fault> {
        if self.seen.other_numbers {
            return Err(format!("the time {} is a date among plain numbers", shown(cell)).into());
        }
        let (seen, nanos) = match date {
            Date::YearFirst(nanos) => (&mut self.seen.year_first, nanos),
            Date::MonthNamed(nanos) => (&mut self.seen.month_names, nanos),
            Date::ByOrder(readings) => {
                let nanos = self.choose(readings, cell)?;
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

    fn choose(&mut self, readings: [Option<i64>; 3], cell: &[u8]) -> Result<i64, Fault> {
        if let Some(order) = self.chosen_order() {
            return readings[order].ok_or_else(|| misfit(cell));
        }
        let before = self.fitting_orders().next().unwrap_or(0);
        let reading = self.fitting_orders().find_map(|order| Some((order, readings[order]?)));
        let Some((order, nanos)) = reading else {
            let own = readings.iter().position(Option::is_some).unwrap_or(0);
            return Err(Fault::Column(format!(
                "the date {} is {}, but the earlier {} is not; make them agree, or set \
                 data.time_format to {} or {}",
                shown(cell),
                ORDERS[own].1,
                self.misfits[own].as_deref().unwrap_or_default(),
                ORDERS[before].0,
                ORDERS[own].0
            )));
        };
        self.is_stale |= self.disputes[before][order].is_some();
        for (one, reading) in readings.iter().enumerate() {
            if reading.is_none() {
                self.misfits[one].get_or_insert_with(|| shown(cell));
            }
            for other in (one + 1..ORDERS.len()).filter(|&other| readings[other] != *reading) {
                self.disputes[one][other].get_or_insert_with(|| shown(cell));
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
            _ => self.clone().parse(text.as_bytes()).ok(),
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
                    "has dates such as {date} that could be {one} or {other}; set \
                     data.time_format to {one_key} or {other_key}"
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

fn misfit(cell: &[u8]) -> Fault {
    Fault::Row(format!("the time {} does not fit data.time_format", shown(cell)))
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
