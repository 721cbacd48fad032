//! What items are called, for people to read.

use encoding_rs::WINDOWS_1252;

use crate::ids::IdList;

const MAX_TITLE_CHARS: usize = 500;

/// Titles by the items' codes, each with the time of the row that gave it.
#[derive(Default)]
pub(crate) struct Titles {
    by_item: Vec<Option<DatedTitle>>,
    /// How often a row gave an item the title that it had, and how often another.
    agreements: u64,
    conflicts: u64,
}

type DatedTitle = (i64, Box<[u8]>);

impl Titles {
    /// An item that was renamed keeps its latest title, whatever the order of the rows.
    pub fn insert(&mut self, item: u32, time: i64, title: &[u8]) {
        let (item, title) = (item as usize, title.trim_ascii());
        if title.is_empty() {
            return;
        }
        if self.by_item.len() <= item {
            self.by_item.resize(item + 1, None);
        }
        match &mut self.by_item[item] {
            Some((since, known)) if **known == *title => {
                self.agreements += 1;
                *since = time.max(*since);
            }
            slot => {
                self.conflicts += u64::from(slot.is_some());
                if slot.as_ref().is_none_or(|(since, known)| (*since, &**known) < (time, title)) {
                    *slot = Some((time, title.into()));
                }
            }
        }
    }

    /// Whether one item has many titles, as when they are those of reviews.
    pub fn belong_to_rows(&self) -> bool {
        self.conflicts > self.agreements.max(2)
    }

    /// The titles of the items with these codes.
    pub fn in_order(&self, codes: &[u32]) -> IdList {
        let title = |&code: &u32| Some(one_line(&self.by_item.get(code as usize)?.as_ref()?.1));
        let titles = Vec::from_iter(codes.iter().map(|code| title(code).unwrap_or_default()));
        titles.iter().map(String::as_str).collect()
    }
}

fn one_line(title: &[u8]) -> String {
    // Unlike an id, a title in the wrong encoding is worth showing as well as can be.
    let title = str::from_utf8(title).map_or_else(|_| WINDOWS_1252.decode(title).0, Into::into);
    let pieces: Vec<&str> = title.split(char::is_control).filter(|p| !p.is_empty()).collect();
    pieces.join(" ").chars().take(MAX_TITLE_CHARS).collect()
}
