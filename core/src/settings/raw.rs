//! Settings as the user gave them: dotted keys, unchecked values, and where each came from.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde_yaml::Value;

use super::access::TLS_KEY;
use super::entry::{Entries, Entry, Layer, show};
use super::line::line_of;
use super::{FamilySchema, yaml};
use crate::{Failure, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Their values may start like YAML's syntax, as an IPv6 address and `%d.%m.%Y` do.
const TEXT_KEYS: [&str; 3] = ["cluster.scheduler", "cluster.metrics", "data.time_format"];

/// Their values are mappings, of which a dotted key sets one entry.
const MAP_KEYS: [&str; 5] =
    ["cluster.sharding", "data.holdout", "data.keep", "data.drop", "data.features.multi"];

/// Later sources replace earlier ones key by key, and `null` restores a key's default.
#[derive(Clone, Debug)]
pub struct RawSettings {
    pub(super) families: &'static [FamilySchema],
    pub(super) entries: Entries,
    /// For the user: what was read and has no effect.
    pub notes: Vec<String>,
    /// Whether the defaults must not follow the data, because a stored run or another process has
    /// settled them.
    pub is_settled: bool,
}

impl PartialEq for RawSettings {
    fn eq(&self, other: &Self) -> bool {
        self.entries == other.entries
    }
}

impl RawSettings {
    /// The default `model.kind` is the first kind of the first family.
    pub fn new(families: &'static [FamilySchema]) -> Self {
        Self { families, entries: Entries::new(), notes: Vec::new(), is_settled: false }
    }

    pub fn read_file(&mut self, path: &Path) -> Result<()> {
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
            .map_err(|cause| Failure::reading(path, cause))?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(Failure::reading(path, "a job file is at most 1 MiB; data goes to --data"));
        }
        self.read_text(text.trim_start_matches('\u{feff}'), path)
    }

    /// Takes in the settings that a run was started with.
    pub fn inherit(&mut self, path: &Path) -> Result<()> {
        self.read_file(path)?;
        // Left to `auto`, the mode follows the flags.
        self.entries
            .retain(|key, entry| (*key, entry.value.as_str()) != ("cluster.mode", Some("local")));
        self.entries.values_mut().for_each(|entry| entry.layer = Layer::Inherited);
        self.is_settled = true;
        Ok(())
    }

    /// Takes the `wanted` keys that nobody has chosen from `stored`.
    pub fn fall_back_on(&mut self, stored: &Self, wanted: impl Fn(&str) -> bool) {
        for (&key, entry) in stored.entries.iter().filter(|(key, _)| wanted(key)) {
            if self.is_default(key) {
                self.entries.insert(key, Entry { layer: Layer::Inherited, ..entry.clone() });
            }
        }
    }

    /// Takes in sections that were stored in the file at `path`.
    pub fn read_saved(&mut self, sections: &impl Serialize, path: &Path) -> Result<()> {
        let root = serde_yaml::to_value(sections).map_err(|cause| Failure::reading(path, cause))?;
        self.insert("", root, &|_| path.display().to_string(), path.parent().unwrap_or(path))
    }

    /// Takes in YAML that came from the file at `path`.
    pub fn read_text(&mut self, text: &str, path: &Path) -> Result<()> {
        let name = path.display();
        let root = yaml::parse(text)
            .map_err(|cause| Failure::input(format!("{name} is not valid YAML: {cause}")))?;
        let origin = |key: &str| match line_of(text, key).filter(|_| !key.is_empty()) {
            Some(line) => format!("{name}, line {line}"),
            None => name.to_string(),
        };
        self.insert("", root, &origin, path.parent().unwrap_or(Path::new("")))
    }

    /// Takes in the `KEY=VALUE` of a `--set` flag.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        let complain = |problem: String| Failure::input(format!("--set {assignment}: {problem}"));
        let (key, value) = assignment
            .split_once('=')
            .filter(|(key, value)| !key.trim().is_empty() && !value.trim().is_empty())
            .ok_or_else(|| complain("write it as KEY=VALUE, such as train.lr=0.01".into()))?;
        let value = match yaml::parse(value) {
            _ if key == "data.separator" && !value.contains(['"', '\'']) && value != "null" => {
                value.into()
            }
            Ok(value) => value,
            Err(_) if TEXT_KEYS.contains(&key) => value.into(),
            Err(cause) => return Err(complain(format!("the value is not valid YAML: {cause}"))),
        };
        self.insert(key.trim(), value, &|_| "--set".into(), Path::new(""))
    }

    /// Takes in the `--data` flag, whose value is never YAML.
    pub fn set_source(&mut self, source: &str) {
        let entry = Entry::new(source.into(), "--data".into(), Path::new(""));
        self.entries.insert("data.source", entry);
    }

    /// Gives `key` another default, which stands unless someone has chosen a value other than
    /// `auto`.
    pub fn set_default(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        let known = self.known_keys().find(|known| *known == key);
        let key = known.ok_or_else(|| Failure::run(format!("{key} is not a setting")))?;
        if self.is_default(key) {
            let entry = Entry::new(value.into(), "the defaults".into(), Path::new(""));
            self.entries.insert(key, Entry { layer: Layer::Default, ..entry });
        }
        Ok(())
    }

    /// Whether neither the user nor a stored run or model has chosen the value of `key`.
    pub fn is_default(&self, key: &str) -> bool {
        !self.is_users(key) && self.entries.get(key).is_none_or(|it| it.layer != Layer::Inherited)
    }

    /// Whether the user has given `key` a value other than `auto`.
    pub fn is_users(&self, key: &str) -> bool {
        self.entries.get(key).is_some_and(|it| it.layer == Layer::User && it.value != "auto")
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    /// Refuses every key that `applies` does not accept, for commands that use only a few.
    pub fn restrict(&self, command: &str, applies: fn(&str) -> bool) -> Result<()> {
        let Some((key, entry)) = self.entries.iter().find(|(key, _)| !applies(key)) else {
            return Ok(());
        };
        let valid: Vec<&str> = self.known_keys().filter(|key| applies(key)).collect();
        Err(Failure::input(format!(
            "{}: {key} does not apply to `{command}`, which takes {}",
            entry.origin,
            valid.join(", ")
        )))
    }

    fn insert(
        &mut self,
        key: &str,
        value: Value,
        origin: &dyn Fn(&str) -> String,
        folder: &Path,
    ) -> Result<()> {
        // Of the two forms of `cluster.tls`, the later replaces the earlier.
        let is_section = key == TLS_KEY && value.is_mapping();
        if key == TLS_KEY && !is_section {
            self.entries.retain(|known, _| !known.starts_with(TLS_KEY));
        } else if key.starts_with(TLS_KEY) && !value.is_null() {
            self.entries.remove(TLS_KEY);
        }
        let keys = Vec::from_iter(self.known_keys());
        if let Some(known) = keys.iter().find(|known| **known == key && !is_section) {
            match value {
                Value::Null => self.entries.remove(known),
                value => self.entries.insert(known, Entry::new(value, origin(key), folder)),
            };
            return Ok(());
        }
        let within = |map: &'static str| Some((map, key.strip_prefix(map)?.strip_prefix('.')?));
        if let Some((grid, side)) = MAP_KEYS.into_iter().find_map(within) {
            let earlier = self.value(grid).and_then(Value::as_mapping);
            let mut sides = earlier.cloned().unwrap_or_default();
            sides.insert(side.into(), value);
            return self.insert(grid, sides.into(), &|_| origin(key), folder);
        }
        if self.read_hetu_section(key, &value, origin)? {
            return Ok(());
        }
        let complain = |problem: String| Failure::input(format!("{}: {problem}", origin(key)));
        let prefix = if key.is_empty() { String::new() } else { format!("{key}.") };
        let Some(example) = keys.iter().find(|known| known.starts_with(&prefix)) else {
            let nearest = nearest_key(&keys, key, value.is_mapping());
            return Err(complain(format!("unknown setting {key}; the nearest is {nearest}")));
        };
        match value {
            Value::Null => self.entries.retain(|known, _| !known.starts_with(&prefix)),
            Value::Mapping(section) => {
                for (name, value) in section {
                    self.insert(&format!("{prefix}{}", show(&name)), value, origin, folder)?;
                }
            }
            _ => return Err(complain(format!("expected `key: value` settings such as {example}"))),
        }
        Ok(())
    }
}

/// Prefers a key of the same name in another section, since that slip is common.
fn nearest_key(keys: &[&'static str], key: &str, is_section: bool) -> &'static str {
    let leaf = |key: &'_ str| key.rsplit('.').next().unwrap_or_default().to_owned();
    let sections = keys.iter().filter_map(|known| Some(known.rsplit_once('.')?.0));
    let distance = |known: &&str| {
        let whole = strsim::damerau_levenshtein(key, known);
        let alike = strsim::normalized_damerau_levenshtein(&leaf(key), &leaf(known));
        let contained = leaf(key).len() > 2 && leaf(known).contains(&leaf(key));
        (alike < 0.7 && !contained, whole)
    };
    // A lone word is a key that lacks its section, or else a misspelt section.
    let nearest = keys.iter().copied().min_by_key(distance);
    let is_section =
        !key.contains('.') && (is_section || nearest.is_none_or(|key| distance(&key).0));
    if is_section { sections.min_by_key(distance) } else { nearest }.unwrap_or_default()
}
