//! What a saved model knows of its data, and how that is joined with newer data.

use std::collections::{HashMap, HashSet};

use serde::Serialize;
use sparsemill_core::settings::Holdout;

use crate::builder::{Builder, Pair, Split};
use crate::dataset::{Dataset, TEST_DATE};
use crate::ids::{IdList, sort_by_id};
use crate::summary::Summary;
use crate::warnings;

/// Users and items have the model's numbers. Ids are distinct, and so are one user's items. The
/// methods panic on a number or a length that does not fit the ids.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub user_ids: Vec<String>,
    pub item_ids: Vec<String>,
    /// By item. A title that is empty or past the end is none.
    pub titles: Vec<String>,
    /// By user, oldest first.
    pub positives: Vec<Vec<Positive>>,
    /// As [`Dataset::repeats_of`]. A user past the end has none.
    pub repeats: Vec<Vec<u32>>,
    /// By user. A user past the end has none.
    pub dislikes: Vec<Vec<u32>>,
    /// As [`Dataset::unlisted_dislikes`].
    pub unlisted_dislikes: Vec<(String, String)>,
    pub has_order: bool,
    /// Of its last event, if the model has kept that.
    pub latest_time: Option<i64>,
    pub has_weights: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Positive {
    pub item: u32,
    /// 1 for data with no weights.
    pub weight: f32,
    /// Whether the model, or one that it started from, was trained on the pair.
    pub trained: bool,
}

/// What became of later data's distinct positive pairs. Each is new, seen, or of an unknown user or item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct NewRows {
    pub new_rows: u64,
    /// The model has these as positives or as dislikes.
    pub seen_rows: u64,
    /// Those of the seen rows that it was not trained on, because its job held them out.
    pub held_out_rows: u64,
    pub unknown_user_rows: u64,
    /// Of users that the model knows.
    pub unknown_item_rows: u64,
    pub unknown_users: u32,
    pub unknown_items: u32,
}

impl Dataset {
    /// What a model knows once it has been trained on this data's training pairs.
    pub fn history(&self) -> History {
        let positive = |pair: Pair| Positive {
            item: pair.item,
            weight: pair.weight,
            trained: pair.split == Split::Train,
        };
        let (users, owned) = (0..self.users(), |ids: &IdList| ids.iter().map(Into::into).collect());
        History {
            user_ids: owned(&self.user_ids),
            item_ids: owned(&self.item_ids),
            titles: owned(&self.titles),
            positives: users
                .clone()
                .map(|user| self.pairs_of(user).map(positive).collect())
                .collect(),
            repeats: users.clone().map(|user| self.repeats_of(user)).collect(),
            dislikes: users.map(|user| self.disliked(user).to_vec()).collect(),
            unlisted_dislikes: self.unlisted_dislikes.clone(),
            has_order: self.has_order(),
            latest_time: self.summary.time_span.map(|(_, last)| last),
            has_weights: self.summary.weighted,
        }
    }

    /// The union with what an earlier model knows. This data decides about a pair that both have,
    /// except that a pair which was trained on is never held out. Nor is an earlier dislike, which
    /// may once have been a positive and trained on.
    pub fn merged_with(&self, earlier: &History) -> Self {
        let users = Union::of(&self.user_ids, &earlier.user_ids);
        let items = Union::of(&self.item_ids, &earlier.item_ids);
        let mut builder = Builder::new(self.summary.clone(), self.positives.items.len());
        builder.summary.has_order |= earlier.has_order;
        builder.summary.merged = true;
        let times = self.summary.time_span.zip(earlier.latest_time);
        let is_later = times.is_some_and(|((first, _), latest)| first > latest);
        if let Some(((first, last), latest)) = times {
            builder.summary.time_span = Some((first, last.max(latest)));
        }
        // What is odd about one night's rows need not be so about all of them.
        let of_new_rows = warnings::about(self);
        builder.summary.warnings.retain(|warning| !of_new_rows.contains(warning));
        let mut unlisted = HashSet::new();
        let [new_dislikes, old_dislikes] = [&self.unlisted_dislikes, &earlier.unlisted_dislikes]
            .map(|dislikes| by_user(dislikes, [&users, &items], &mut unlisted));
        builder.unlisted_dislikes.extend(unlisted.into_iter().cloned());

        // For each item, the latest user who may not hold it out, and the latest who has it already.
        let [mut trained, mut taken] = [(); 2].map(|()| vec![u32::MAX; items.origins.len()]);
        for (user, &(new, old)) in (0..).zip(&users.origins) {
            let mut is_first =
                |pair: &Pair| std::mem::replace(&mut taken[pair.item as usize], user) != user;
            let mut new_pairs = Vec::new();
            if let Some(new) = new {
                let dislikes = self.disliked(new).iter().map(disliked);
                new_pairs.extend(self.pairs_of(new).chain(dislikes).map(renumbered(&items.of_new)));
            }
            new_pairs.extend(new_dislikes[user as usize].iter().map(disliked));
            new_pairs.retain(&mut is_first);
            let mut pairs = Vec::new();
            if let Some(old) = old {
                pairs.extend(earlier.pairs_of(old).map(renumbered(&items.of_old)));
                for positive in earlier.positives[old as usize].iter().filter(|p| p.trained) {
                    trained[items.of_old[positive.item as usize] as usize] = user;
                }
            }
            pairs.extend(old_dislikes[user as usize].iter().map(disliked));
            for pair in pairs.iter().filter(|pair| pair.split == Split::Disliked) {
                trained[pair.item as usize] = user;
            }
            pairs.retain(&mut is_first);
            builder.summary.earlier_pairs +=
                pairs.iter().filter(|pair| pair.split == Split::Train).count() as u64;
            for pair in &mut new_pairs {
                if pair.split > Split::Train && trained[pair.item as usize] == user {
                    pair.split = Split::Train;
                    builder.summary.already_trained += 1;
                }
            }
            // A file that overlaps the model's data in time may have the same events again, so it
            // alone says when its items occurred.
            let decided = new_pairs.iter().filter(|pair| !is_later || pair.split != Split::Train);
            let decided = foldhash::HashSet::from_iter(decided.map(|pair| pair.item));
            let old_events = old.into_iter().flat_map(|old| earlier.events_of(old));
            let old_events = old_events.map(|item| items.of_old[item as usize]);
            let new_events = new.into_iter().flat_map(|new| self.events_of(new));
            let new_events =
                new_events.map(|&it| if it == TEST_DATE { it } else { items.of_new[it as usize] });
            let events = old_events.filter(|it| !decided.contains(it)).chain(new_events).collect();
            pairs.append(&mut new_pairs);
            let tested = new.filter(|_| pairs.iter().any(|pair| pair.split == Split::Test));
            let negatives = tested.map_or(&[][..], |new| self.given_negatives(new));
            builder.add_user(&pairs, negatives.iter().map(|&item| items.of_new[item as usize]));
            builder.set_sequence(events);
        }
        let title = |&(new, old): &Origin| {
            new.and_then(|item| self.item_title(item))
                .unwrap_or(old.map_or("", |i| earlier.title(i)))
        };
        let titles = items.origins.iter().map(title).collect();
        let mut merged = self.derived(builder.finish(users.ids, items.ids, titles));
        merged.summary.warnings.extend(warnings::about(&merged));
        merged
    }

    /// For a refit: the same users and items, with the validation items as training items. So are
    /// the test items if `with_test`, and otherwise they are left out.
    pub fn with_every_row(&self, with_test: bool) -> Self {
        let summary =
            Summary { holdout: Holdout::None, validation: Holdout::None, ..self.summary.clone() };
        let mut builder = Builder::new(summary, self.positives.items.len());
        builder.unlisted_dislikes.clone_from(&self.unlisted_dislikes);
        for user in 0..self.users() {
            let kept = self.pairs_of(user).filter(|pair| with_test || pair.split != Split::Test);
            let pairs = kept.map(|pair| Pair { split: Split::Train, ..pair });
            let pairs = Vec::from_iter(pairs.chain(self.disliked(user).iter().map(disliked)));
            builder.add_user(&pairs, std::iter::empty());
            let untested = self.positives_of(user).len() - self.test_items(user).len();
            builder.set_sequence(match with_test {
                true => self.repeats_of(user),
                false => self.sequence_of(user, untested).into(),
            });
        }
        let data =
            builder.finish(self.user_ids.clone(), self.item_ids.clone(), self.titles.clone());
        self.derived(data)
    }

    /// Gives `data`, which was made from this dataset, the same source.
    fn derived(&self, data: Self) -> Self {
        let source_files = self.source_files.clone();
        Self { source_fingerprint: self.source_fingerprint, source_files, ..data }
    }

    /// With the mark of the test's date.
    fn events_of(&self, user: u32) -> &[u32] {
        match self.sequences.get(user) {
            [] => self.positives_of(user),
            events => events,
        }
    }

    /// A user's positives.
    fn pairs_of(&self, user: u32) -> impl Iterator<Item = Pair> {
        let (trained, weights) = (self.history_of(user).len(), self.positive_weights(user));
        let untested = trained + self.validation_items(user).len();
        self.positives_of(user).iter().enumerate().map(move |(at, &item)| {
            let split = match at {
                _ if at < trained => Split::Train,
                _ if at < untested => Split::Validation,
                _ => Split::Test,
            };
            Pair { item, weight: weights.map_or(1.0, |weights| weights[at]), split }
        })
    }
}

impl History {
    /// The model's users and items in its own order, with all its positives as training items. The
    /// test items are the positives of `later` that it has neither as positives nor as dislikes.
    pub fn with_test_rows(&self, later: &Dataset) -> (Dataset, NewRows) {
        let [users, items] =
            [&self.user_ids, &self.item_ids].map(|ids| numbers_of(ids.iter().map(String::as_str)));
        let items = Vec::from_iter(later.item_ids.iter().map(|id| items.get(id).copied()));
        let (mut counts, mut later_users) = (NewRows::default(), vec![None; users.len()]);
        counts.unknown_items = items.iter().filter(|item| item.is_none()).count() as u32;
        for (later_user, id) in (0..).zip(later.user_ids.iter()) {
            if let Some(&user) = users.get(id) {
                later_users[user as usize] = Some(later_user);
            } else {
                counts.unknown_users += 1;
                counts.unknown_user_rows += later.positives_of(later_user).len() as u64;
            }
        }
        let summary = Summary {
            holdout: Holdout::File(later.summary.source.clone().into()),
            validation: Holdout::None,
            has_order: self.has_order,
            weighted: self.has_weights,
            warnings: Vec::new(),
            ..later.summary.clone()
        };
        let mut builder = Builder::new(summary, self.positives.iter().map(Vec::len).sum());
        builder.unlisted_dislikes.clone_from(&self.unlisted_dislikes);
        // For each item, the latest user who has it, and the latest for whom it was held out.
        let [mut seen_by, mut held_out_for] = [(); 2].map(|()| vec![u32::MAX; self.item_ids.len()]);
        for (user, later_user) in (0..).zip(later_users) {
            let mut pairs = Vec::from_iter(self.pairs_of(user));
            pairs.iter().for_each(|pair| seen_by[pair.item as usize] = user);
            for positive in self.positives[user as usize].iter().filter(|p| !p.trained) {
                held_out_for[positive.item as usize] = user;
            }
            for pair in later_user.into_iter().flat_map(|user| later.pairs_of(user)) {
                match items[pair.item as usize] {
                    None => counts.unknown_item_rows += 1,
                    Some(item) if seen_by[item as usize] == user => {
                        counts.seen_rows += 1;
                        counts.held_out_rows += u64::from(held_out_for[item as usize] == user);
                    }
                    Some(item) => {
                        counts.new_rows += 1;
                        pairs.push(Pair { item, split: Split::Test, ..pair });
                    }
                }
            }
            builder.add_user(&pairs, std::iter::empty());
            let tested =
                pairs.iter().filter(|pair| pair.split == Split::Test).map(|pair| pair.item);
            builder.set_sequence(self.events_of(user).into_iter().chain(tested).collect());
        }
        let [user_ids, item_ids] =
            [&self.user_ids, &self.item_ids].map(|ids| ids.iter().map(String::as_str).collect());
        let titles = (0..self.item_ids.len() as u32).map(|item| self.title(item)).collect();
        let data = builder.finish(user_ids, item_ids, titles);
        (later.derived(data), counts)
    }

    /// A user's positives as training pairs, and then the dislikes.
    fn pairs_of(&self, user: u32) -> impl Iterator<Item = Pair> {
        let pair = |p: &Positive| Pair { item: p.item, weight: p.weight, split: Split::Train };
        let dislikes = self.dislikes.get(user as usize).into_iter().flatten().map(disliked);
        self.positives[user as usize].iter().map(pair).chain(dislikes)
    }

    /// A user's positives, with their repeats.
    fn events_of(&self, user: u32) -> Vec<u32> {
        match self.repeats.get(user as usize).map_or(&[][..], Vec::as_slice) {
            [] => self.positives[user as usize].iter().map(|positive| positive.item).collect(),
            events => events.into(),
        }
    }

    fn title(&self, item: u32) -> &str {
        self.titles.get(item as usize).map_or("", String::as_str)
    }
}

/// An id's numbers in the new data and in the earlier model.
type Origin = (Option<u32>, Option<u32>);

/// The ids of the new data and of the earlier model, numbered together.
struct Union {
    ids: IdList,
    origins: Vec<Origin>,
    of_new: Vec<u32>,
    of_old: Vec<u32>,
}

impl Union {
    fn of(new: &IdList, old: &[String]) -> Self {
        let mut all = HashMap::<&str, Origin>::new();
        (0..).zip(new.iter()).for_each(|(at, id)| all.entry(id).or_default().0 = Some(at));
        (0..).zip(old).for_each(|(at, id)| all.entry(id).or_default().1 = Some(at));
        let mut all = Vec::from_iter(all);
        sort_by_id(&mut all, |&(id, _)| id);
        let (mut of_new, mut of_old) = (vec![0; new.count() as usize], vec![0; old.len()]);
        for (number, (_, (new, old))) in (0..).zip(&all) {
            new.iter().for_each(|&at| of_new[at as usize] = number);
            old.iter().for_each(|&at| of_old[at as usize] = number);
        }
        let origins = all.iter().map(|&(_, origin)| origin).collect();
        Self { ids: all.iter().map(|&(id, _)| id).collect(), origins, of_new, of_old }
    }
}

fn numbers_of<'a>(ids: impl Iterator<Item = &'a str>) -> HashMap<&'a str, u32> {
    ids.zip(0..).collect()
}

/// Each user's items among the dislikes whose ids now have numbers. The others go to `unlisted`.
fn by_user<'a>(
    dislikes: &'a [(String, String)],
    unions: [&Union; 2],
    unlisted: &mut HashSet<&'a (String, String)>,
) -> Vec<Vec<u32>> {
    let [users, items] = unions.map(|union| numbers_of(union.ids.iter()));
    let mut listed = vec![Vec::new(); users.len()];
    for pair in dislikes {
        if let Some((&user, &item)) = users.get(&*pair.0).zip(items.get(&*pair.1)) {
            listed[user as usize].push(item);
        } else {
            unlisted.insert(pair);
        }
    }
    listed
}

fn disliked(&item: &u32) -> Pair {
    Pair { item, weight: 0.0, split: Split::Disliked }
}

fn renumbered(numbers: &[u32]) -> impl Fn(Pair) -> Pair {
    |pair| Pair { item: numbers[pair.item as usize], ..pair }
}
