//! Numbers as people and spreadsheets write them.

use std::borrow::Cow;

const GROUP_MARKS: [char; 7] = [',', '.', ' ', '\'', '\u{a0}', '\u{202f}', '\u{2019}'];

/// The number with no grouping and with a point for a decimal comma, and whether it had that.
/// A lone comma or point is a decimal mark.
pub fn standard(text: &str) -> (Cow<'_, str>, bool) {
    let text = text.trim();
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return (text.into(), false);
    }
    let is_lone = |&at: &usize| text.matches(&text[at..=at]).count() == 1;
    let mark = text.rfind([',', '.']).filter(is_lone);
    let (whole, fraction) = mark.map_or((text, ""), |at| (&text[..at], &text[at + 1..]));
    let mut groups = whole.split(GROUP_MARKS);
    let is_grouped = groups.next().is_some_and(|first| (1..=4).contains(&first.len()))
        && groups.all(|group| group.len() == 3);
    let whole = if is_grouped { whole.replace(GROUP_MARKS, "") } else { whole.into() };
    let point = if mark.is_some() { "." } else { "" };
    let has_comma = mark.is_some_and(|at| text[at..].starts_with(','));
    (format!("{whole}{point}{fraction}").replace('\u{2212}', "-").into(), has_comma)
}

pub fn finite(standard: &str) -> Option<f64> {
    standard.parse().ok().filter(|number: &f64| number.is_finite())
}

pub fn is_number(text: &str) -> bool {
    !text.trim_end().ends_with(',') && finite(&standard(text).0).is_some()
}

/// Whether the text is a number or a date, as no column's name is.
pub fn is_value(text: &str) -> bool {
    is_number(text) || crate::dates::is_date(text)
}

/// As a spreadsheet shows a long number: `1.23E+15`.
pub fn is_scientific(text: &str) -> bool {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let Some((mantissa, exponent)) = text.split_once('+') else { return false };
    let mantissa = mantissa.strip_suffix(['E', 'e']).unwrap_or_default();
    is_digits(exponent) && mantissa.splitn(2, ['.', ',']).all(is_digits)
}
