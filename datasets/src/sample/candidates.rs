//! The items among which a user's held-out item is ranked.

use sparsemill_core::random::Stream;

use super::item_set::ItemSet;
use crate::Dataset;

pub struct Candidates<'a> {
    data: &'a Dataset,
    negatives: usize,
    /// `None` where the split's own lists are used.
    stream: Option<Stream>,
    excluded: ItemSet,
    items: Vec<u32>,
}

impl<'a> Candidates<'a> {
    /// A split's own lists are used if they are of the length asked for.
    pub fn new(data: &'a Dataset, negatives: u32, seed: u64) -> Self {
        let is_given = data.given_negative_count() == Some(negatives);
        Self {
            data,
            negatives: negatives as usize,
            stream: (!is_given).then(|| Stream::new(seed, "evaluation negatives")),
            excluded: ItemSet::new(data.items()),
            items: Vec::new(),
        }
    }

    /// The held-out item and then the negatives, or `None` if `user` is not evaluated.
    pub fn of(&mut self, user: u32) -> Option<&[u32]> {
        let held_out = self.data.held_out(user)?;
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
        self.excluded.insert_all(seen);
        self.excluded.insert_all(&self.items);
        if catalogue as usize <= seen.len() + 1 + self.negatives {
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
        self.excluded.remove_all(&self.items);
    }
}
