//! Puts a dataset together from each user's pairs, and counts what it holds.

use std::convert::Infallible;

use foldhash::{HashMap, HashSet};
use sparsemill_columns::map_in_order;

use crate::column::Lists;
use crate::dataset::{Dataset, TEST_DATE};
use crate::ids::IdList;
use crate::summary::Summary;

/// What a pair is used for. Of a pair that is liked in several splits, the last here stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Split {
    Disliked,
    Train,
    Validation,
    Test,
}

/// One of a user's distinct items.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    pub item: u32,
    pub weight: f32,
    pub split: Split,
}

struct GrowingLists {
    offsets: Vec<u64>,
    items: Vec<u32>,
}

impl GrowingLists {
    fn with_capacity(items: usize) -> Self {
        Self { offsets: vec![0], items: Vec::with_capacity(items) }
    }

    fn push(&mut self, items: impl Iterator<Item = u32>) -> &mut [u32] {
        let start = self.items.len();
        self.items.extend(items);
        self.offsets.push(self.items.len() as u64);
        &mut self.items[start..]
    }

    fn last(&self) -> &[u32] {
        &self.items[self.offsets[self.offsets.len() - 2] as usize..]
    }

    fn finish(self) -> Lists {
        Lists { offsets: self.offsets.into(), items: self.items.into() }
    }
}

pub(crate) struct Builder {
    positives: GrowingLists,
    sequences: GrowingLists,
    negatives: GrowingLists,
    dislikes: GrowingLists,
    weights: Vec<f32>,
    train_counts: Vec<usize>,
    validation_counts: Vec<u32>,
    pub unlisted_dislikes: Vec<(String, String)>,
    pub summary: Summary,
}

impl Builder {
    /// `summary` says how the rows were read. `pairs` is about how many are to come.
    pub fn new(summary: Summary, pairs: usize) -> Self {
        Self {
            positives: GrowingLists::with_capacity(pairs),
            sequences: GrowingLists::with_capacity(0),
            negatives: GrowingLists::with_capacity(0),
            dislikes: GrowingLists::with_capacity(0),
            weights: Vec::new(),
            train_counts: Vec::new(),
            validation_counts: Vec::new(),
            unlisted_dislikes: Vec::new(),
            summary,
        }
    }

    /// Adds the next user. Within each split, `pairs` are oldest first.
    pub fn add_user(&mut self, pairs: &[Pair], negatives: impl Iterator<Item = u32>) {
        let of = |split| pairs.iter().filter(move |pair| pair.split == split);
        let positives = || of(Split::Train).chain(of(Split::Validation)).chain(of(Split::Test));
        self.add_lists(
            (positives().map(|pair| pair.item), positives().map(|pair| pair.weight)),
            [of(Split::Train).count(), of(Split::Validation).count()],
            of(Split::Disliked).map(|pair| pair.item),
            negatives,
        );
    }

    /// Adds the next user, whose positives are the training, validation and test items in turn.
    pub fn add_lists(
        &mut self,
        (positives, weights): (impl Iterator<Item = u32>, impl Iterator<Item = f32>),
        [train_count, validation_count]: [usize; 2],
        dislikes: impl Iterator<Item = u32>,
        negatives: impl Iterator<Item = u32>,
    ) {
        self.dislikes.push(dislikes).sort_unstable();
        self.positives.push(positives);
        if self.summary.weighted {
            self.weights.extend(weights);
        }
        self.train_counts.push(train_count);
        self.validation_counts.push(validation_count as u32);
        self.negatives.push(negatives);
        self.sequences.push(std::iter::empty());
    }

    /// Gives the latest user's items their repeats. `events` are oldest first. Each item first occurs
    /// where the positives have it, whatever its time.
    pub fn add_repeats(&mut self, events: &[u32]) {
        if events.is_empty() {
            return;
        }
        let positives = self.positives.last();
        let mut places =
            HashMap::from_iter(positives.iter().zip(0..).map(|(&item, at)| (item, (at, false))));
        places.insert(TEST_DATE, (-1, true));
        let (mut all, mut latest) = (Vec::from_iter((0..).zip(positives.iter().copied())), -1);
        for &item in events {
            let Some((place, has_occurred)) = places.get_mut(&item) else { continue };
            latest = latest.max(*place);
            all.extend(std::mem::replace(has_occurred, true).then_some((latest, item)));
        }
        all.sort_by_key(|&(place, _)| place);
        self.set_sequence(all.into_iter().map(|(_, item)| item).collect());
    }

    /// Gives the latest user these events, less those that are no positives. With none, the user's
    /// events are the positives.
    pub fn set_sequence(&mut self, mut events: Vec<u32>) {
        let positives = self.positives.last();
        if events.is_empty() || events == positives {
            return;
        }
        let known = HashSet::from_iter(positives.iter().copied().chain([TEST_DATE]));
        events.retain(|item| known.contains(item));
        if !events.iter().filter(|&&item| item != TEST_DATE).eq(positives) {
            self.sequences.offsets.pop();
            self.sequences.push(events.into_iter());
        }
    }

    pub fn finish(mut self, user_ids: IdList, item_ids: IdList, titles: IdList) -> Dataset {
        // This copy is made last, so that the caller can free its rows first.
        let positives = self.positives.finish();
        let train = sorted_starts(&positives, &self.train_counts);
        let mut item_counts = vec![0; item_ids.count() as usize];
        for &item in train.items.iter() {
            item_counts[item as usize] += 1;
        }
        self.unlisted_dislikes.sort_unstable();
        let mut dataset = Dataset {
            user_ids,
            item_ids,
            titles,
            train,
            positives,
            sequences: self.sequences.finish(),
            weights: self.weights.into(),
            validation_counts: self.validation_counts.into(),
            negatives: self.negatives.finish(),
            dislikes: self.dislikes.finish(),
            unlisted_dislikes: self.unlisted_dislikes,
            item_counts: item_counts.into(),
            fingerprint: 0,
            source_fingerprint: 0,
            summary: self.summary,
            source_files: Vec::new(),
            cache_entry: None,
        };
        dataset.summary = with_counts(&dataset);
        dataset.fingerprint = dataset.hash_content();
        dataset.source_fingerprint = dataset.fingerprint;
        dataset
    }
}

/// The first `counts` items of each list, in ascending order.
fn sorted_starts(lists: &Lists, counts: &[usize]) -> Lists {
    const USERS_PER_JOB: usize = 1024;
    let ends =
        counts.iter().scan(0, |end, &count| Some(*end + count as u64).inspect(|next| *end = *next));
    let offsets = Vec::from_iter([0].into_iter().chain(ends));
    let mut items = vec![0; counts.iter().sum()];
    let mut rest = &mut items[..];
    let jobs = (0..).step_by(USERS_PER_JOB).zip(counts.chunks(USERS_PER_JOB)).map_while(
        |(first, counts)| Some((first, counts, rest.split_off_mut(..counts.iter().sum())?)),
    );
    let sort = |(first, counts, mut room): (u32, &[usize], &mut [u32])| {
        for (user, &count) in (first..).zip(counts) {
            let own;
            (own, room) = room.split_at_mut(count);
            own.copy_from_slice(&lists.get(user)[..count]);
            own.sort_unstable();
        }
    };
    let Ok(()) = map_in_order(jobs, sort, Ok::<(), Infallible>);
    Lists { offsets: offsets.into(), items: items.into() }
}

fn with_counts(data: &Dataset) -> Summary {
    let users = 0..data.user_ids.count();
    let users_with = |test: &dyn Fn(u32) -> bool| users.clone().filter(|&u| test(u)).count() as u32;
    let is_tested = |user| !data.test_items(user).is_empty();
    let negatives = users.clone().map(|user| data.given_negatives(user).len() as u32);
    Summary {
        users: users.end,
        items: data.item_ids.count(),
        interactions: data.positives.items.len() as u64,
        test_items: users.clone().map(|user| data.test_items(user).len() as u64).sum(),
        validation_items: data.validation_counts.iter().map(|&count| u64::from(count)).sum(),
        evaluated_users: users_with(&is_tested),
        validated_users: users_with(&|user| !data.validation_items(user).is_empty()),
        untrained_users: users_with(&|user| is_tested(user) && data.history_of(user).is_empty()),
        dislikes: (data.dislikes.items.len() + data.unlisted_dislikes.len()) as u64,
        titled_items: data.titles.offsets.windows(2).filter(|span| span[0] < span[1]).count()
            as u32,
        given_negatives: negatives.max().filter(|&longest| longest > 0),
        ..data.summary.clone()
    }
}
