//! The rows that every reader produces.

use std::collections::BTreeMap;

use crate::builder::Split;
use crate::ids::Interner;
use crate::titles::Titles;

/// The time of a given split's test pair, which is its user's latest.
pub(crate) const LATEST: i64 = i64::MAX;

/// It is packed because the rows are nearly all the memory that reading takes.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(crate) struct Row {
    pub user: u32,
    pub item: u32,
    /// The same for every row of a file with no order.
    pub time: i64,
    /// The split in the lowest two bits, and above them the level of the rating.
    tag: u8,
}

impl Row {
    #[inline]
    pub fn new(user: u32, item: u32, time: i64, split: Split, level: u8) -> Self {
        Self { user, item, time, tag: level << 2 | split as u8 }
    }

    #[inline]
    pub fn split(self) -> Split {
        [Split::Disliked, Split::Train, Split::Validation, Split::Test][usize::from(self.tag & 3)]
    }

    #[inline]
    pub fn level(self) -> u8 {
        self.tag >> 2
    }
}

#[derive(Clone, Copy)]
pub(crate) struct WeightedRow {
    pub user: u32,
    pub item: u32,
    pub weight: f32,
}

/// Users and items are the interners' codes.
#[derive(Default)]
pub(crate) struct Interactions {
    pub users: Interner,
    pub items: Interner,
    pub titles: Titles,
    pub rows: Vec<Row>,
    /// Rows of a lower level are dislikes.
    pub min_level: u8,
    /// One for each row, if there is a weight column. A dislike weighs 0.
    pub weights: Vec<WeightedRow>,
    /// A given split's evaluation negatives, by user.
    pub negatives: BTreeMap<u32, Vec<u32>>,
    /// The time from which `data.holdout: {after: ...}` holds pairs out.
    pub test_from: Option<i64>,
}

impl Interactions {
    /// A pair's position is its time.
    pub fn from_pairs(pairs: &[(u32, u32)]) -> Self {
        let mut all = Self::default();
        for (time, &(user, item)) in (0..).zip(pairs) {
            let (user, item) = (all.users.code_of_number(user), all.items.code_of_number(item));
            all.rows.push(Row::new(user, item, time, Split::Train, 0));
        }
        all
    }
}
