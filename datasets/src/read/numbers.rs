//! The cells of a numeric column.

use sparsemill_columns::numbers::{finite, standard};

use crate::ids::is_missing;

const UNIT_MARKS: [char; 7] = ['$', '€', '£', '¥', '%', ' ', '\u{a0}'];
/// Whole numbers of up to this many digits are exact as floats.
const EXACT_DIGITS: usize = 15;

/// NaN for a missing value, and `None` for text that is no finite number.
#[inline]
pub(crate) fn parse(cell: &[u8], decimal_comma: bool) -> Option<f64> {
    if (1..=EXACT_DIGITS).contains(&cell.len()) && cell.iter().all(u8::is_ascii_digit) {
        return Some(cell.iter().fold(0, |sum, digit| 10 * sum + i64::from(digit - b'0')) as f64);
    }
    if is_missing(cell) {
        return Some(f64::NAN);
    }
    let text = str::from_utf8(cell).ok()?;
    let plain = || finite(text).filter(|_| !decimal_comma);
    plain().or_else(|| written(text, decimal_comma))
}

/// With a currency or a per cent sign, grouped digits, or a decimal comma.
fn written(text: &str, decimal_comma: bool) -> Option<f64> {
    let (sign, text) = text.strip_prefix('-').map_or((1.0, text), |rest| (-1.0, rest));
    let (text, grouping) = (text.trim_matches(UNIT_MARKS), if decimal_comma { '.' } else { ',' });
    let number = match mark_in(text) {
        None if text.matches(grouping).count() == 1 => finite(&text.replace(grouping, "")),
        _ => finite(&standard(text).0),
    };
    number.filter(|_| !text.ends_with(',')).map(|number| sign * number)
}

/// Whether the number's decimal mark is a comma, if it shows that. `1,234` and `1.234` do not.
pub(crate) fn mark_in(text: &str) -> Option<bool> {
    let text = text.trim_matches(|c: char| UNIT_MARKS.contains(&c) || c == '-');
    let at = text.rfind([',', '.'])?;
    let (before, is_comma, after) = (&text[..at], text[at..].starts_with(','), &text[at + 1..]);
    let is_group = |digits: &str| digits.len() == 3 && digits.bytes().all(|it| it.is_ascii_digit());
    if before.contains(&text[at..=at]) {
        return before.split(&text[at..=at]).skip(1).all(is_group).then_some(!is_comma);
    }
    let may_group = (1..=3).contains(&before.len()) && !before.starts_with('0') && is_group(after);
    (!may_group).then_some(is_comma)
}

/// The decimal mark that most of the numbers among `cells` show.
pub(crate) fn mark_among<'a>(cells: impl Iterator<Item = &'a str>) -> Option<bool> {
    let marks = cells.filter_map(|cell| mark_in(cell).filter(|&it| written(cell, it).is_some()));
    let lead: i64 = marks.map(|is_comma| if is_comma { 1 } else { -1 }).sum();
    (lead != 0).then_some(lead > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_means_the_same_however_it_is_written() {
        for (text, with_point, with_comma) in [
            ("-3", -3.0, -3.0),
            ("1e3", 1e3, 1e3),
            ("1,234", 1234.0, 1.234),
            ("1.234", 1.234, 1234.0),
            ("0,125", 0.125, 0.125),
            ("1,234,567", 1_234_567.0, 1_234_567.0),
            ("1.234,5", 1234.5, 1234.5),
            ("-$1,234.50", -1234.5, -1234.5),
            ("12,5 %", 12.5, 12.5),
        ] {
            let found = [false, true].map(|comma| parse(text.as_bytes(), comma));
            assert_eq!(found, [Some(with_point), Some(with_comma)], "{text}");
        }
        for text in ["inf", "1e999", "12abc", "1,2,3", "$", "10.0.0.1"] {
            assert_eq!(
                [false, true].map(|comma| parse(text.as_bytes(), comma)),
                [None; 2],
                "{text}"
            );
        }
        assert!(["", "NA", "?"].iter().all(|text| parse(text.as_bytes(), false).unwrap().is_nan()));
    }
}
