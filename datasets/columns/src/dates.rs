//! One date, with any time of day, in the forms that programs and people write.
//!
//! Date libraries parse a format that is known. Here it is not, and each reading of `01/02/03`
//! is needed, so this takes the text apart and leaves the calendar to chrono.

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};

pub const SECOND_NANOS: i64 = 1_000_000_000;
pub const DAY_NANOS: i64 = 86_400 * SECOND_NANOS;
/// As POSIX reads a year of two digits.
const FIRST_SHORT_YEAR: u32 = 1969;
const MAX_DATE_BYTES: usize = 100;
/// In English, German, French and Spanish. Any start of three letters or more will do.
const MONTHS: [&str; 12] = [
    "january januar janvier enero",
    "february februar février febrero",
    "march märz mrz mars marzo",
    "april avril abril",
    "may mai mayo",
    "june juni juin junio",
    "july juli juillet julio",
    "august août agosto",
    "september septembre septiembre",
    "october oktober octobre octubre",
    "november novembre noviembre",
    "december dezember décembre diciembre",
];
const WEEKDAYS: &str = "monday tuesday wednesday thursday friday saturday sunday";
const FILLERS: [&str; 13] =
    ["t", "at", "of", "st", "nd", "rd", "th", "de", "um", "uhr", "年", "月", "日"];
/// Hours east of UTC. The American ones are RFC 2822's.
const ZONES: [(&str, i64); 14] = [
    ("z", 0),
    ("utc", 0),
    ("gmt", 0),
    ("bst", 1),
    ("cet", 1),
    ("cest", 2),
    ("est", -5),
    ("edt", -4),
    ("cst", -6),
    ("cdt", -5),
    ("mst", -7),
    ("mdt", -6),
    ("pst", -8),
    ("pdt", -7),
];

/// Nanoseconds since 1970. A time with no offset counts as UTC.
#[derive(Debug, PartialEq)]
pub enum Date {
    YearFirst(i64),
    MonthNamed(i64),
    /// Read with the day, the month and the year first, where that gives a date.
    ByOrder(Box<[Option<i64>; 3]>),
}

/// `year_first` admits that reading of a short year between slashes or points, which is rare.
pub fn parse(text: &str, year_first: bool) -> Option<Date> {
    let pieces = Pieces::of(text)?;
    let at = |year: Number, month: u32, day: Number| {
        let date = NaiveDate::from_ymd_opt(year.as_year()?, month, day.value)?;
        let time = pieces.clock.unwrap_or(0) - pieces.offset_seconds * SECOND_NANOS;
        (day.digits <= 2).then(|| nanos(date.and_time(NaiveTime::MIN)).saturating_add(time))
    };
    match (pieces.month, &pieces.numbers[..pieces.count]) {
        (Some(month), &[a, b]) if a.digits == 4 || year_first && b.digits < 4 => {
            at(a, month, b).map(Date::MonthNamed)
        }
        (Some(month), &[day, year]) => at(year, month, day).map(Date::MonthNamed),
        (None, &[a, b, c]) if a.digits == 4 => at(a, b.value, c).map(Date::YearFirst),
        (None, &[a, b, c]) => {
            let third = at(a, b.value, c).filter(|_| year_first || pieces.has_dashes);
            let readings = [at(c, b.value, a), at(c, a.value, b), third];
            readings.iter().any(Option::is_some).then(|| Date::ByOrder(readings.into()))
        }
        _ => None,
    }
}

pub fn parse_as(text: &str, pattern: &str) -> Option<i64> {
    let zoned = DateTime::parse_from_str(text, pattern).map(|time| time.naive_utc());
    let timed = zoned.or_else(|_| NaiveDateTime::parse_from_str(text, pattern));
    let dated = || NaiveDate::parse_from_str(text, pattern).map(|day| day.and_time(NaiveTime::MIN));
    timed.or_else(|_| dated()).ok().map(nanos)
}

pub fn written(nanos: i64) -> String {
    DateTime::from_timestamp_nanos(nanos).format("%Y-%m-%dT%H:%M:%S%.fZ").to_string()
}

/// Whether the text is a date and could not be a number.
pub fn is_date(text: &str) -> bool {
    !text.trim().bytes().all(|byte| byte.is_ascii_digit()) && parse(text, false).is_some()
}

/// Whether the text is a time of day alone.
pub fn is_clock(text: &str) -> bool {
    Pieces::of(text).is_some_and(|pieces| pieces.count == 0 && pieces.clock.is_some())
}

/// Placeholders such as the year 9999 stay at the far end.
fn nanos(time: NaiveDateTime) -> i64 {
    let seconds = time.and_utc().timestamp().saturating_mul(SECOND_NANOS);
    seconds.saturating_add(time.and_utc().timestamp_subsec_nanos().into())
}

#[derive(Clone, Copy, Default)]
struct Number {
    value: u32,
    digits: usize,
}

impl Number {
    fn as_year(self) -> Option<i32> {
        match self.digits {
            2 => Some(FIRST_SHORT_YEAR + (self.value + 100 - FIRST_SHORT_YEAR % 100) % 100),
            4 => Some(self.value),
            _ => None,
        }
        .map(u32::cast_signed)
    }
}

#[derive(Default)]
struct Pieces<'a> {
    rest: &'a str,
    /// Those of the date, as written.
    numbers: [Number; 3],
    count: usize,
    month: Option<u32>,
    has_dashes: bool,
    /// Nanoseconds since midnight.
    clock: Option<i64>,
    offset_seconds: i64,
}

impl<'a> Pieces<'a> {
    fn of(text: &'a str) -> Option<Self> {
        let mut pieces = Self { rest: text, ..Self::default() };
        (text.len() <= MAX_DATE_BYTES).then_some(())?;
        while let Some(next) = pieces.rest.chars().next() {
            let has_clock = pieces.clock.is_some();
            match next {
                '0'..='9' => pieces.take_number()?,
                '+' if has_clock || pieces.has_date() => pieces.take_offset(1)?,
                '-' if has_clock && pieces.is_at_offset() => pieces.take_offset(-1)?,
                // A zone's name after its offset.
                '(' | '[' if has_clock && pieces.rest.ends_with([')', ']']) => break,
                _ if next.is_alphabetic() => pieces.take_word()?,
                _ if next.is_whitespace() || matches!(next, '-' | '/' | '.' | ',' | ':') => {
                    pieces.has_dashes |= next == '-' && pieces.count == 1;
                    pieces.rest = &pieces.rest[next.len_utf8()..];
                }
                _ => return None,
            }
        }
        Some(pieces)
    }

    fn has_date(&self) -> bool {
        self.count + usize::from(self.month.is_some()) >= 3
    }

    /// After a time of day, whether a dash starts an offset, which may come before the year.
    fn is_at_offset(&self) -> bool {
        self.has_date() || self.count == 0 || self.month.is_some() && self.rest.contains(' ')
    }

    fn take_number(&mut self) -> Option<()> {
        let starts_clock = self.has_date() || self.rest.bytes().take(3).any(|byte| byte == b':');
        if starts_clock && self.clock.is_none() {
            return self.take_clock();
        }
        let widths: &[usize] = match self.digits_ahead() {
            8 | 12 | 14 if self.count == 0 => &[4, 2, 2],
            digits @ (1 | 2 | 4) => &[digits],
            _ => return None,
        };
        for &digits in widths {
            *self.numbers.get_mut(self.count)? =
                Number { value: self.take_digits(digits)?, digits };
            self.count += 1;
        }
        Some(())
    }

    fn take_clock(&mut self) -> Option<()> {
        let mut parts = [self.take_digits(self.digits_ahead().min(2))?, 0, 0];
        let mut given = 1;
        while given < 3 && (self.digits_ahead() >= 2 || self.skip_before_digit(&[':', '.', 'h'])) {
            parts[given] = self.take_digits(self.digits_ahead().min(2))?;
            given += 1;
        }
        let mut fraction = 0;
        if given == 3 && self.skip_before_digit(&['.', ',']) {
            let (digits, kept) = (self.digits_ahead(), self.digits_ahead().min(9));
            fraction = self.take_digits(kept)? * 10u32.pow(9 - kept as u32);
            self.rest = &self.rest[digits - kept..];
        }
        let [hour, minute, second] = parts.map(i64::from);
        let clock = ((hour * 60 + minute) * 60 + second) * SECOND_NANOS + i64::from(fraction);
        self.clock = Some(clock);
        (minute < 60 && second <= 60 && (hour < 24 || clock == DAY_NANOS)).then_some(())
    }

    fn take_offset(&mut self, sign: i64) -> Option<()> {
        self.rest = &self.rest[1..];
        let hours = self.take_digits(self.digits_ahead().min(2))?;
        let has_minutes = self.digits_ahead() > 0 || self.skip_before_digit(&[':']);
        let minutes = if has_minutes { self.take_digits(2)? } else { 0 };
        self.offset_seconds = sign * i64::from(hours * 60 + minutes) * 60;
        (hours < 24 && minutes < 60).then_some(())
    }

    fn take_word(&mut self) -> Option<()> {
        let dotted = ["a.m", "p.m"]
            .iter()
            .any(|half| self.rest.get(..3).is_some_and(|start| start.eq_ignore_ascii_case(half)));
        let letters = self.rest.find(|c: char| !c.is_alphabetic()).unwrap_or(self.rest.len());
        let word;
        (word, self.rest) = self.rest.split_at(if dotted { 3 } else { letters });
        let is = |known: &str| word.eq_ignore_ascii_case(known);
        if FILLERS.iter().any(|filler| is(filler)) {
            return Some(());
        }
        if let Some((_, hours)) = ZONES.iter().find(|(zone, _)| is(zone)) {
            self.offset_seconds = hours * 3600;
            return Some(());
        }
        if dotted || is("am") || is("pm") {
            let half_day = DAY_NANOS / 2;
            let clock = self.clock.filter(|&clock| clock < half_day + half_day / 12)?;
            self.clock =
                Some(clock % half_day + i64::from(word.starts_with(['p', 'P'])) * half_day);
            return Some(());
        }
        self.take_name(&word.to_lowercase())
    }

    fn take_name(&mut self, word: &str) -> Option<()> {
        let starts = |names: &str| word.len() >= 3 && names.split(' ').any(|n| n.starts_with(word));
        let mut months = (1..).zip(MONTHS).filter(|(_, names)| starts(names));
        match (months.next(), months.next(), self.month) {
            (Some((month, _)), None, None) => self.month = Some(month),
            _ => starts(WEEKDAYS).then_some(())?,
        }
        Some(())
    }

    fn digits_ahead(&self) -> usize {
        self.rest.bytes().take_while(u8::is_ascii_digit).count()
    }

    fn take_digits(&mut self, count: usize) -> Option<u32> {
        (1..=self.digits_ahead()).contains(&count).then_some(())?;
        let digits;
        (digits, self.rest) = self.rest.split_at(count);
        digits.parse().ok()
    }

    fn skip_before_digit(&mut self, marks: &[char]) -> bool {
        let after = self.rest.strip_prefix(marks);
        let after = after.filter(|after| after.starts_with(|c: char| c.is_ascii_digit()));
        after.inspect(|after| self.rest = after).is_some()
    }
}
