//! Assigns items to users so that both get the number of ratings that they are meant to have.

use sparsemill_core::random::Stream;

/// After this many repeats in a row, the pool is taken to hold nothing new for the user.
const MAX_REPEATS: u32 = 2_000;

/// Each user's distinct items. `user_counts`, largest first, are met exactly: heavy users draw
/// while the pool is still varied. A few ratings of the most popular items are left over at the end,
/// when the last users have rated those already.
pub(super) fn items_to_users(
    user_counts: &[u32],
    item_counts: &[u32],
    stream: Stream,
) -> Vec<Vec<u32>> {
    let items = (0..).zip(item_counts).flat_map(|(item, &n)| std::iter::repeat_n(item, n as usize));
    let mut pool =
        ItemPool { items: items.collect(), last_user: vec![u32::MAX; item_counts.len()], draws: 0 };
    (0..).zip(user_counts).map(|(user, &count)| pool.draw(user, count as usize, stream)).collect()
}

struct ItemPool {
    /// One entry for each rating that an item has yet to get.
    items: Vec<u32>,
    last_user: Vec<u32>,
    draws: u64,
}

impl ItemPool {
    fn draw(&mut self, user: u32, count: usize, stream: Stream) -> Vec<u32> {
        let mut drawn = Vec::with_capacity(count);
        let mut repeats = 0;
        while drawn.len() < count && repeats < MAX_REPEATS && !self.items.is_empty() {
            let at = stream.below(self.draws, self.items.len() as u32) as usize;
            self.draws += 1;
            repeats += 1;
            if std::mem::replace(&mut self.last_user[self.items[at] as usize], user) != user {
                drawn.push(self.items.swap_remove(at));
                repeats = 0;
            }
        }
        // The rest comes from the popular items, where a few extra ratings matter least.
        let unrated = (0..).zip(&self.last_user).filter(|&(_, &last)| last != user);
        drawn.extend(unrated.map(|(item, _)| item).take(count - drawn.len()));
        drawn
    }
}
