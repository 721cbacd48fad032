//! Rows of JSON: an object on each line, or an array of them. A number keeps its written digits.

use std::borrow::Cow;
use std::collections::HashMap;
use std::{fmt, io};

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::batch::{Batch, Kind, MAX_ROW_BYTES, Span};
use crate::bytes::{Bytes, Watched};
use crate::error::shown;
use crate::records::{Split, too_long};
use crate::text::{BYTE_ORDER_MARK, Block};

const ROWS_FIX: &str = "write an object for each row, as pandas does with orient=\"records\", or \
                        take the array of rows out, as `jq .data` does";
/// Keys after this many are ignored, which bounds the sample.
const MAX_KEYS: usize = 1000;
/// How deep within objects a key is still a column.
const MAX_DEPTH: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Framing {
    Lines,
    Array,
    /// Objects that are each spread over several lines.
    Indented,
}

/// `None` for other text. A table's first id may start with a bracket too, as a GUID does.
pub(crate) fn framing(start: &[u8]) -> Option<Framing> {
    let start = start.trim_ascii_start();
    let line = start[..memchr::memchr2(b'\r', b'\n', start).unwrap_or(start.len())].trim_ascii();
    match (start.first()?, start[1..].trim_ascii_start().first()?) {
        (b'{', b'"' | b'}') => Some(if line == b"{" { Framing::Indented } else { Framing::Lines }),
        (b'[', b'{' | b'[' | b']') => Some(Framing::Array),
        (b'[', _) => serde_json::from_slice::<&RawValue>(line).is_ok().then_some(Framing::Lines),
        _ => None,
    }
}

/// Puts each row on a line of its own, so that an array too is read in blocks and on all cores.
pub(crate) fn as_lines(bytes: Bytes<'_>, framing: Framing) -> Bytes<'_> {
    if framing == Framing::Lines {
        return bytes;
    }
    let row_depth = i64::from(framing == Framing::Array);
    let (mut depth, mut is_in_string, mut is_escaped) = (0, false, false);
    Box::new(Watched(bytes, move |piece: &mut [u8]| {
        if piece.is_empty() && depth != 0 {
            return Err(io::Error::other("a bracket is not closed"));
        }
        for byte in piece {
            let before = depth;
            match *byte {
                _ if std::mem::take(&mut is_escaped) => {}
                b'"' => is_in_string = !is_in_string,
                _ if is_in_string => is_escaped = *byte == b'\\',
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                b',' if depth == row_depth => *byte = b'\n',
                b'\r' | b'\n' if depth > 0 || row_depth > 0 => *byte = b' ',
                _ => {}
            }
            if before.min(depth) < row_depth && before != depth {
                *byte = if before > depth { b'\n' } else { b' ' };
            }
        }
        Ok(())
    }))
}

/// The keys of the first rows in order of appearance, and how many are at the top level. Those of
/// inner objects follow, as in `user.id`. The error completes a sentence about the file.
pub(crate) fn names(head: &Block) -> Result<(Vec<String>, usize), String> {
    let (mut names, mut rows) = (HashMap::<String, (bool, usize)>::new(), 0);
    let mut has_tables = false;
    for line in lines(&head.text).filter(|line| !line.trim_ascii().is_empty()) {
        rows += 1;
        let _ = each_value(&without_nan(line), "", &mut |name, value, is_inner| {
            has_tables |= is_inner || value.starts_with('[') && value.contains('{');
            if names.len() < MAX_KEYS && !names.contains_key(name) {
                names.insert(name.into(), (is_inner, names.len()));
            }
        });
    }
    let top = names.values().filter(|(is_inner, _)| !is_inner).count();
    if rows > 0 && names.is_empty() || rows == 1 && has_tables {
        return Err(format!("is JSON, but not a series of rows; {ROWS_FIX}"));
    }
    let mut names = Vec::from_iter(names);
    names.sort_unstable_by_key(|(_, place)| *place);
    Ok((names.into_iter().map(|(name, _)| name).collect(), top))
}

/// Each row has a cell for each of the `keys`.
pub(crate) fn split(block: &Block, keys: &[&str], max_rows: usize) -> Split {
    let slots = HashMap::<&str, usize>::from_iter(keys.iter().copied().zip(0..));
    let (mut batch, mut fault) = (Batch::default(), None);
    for line in lines(&block.text).take(max_rows) {
        let line = &*without_nan(line);
        if line.len() > MAX_ROW_BYTES {
            fault = Some(too_long());
            break;
        }
        let (first, mut problem) = (batch.cells.len(), None);
        // A cell is bare only while its key has not come.
        batch.cells.resize(first + keys.len(), Span::new(0, 0, Kind::Bare));
        let read = each_value(line, "", &mut |name, value, _| {
            let Some(slot) = slots.get(name) else { return };
            if batch.cells[first + slot].kind != Kind::Bare {
                problem = Some(format!("the key {} is there twice", shown(name.as_bytes())));
            }
            let text = match value.as_bytes()[0] {
                b'"' => serde_json::from_str(value).ok().map(|Key(text)| text),
                b'[' | b'{' => None,
                b'n' => Some("".into()),
                _ => Some(value.into()),
            };
            let (start, kind) =
                (batch.bytes.len(), if text.is_some() { Kind::Text } else { Kind::Nested });
            batch.bytes.extend(text.unwrap_or_default().as_bytes());
            batch.cells[first + slot] = Span::new(start, batch.bytes.len(), kind);
        });
        let not_json = |cause: serde_json::Error| {
            format!("{} is not a JSON object (see character {})", shown(line), cause.column())
        };
        match read.err().map(not_json).or(problem) {
            None => batch.end_row(first),
            Some(_) if line.trim_ascii().is_empty() => batch.passed_over.empty += 1,
            Some(problem) => batch.bad_rows.push((batch.lines, problem)),
        }
        batch.lines += 1;
    }
    Split { batch, rest: 0..0, fault }
}

fn lines(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let end =
            memchr::memchr2(b'\r', b'\n', text).or((!text.is_empty()).then_some(text.len()))?;
        let (line, rest) = text.split_at(end);
        text = rest.strip_prefix(b"\r\n").or(rest.get(1..)).unwrap_or_default();
        Some(line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line))
    })
}

/// Python writes a missing number as `NaN`, which JSON does not have.
fn without_nan(line: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memmem::find(line, b"NaN").is_none()
        || serde_json::from_slice::<&RawValue>(line).is_ok()
    {
        return line.into();
    }
    String::from_utf8_lossy(line)
        .replace("\": NaN", "\":null")
        .replace("\":NaN", "\":null")
        .into_bytes()
        .into()
}

/// Gives `take` each name and its value as written, and whether that is in an inner object.
fn each_value(
    row: &[u8],
    path: &str,
    take: &mut dyn FnMut(&str, &str, bool),
) -> serde_json::Result<()> {
    for (Key(key), value) in serde_json::from_slice::<Members>(row)?.0 {
        let name = if path.is_empty() { key } else { format!("{path}{key}").into() };
        if value.get().starts_with('{') && path.matches('.').count() < MAX_DEPTH {
            each_value(value.get().as_bytes(), &format!("{name}."), take)?;
        } else {
            take(&name, value.get(), !path.is_empty());
        }
    }
    Ok(())
}

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

/// Unlike a map, this keeps the order of keys and their repeats. An array's keys are 0, 1, 2.
#[derive(Default)]
struct Members<'a>(Vec<(Key<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Members<'de> {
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

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut values: A) -> Result<Self, A::Error> {
        while let Some(value) = values.next_element()? {
            self.0.push((Key(self.0.len().to_string().into()), value));
        }
        Ok(self)
    }
}
