//! Each row's count of updates, and the notices that tell caches which of their copies are stale.

use std::collections::{TryReserveError, VecDeque};

use sparsemill_proto::wire::{Notices, Staleness};

/// The most notices that a table keeps, and that one reply lists.
pub const MAX_NOTICES: usize = 1 << 16;

#[derive(Clone, Copy, Default)]
struct Count {
    updates: u32,
    since_notice: u32,
}

/// It takes no memory until a client asks for counts.
#[derive(Default)]
pub struct UpdateCounts {
    /// By slot.
    counts: Vec<Count>,
    /// The keys of the latest notices, and how many there have been in all.
    notices: VecDeque<u64>,
    issued: u64,
}

impl UpdateCounts {
    pub fn bytes_for(rows: usize) -> u64 {
        (rows * size_of::<Count>() + rows.min(MAX_NOTICES) * size_of::<u64>()) as u64
    }

    pub fn rows(&self) -> usize {
        self.counts.len()
    }

    pub fn grow(&mut self, rows: usize) -> Result<(), TryReserveError> {
        self.counts.try_reserve(rows.saturating_sub(self.counts.len()))?;
        self.counts.resize(rows.max(self.counts.len()), Count::default());
        Ok(())
    }

    /// A key that has no row has had none.
    pub fn of(&self, slot: u32) -> u32 {
        self.counts.get(slot as usize).map_or(0, |count| count.updates)
    }

    /// The row has left its slot, and its count starts anew. A copy that has relied on notices gets one.
    pub fn forget(&mut self, key: u64, slot: u32) {
        let count = self.counts.get_mut(slot as usize).map(std::mem::take).unwrap_or_default();
        if count.updates >= Staleness::UPDATES_PER_MISSING_UPDATE {
            self.notify(key);
        }
    }

    pub fn add(&mut self, key: u64, slot: u32, updates: u32, staleness: Staleness) {
        let count = &mut self.counts[slot as usize];
        // The oldest copy that has had no notice is from the time of the last one.
        let limit = staleness.limit(count.updates - count.since_notice);
        count.updates = count.updates.saturating_add(updates);
        count.since_notice = count.since_notice.saturating_add(updates);
        if count.since_notice <= limit {
            return;
        }
        count.since_notice = 0;
        if staleness.gets_notices(count.updates) {
            self.notify(key);
        }
    }

    fn notify(&mut self, key: u64) {
        if self.notices.len() >= self.counts.len().min(MAX_NOTICES) {
            self.notices.pop_front();
        }
        self.notices.push_back(key);
        self.issued += 1;
    }

    /// The notices after the first `since`, unless they are more than `most` or no longer kept.
    pub fn notices(&self, since: u64, most: usize) -> Notices {
        let (next, kept) = (self.issued, self.notices.len());
        match next.checked_sub(since).filter(|&new| new <= kept.min(most) as u64) {
            Some(new) => {
                let keys = self.notices.range(kept - new as usize..).copied().collect();
                Notices { keys, all: false, next }
            }
            None => Notices { keys: Vec::new(), all: true, next },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STALENESS: Staleness = Staleness { bound: 8, writers: 3 };

    #[test]
    fn a_notice_comes_as_soon_as_a_copy_can_lack_more_than_the_limit() {
        let mut counts = UpdateCounts::default();
        counts.grow(1).unwrap();
        let noticed = Vec::from_iter((1..=110).filter(|_| {
            let since = counts.issued;
            counts.add(7, 0, 1, STALENESS);
            counts.notices(since, 1).keys == [7]
        }));
        // Below 30 updates the limit is under 3, and from 80 on it is the bound.
        assert_eq!(noticed, [32, 36, 40, 45, 50, 56, 62, 69, 76, 84, 93, 102]);
    }

    #[test]
    fn a_client_that_is_too_far_behind_hears_that_all_rows_are_stale() {
        let mut counts = UpdateCounts::default();
        counts.grow(2).unwrap();
        [5, 6, 5].into_iter().for_each(|key| counts.add(key, key as u32 - 5, 100, STALENESS));
        assert_eq!(counts.notices(1, 9), Notices { keys: vec![6, 5], all: false, next: 3 });
        assert_eq!(counts.notices(3, 0), Notices { keys: vec![], all: false, next: 3 });
        for (since, most) in [(0, 9), (1, 1), (4, 9)] {
            assert_eq!(counts.notices(since, most), Notices { keys: vec![], all: true, next: 3 });
        }
    }
}
