//! Which row leaves a full cache.
//!
//! Every policy is a worth for each row, and the row of least worth goes. A hit usually raises a
//! worth, so the heap is left alone then, and corrected only when the row comes to its top. Under
//! `lru` each new worth is the highest, so a queue keeps the order, at a fraction of the cost.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use sparsemill_core::settings::CachePolicy;

/// `lfuopt` keeps a row for good once it has had this many hits.
const PINNING_HITS: u32 = 10;
const STEP_BITS: u32 = 40;
const MAX_COUNTED_HITS: u32 = (1 << 22) - 1;
const PINNED: u64 = u64::MAX;

#[derive(Clone, Copy, Default)]
struct Standing {
    /// 0 for a slot that is free, or whose row has not been used yet.
    worth: u64,
    /// The worth under which the slot is listed; 0 if it is not.
    listed_as: u64,
    uses: u32,
}

pub struct Eviction {
    policy: CachePolicy,
    standings: Vec<Standing>,
    /// Worths and slots. A policy uses one of the two.
    heap: BinaryHeap<Reverse<(u64, u32)>>,
    queue: VecDeque<(u64, u32)>,
    /// Taken off those while a step was planned, because a step under way needs them.
    passed_over: Vec<(u64, u32)>,
    pins_left: usize,
}

impl Eviction {
    pub fn new(policy: CachePolicy, capacity: usize) -> Self {
        Self {
            policy,
            standings: Vec::new(),
            heap: BinaryHeap::new(),
            queue: VecDeque::new(),
            passed_over: Vec::new(),
            pins_left: capacity,
        }
    }

    /// Notes a use in `step`, and the next one if that is known.
    pub fn touch(&mut self, slot: u32, step: u64, next_use: Option<u64>) {
        if self.standings.len() <= slot as usize {
            self.standings.resize(slot as usize + 1, Standing::default());
        }
        let standing = &mut self.standings[slot as usize];
        let hits = standing.uses.min(MAX_COUNTED_HITS);
        standing.uses = hits + 1;
        let worth = match (self.policy, next_use) {
            _ if standing.worth == PINNED => return,
            (CachePolicy::Lru, _) => step,
            (CachePolicy::LfuOpt, _) if hits >= PINNING_HITS && self.pins_left > 0 => {
                self.pins_left -= 1;
                PINNED
            }
            (_, Some(next_use)) => lookahead_worth(next_use),
            // Also for `lookahead`, among the rows that no known step needs.
            (_, None) => u64::from(hits) << STEP_BITS | step,
        };
        self.set_worth(slot, worth);
    }

    /// Notes that a row which no known step needed is needed in `step`.
    pub fn expect(&mut self, slot: u32, step: u64) {
        if self.standings.get(slot as usize).is_some_and(|standing| standing.worth != 0) {
            self.set_worth(slot, lookahead_worth(step));
        }
    }

    /// Picks a row to evict, and forgets it.
    pub fn choose(&mut self, is_needed: impl Fn(u32) -> bool) -> Option<u32> {
        while let Some(listing @ (listed_as, slot)) =
            self.queue.pop_front().or_else(|| Some(self.heap.pop()?.0))
        {
            let standing = &mut self.standings[slot as usize];
            if standing.listed_as != listed_as || standing.worth == PINNED {
                continue;
            }
            if standing.worth != listed_as {
                standing.listed_as = standing.worth;
                self.heap.push(Reverse((standing.worth, slot)));
            } else if is_needed(slot) {
                self.passed_over.push(listing);
            } else {
                *standing = Standing::default();
                return Some(slot);
            }
        }
        None
    }

    pub fn end_planning(&mut self) {
        if self.policy == CachePolicy::Lru {
            self.passed_over.drain(..).rev().for_each(|listing| self.queue.push_front(listing));
        }
        if self.queue.len() > 4 * self.standings.len() {
            self.queue.retain(|&(worth, slot)| self.standings[slot as usize].listed_as == worth);
        }
        self.heap.extend(self.passed_over.drain(..).map(Reverse));
        if self.heap.len() > 4 * self.standings.len() {
            let listed =
                self.standings.iter().zip(0..).filter(|(standing, _)| standing.listed_as != 0);
            self.heap =
                listed.map(|(standing, slot)| Reverse((standing.listed_as, slot))).collect();
        }
    }

    fn set_worth(&mut self, slot: u32, worth: u64) {
        let standing = &mut self.standings[slot as usize];
        standing.worth = worth;
        if self.policy == CachePolicy::Lru {
            standing.listed_as = worth;
            self.queue.push_back((worth, slot));
        } else if standing.listed_as == 0 || worth < standing.listed_as {
            standing.listed_as = worth;
            self.heap.push(Reverse((worth, slot)));
        }
    }
}

/// Above that of any row with no known use, and lowest for the row needed latest.
fn lookahead_worth(next_use: u64) -> u64 {
    PINNED - next_use
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order in which the slots go, after these uses in steps 1, 2 and so on.
    fn victims(policy: CachePolicy, uses: &[(u32, Option<u64>)]) -> Vec<u32> {
        let mut eviction = Eviction::new(policy, 4);
        uses.iter()
            .zip(1..)
            .for_each(|(&(slot, next_use), step)| eviction.touch(slot, step, next_use));
        std::iter::from_fn(|| eviction.choose(|_| false)).collect()
    }

    #[test]
    fn each_policy_has_its_order() {
        let uses = [0, 0, 0, 1, 2, 1, 3].map(|slot| (slot, None));
        assert_eq!(victims(CachePolicy::Lru, &uses), [0, 2, 1, 3]);
        assert_eq!(victims(CachePolicy::Lfu, &uses), [2, 3, 1, 0]);
        let lookahead = [(0, Some(4)), (1, Some(9)), (2, None), (0, Some(20)), (3, Some(6))];
        assert_eq!(victims(CachePolicy::Lookahead, &lookahead), [2, 0, 1, 3]);
    }

    #[test]
    fn lru_keeps_its_order_in_bounded_room() {
        let mut eviction = Eviction::new(CachePolicy::Lru, 4);
        for step in 1..1000 {
            eviction.touch(if step < 3 { step as u32 + 1 } else { step as u32 % 2 }, step, None);
            eviction.end_planning();
            assert!(eviction.queue.len() <= 16);
        }
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| eviction.choose(|_| false))), [2, 3, 0, 1]);
    }

    #[test]
    fn lfuopt_pins_a_row_at_its_tenth_hit() {
        let uses = [vec![(0, None); 11], vec![(1, None); 10]].concat();
        assert_eq!(victims(CachePolicy::LfuOpt, &uses), [1]);
        assert_eq!(victims(CachePolicy::Lfu, &uses), [1, 0]);
    }

    #[test]
    fn a_needed_row_is_passed_over_but_not_forgotten() {
        let mut eviction = Eviction::new(CachePolicy::Lru, 4);
        (0..2).for_each(|slot| eviction.touch(slot, u64::from(slot) + 1, None));
        assert_eq!([(); 2].map(|()| eviction.choose(|slot| slot == 0)), [Some(1), None]);
        eviction.end_planning();
        assert_eq!(eviction.choose(|_| false), Some(0));
    }
}
