//! The two classes of a label, however they are spelled, and which of them is the positive one.

use sparsemill_columns::numbers::{finite, standard};
use sparsemill_columns::{listed, shown};

use super::schema::Label;
use crate::ids::is_missing;
use crate::read::ratings::flag;

const POSITIVE_WORDS: &str = "positive pos click clicked buy bought purchase purchased converted \
    accepted success good spam fraud churn churned default survived";
const NEGATIVE_WORDS: &str = "negative neg none nothing skip skipped ignored impression view \
    viewed rejected failure bad ham normal";
const NEGATIONS: [&str; 7] = ["no", "not", "non", "un", "dis", "didnot", "never"];
const GAPS: [char; 3] = [' ', '_', '-'];
/// A sample with more rows than this share in further classes has no label of two classes.
const MAX_ODD_SHARE: f64 = 0.1;
/// In a file that is sorted by its label, a second class with so few rows may be a typing error.
pub(super) const STRAY_ROWS: u64 = 3;

/// In lower case, with `1` for a word such as `true`, and `0` for one such as `no`. `None` if it is
/// missing. `none` may be a class.
pub(super) fn class_of(cell: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(cell).trim().trim_end_matches('.').to_lowercase();
    let number = flag(text.as_bytes()).or_else(|| finite(&standard(&text).0));
    let is_given = text == "none" || !(text.is_empty() || is_missing(cell.trim_ascii()));
    is_given.then(|| number.map_or(text, |number| (number + 0.0).to_string()))
}

/// The classes of a column's cells, the commonest first, each with its number of rows.
pub(super) fn count<'a>(cells: impl Iterator<Item = &'a str>) -> Vec<(String, usize)> {
    let mut classes = Vec::from_iter(cells.filter_map(|cell| class_of(cell.as_bytes())));
    classes.sort_unstable();
    let mut counts =
        Vec::from_iter(classes.chunk_by(|a, b| a == b).map(|run| (run[0].clone(), run.len())));
    counts.sort_by_key(|(_, rows)| std::cmp::Reverse(*rows));
    counts
}

/// Whether those are two classes at most, but for a few bad rows.
pub(super) fn are_two(counts: &[(String, usize)]) -> bool {
    let rows = |from: usize| counts.iter().skip(from).map(|(_, rows)| rows).sum::<usize>();
    !counts.is_empty() && (rows(2) <= 1 || rows(2) as f64 <= MAX_ODD_SHARE * rows(0) as f64)
}

/// The classes in the order in which they became known. A file that is sorted by its label shows
/// the second only late.
pub(super) struct Classes(Vec<String>);

impl Classes {
    pub fn of_model(label: &Label) -> Self {
        Self(vec![label.negative.clone(), label.positive.clone()])
    }

    pub fn of_sample(counts: &[(String, usize)]) -> Self {
        let mut classes = Self(Vec::new());
        counts.iter().for_each(|(class, _)| _ = classes.admit(class));
        classes
    }

    /// The place of a label's class, or what is wrong with it.
    pub fn place_of(&mut self, cell: &[u8]) -> Result<bool, String> {
        let class = class_of(cell).ok_or("the label is missing")?;
        self.admit(&class).ok_or_else(|| {
            let classes = if self.0.len() < 2 { "does not go with" } else { "is not one of" };
            format!("the label {} {classes} {}", shown(cell), listed(&self.0))
        })
    }

    fn admit(&mut self, class: &str) -> Option<bool> {
        let is_letter = |text: &str| text.len() == 1;
        let goes_with = |first: &str| match (first, finite(first), finite(class)) {
            // `F` counts as false, but its other class may be `M`.
            ("0", _, None) | (_, None, Some(_)) => is_letter(first) && is_letter(class),
            ("0" | "-1", ..) => class == "1",
            (_, first, second) => first.is_some() == second.is_some(),
        };
        match &self.0[..] {
            [] => self.0.push(class.into()),
            [first] if first != class && goes_with(first) => self.0.push(class.into()),
            _ => {}
        }
        self.0.iter().position(|known| known == class).map(|place| place == 1)
    }

    pub fn name(&self, place: bool) -> String {
        self.0.get(usize::from(place)).cloned().unwrap_or_default()
    }

    /// The place of the positive class, given the rows of each. Words that say nothing go by rarity.
    pub fn positive(&self, rows: [u64; 2]) -> bool {
        let [first, second] = [false, true].map(|place| self.name(place));
        let joined = |class: &str| class.replace(GAPS, "");
        let is_among =
            |words: &str, word: &str| words.split_whitespace().any(|known| known == word);
        let leaning = |class: &str| {
            let word = joined(class);
            // `disease` and `normal` only begin like negations.
            let negates = |start: &&str| {
                let is_known = |rest: &str| {
                    is_among(POSITIVE_WORDS, rest)
                        || [&first, &second].iter().any(|it| joined(it) == rest)
                };
                word.strip_prefix(start).is_some_and(is_known)
                    || class.split(GAPS).next() == Some(start)
            };
            let is_negated = word.starts_with('<') || NEGATIONS.iter().any(negates);
            let of_word = i8::from(is_among(POSITIVE_WORDS, &word))
                - i8::from(is_among(NEGATIVE_WORDS, &word));
            finite(class).unwrap_or(if is_negated { -2.0 } else { of_word.into() })
        };
        match leaning(&second).total_cmp(&leaning(&first)) {
            std::cmp::Ordering::Equal => (rows[1], &first) < (rows[0], &second),
            order => order.is_gt(),
        }
    }
}
