//! From rows in any order to a dataset: numbers the ids, merges repeats, holds items out.

use std::collections::BTreeMap;

use sparsemill_core::random::Stream;
use sparsemill_core::settings::{DataSettings, Holdout};

use crate::column::Lists;
use crate::dataset::{Dataset, NO_ITEM};
use crate::ids::{IdList, Interner};
use crate::summary::Summary;
use crate::titles::Titles;
use crate::warnings;

#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub user: u32,
    pub item: u32,
    /// The same for every row of a file with no time.
    pub time: i64,
}

/// What every reader produces. The rows hold the interners' codes.
#[derive(Default)]
pub(crate) struct Interactions {
    pub users: Interner,
    pub items: Interner,
    pub titles: Titles,
    pub rows: Vec<Row>,
}

pub(crate) struct TestCase {
    pub item: u32,
    pub negatives: Vec<u32>,
}

pub(crate) enum Split {
    /// Train on everything.
    None,
    /// Hold out each user's latest item.
    Latest,
    /// Test cases by user.
    Given(BTreeMap<u32, TestCase>),
}

impl Split {
    pub fn of(holdout: Holdout) -> Self {
        match holdout {
            Holdout::Last => Self::Latest,
            Holdout::None => Self::None,
        }
    }

    fn renumbered(self, users: &[u32], items: &[u32]) -> Self {
        let Self::Given(cases) = self else { return self };
        let renumber = |(user, case): (u32, TestCase)| {
            let negatives = case.negatives.iter().map(|&item| items[item as usize]).collect();
            (users[user as usize], TestCase { item: items[case.item as usize], negatives })
        };
        Self::Given(cases.into_iter().map(renumber).collect())
    }

    /// The user's held-out item and given negatives.
    fn test_of(&self, user: u32, history: &History<'_>) -> (Option<u32>, &[u32]) {
        match self {
            Self::Latest => (history.latest_but(None), &[]),
            Self::None => (None, &[]),
            Self::Given(cases) => match cases.get(&user) {
                Some(case) => (Some(case.item), &case.negatives),
                None => (None, &[]),
            },
        }
    }
}

/// One user's distinct pairs.
struct History<'a> {
    rows: &'a [Row],
    ties: Stream,
    item_ids: &'a IdList,
}

impl History<'_> {
    /// The latest item other than `taken`, unless it is the only one. Ties go by original id, so
    /// that adding other users or items never changes the choice.
    fn latest_but(&self, taken: Option<u32>) -> Option<u32> {
        let rest = self.rows.iter().filter(|row| Some(row.item) != taken);
        rest.clone().nth(1)?;
        let latest = rest.clone().map(|row| row.time).max()?;
        let tied = rest.filter(|row| row.time == latest).map(|row| row.item);
        tied.max_by_key(|&item| self.ties.fork_text(self.item_ids.get(item)).bits(0))
    }
}

impl Interactions {
    /// A pair's position is its time.
    pub fn from_pairs(pairs: &[(u32, u32)]) -> Self {
        let mut all = Self::default();
        for (time, &(user, item)) in (0..).zip(pairs) {
            let (user, item) = (all.users.code_of_number(user), all.items.code_of_number(item));
            all.rows.push(Row { user, item, time });
        }
        all
    }

    /// `summary` says how the rows were read; the counts that the split decides are added here.
    pub fn into_dataset(self, split: Split, settings: &DataSettings, summary: Summary) -> Dataset {
        let (user_ids, user_numbers) = self.users.into_sorted();
        let (item_ids, item_numbers) = self.items.into_sorted();
        let split = split.renumbered(&user_numbers, &item_numbers);
        let mut rows = self.rows;
        for row in &mut rows {
            row.user = user_numbers[row.user as usize];
            row.item = item_numbers[row.item as usize];
        }
        let mut builder = Builder::new(summary, rows.len());
        builder.summary.rows_merged += sort_and_merge(&mut rows);
        let ties = Stream::new(settings.seed, "held-out ties");
        let mut groups = rows.chunk_by(|a, b| a.user == b.user).peekable();
        for user in 0..user_ids.count() {
            let own = groups.next_if(|group| group[0].user == user).unwrap_or_default();
            let ties = ties.fork_text(user_ids.get(user));
            let history = History { rows: own, ties, item_ids: &item_ids };
            let (held_out, negatives) = split.test_of(user, &history);
            let validation = match settings.validation {
                Holdout::Last => history.latest_but(held_out),
                Holdout::None => None,
            };
            if matches!(split, Split::Given(_)) && own.iter().any(|r| Some(r.item) == held_out) {
                builder.summary.held_out_in_training += 1;
            }
            builder.add_user(own, held_out, validation, negatives);
        }
        let mut dataset = builder.finish(user_ids, item_ids, self.titles.renumbered(&item_numbers));
        dataset.summary.warnings.extend(warnings::about(&dataset, settings.holdout));
        dataset
    }
}

impl Dataset {
    /// For tests. The ids are the numbers in decimal, and a pair's position is its time.
    pub fn from_pairs(pairs: &[(u32, u32)], holdout: Holdout) -> Self {
        let summary = Summary::generated("pairs");
        let settings = DataSettings { holdout, ..DataSettings::default() };
        Interactions::from_pairs(pairs).into_dataset(Split::of(holdout), &settings, summary)
    }
}

/// Sorts by user and item, keeps each pair's first time, and returns how many rows went.
fn sort_and_merge(rows: &mut Vec<Row>) -> u64 {
    // Two sorts in place: the first is a single pass over a file that is already in user order.
    rows.sort_unstable_by_key(|row| row.user);
    for own in rows.chunk_by_mut(|a, b| a.user == b.user) {
        own.sort_unstable_by_key(|row| (row.item, row.time));
    }
    let before = rows.len();
    rows.dedup_by_key(|row| (row.user, row.item));
    (before - rows.len()) as u64
}

struct Builder {
    train_offsets: Vec<u64>,
    train_items: Vec<u32>,
    negative_offsets: Vec<u64>,
    negatives: Vec<u32>,
    held_out: Vec<u32>,
    validation: Vec<u32>,
    summary: Summary,
}

impl Builder {
    fn new(summary: Summary, rows: usize) -> Self {
        Self {
            train_offsets: vec![0],
            train_items: Vec::with_capacity(rows),
            negative_offsets: vec![0],
            negatives: Vec::new(),
            held_out: Vec::new(),
            validation: Vec::new(),
            summary,
        }
    }

    fn add_user(
        &mut self,
        rows: &[Row],
        held_out: Option<u32>,
        validation: Option<u32>,
        negatives: &[u32],
    ) {
        self.summary.evaluated_users += u32::from(held_out.is_some());
        self.summary.validated_users += u32::from(validation.is_some());
        let [held_out, validation] = [held_out, validation].map(|item| item.unwrap_or(NO_ITEM));
        self.validation.push(validation);
        self.held_out.push(held_out);
        let items = rows.iter().map(|row| row.item);
        self.train_items.extend(items.filter(|&item| item != held_out && item != validation));
        self.train_offsets.push(self.train_items.len() as u64);
        self.negatives.extend(negatives);
        self.negative_offsets.push(self.negatives.len() as u64);
        let count = Some(negatives.len() as u32).filter(|&count| count > 0);
        self.summary.given_negatives = self.summary.given_negatives.max(count);
    }

    fn finish(self, user_ids: IdList, item_ids: IdList, titles: IdList) -> Dataset {
        let mut item_counts = vec![0; item_ids.count() as usize];
        for &item in &self.train_items {
            item_counts[item as usize] += 1;
        }
        let set_aside =
            u64::from(self.summary.evaluated_users) + u64::from(self.summary.validated_users);
        let summary = Summary {
            users: user_ids.count(),
            items: item_ids.count(),
            interactions: self.train_items.len() as u64 + set_aside,
            titled_items: titles.offsets.windows(2).filter(|span| span[0] < span[1]).count() as u32,
            ..self.summary
        };
        let mut dataset = Dataset {
            user_ids,
            item_ids,
            titles,
            train: Lists { offsets: self.train_offsets.into(), items: self.train_items.into() },
            held_out: self.held_out.into(),
            validation: self.validation.into(),
            negatives: Lists {
                offsets: self.negative_offsets.into(),
                items: self.negatives.into(),
            },
            item_counts: item_counts.into(),
            fingerprint: 0,
            summary,
            source_files: Vec::new(),
            cache_entry: None,
        };
        dataset.fingerprint = dataset.hash_content();
        dataset
    }
}
