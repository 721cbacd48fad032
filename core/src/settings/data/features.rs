//! The keys that say what the columns of a click log are. What is not listed is detected.

use serde_yaml::Value;

use super::table::{ColumnChoice, scalar};
use crate::section;
use crate::settings::check::{Check, parsed};

section! {
    #[derive(Clone, Debug, Default, PartialEq)]
    pub struct FeatureSettings in "data.features" {
        pub categorical: Vec<ColumnChoice> => columns(),
        pub numeric: Vec<ColumnChoice> => columns(),
        /// Each with what separates its values.
        pub multi: Vec<(ColumnChoice, String)> => separated_columns(),
        pub ignore: Vec<ColumnChoice> => columns(),
    }
}

fn column(value: &Value) -> Option<ColumnChoice> {
    match value.as_u64() {
        Some(position) => usize::try_from(position).ok()?.checked_sub(1).map(ColumnChoice::Index),
        None => scalar(value).filter(|name| !name.trim().is_empty()).map(ColumnChoice::Name),
    }
}

fn columns() -> impl Check<Vec<ColumnChoice>> {
    parsed("a list of names in the header, or of positions from 1", |value| match value {
        Value::Null => Some(Vec::new()),
        Value::Sequence(listed) => listed.iter().map(column).collect(),
        only => Some(vec![column(only)?]),
    })
}

fn separated_columns() -> impl Check<Vec<(ColumnChoice, String)>> {
    parsed("columns and their separators, such as {genres: \"|\"}", |value| {
        if value.is_null() {
            return Some(Vec::new());
        }
        let separator = |value: &Value| value.as_str().filter(|it| !it.is_empty()).map(Into::into);
        let columns = value.as_mapping()?.iter().filter(|(_, separator)| !separator.is_null());
        columns.map(|(name, value)| column(name).zip(separator(value))).collect()
    })
}
