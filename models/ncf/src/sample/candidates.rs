//! The items among which a user's held-out item is ranked.

use sparsemill_core::random::Stream;
use sparsemill_datasets::Dataset;

use super::item_set::ItemSet;

/// Which of a user's items is ranked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Test,
    /// It knows nothing of the test item, which may therefore be among its negatives.
    Validation,
}

pub struct Candidates<'a> {
    data: &'a Dataset,
    target: Target,
    negatives: usize,
    /// `None` where the split's own lists are used.
    stream: Option<Stream>,
    excluded: ItemSet,
    items: Vec<u32>,
}

impl<'a> Candidates<'a> {
    /// A split's own lists are used if they are of the length asked for.
    pub fn new(data: &'a Dataset, target: Target, negatives: u32, seed: u64) -> Self {
        let is_given = target == Target::Test && data.given_negative_count() == Some(negatives);
        let purpose =
            if target == Target::Test { "evaluation negatives" } else { "validation negatives" };
        Self {
            data,
            target,
            negatives: negatives as usize,
            stream: (!is_given).then(|| Stream::new(seed, purpose)),
            excluded: ItemSet::new(data.items()),
            items: Vec::new(),
        }
    }

    /// The held-out item and then the negatives, or `None` if `user` is not evaluated.
    pub fn of(&mut self, user: u32) -> Option<&[u32]> {
        let held_out = match self.target {
            Target::Test => *self.data.test_items(user).first()?,
            Target::Validation => *self.data.validation_items(user).first()?,
        };
        self.items.clear();
        self.items.push(held_out);
        match self.stream {
            Some(stream) => self.draw(user, stream.fork(user.into())),
            None => {
                self.items
                    .extend(self.data.given_negatives(user).iter().filter(|&&n| n != held_out));
            }
        }
        Some(&self.items)
    }

    fn draw(&mut self, user: u32, stream: Stream) {
        let (seen, catalogue) = (self.data.train_items_of(user), self.data.items());
        let also_seen = self
            .data
            .validation_items(user)
            .first()
            .copied()
            .filter(|_| self.target == Target::Test);
        self.excluded.insert_all(seen);
        self.excluded.insert_all(also_seen.as_slice());
        self.excluded.insert_all(&self.items);
        if catalogue as usize <= seen.len() + also_seen.iter().len() + 1 + self.negatives {
            self.items.extend((0..catalogue).filter(|&item| !self.excluded.contains(item)));
        } else {
            for item in (0..).map(|position| stream.below(position, catalogue)) {
                if self.items.len() > self.negatives {
                    break;
                }
                if !self.excluded.contains(item) {
                    self.excluded.insert_all(&[item]);
                    self.items.push(item);
                }
            }
        }
        self.excluded.remove_all(seen);
        self.excluded.remove_all(also_seen.as_slice());
        self.excluded.remove_all(&self.items);
    }
}
