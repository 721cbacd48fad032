//! Rows of JSON Lines: one object on each line. A number keeps the digits that were written.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::columns::{Choices, Columns};
use super::layout::SAMPLE_ROWS;
use super::lines::Lines;
use super::rows::{Rows, Step};
use super::text::Text;
use crate::DataError;
use crate::error::{Location, shown};

const ONE_PER_LINE: &str = "is JSON, but not one object on each line; `jq -c '.[]'` makes that of \
                            an array of objects";
/// Keys after this many are ignored, which bounds the sample.
const MAX_KEYS: usize = 10_000;

/// A table's first id may start with a bracket too, as a GUID does.
pub(super) fn is_json(head: &[u8]) -> bool {
    let head = head.trim_ascii_start();
    let line = &head[..memchr::memchr2(b'\r', b'\n', head).unwrap_or(head.len())];
    let next = head.get(1..).and_then(|rest| rest.trim_ascii_start().first());
    match (head.first(), next) {
        (Some(b'{'), Some(b'"' | b'}')) | (Some(b'['), Some(b'{' | b'[' | b'"')) => true,
        (Some(b'['), _) => serde_json::from_slice::<&RawValue>(line).is_ok(),
        _ => false,
    }
}

/// The columns are the keys of the first rows, in order of appearance.
pub(super) fn columns(text: &Text<'_>, choices: &Choices) -> Result<Columns, DataError> {
    let (mut lines, mut places, mut sample) = (text.head_lines(), HashMap::new(), Vec::new());
    let mut names = Vec::new();
    while sample.len() < SAMPLE_ROWS && lines.advance()? {
        let Ok(Object(members)) = serde_json::from_slice(lines.row()) else { continue };
        let mut row = Vec::new();
        for (Key(key), value) in members {
            if names.len() < MAX_KEYS && !places.contains_key(&*key) {
                places.insert(key.to_string(), names.len());
                names.push(key.to_string());
            }
            let Some(&column) = places.get(&*key) else { continue };
            row.resize(names.len(), String::new());
            row[column] = scalar(value).unwrap_or_default().into();
        }
        sample.push(row);
    }
    if names.is_empty() || text.head.trim_ascii_start().starts_with(b"[") {
        return Err(DataError::unusable(text.place, ONE_PER_LINE));
    }
    Columns::assign(&names, names.len(), &sample, choices)
        .map_err(|problem| DataError::unusable(text.place, problem))
}

pub(super) struct JsonRows<'a> {
    lines: Lines<'a>,
    /// The columns that have a role, with their keys.
    wanted: Vec<(usize, &'a str)>,
    /// The column that may hold `true` and `false`.
    rating: Option<usize>,
    cells: Vec<String>,
    empty_rows: u64,
}

impl<'a> JsonRows<'a> {
    pub fn new<'t: 'a>(text: Text<'t>, columns: &'a Columns) -> Self {
        let keys = columns.names.iter().map(String::as_str).enumerate();
        let wanted = keys.filter(|&(column, _)| columns.role_of(column).is_some()).collect();
        let cells = vec![String::new(); columns.width];
        Self {
            lines: text.into_lines(),
            wanted,
            rating: columns.rating.or(columns.like),
            cells,
            empty_rows: 0,
        }
    }

    fn fill_cells(&mut self) -> Result<(), String> {
        let line = self.lines.row();
        let Object(members) = serde_json::from_slice(line).map_err(|cause| {
            format!("{} is not a JSON object (see character {})", shown(line), cause.column())
        })?;
        for &(column, key) in &self.wanted {
            let mut values = members.iter().filter(|(Key(name), _)| name == key);
            let fault = |problem| format!("the key {} {problem}", shown(key.as_bytes()));
            self.cells[column].clear();
            if let Some((_, value)) = values.next() {
                let flag = (self.rating == Some(column)).then(|| value.get().into());
                let text = scalar(value)
                    .or(flag)
                    .ok_or_else(|| fault("holds neither text nor a number"))?;
                self.cells[column].push_str(&text);
            }
            if values.next().is_some() {
                return Err(fault("is there twice"));
            }
        }
        Ok(())
    }
}

impl Rows for JsonRows<'_> {
    fn advance(&mut self) -> Result<Step, DataError> {
        while self.lines.advance()? {
            if !self.lines.row().trim_ascii().is_empty() {
                return Ok(self.fill_cells().map_or_else(Step::Bad, |()| Step::Row));
            }
            self.empty_rows += 1;
        }
        Ok(Step::End)
    }

    fn cell(&self, column: usize) -> &[u8] {
        self.cells[column].as_bytes()
    }

    fn location(&self) -> Location {
        self.lines.location()
    }

    fn empty_rows(&self) -> u64 {
        self.empty_rows
    }
}

fn scalar(value: &RawValue) -> Option<Cow<'_, str>> {
    match value.get().as_bytes().first()? {
        b'"' => serde_json::from_str(value.get()).ok().map(|Key(text)| text),
        b'-' | b'0'..=b'9' => Some(value.get().into()),
        b'n' => Some("".into()),
        _ => None,
    }
}

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

/// Unlike a map, this keeps the order of keys and their repeats.
#[derive(Default)]
struct Object<'a>(Vec<(Key<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
