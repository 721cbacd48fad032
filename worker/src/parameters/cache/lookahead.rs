//! For each use of a row in the known steps, when the row is used next.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use sparsemill_core::Result;
use sparsemill_store::KeyIndex;

/// Uses are numbered modulo this, which is more than are ever known at once.
const NUMBERS: u32 = 1 << 31;

pub struct Lookahead {
    /// For each known use, in order, the step of the same row's next one.
    next_uses: VecDeque<Option<NonZeroU64>>,
    /// The number of the first of those.
    first: u32,
    /// The number of each row's last known use.
    last_uses: KeyIndex,
    known_until: u64,
}

impl Lookahead {
    pub fn new() -> Result<Self> {
        Ok(Self {
            next_uses: VecDeque::new(),
            first: 0,
            last_uses: KeyIndex::new()?,
            known_until: 0,
        })
    }

    pub fn knows(&self, step: u64) -> bool {
        step <= self.known_until
    }

    /// Takes in the next step, and reports its rows that no known step uses earlier.
    pub fn learn(&mut self, step: u64, keys: &[u64], mut first_use: impl FnMut(u64)) -> Result<()> {
        self.known_until = step;
        self.last_uses.reserve(keys.len())?;
        for &key in keys {
            let number = (self.first + self.next_uses.len() as u32) % NUMBERS;
            match self.last_uses.insert(key, number) {
                Some(last) => {
                    self.next_uses[(last.wrapping_sub(self.first) % NUMBERS) as usize] =
                        NonZeroU64::new(step);
                }
                None => first_use(key),
            }
            self.next_uses.push_back(None);
        }
        Ok(())
    }

    /// Passes the earliest known use, which is of `key`, and returns the step of its next one.
    pub fn pass(&mut self, key: u64) -> Option<u64> {
        self.first = (self.first + 1) % NUMBERS;
        let next_use = self.next_uses.pop_front().flatten();
        if next_use.is_none() {
            self.last_uses.remove(key);
        }
        next_use.map(u64::from)
    }

    /// The steps known beyond a step range were empty, and will be announced again.
    pub fn end_range(&mut self) {
        self.known_until = 0;
    }
}
