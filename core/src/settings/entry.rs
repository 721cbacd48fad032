//! One setting as the user gave it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_yaml::Value;

/// By dotted key.
pub(super) type Entries = BTreeMap<&'static str, Entry>;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Entry {
    pub value: Value,
    /// `job.yaml, line 3` or `--set`, to start a message with.
    pub origin: String,
    /// What a relative path in `value` is relative to.
    pub folder: PathBuf,
    /// Whether it was given in one of Hetu's forms.
    pub is_hetus: bool,
    pub layer: Layer,
}

/// Who chose a value. All but the user's give way where they do not apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layer {
    User,
    /// From a run that is being resumed, or from a saved model.
    Inherited,
    /// A default that depends on the job. The data may still change it.
    Default,
}

impl Entry {
    pub fn new(value: Value, origin: String, folder: &Path) -> Self {
        Self { value, origin, folder: folder.to_owned(), is_hetus: false, layer: Layer::User }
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
