//! What items are called, for people to read.

use encoding_rs::WINDOWS_1252;

use crate::ids::IdList;

const MAX_TITLE_CHARS: usize = 500;

/// Titles by the items' codes, each with the time of the row that gave it.
#[derive(Default)]
pub(crate) struct Titles(Vec<Option<DatedTitle>>);

type DatedTitle = (i64, Box<[u8]>);

impl Titles {
    /// An item that was renamed keeps its latest title, whatever the order of the rows.
    pub fn insert(&mut self, item: u32, time: i64, title: &[u8]) {
        let (item, title) = (item as usize, title.trim_ascii());
        if title.is_empty() {
            return;
        }
        if self.0.len() <= item {
            self.0.resize(item + 1, None);
        }
        match &mut self.0[item] {
            Some((since, known)) if **known == *title => *since = time.max(*since),
            Some((since, known)) if (*since, &**known) > (time, title) => {}
            slot => *slot = Some((time, title.into())),
        }
    }

    /// The titles of the items with these codes.
    pub fn in_order(&self, codes: &[u32]) -> IdList {
        let title = |&code: &u32| Some(one_line(&self.0.get(code as usize)?.as_ref()?.1));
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
