//! From each user's rows to that user's distinct pairs: merged, in the order of time, and split.

use std::cmp::Reverse;
use std::ops::Range;

use sparsemill_core::random::Stream;
use sparsemill_core::settings::{DataSettings, Holdout};

use crate::builder::Split;
use crate::dataset::TEST_DATE;
use crate::interactions::{Interactions, LATEST, Row};
use crate::summary::Summary;

/// Some users' pairs. Users and items are the interners' codes.
#[derive(Default)]
pub(crate) struct Pairs {
    pub users: Vec<User>,
    /// User after user, split after split, and oldest first.
    pub items: Vec<u32>,
    /// Parallel to `items`; empty with no weight column.
    pub weights: Vec<f32>,
    /// For the users who have an item at several times, all their rows' items, oldest first.
    pub events: Vec<u32>,
    has_order: bool,
    rows_merged: u64,
    rows_overruled: u64,
    pairs_rerated: u64,
    held_out_in_training: u64,
}

pub(crate) struct User {
    pub code: u32,
    pub rows: u64,
    /// Where the user's items start, and how many there are in each split.
    start: usize,
    counts: [u32; 4],
    pub events: Range<usize>,
}

impl User {
    pub const NONE: Self = Self { code: 0, rows: 0, start: 0, counts: [0; 4], events: 0..0 };

    pub fn dislikes(&self) -> Range<usize> {
        self.start..self.start + self.counts[Split::Disliked as usize] as usize
    }

    pub fn positives(&self) -> Range<usize> {
        self.dislikes().end..self.start + self.counts.iter().sum::<u32>() as usize
    }

    pub fn train_and_validation_counts(&self) -> [usize; 2] {
        [Split::Train, Split::Validation].map(|split| self.counts[split as usize] as usize)
    }
}

/// The rows of one pair.
#[derive(Clone, Copy)]
struct Repeats {
    item: u32,
    /// The split that stands, the time of its earliest row, and how many rows it has.
    split: Split,
    time: i64,
    count: u32,
    /// How many rows in any split are no dislikes.
    liked: u32,
    /// The latest row's time, and whether it is a dislike, which wins a tie.
    latest: (i64, bool),
    is_in_training: bool,
    weight: f64,
}

impl Repeats {
    #[inline]
    fn of(row: Row, min_level: u8) -> Self {
        let is_low = row.level() < min_level;
        let split = std::hint::select_unpredictable(is_low, Split::Disliked, row.split());
        let (latest, is_in_training) = ((row.time, is_low), split == Split::Train);
        let (item, time, liked) = (row.item, row.time, u32::from(!is_low));
        Self { item, split, time, count: 1, liked, latest, is_in_training, weight: 0.0 }
    }

    fn add(&mut self, new: Self) {
        if new.split >= self.split {
            self.count = if new.split == self.split { self.count + 1 } else { 1 };
        }
        if (new.split, Reverse(new.time)) > (self.split, Reverse(self.time)) {
            (self.split, self.time) = (new.split, new.time);
        }
        self.liked += new.liked;
        self.latest = self.latest.max(new.latest);
        self.is_in_training |= new.is_in_training;
    }
}

/// One user's pairs, with room that is used again for the next user.
#[derive(Default)]
struct History {
    pairs: Vec<Repeats>,
    /// A hash table of places in `pairs`, by item.
    slots: Vec<u32>,
    /// Places in `pairs`, oldest first.
    order: Vec<u64>,
}

impl Pairs {
    pub fn with_capacity(pairs: usize) -> Self {
        Self { items: Vec::with_capacity(pairs), ..Self::default() }
    }

    /// `rows` and the weights of `all` are sorted by user.
    pub fn of(rows: &[Row], all: &Interactions, settings: &DataSettings) -> Self {
        let (mut pairs, mut history) = (Self::with_capacity(rows.len()), History::default());
        let ties = Stream::new(settings.seed, "held-out ties");
        for rows in rows.chunk_by(|a, b| a.user == b.user) {
            let (code, start) = (rows[0].user, pairs.items.len());
            history.merge(rows, all);
            history.pairs.iter_mut().for_each(|pair| pairs.settle(pair));
            let draws = ties.fork_text(all.users.name(code));
            // Ties go by a hash of the original id, so that other users or items never change them.
            let tie_of = |item| draws.fork_text(all.items.name(item)).bits(0);
            history.sort(tie_of);
            let first_event = pairs.events.len();
            pairs.events.extend(history.events(rows, all, tie_of));
            pairs.has_order = pairs.has_order || history.has_order();
            history.hold_out(all, settings, draws);

            let mut counts = [0; 4];
            history.pairs.iter().for_each(|pair| counts[pair.split as usize] += 1);
            let mut next =
                [0, 1, 2, 3].map(|split| start + counts[..split].iter().sum::<u32>() as usize);
            pairs.items.resize(start + history.pairs.len(), 0);
            pairs.weights.resize(if all.weights.is_empty() { 0 } else { pairs.items.len() }, 0.0);
            for pair in history.order.iter().map(|&at| &history.pairs[at as usize]) {
                let at = &mut next[pair.split as usize];
                pairs.items[*at] = pair.item;
                if let Some(weight) = pairs.weights.get_mut(*at) {
                    *weight = (pair.weight as f32).min(f32::MAX);
                }
                *at += 1;
            }
            let events = first_event..pairs.events.len();
            pairs.users.push(User { code, rows: rows.len() as u64, start, counts, events });
        }
        pairs
    }

    /// Lets a pair's latest rating decide, and counts what became of its other rows.
    #[inline]
    fn settle(&mut self, pair: &mut Repeats) {
        let is_low = pair.latest.1;
        if pair.count == 1 && pair.liked == u32::from(!is_low) {
            return;
        }
        if is_low {
            self.pairs_rerated += u64::from(pair.liked > 0);
            self.rows_overruled += u64::from(pair.liked);
            pair.split = Split::Disliked;
        } else {
            self.rows_merged += u64::from(pair.count - 1);
            self.rows_overruled += u64::from(pair.liked - pair.count);
            self.held_out_in_training +=
                u64::from(pair.is_in_training && pair.split != Split::Train);
        }
    }

    pub fn append(&mut self, more: Self) {
        let moved = |user: User| User {
            start: self.items.len() + user.start,
            events: self.events.len() + user.events.start..self.events.len() + user.events.end,
            ..user
        };
        self.users.extend(more.users.into_iter().map(moved));
        self.items.extend(more.items);
        self.weights.extend(more.weights);
        self.events.extend(more.events);
        self.has_order |= more.has_order;
        self.rows_merged += more.rows_merged;
        self.rows_overruled += more.rows_overruled;
        self.pairs_rerated += more.pairs_rerated;
        self.held_out_in_training += more.held_out_in_training;
    }

    pub fn add_counts(&self, summary: &mut Summary) {
        summary.has_order |= self.has_order;
        summary.rows_merged += self.rows_merged;
        summary.rows_overruled += self.rows_overruled;
        summary.pairs_rerated += self.pairs_rerated;
        summary.held_out_in_training += self.held_out_in_training;
    }
}

impl History {
    const FREE: u32 = u32::MAX;

    fn merge(&mut self, rows: &[Row], all: &Interactions) {
        self.pairs.clear();
        self.slots.clear();
        self.slots.resize((8 * rows.len().min(all.items.count())).next_power_of_two(), Self::FREE);
        for &row in rows {
            let slot = self.slot_of(row.item);
            match self.pairs.get_mut(self.slots[slot] as usize) {
                Some(pair) => pair.add(Repeats::of(row, all.min_level)),
                None => {
                    self.slots[slot] = self.pairs.len() as u32;
                    self.pairs.push(Repeats::of(row, all.min_level));
                }
            }
        }
        let user = rows[0].user;
        let weights = &all.weights[all.weights.partition_point(|row| row.user < user)..];
        for row in weights.iter().take_while(|row| row.user == user) {
            let at = self.slots[self.slot_of(row.item)] as usize;
            self.pairs
                .get_mut(at)
                .into_iter()
                .for_each(|pair| pair.weight += f64::from(row.weight));
        }
    }

    /// The slot that has the item, or the free one where it belongs.
    #[inline]
    fn slot_of(&self, item: u32) -> usize {
        let mask = self.slots.len() - 1;
        let mut slot = (u64::from(item).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize & mask;
        while self.pairs.get(self.slots[slot] as usize).is_some_and(|pair| pair.item != item) {
            slot = (slot + 1) & mask;
        }
        slot
    }

    /// Plain integers sort several times as fast as pairs, so each key is the leading bits of a
    /// time and then a place. Only pairs that agree in those bits are compared in full.
    fn sort(&mut self, tie_of: impl Fn(u32) -> u64) {
        let times = self.pairs.iter().map(|pair| pair.time);
        let (first, last) =
            times.clone().fold((i64::MAX, i64::MIN), |(a, b), t| (a.min(t), b.max(t)));
        let place_bits = u64::BITS - (self.pairs.len() as u64).leading_zeros();
        let shift = place_bits.saturating_sub(last.abs_diff(first).leading_zeros());
        let key = |(place, time): (u64, i64)| time.abs_diff(first) >> shift << place_bits | place;
        self.order.clear();
        self.order.extend((0..).zip(times).map(key));
        self.order.sort_unstable();
        let place_mask = (1 << place_bits) - 1;
        for close in self.order.chunk_by_mut(|a, b| a ^ b <= place_mask).filter(|it| it.len() > 1) {
            close.sort_by_cached_key(|key| {
                let pair = &self.pairs[(key & place_mask) as usize];
                (pair.time, tie_of(pair.item))
            });
        }
        self.order.iter_mut().for_each(|key| *key &= place_mask);
    }

    /// The items of the rows that count as positives, if some item is there at two times.
    fn events(&self, rows: &[Row], all: &Interactions, tie_of: impl Fn(u32) -> u64) -> Vec<u32> {
        if rows.len() == self.pairs.len() {
            return Vec::new();
        }
        let pair_of = |item| &self.pairs[self.slots[self.slot_of(item)] as usize];
        let events = rows.iter().map(|&row| Repeats::of(row, all.min_level));
        let events =
            events.filter(|it| it.split != Split::Disliked && it.split == pair_of(it.item).split);
        if events.clone().all(|event| event.time == pair_of(event.item).time) {
            return Vec::new();
        }
        let mut events = Vec::from_iter(events.map(|it| (it.split, it.time, it.item)));
        events.sort_unstable();
        events.dedup();
        for tied in events.chunk_by_mut(|a, b| (a.0, a.1) == (b.0, b.1)).filter(|it| it.len() > 1) {
            tied.sort_by_cached_key(|&(.., item)| tie_of(item));
        }
        if let Some(from) = all.test_from {
            let at =
                events.partition_point(|&(split, time, _)| split == Split::Train && time < from);
            events.insert(at, (Split::Train, from, TEST_DATE));
        }
        events.into_iter().map(|(.., item)| item).collect()
    }

    /// Whether the source has two different times for this user.
    fn has_order(&self) -> bool {
        let of_source =
            self.pairs.iter().filter(|it| it.split == Split::Train && it.time != LATEST);
        let mut times = of_source.map(|pair| pair.time);
        times.next().is_some_and(|first| times.any(|time| time != first))
    }

    /// Moves training pairs to the test and to validation.
    fn hold_out(&mut self, all: &Interactions, settings: &DataSettings, draws: Stream) {
        let is_trained = |pair: &&mut Repeats| pair.split == Split::Train;
        if let Some(from) = all.test_from {
            let later = self.pairs.iter_mut().filter(is_trained).filter(|pair| pair.time >= from);
            later.for_each(|pair| pair.split = Split::Test);
        }
        let count = self.pairs.iter_mut().filter(is_trained).count();
        // The oldest always stays for training.
        let (mut spare, mut latest) = (count.saturating_sub(1), self.order.iter().rev());
        for (rule, split) in
            [(&settings.holdout, Split::Test), (&settings.validation, Split::Validation)]
        {
            let wanted = match rule {
                // A given split has its test pairs already.
                Holdout::Last => usize::from(split != Split::Test || all.negatives.is_empty()),
                // Rounding at random gives short histories their share too, on average.
                Holdout::Share(share) => (share * count as f64 + draws.unit(split as u64)) as usize,
                Holdout::None | Holdout::After(_) | Holdout::File(_) => 0,
            };
            for _ in 0..wanted.min(spare) {
                if let Some(&at) = latest.find(|&&at| self.pairs[at as usize].split == Split::Train)
                {
                    self.pairs[at as usize].split = split;
                }
                spare -= 1;
            }
        }
    }
}
