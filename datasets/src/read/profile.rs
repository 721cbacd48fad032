//! What a sample says of a column: its type, how many distinct values it has, and how they repeat.

use std::collections::HashMap;

use sparsemill_columns::dates::{is_clock, is_date};

use super::ratings::parse_flag;
use crate::ids::is_missing;

/// Unix seconds from 1989 to 2039.
const UNIX_SECONDS: std::ops::Range<f64> = 6e8..2.2e9;
/// In the place of a time, numbers this large are Unix times, and no ratings.
const SMALLEST_UNIX_TIME: f64 = 1e8;
/// Fewer rows than this show any pattern by chance.
pub(super) const FEW_ROWS: usize = 12;

/// That of most of the values.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Empty,
    /// A word such as `true` counts as 1 or 0.
    Number,
    Date,
    /// A time of day.
    Clock,
    Text,
}

pub(crate) struct Profile {
    pub kind: Kind,
    /// The distinct values in order of appearance, each with its number of rows.
    pub values: Vec<(String, usize)>,
    /// Those that are numbers, in ascending order.
    numbers: Vec<(f64, usize)>,
    /// For each row, its place in `values`, unless it is missing.
    codes: Vec<Option<u32>>,
    pub filled: usize,
}

impl Profile {
    pub fn of<'a>(cells: impl Iterator<Item = &'a str>) -> Self {
        let (mut places, mut values) = (HashMap::new(), Vec::<(String, usize)>::new());
        let code = |cell: &'a str| {
            let cell = Some(cell).filter(|cell| !is_missing(cell.as_bytes()))?;
            let code = *places.entry(cell).or_insert(values.len());
            if code == values.len() {
                values.push((cell.into(), 0));
            }
            values[code].1 += 1;
            Some(code as u32)
        };
        let codes = Vec::from_iter(cells.map(code));
        let number =
            |(value, count): &(String, usize)| Some((parse_flag(value.as_bytes())?, *count));
        let mut numbers = Vec::from_iter(values.iter().filter_map(number));
        numbers.sort_by(|a, b| a.0.total_cmp(&b.0));
        let filled = codes.iter().flatten().count();
        let mut profile = Self { kind: Kind::Empty, values, numbers, codes, filled };
        profile.kind = match () {
            _ if filled == 0 => Kind::Empty,
            _ if profile.share_of_numbers(|_| true) > 0.5 => Kind::Number,
            _ if profile.share(is_date) > 0.5 => Kind::Date,
            _ if profile.share(is_clock) > 0.5 => Kind::Clock,
            _ => Kind::Text,
        };
        profile
    }

    /// Of the rows that have a value.
    pub fn share(&self, test: impl Fn(&str) -> bool) -> f64 {
        let passing = self.values.iter().filter(|(value, _)| test(value));
        passing.map(|(_, count)| count).sum::<usize>() as f64 / self.filled.max(1) as f64
    }

    pub fn share_of_numbers(&self, test: impl Fn(f64) -> bool) -> f64 {
        let passing = self.numbers.iter().filter(|(number, _)| test(*number));
        passing.map(|(_, count)| count).sum::<usize>() as f64 / self.filled.max(1) as f64
    }

    /// Whether there are values, and each is a number that passes.
    pub fn has_only(&self, test: impl Fn(f64) -> bool) -> bool {
        self.share_of_numbers(test) == 1.0
    }

    pub fn distinct(&self) -> usize {
        self.values.len()
    }

    pub fn has_gaps(&self) -> bool {
        self.filled < self.codes.len()
    }

    pub fn repeats(&self) -> bool {
        self.distinct() < self.filled
    }

    /// Whether the rows of each value come together.
    pub fn is_grouped(&self) -> bool {
        self.codes.iter().flatten().is_sorted()
    }

    pub fn is_flags(&self) -> bool {
        self.has_only(|number| [-1.0, 0.0, 1.0].contains(&number))
    }

    pub fn is_unix_time(&self) -> bool {
        let has_unit = |unit: &f64| self.has_only(|number| UNIX_SECONDS.contains(&(number / unit)));
        [1.0, 1e3, 1e6, 1e9].iter().any(has_unit)
    }

    /// Whether each value is a date such as `20240131`, with or without six digits of a time.
    pub fn is_compact_date(&self) -> bool {
        self.has_only(|number| {
            let date = (if number < 1e8 { number } else { number / 1e6 }) as u64;
            number.fract() == 0.0
                && (1970..2069).contains(&(date / 10_000))
                && (1..=12).contains(&(date / 100 % 100))
                && (1..=31).contains(&(date % 100))
        })
    }

    /// Whether the values are whole or half points from 0 to `top`.
    pub fn is_points(&self, top: f64) -> bool {
        self.has_only(|number| (0.0..=top).contains(&number) && (2.0 * number).fract() == 0.0)
    }

    /// For each row, whether its value passes. A missing value is given as empty.
    pub fn rows_where(&self, test: impl Fn(&str) -> bool) -> Vec<bool> {
        let passes = Vec::from_iter(self.values.iter().map(|(value, _)| test(value)));
        let if_missing = test("");
        self.codes.iter().map(|code| code.map_or(if_missing, |at| passes[at as usize])).collect()
    }

    /// Whether there are gaps, and each is in a row with the same `key` as the row before.
    pub fn has_gaps_only_within(&self, key: &Self) -> bool {
        let continues = |row: usize| row > 0 && key.codes[row] == key.codes[row - 1];
        self.has_gaps()
            && self.codes.iter().enumerate().all(|(row, code)| code.is_some() || continues(row))
    }

    /// For a column in the place of a time.
    pub fn may_be_time(&self) -> bool {
        self.kind == Kind::Date || self.share_of_numbers(|it| it >= SMALLEST_UNIX_TIME) > 0.5
    }

    /// Whole numbers of which the smallest is 0 or 1, and is common.
    pub fn is_counts(&self) -> bool {
        self.has_only(|number| number >= 0.0)
            && self.share_of_numbers(|number| number <= 1.0) > 0.15
    }

    /// Whether the values go 1, 2, 3 or 10, 20, 30, and each is at most as common as the one before,
    /// as the numbers of an order's lines do.
    pub fn is_line_numbers(&self) -> bool {
        let [(first, _), (second, _), ..] = self.numbers[..] else { return false };
        let follows =
            |two: &[(f64, usize)]| two[1].0 - two[0].0 == second - first && two[1].1 <= two[0].1;
        self.has_only(|_| true)
            && (first == 0.0 || second == 2.0 * first)
            && self.numbers.windows(2).all(follows)
    }

    /// Whether each row has the number after that of the row before.
    pub fn is_row_numbers(&self) -> bool {
        let numbers =
            Vec::from_iter(self.values.iter().map_while(|(it, _)| it.parse::<u64>().ok()));
        numbers.len() == self.codes.len().max(FEW_ROWS)
            && numbers.windows(2).all(|two| two[1].checked_sub(two[0]) == Some(1))
    }

    /// Whether this column's value settles the other's, as an item settles its name. It is `None`
    /// if too few values repeat to tell.
    pub fn determines(&self, other: &Self) -> Option<bool> {
        let (mut first_others, mut repeats, mut conflicts) = (vec![None; self.distinct()], 0, 0);
        for (own, other) in self.codes.iter().zip(&other.codes).filter_map(|(a, b)| a.zip(*b)) {
            let first = &mut first_others[own as usize];
            repeats += usize::from(first.is_some());
            conflicts += usize::from(*first.get_or_insert(other) != other);
        }
        // Real data has a few items that were renamed.
        (repeats > 2 || conflicts > 0).then_some(20 * conflicts <= repeats)
    }
}
