//! Reads ratings and weights, and decides from a whole column which ratings are low.

use sparsemill_columns::numbers::{finite, standard};
use sparsemill_columns::shown;
use sparsemill_core::settings::MinRating;

use super::names::{is_count, is_like, is_surely_rating};
use crate::ids::is_missing;
use crate::summary::counted;

/// The top of a usual scale, and the rating below which one is low.
const SCALES: [(f64, f64); 3] = [(5.0, 3.0), (10.0, 5.0), (100.0, 50.0)];
/// Every rating that `auto` may choose as the lowest of a positive. A rating's level is how many
/// of these it reaches, so one byte a row is enough to apply the choice later.
const THRESHOLDS: [f64; 6] = [0.0, 1.0, 2.0, 3.0, 5.0, 50.0];
/// The level of a row that has no rating, or that reaches a `data.min_rating` which was set.
pub(super) const TOP_LEVEL: u8 = THRESHOLDS.len() as u8;
/// Counts are mostly small and thin out. Ratings that are mostly low still have many top marks.
const COUNTS_MIN_LOW_SHARE: f64 = 0.6;
const COUNTS_MAX_TOP_SHARE: f64 = 0.2;

/// What a rating column turns out to hold.
#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    /// The rating below which one is low, and the top of the scale.
    Scale(f64, f64),
    /// 0 and 1, or -1 and 1.
    Flags,
    /// A scale around 0.
    Signed,
    Counts,
    Constant,
    Unknown,
}

pub(super) struct Ratings {
    min_rating: MinRating,
    lowest: f64,
    highest: f64,
    /// How many ratings are the highest.
    at_highest: u64,
    by_level: [u64; THRESHOLDS.len() + 1],
    has_fractions: bool,
}

/// What is to be done about low ratings.
pub(super) struct Decision {
    pub min_rating: Option<f64>,
    /// Rows of a lower level are dislikes.
    pub min_level: u8,
    /// For `auto`: what was decided and why, as a sentence.
    pub rule: Option<String>,
    pub advice: Option<String>,
}

impl Ratings {
    pub fn new(mut min_rating: MinRating) -> Self {
        if let MinRating::IfRated(lowest) = min_rating {
            min_rating = MinRating::AtLeast(lowest);
        }
        Self {
            min_rating,
            lowest: f64::INFINITY,
            highest: f64::NEG_INFINITY,
            at_highest: 0,
            by_level: Default::default(),
            has_fractions: false,
        }
    }

    #[inline]
    pub fn level(&self, rating: f64) -> u8 {
        match self.min_rating {
            MinRating::AtLeast(lowest) => TOP_LEVEL * u8::from(rating >= lowest),
            _ => level_of(rating),
        }
    }

    #[inline]
    pub fn count(&mut self, rating: f64, rows: u64) {
        self.note_highest(rating, rows);
        self.lowest = self.lowest.min(rating);
        self.has_fractions |= rating != rating as i64 as f64;
        self.by_level[usize::from(level_of(rating))] += rows;
    }

    pub fn merge(&mut self, more: &Self) {
        self.note_highest(more.highest, more.at_highest);
        self.lowest = self.lowest.min(more.lowest);
        self.has_fractions |= more.has_fractions;
        self.by_level.iter_mut().zip(more.by_level).for_each(|(rows, more)| *rows += more);
    }

    fn note_highest(&mut self, rating: f64, rows: u64) {
        if rating > self.highest {
            (self.highest, self.at_highest) = (rating, 0);
        }
        self.at_highest += if rating == self.highest { rows } else { 0 };
    }

    fn count_below(&self, threshold: f64) -> u64 {
        self.by_level[..level_of(threshold).into()].iter().sum()
    }

    fn meaning(&self, name: &str) -> Meaning {
        let (lowest, highest) = (self.lowest, self.highest);
        let total = self.by_level.iter().sum::<u64>() as f64;
        let is_flags = highest <= 1.0 && lowest >= -1.0 && !self.has_fractions;
        let scale = SCALES.into_iter().find(|&(top, _)| highest <= top);
        let looks_counted = |top: f64, low: f64| {
            let is_mostly_low = self.count_below(low) as f64 > COUNTS_MIN_LOW_SHARE * total;
            let thins_out = (self.at_highest as f64) < COUNTS_MAX_TOP_SHARE * total;
            // Two small values are too few to thin out, so the smaller need only be the commoner.
            let is_mostly_ones = highest == 2.0 && 2.0 * self.count_below(2.0) as f64 > total;
            let has_half_stars = self.has_fractions && top == SCALES[0].0;
            is_mostly_low
                && (thins_out || is_mostly_ones)
                && !has_half_stars
                && !is_surely_rating(name)
        };
        match scale {
            _ if is_count(name) => Meaning::Counts,
            _ if is_like(name) => {
                if is_flags {
                    Meaning::Flags
                } else {
                    Meaning::Unknown
                }
            }
            _ if lowest == highest && (0.0..=1.0).contains(&highest) && !is_surely_rating(name) => {
                Meaning::Constant
            }
            _ if is_flags && lowest < 1.0 => Meaning::Flags,
            _ if lowest < 0.0 && (lowest < -1.0 || highest < 3.0) => Meaning::Signed,
            _ if self.has_fractions && highest < 3.0 => Meaning::Unknown,
            Some((top, low)) if !looks_counted(top, low) => Meaning::Scale(low, top),
            _ => Meaning::Counts,
        }
    }

    /// `name` is the rating column's, or its position from 1.
    pub fn decide(&self, name: &str, is_weighted: bool) -> Decision {
        let mut decision = Decision { min_rating: None, min_level: 0, rule: None, advice: None };
        if let MinRating::AtLeast(lowest) = self.min_rating {
            return Decision { min_rating: Some(lowest), min_level: TOP_LEVEL, ..decision };
        } else if self.lowest > self.highest {
            return decision;
        }
        let meaning = self.meaning(name);
        let (threshold, words) = match meaning {
            Meaning::Scale(low, top) => (Some(low), format!("below {low} of {top}")),
            Meaning::Flags => (Some(1.0), "0 or less".into()),
            Meaning::Signed => (Some(0.0), "below 0".into()),
            Meaning::Counts => (None, "look like counts".into()),
            Meaning::Constant => (None, "are all the same".into()),
            Meaning::Unknown => (None, "are on no usual scale".into()),
        };
        let low = threshold.map_or(0, |threshold| self.count_below(threshold));
        if self.min_rating == MinRating::Auto {
            decision.min_rating = threshold;
            decision.min_level = threshold.map_or(0, level_of);
            decision.rule = Some(match threshold {
                Some(_) => {
                    format!("Ratings {words} are dislikes, and not positives (data.min_rating)")
                }
                None => format!(
                    "The ratings {words}, so none is too low to be a positive (data.min_rating)"
                ),
            });
        } else if low > 0 {
            decision.advice = Some(format!(
                "low ratings count as likes ({} rated {words}); set data.min_rating to auto or a \
                 number to leave them out",
                counted(low, "row")
            ));
        }
        let zeros = self.count_below(1.0);
        if matches!(meaning, Meaning::Scale(..))
            && decision.min_rating.is_some()
            && self.lowest <= 0.0
            && 2 * zeros > low
        {
            decision.advice = Some(format!(
                "most dislikes ({}) are rated 0 or less, which often means \"not rated\"; if it \
                 does here, set data.min_rating to none",
                counted(zeros, "row")
            ));
        }
        if meaning == Meaning::Counts && !is_weighted {
            decision.advice = Some(format!(
                "the rating column seems to hold counts, and every row is an equal positive; set \
                 data.columns.weight to {name} to give larger counts more weight"
            ));
        }
        decision
    }
}

#[inline]
fn level_of(rating: f64) -> u8 {
    THRESHOLDS.iter().map(|&threshold| u8::from(rating >= threshold)).sum()
}

/// A rating such as `4` or `3.5`, in tenths.
#[inline(always)]
pub(super) fn tenths(cell: &[u8]) -> Option<usize> {
    let (whole, tenths) = match *cell {
        [whole] => (whole, b'0'),
        [whole, b'.', tenths] => (whole, tenths),
        _ => return None,
    };
    (whole.is_ascii_digit() & tenths.is_ascii_digit())
        .then(|| usize::from((whole - b'0') * 10 + (tenths - b'0')))
}

/// `None` for a row with no rating. It sets `has_comma` if the cell has a decimal comma.
pub(super) fn parse_rating(
    cell: &[u8],
    min_rating: MinRating,
    has_comma: &mut bool,
) -> Result<Option<f64>, String> {
    if let Some(tenths) = tenths(cell) {
        return Ok(Some(tenths as f64 / 10.0));
    }
    let Some((rating, is_with_comma, other)) = number(cell) else {
        if is_missing(cell.trim_ascii()) {
            return Ok(None);
        }
        return flag(cell).map(Some).ok_or_else(|| {
            let cell = shown(cell);
            format!(
                "the rating {cell} is not a finite number (data.columns.rating: none ignores it)"
            )
        });
    };
    if let (MinRating::AtLeast(lowest), Some(other)) = (min_rating, other)
        && (rating >= lowest) != (other >= lowest)
    {
        return Err(format!("the rating {} could be {rating:.3} or {other}", shown(cell)));
    }
    *has_comma |= is_with_comma;
    Ok(Some(rating))
}

/// A number, whether it has a decimal comma, and what it is if that comma groups thousands.
fn number(cell: &[u8]) -> Option<(f64, bool, Option<f64>)> {
    let (text, has_comma) = standard(str::from_utf8(cell).ok()?);
    let value = finite(&text)?;
    let may_be_thousands = has_comma
        && text.split_once('.').is_some_and(|(_, fraction)| fraction.len() == 3)
        && (1.0..1000.0).contains(&value.abs());
    Some((value, has_comma, may_be_thousands.then(|| (value * 1000.0).round())))
}

pub(crate) fn flag(cell: &[u8]) -> Option<f64> {
    let is = |words: &str| {
        words.split(' ').any(|w| cell.trim_ascii().eq_ignore_ascii_case(w.as_bytes()))
    };
    is("true yes y t like liked up wahr ja vrai oui verdadero")
        .then_some(1.0)
        .or(is("false no n f dislike disliked down falsch nein faux non falso").then_some(0.0))
}

/// A number, with 1 for a word such as `true` and 0 for one such as `no`.
pub(super) fn parse_flag(cell: &[u8]) -> Option<f64> {
    match *cell {
        [digit @ b'0'..=b'9'] => Some(f64::from(digit - b'0')),
        _ => flag(cell).or_else(|| Some(number(cell)?.0)),
    }
}

pub(super) fn parse_weight(cell: &[u8]) -> Result<f32, String> {
    match number(cell) {
        Some((weight, _, Some(other))) => {
            Err(format!("the weight {} could be {weight:.3} or {other}", shown(cell)))
        }
        Some((weight, ..)) if weight >= 0.0 && (weight as f32).is_finite() => Ok(weight as f32),
        _ => Err(format!("the weight {} is not a finite number of 0 or more", shown(cell))),
    }
}
