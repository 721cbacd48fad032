//! One setting as the user gave it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_yaml::Value;

/// By dotted key.
pub(super) type Entries = BTreeMap<&'static str, Entry>;

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub value: Value,
    /// `job.yaml, line 3` or `--set`, to start a message with.
    pub origin: String,
    /// What a relative path in `value` is relative to.
    pub folder: PathBuf,
    /// Whether it was given in one of Hetu's forms.
    pub is_hetus: bool,
    /// Whether it is from the run that is being resumed. If so, it gives way where it does not apply.
    pub is_inherited: bool,
}

impl Entry {
    pub fn new(value: Value, origin: String, folder: &Path) -> Self {
        Self { value, origin, folder: folder.to_owned(), is_hetus: false, is_inherited: false }
    }
}

/// A value on one line, as the user might have typed it.
pub(super) fn show(value: &Value) -> String {
    let list = |parts: Vec<String>| parts.join(", ");
    match value {
        Value::Null => "null".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => text.clone(),
        Value::Sequence(items) => format!("[{}]", list(items.iter().map(show).collect())),
        Value::Mapping(pairs) => {
            let pairs = pairs.iter().map(|(key, value)| format!("{}: {}", show(key), show(value)));
            format!("{{{}}}", list(pairs.collect()))
        }
        Value::Tagged(tagged) => format!("{} {}", tagged.tag, show(&tagged.value)),
    }
}
