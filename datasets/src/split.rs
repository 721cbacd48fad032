//! From rows in any order to a dataset: numbers the ids, orders each history, holds items out.

use std::convert::Infallible;

use sparsemill_columns::map_in_order;
use sparsemill_core::machine;
use sparsemill_core::settings::{DataSettings, Holdout, Order};

use crate::builder::Builder;
use crate::dataset::{Dataset, TEST_DATE};
use crate::ids::Numbering;
use crate::interactions::{Interactions, LATEST, Row};
use crate::pairs::{Pairs, User};
use crate::summary::Summary;
use crate::warnings;

/// About how many rows a core takes at a time.
const ROWS_PER_JOB: usize = 1 << 15;

impl Interactions {
    /// `summary` says how the rows were read; the counts that the split decides are added here.
    pub fn into_dataset(mut self, settings: &DataSettings, mut summary: Summary) -> Dataset {
        let has_times =
            summary.read_as.iter().flat_map(|it| &it.columns).any(|role| role == "time");
        if has_times && matches!(settings.table.order, Order::Auto | Order::Time) {
            let times = self.rows.iter().map(|row| row.time).filter(|&time| time != LATEST);
            summary.time_span = times.clone().min().zip(times.max());
        }
        let pairs = self.take_pairs(settings);
        pairs.add_counts(&mut summary);
        summary.holdout = settings.holdout.clone();
        summary.validation = settings.validation.clone();
        let rows = pairs.users.iter().map(|user| (user.rows, self.users.name(user.code)));
        summary.warnings.extend(warnings::about_guests(&summary, rows));

        let (users, items) = self.numberings(&pairs);
        let mut builder = Builder::new(summary, pairs.items.len());
        let absent = User::NONE;
        let mut by_code = vec![&absent; self.users.count()];
        for user in &pairs.users {
            by_code[user.code as usize] = user;
            let is_unlisted = |item: &&u32| users.of(user.code).and(items.of(**item)).is_none();
            let ids = |&item| (self.users.name(user.code).into(), self.items.name(item).into());
            let dislikes = pairs.items[user.dislikes()].iter();
            builder.unlisted_dislikes.extend(dislikes.filter(is_unlisted).map(ids));
        }
        for user in users.codes.iter().map(|&code| by_code[code as usize]) {
            let weights = pairs.weights.get(user.positives()).unwrap_or_default();
            let negatives = self.negatives.get(&user.code).filter(|_| settings.has_test());
            builder.add_lists(
                (items.of_all(&pairs.items[user.positives()]), weights.iter().copied()),
                user.train_and_validation_counts(),
                pairs.items[user.dislikes()].iter().filter_map(|&item| items.of(item)),
                items.of_all(negatives.map_or(&[], Vec::as_slice)),
            );
            let number = |&item: &u32| if item == TEST_DATE { Some(item) } else { items.of(item) };
            builder.add_repeats(&Vec::from_iter(
                pairs.events[user.events.clone()].iter().filter_map(number),
            ));
        }
        drop(by_code);
        drop(pairs);
        let titles = self.titles.in_order(&items.codes);
        let mut dataset = builder.finish(users.ids, items.ids, titles);
        dataset.summary.warnings.extend(warnings::about(&dataset));
        dataset
    }

    /// Turns the rows into pairs on all cores, and frees them as it goes.
    fn take_pairs(&mut self, settings: &DataSettings) -> Pairs {
        let mut rows = std::mem::take(&mut self.rows);
        sort_by_user(&mut rows);
        self.weights.sort_unstable_by_key(|row| row.user);
        let mut all = Pairs::with_capacity(rows.len());
        let jobs = std::iter::from_fn(|| {
            let user = rows.get(rows.len().saturating_sub(ROWS_PER_JOB))?.user;
            let last = rows.split_off(rows.partition_point(|row| row.user < user));
            // The pairs take a quarter of the room of their rows, so there is no hurry.
            if rows.capacity() - rows.len() > 16 * ROWS_PER_JOB {
                rows.shrink_to_fit();
            }
            Some(last)
        });
        let work = |rows: Vec<Row>| Pairs::of(&rows, self, settings);
        let Ok(()) = map_in_order(jobs, work, |pairs| {
            all.append(pairs);
            Ok::<(), Infallible>(())
        });
        self.weights = Vec::new();
        all
    }

    /// A user or an item that occurs only in dislikes gets no number.
    fn numberings(&self, pairs: &Pairs) -> (Numbering, Numbering) {
        let mut users = vec![false; self.users.count()];
        let mut items = vec![false; self.items.count()];
        for user in &pairs.users {
            users[user.code as usize] = !user.positives().is_empty();
            pairs.items[user.positives()].iter().for_each(|&item| items[item as usize] = true);
        }
        self.negatives.values().flatten().for_each(|&item| items[item as usize] = true);
        (self.users.numbering(|code| users[code]), self.items.numbering(|code| items[code]))
    }
}

/// It sorts in place, since the rows are nearly all the memory that reading takes.
fn sort_by_user(rows: &mut [Row]) {
    let user = |row: &Row| row.user;
    if rows.is_sorted_by_key(user) {
        return;
    }
    let mut pieces = vec![rows];
    while pieces.len() < machine::cores() && pieces[0].len() > ROWS_PER_JOB {
        let mut halves = Vec::new();
        let halve = |piece| {
            let piece: &mut [Row] = piece;
            piece.select_nth_unstable_by_key(piece.len() / 2, user);
            <[_; 2]>::from(piece.split_at_mut(piece.len() / 2))
        };
        let Ok(()) = map_in_order(pieces.into_iter(), halve, |two| {
            halves.extend(two);
            Ok::<(), Infallible>(())
        });
        pieces = halves;
    }
    let sort = |piece: &mut [Row]| piece.sort_unstable_by_key(user);
    let Ok(()) = map_in_order(pieces.into_iter(), sort, Ok::<(), Infallible>);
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
