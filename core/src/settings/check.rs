//! The checks that a section's fields make of their values.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_yaml::Value;

use super::entry::show;

/// Gives the checked value and its form in the resolved settings, or the end of "it must be …".
pub trait Check<T>: FnOnce(Value) -> Result<(T, Value), String> + Sized {
    fn deserialize<'de, D: Deserializer<'de>>(self, from: D) -> Result<(T, Value), D::Error> {
        self(Value::deserialize(from)?).map_err(Error::custom)
    }
}

impl<T, F: FnOnce(Value) -> Result<(T, Value), String>> Check<T> for F {}

/// The value resolves to what the user wrote.
pub fn parsed<T>(expected: impl Display, parse: impl FnOnce(&Value) -> Option<T>) -> impl Check<T> {
    move |value| Ok((parse(&value).ok_or_else(|| expected.to_string())?, value))
}

/// The value resolves to what `T` serializes to, so that `1` and `1.0` are the same float.
pub fn valid<T: Serialize + DeserializeOwned>(
    expected: impl Display,
    is_valid: impl FnOnce(&T) -> bool,
) -> impl Check<T> {
    move |value| {
        let checked = T::deserialize(value).ok().filter(is_valid).ok_or(expected.to_string())?;
        let resolved = serde_yaml::to_value(&checked).map_err(|cause| cause.to_string())?;
        Ok((checked, resolved))
    }
}

/// Any value of the field's type.
pub fn any<T: Serialize + DeserializeOwned>(expected: &str) -> impl Check<T> {
    valid(expected, |_| true)
}

pub fn count(range: RangeInclusive<u32>) -> impl Check<u32> {
    let expected = format!("a whole number from {} to {}", range.start(), range.end());
    valid(expected, move |count| range.contains(count))
}

/// A number that is still above 0, and finite, as the `f32` that the kernels use.
pub fn positive() -> impl Check<f64> {
    let expected = "a number above 0, within the range of a 32-bit float";
    valid(expected, |&number| number > 0.0 && (number as f32).is_normal())
}

pub fn non_negative() -> impl Check<f64> {
    valid("a finite number, 0 or more", |&number| number >= 0.0 && (number as f32).is_finite())
}

pub fn fraction() -> impl Check<f64> {
    valid("at least 0 and below 1", is_fraction)
}

pub fn one_of(names: &[&'static str]) -> impl Check<&'static str> {
    move |value: Value| {
        if let Some(&name) = names.iter().find(|name| value.as_str() == Some(name)) {
            return Ok((name, value));
        }
        let given = show(&value).to_lowercase();
        let nearest = names.iter().min_by_key(|name| strsim::damerau_levenshtein(&given, name));
        Err(format!("one of {}; the nearest is {}", names.join(", "), nearest.unwrap_or(&"")))
    }
}

/// The variant of an enum that has one of `names`.
pub fn choice<T: DeserializeOwned>(names: &[&'static str]) -> impl Check<T> {
    move |value| {
        let (name, value) = one_of(names)(value)?;
        Ok((T::deserialize(Value::from(name)).map_err(|cause| cause.to_string())?, value))
    }
}

pub(super) fn is_fraction(number: &f64) -> bool {
    (0.0..1.0).contains(&(*number as f32))
}

/// A folder that is named for its date, such as 20260101, is a number to YAML.
pub(super) fn as_path(value: &Value) -> Option<PathBuf> {
    (value.is_string() || value.is_u64()).then(|| show(value).into())
}
