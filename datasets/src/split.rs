//! From rows in any order to a dataset: numbers the ids, orders each history, holds items out.

use sparsemill_core::random::Stream;
use sparsemill_core::settings::{DataSettings, Holdout};

use crate::builder::{Builder, Pair, Split};
use crate::dataset::Dataset;
use crate::ids::{Interner, Numbering};
use crate::interactions::{Interactions, LATEST, Row};
use crate::summary::Summary;
use crate::warnings;

impl Interactions {
    /// `summary` says how the rows were read; the counts that the split decides are added here.
    pub fn into_dataset(mut self, settings: &DataSettings, mut summary: Summary) -> Dataset {
        self.merge_repeats(&mut summary);
        let (users, items) = self.numberings();
        summary.holdout = settings.holdout.clone();
        summary.validation = settings.validation.clone();
        let mut builder = Builder::new(summary, self.rows.len());
        let is_unlisted = |row: &&Row| users.of(row.user).and(items.of(row.item)).is_none();
        let ids = |row: &Row| (self.users.name(row.user).into(), self.items.name(row.item).into());
        builder.unlisted_dislikes.extend(self.rows.iter().filter(is_unlisted).map(ids));

        let ties = Stream::new(settings.seed, "held-out ties");
        let mut weights = vec![0.0; self.items.count()];
        let (mut rows, mut pairs) = (Vec::new(), Vec::new());
        for &user in &users.codes {
            let stream = ties.fork_text(self.users.name(user));
            rows.clear();
            rows.extend_from_slice(of_user(&self.rows, user, |row| row.user));
            sort_by_time(&mut rows, stream, &self.items);
            builder.summary.has_order |= has_order(&rows);
            self.hold_out(&mut rows, settings, stream);

            let weighted = of_user(&self.weights, user, |row| row.user);
            weighted.iter().for_each(|row| weights[row.item as usize] += f64::from(row.weight));
            pairs.clear();
            pairs.extend(rows.iter().filter_map(|row| {
                let weight = (weights[row.item as usize] as f32).min(f32::MAX);
                Some(Pair { item: items.of(row.item)?, weight, split: row.split })
            }));
            weighted.iter().for_each(|row| weights[row.item as usize] = 0.0);

            let negatives = self.negatives.get(&user).filter(|_| settings.has_test());
            builder.add_user(&pairs, negatives.into_iter().flatten().filter_map(|&n| items.of(n)));
        }
        drop((self.rows, self.weights));
        let titles = self.titles.in_order(&items.codes);
        let mut dataset = builder.finish(users.ids, items.ids, titles);
        dataset.summary.warnings.extend(warnings::about(&dataset));
        dataset
    }

    /// Moves training rows of one user, which are oldest first, to the test and to validation.
    fn hold_out(&self, rows: &mut [Row], settings: &DataSettings, draws: Stream) {
        let is_trained = |row: &&mut Row| row.split == Split::Train;
        if let Some(from) = self.test_from {
            let later = rows.iter_mut().filter(is_trained).filter(|row| row.time >= from);
            later.for_each(|row| row.split = Split::Test);
        }
        let count = rows.iter_mut().filter(is_trained).count();
        // The oldest always stays for training.
        let mut latest = rows.iter_mut().filter(is_trained).rev().take(count.saturating_sub(1));
        for (rule, split) in
            [(&settings.holdout, Split::Test), (&settings.validation, Split::Validation)]
        {
            let wanted = match rule {
                // A given split has its test pairs already.
                Holdout::Last => usize::from(split != Split::Test || self.negatives.is_empty()),
                // Rounding at random gives short histories their share too, on average.
                Holdout::Share(share) => (share * count as f64 + draws.unit(split as u64)) as usize,
                Holdout::None | Holdout::After(_) | Holdout::File(_) => 0,
            };
            latest.by_ref().take(wanted).for_each(|row| row.split = split);
        }
    }

    /// A user or an item that occurs only in dislikes gets no number.
    fn numberings(&self) -> (Numbering, Numbering) {
        let mut users = vec![false; self.users.count()];
        let mut items = vec![false; self.items.count()];
        for row in self.rows.iter().filter(|row| row.split != Split::Disliked) {
            users[row.user as usize] = true;
            items[row.item as usize] = true;
        }
        self.negatives.values().flatten().for_each(|&item| items[item as usize] = true);
        (self.users.numbering(|code| users[code]), self.items.numbering(|code| items[code]))
    }
}

/// `rows` are sorted by user.
fn of_user<T>(rows: &[T], user: u32, user_of: impl Fn(&T) -> u32) -> &[T] {
    let rest = &rows[rows.partition_point(|row| user_of(row) < user)..];
    &rest[..rest.iter().take_while(|row| user_of(row) == user).count()]
}

/// Ties go by a hash of the original id, so that adding other users or items never changes the order.
fn sort_by_time(rows: &mut [Row], ties: Stream, items: &Interner) {
    rows.sort_unstable_by_key(|row| row.time);
    for tied in rows.chunk_by_mut(|a, b| a.time == b.time) {
        tied.sort_by_cached_key(|row| ties.fork_text(items.name(row.item)).bits(0));
    }
}

/// Whether the source has two different times for this user.
fn has_order(rows: &[Row]) -> bool {
    let of_source = rows.iter().filter(|row| row.split == Split::Train && row.time != LATEST);
    let mut times = of_source.map(|row| row.time);
    times.next().is_some_and(|first| times.any(|time| time != first))
}

impl Dataset {
    /// For tests. The ids are the numbers in decimal, and a pair's position is its time.
    pub fn from_pairs(pairs: &[(u32, u32)], holdout: Holdout) -> Self {
        Self::from_pairs_with(pairs, &DataSettings { holdout, ..DataSettings::default() })
    }

    /// As [`Self::from_pairs`], with the holdout and validation of `settings`.
    pub fn from_pairs_with(pairs: &[(u32, u32)], settings: &DataSettings) -> Self {
        Interactions::from_pairs(pairs).into_dataset(settings, Summary::generated("pairs"))
    }
}
