//! Deals items to users so that both get the number of ratings that they are meant to have.

use sparsemill_core::random::Stream;

/// After this many repeats in a row, the deck is taken to hold nothing new for the user.
const MAX_REPEATS: u32 = 2_000;

/// Each user's distinct items. `user_counts`, largest first, are met exactly: heavy users draw
/// while the deck is still varied. A few cards of the most popular items are left over at the end,
/// when the last users hold those already.
pub(super) fn deal(user_counts: &[u32], item_counts: &[u32], stream: Stream) -> Vec<Vec<u32>> {
    let cards = (0..).zip(item_counts).flat_map(|(item, &n)| std::iter::repeat_n(item, n as usize));
    let mut deck =
        Deck { cards: cards.collect(), last_holder: vec![u32::MAX; item_counts.len()], draws: 0 };
    (0..).zip(user_counts).map(|(user, &count)| deck.hand(user, count as usize, stream)).collect()
}

struct Deck {
    /// One card for each rating that an item has yet to get.
    cards: Vec<u32>,
    last_holder: Vec<u32>,
    draws: u64,
}

impl Deck {
    fn hand(&mut self, user: u32, count: usize, stream: Stream) -> Vec<u32> {
        let mut hand = Vec::with_capacity(count);
        let mut repeats = 0;
        while hand.len() < count && repeats < MAX_REPEATS && !self.cards.is_empty() {
            let at = stream.below(self.draws, self.cards.len() as u32) as usize;
            self.draws += 1;
            repeats += 1;
            if std::mem::replace(&mut self.last_holder[self.cards[at] as usize], user) != user {
                hand.push(self.cards.swap_remove(at));
                repeats = 0;
            }
        }
        // Made up from the popular items, where a few extra ratings matter least.
        let unheld = (0..).zip(&self.last_holder).filter(|&(_, &holder)| holder != user);
        hand.extend(unheld.map(|(item, _)| item).take(count - hand.len()));
        hand
    }
}
