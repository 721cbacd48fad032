//! Reads the rating column, and notices low ratings that would count as likes.

use crate::error::shown;
use crate::numbers::{finite, standard};
use crate::summary::counted;

/// The top of a usual scale, the rating below which one is low, and a `data.min_rating` for it.
const SCALES: [(f64, f64, u32); 3] = [(5.0, 3.0, 4), (10.0, 5.0, 7), (100.0, 50.0, 70)];

#[derive(Default)]
pub(super) struct Ratings {
    min_rating: Option<f64>,
    highest: f64,
    not_positive: u64,
    low_on_scale: [u64; SCALES.len()],
    pub has_decimal_commas: bool,
}

impl Ratings {
    pub fn new(min_rating: Option<f64>) -> Self {
        Self { min_rating, ..Self::default() }
    }

    #[inline]
    pub fn parse(&mut self, cell: &[u8]) -> Result<f64, String> {
        match *cell {
            [whole @ b'0'..=b'9'] => Ok(f64::from(whole - b'0')),
            [whole @ b'0'..=b'9', mark @ (b'.' | b','), tenths @ b'0'..=b'9'] => {
                self.has_decimal_commas |= mark == b',';
                Ok(f64::from((whole - b'0') * 10 + (tenths - b'0')) / 10.0)
            }
            _ => self.parse_any(cell),
        }
    }

    fn parse_any(&mut self, cell: &[u8]) -> Result<f64, String> {
        let (text, has_comma) = standard(str::from_utf8(cell).unwrap_or_default());
        let rating = finite(&text).ok_or_else(|| {
            let cell = shown(cell);
            format!(
                "the rating {cell} is not a finite number (data.columns.rating: none ignores it)"
            )
        })?;
        let may_be_thousands = has_comma
            && text.split_once('.').is_some_and(|(_, fraction)| fraction.len() == 3)
            && (1.0..1000.0).contains(&rating.abs());
        if may_be_thousands && self.keeps(rating) != self.keeps(rating * 1000.0) {
            let (cell, other) = (shown(cell), text.replace('.', ""));
            return Err(format!("the rating {cell} could be {text} or {other}"));
        }
        self.has_decimal_commas |= has_comma;
        Ok(rating)
    }

    #[inline]
    pub fn keeps(&self, rating: f64) -> bool {
        self.min_rating.is_none_or(|lowest| rating >= lowest)
    }

    #[inline]
    pub fn count(&mut self, rating: f64) {
        if rating > self.highest {
            self.highest = rating;
        }
        self.not_positive += u64::from(rating <= 0.0);
        for (count, (_, low, _)) in self.low_on_scale.iter_mut().zip(SCALES) {
            *count += u64::from(rating < low);
        }
    }

    pub fn warning(&self) -> Option<String> {
        // Ratings that stay below 3, or pass 100, are flags or counts.
        let scale = SCALES.iter().position(|&(top, ..)| (3.0..=top).contains(&self.highest));
        let (count, low, example) = match scale {
            Some(at) => (self.low_on_scale[at], format!("below {}", SCALES[at].1), SCALES[at].2),
            None => (self.not_positive, "0 or less".into(), 1),
        };
        (count > 0 && self.highest > 0.0 && self.min_rating.is_none()).then(|| {
            format!(
                "low ratings count as likes ({} rated {low}); set data.min_rating, say to \
                 {example}, to leave them out",
                counted(count, "row")
            )
        })
    }
}
