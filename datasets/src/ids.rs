//! Original ids: checked, kept exactly, and numbered in sorted order.

use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};
use unicode_normalization::UnicodeNormalization;

use crate::column::{Column, span};

const MAX_ID_BYTES: usize = 1024;
/// Plain decimals of up to this many digits index a table, at 4 bytes a value, with no hashing.
const MAX_SMALL_DIGITS: usize = 7;
pub(crate) const SMALL_IDS: i64 = 10i64.pow(MAX_SMALL_DIGITS as u32);
const UNSEEN: u32 = u32::MAX;
const MISSING: &str = "NULL,null,Null,(null),<null>,[NULL],\\N,NaN,nan,NAN,NaT,NA,<NA>,N/A,n/a,None,\
    none,NONE,nil,<nil>,undefined,(blank),(not set),?,#N/A,#NA,#NV,#REF!,#VALUE!,#NULL!,#DIV/0!,#NAME?,#NUM!";

/// An id that is fit to keep.
#[derive(Clone, Copy)]
pub(crate) enum Id<'a> {
    /// Stands for its own decimal form.
    Small(u32),
    Text(&'a str),
}

impl<'a> Id<'a> {
    /// The error completes the sentence "the id ...".
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        match small_decimal(bytes) {
            Some(value) => Ok(Self::Small(value)),
            None => checked_text(bytes).map(Self::Text),
        }
    }
}

/// Whether the text is how some program writes that a value is missing.
#[inline]
pub(crate) fn is_missing(text: &[u8]) -> bool {
    static WORDS: LazyLock<HashSet<&[u8]>> =
        LazyLock::new(|| MISSING.split(',').map(str::as_bytes).collect());
    text.len() < 10 && WORDS.contains(text) || text.iter().all(|&byte| byte == b'-')
}

#[inline]
pub(crate) fn small_decimal(bytes: &[u8]) -> Option<u32> {
    if bytes.len() > MAX_SMALL_DIGITS || matches!(bytes, [] | [b'0', _, ..]) {
        return None;
    }
    bytes.iter().try_fold(0, |value, &byte| {
        byte.is_ascii_digit().then(|| value * 10 + u32::from(byte - b'0'))
    })
}

fn checked_text(bytes: &[u8]) -> Result<&str, String> {
    if bytes.len() > MAX_ID_BYTES {
        return Err(format!("is longer than {MAX_ID_BYTES} bytes"));
    }
    if bytes.starts_with("\u{feff}".as_bytes()) {
        return Err("starts with a byte order mark, as when files are joined".into());
    }
    match str::from_utf8(bytes) {
        Err(_) => Err("is not in the encoding of the rest (data.encoding sets that)".into()),
        Ok(text) if text.trim().is_empty() => Err("is empty".into()),
        Ok(text) if text.contains(char::is_control) => Err("holds a control character".into()),
        Ok(text) => Ok(text),
    }
}

/// Gives each id a code in order of first appearance.
#[derive(Default)]
pub(crate) struct Interner {
    small: Vec<u32>,
    text: HashMap<Box<str>, u32>,
    names: Vec<Box<str>>,
    /// Whether ids that differ only in how their accents are composed are one.
    pub joins_spellings: bool,
}

impl Interner {
    #[inline]
    pub fn code(&mut self, id: Id<'_>) -> u32 {
        self.find(id).unwrap_or_else(|| self.add(id))
    }

    #[inline]
    pub fn find(&self, id: Id<'_>) -> Option<u32> {
        let known = match id {
            Id::Small(value) => self.small.get(value as usize).filter(|&&code| code != UNSEEN),
            Id::Text(text) => self.text.get(text),
        };
        known.copied()
    }

    #[cold]
    fn add(&mut self, id: Id<'_>) -> u32 {
        let code = self.names.len() as u32;
        match id {
            Id::Small(value) => {
                self.small.resize(self.small.len().max(value as usize + 1), UNSEEN);
                self.small[value as usize] = code;
                self.names.push(value.to_string().into());
            }
            Id::Text(text) => {
                if self.joins_spellings && !text.is_ascii() {
                    let first =
                        *self.text.entry(text.nfc().collect::<String>().into()).or_insert(code);
                    if first != code {
                        self.text.insert(text.into(), first);
                        return first;
                    }
                }
                self.text.insert(text.into(), code);
                self.names.push(text.into());
            }
        }
        code
    }

    pub fn code_of_number(&mut self, number: u32) -> u32 {
        let text = number.to_string();
        self.code(small_decimal(text.as_bytes()).map_or(Id::Text(&text), Id::Small))
    }

    pub fn name(&self, code: u32) -> &str {
        &self.names[code as usize]
    }

    pub fn count(&self) -> usize {
        self.names.len()
    }

    /// Numbers the ids whose codes are wanted, in sorted order.
    pub fn numbering(&self, is_wanted: impl Fn(usize) -> bool) -> Numbering {
        let mut codes = Vec::from_iter((0..self.count() as u32).filter(|&c| is_wanted(c as usize)));
        sort_by_id(&mut codes, |&code| self.name(code));
        let mut numbers = vec![UNSEEN; self.count()];
        for (number, &code) in (0..).zip(&codes) {
            numbers[code as usize] = number;
        }
        Numbering { ids: codes.iter().map(|&code| self.name(code)).collect(), codes, numbers }
    }
}

pub(crate) struct Numbering {
    pub ids: IdList,
    /// By number.
    pub codes: Vec<u32>,
    numbers: Vec<u32>,
}

impl Numbering {
    #[inline]
    pub fn of(&self, code: u32) -> Option<u32> {
        Some(self.numbers[code as usize]).filter(|&number| number != UNSEEN)
    }

    /// Each of the `codes` must have a number.
    pub fn of_all<'a>(&'a self, codes: &'a [u32]) -> impl Iterator<Item = u32> + 'a {
        codes.iter().map(|&code| self.numbers[code as usize])
    }
}

/// By value if all the ids are digits, and otherwise bytewise.
pub(crate) fn sort_by_id<'a, T>(all: &mut [T], id: impl Fn(&T) -> &'a str) {
    if all.iter().all(|one| id(one).bytes().all(|byte| byte.is_ascii_digit())) {
        all.sort_unstable_by_key(|one| numeric_key(id(one)));
    } else {
        all.sort_unstable_by_key(id);
    }
}

/// Orders digits of any length by value, and equal values bytewise.
fn numeric_key(digits: &str) -> (usize, &str, &str) {
    let significant = digits.trim_start_matches('0');
    (significant.len(), significant, digits)
}

/// Original ids, or titles, by number, stored end to end.
#[derive(Clone)]
pub(crate) struct IdList {
    pub text: String,
    pub offsets: Column<u64>,
}

impl<'a> FromIterator<&'a str> for IdList {
    fn from_iter<I: IntoIterator<Item = &'a str>>(names: I) -> Self {
        let (mut text, mut offsets) = (String::new(), vec![0]);
        for name in names {
            text.push_str(name);
            offsets.push(text.len() as u64);
        }
        Self { text, offsets: offsets.into() }
    }
}

impl IdList {
    #[inline]
    pub fn get(&self, number: u32) -> &str {
        &self.text[span(&self.offsets, number)]
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.count()).map(|number| self.get(number))
    }

    pub fn count(&self) -> u32 {
        (self.offsets.len() - 1) as u32
    }
}
