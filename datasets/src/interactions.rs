//! The rows that every reader produces, and how the rows of one pair become one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::builder::Split;
use crate::ids::Interner;
use crate::summary::Summary;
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
    pub split: Split,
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
            all.rows.push(Row { user, item, time, split: Split::Train });
        }
        all
    }

    /// Leaves one row for each pair, sorted by user.
    pub fn merge_repeats(&mut self, summary: &mut Summary) {
        // This is a single pass over a file that is already grouped by user.
        self.rows.sort_unstable_by_key(|row| row.user);
        self.weights.sort_unstable_by_key(|row| row.user);
        // An item's slot counts only if the pair there has that item, so it is never cleared.
        let mut slots = vec![0u32; self.items.count()];
        let mut pairs = Vec::<Repeats>::new();
        let mut kept = 0;
        for at in 0..self.rows.len() {
            let row = self.rows[at];
            let slot = &mut slots[row.item as usize];
            match pairs.get_mut(*slot as usize).filter(|pair| pair.first.item == row.item) {
                Some(pair) => pair.add(row),
                None => {
                    *slot = pairs.len() as u32;
                    pairs.push(Repeats::of(row));
                }
            }
            if self.rows.get(at + 1).is_none_or(|next| next.user != row.user) {
                for pair in pairs.drain(..) {
                    self.rows[kept] = pair.merged(summary);
                    kept += 1;
                }
            }
        }
        self.rows.truncate(kept);
    }
}

/// The rows of one pair.
struct Repeats {
    /// The earliest row of the split that stands.
    first: Row,
    /// How many rows that split has.
    count: u64,
    /// The latest row's time, and whether it is a dislike, which wins a tie.
    latest: (i64, bool),
    is_in_training: bool,
}

impl Repeats {
    fn of(row: Row) -> Self {
        let latest = (row.time, row.split == Split::Disliked);
        Self { first: row, count: 1, latest, is_in_training: row.split == Split::Train }
    }

    fn add(&mut self, row: Row) {
        let (new, rank) = (Self::of(row), |row: Row| (row.split, Reverse(row.time)));
        if row.split >= self.first.split {
            self.count = if row.split == self.first.split { self.count + 1 } else { 1 };
        }
        if rank(row) > rank(self.first) {
            self.first = row;
        }
        self.latest = self.latest.max(new.latest);
        self.is_in_training |= new.is_in_training;
    }

    fn merged(self, summary: &mut Summary) -> Row {
        if self.latest.1 {
            summary.pairs_rerated += u64::from(self.first.split != Split::Disliked);
            return Row { split: Split::Disliked, ..self.first };
        }
        summary.rows_merged += self.count - 1;
        summary.held_out_in_training +=
            u64::from(self.is_in_training && self.first.split != Split::Train);
        self.first
    }
}
