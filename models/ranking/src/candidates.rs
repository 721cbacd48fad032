//! The items among which a user's held-out items are ranked.

use sparsemill_core::random::Stream;
use sparsemill_core::settings::{ALL_NEGATIVES, Holdout};
use sparsemill_datasets::Dataset;

use crate::item_set::ItemSet;

/// Which of a user's items are ranked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Test,
    /// It knows nothing of the test items, which may therefore be among its negatives.
    Validation,
}

impl Target {
    pub fn items(self, data: &Dataset, user: u32) -> &[u32] {
        if self == Self::Test { data.test_items(user) } else { data.validation_items(user) }
    }

    /// What the user had before those items, apart from the training items.
    pub fn earlier_items(self, data: &Dataset, user: u32) -> &[u32] {
        if self == Self::Test { data.validation_items(user) } else { &[] }
    }
}

pub struct Candidates<'a> {
    data: &'a Dataset,
    target: Target,
    negatives: u32,
    /// `None` where the split's own lists are used.
    stream: Option<Stream>,
    /// Drawn negatives follow the published protocol, which knows no dislikes.
    pub excludes_disliked: bool,
    marks: ItemSet,
    items: Vec<u32>,
}

impl<'a> Candidates<'a> {
    /// A split's own lists are used if they are of the length asked for.
    pub fn new(data: &'a Dataset, target: Target, negatives: u32, seed: u64) -> Self {
        let is_given = target == Target::Test && data.given_negative_count() == Some(negatives);
        let purpose =
            if target == Target::Test { "evaluation negatives" } else { "validation negatives" };
        // Under these splits some dislikes are test rows, of which validation must know nothing.
        let has_test_dislikes =
            matches!(data.summary().holdout, Holdout::File(_) | Holdout::After(_));
        let may_know_dislikes = target == Target::Test || !has_test_dislikes;
        Self {
            data,
            target,
            negatives,
            stream: (!is_given).then(|| Stream::new(seed, purpose)),
            excludes_disliked: negatives == ALL_NEGATIVES && may_know_dislikes,
            marks: ItemSet::new(data.items()),
            items: Vec::new(),
        }
    }

    /// The items that are never a user's negatives.
    pub fn excluded(&self, user: u32) -> Vec<u32> {
        let Self { data, target, .. } = *self;
        let disliked = if self.excludes_disliked { data.disliked(user) } else { &[] };
        [
            data.train_items_of(user),
            disliked,
            target.earlier_items(data, user),
            target.items(data, user),
        ]
        .concat()
    }

    /// The held-out items, and then the negatives.
    pub fn of(&mut self, user: u32) -> &[u32] {
        let catalogue = self.data.items();
        let Some(stream) = self.stream.map(|stream| stream.fork(user.into())) else {
            let held_out = self.target.items(self.data, user);
            self.items.clear();
            self.items.extend_from_slice(held_out);
            self.items
                .extend(self.data.given_negatives(user).iter().filter(|n| !held_out.contains(n)));
            return &self.items;
        };
        let (excluded, len) = (self.excluded(user), self.negatives as usize);
        if self.negatives == ALL_NEGATIVES || catalogue as usize <= excluded.len() + len {
            return self.first_of(user, &excluded, 0..catalogue, len);
        }
        self.first_of(user, &excluded, (0..).map(|position| stream.below(position, catalogue)), len)
    }

    /// The held-out items, and then the first `len` distinct ones of `offers` that are not excluded.
    pub fn first_of(
        &mut self,
        user: u32,
        excluded: &[u32],
        offers: impl Iterator<Item = u32>,
        len: usize,
    ) -> &[u32] {
        let Self { data, target, marks, items, .. } = self;
        items.clear();
        items.extend_from_slice(target.items(data, user));
        marks.insert_all(excluded);
        items.extend(offers.filter(|&item| marks.insert(item)).take(len));
        marks.remove_all(excluded);
        marks.remove_all(items);
        items
    }
}
