//! Counts how often the keys that have no row have been seen, in bounded memory.

use sparsemill_core::Result;

use crate::checkpoint::{Draft, Record, SavedRows};
use crate::{KeyIndex, TableSpec};

/// Two generations of this many keys take at most 88 MB.
const GENERATION_KEYS: usize = 1 << 21;

/// When the young generation is full, the old one is forgotten and the young one takes its place.
/// So a count can be too low, but unlike a sketch's it is never too high.
pub struct Sightings {
    /// The young and the old, each with a count in the place of a slot.
    generations: [KeyIndex; 2],
    capacity: usize,
    min_count: u32,
    /// In a checkpoint they are a table with one column: the count, negated in the old generation.
    saved_as: TableSpec,
}

impl Sightings {
    /// What a checkpoint adds to the name of their table.
    pub const NAME_ENDING: &str = ".sightings";

    /// `None` if the table's keys get rows at once.
    pub fn of(table: &TableSpec) -> Result<Option<Self>> {
        let new = || {
            Ok(Self {
                generations: [KeyIndex::new()?, KeyIndex::new()?],
                capacity: GENERATION_KEYS,
                min_count: table.lifetime.min_count,
                saved_as: TableSpec::plain(format!("{}{}", table.name, Self::NAME_ENDING), 1),
            })
        };
        table.lifetime.counts_sightings().then(new).transpose()
    }

    /// Returns whether the key has now earned a row. Its count then starts anew.
    pub fn add(&mut self, key: u64, times: u32) -> Result<bool> {
        let mut count = times;
        for generation in &mut self.generations {
            if let Some(earlier) = generation.find(key) {
                count = count.saturating_add(earlier);
                generation.remove(key);
            }
        }
        if count >= self.min_count {
            return Ok(true);
        }
        if self.generations[0].count() >= self.capacity {
            self.generations.swap(0, 1);
            self.generations[0].clear();
        }
        self.insert(0, key, count).map(|()| false)
    }

    fn insert(&mut self, generation: usize, key: u64, count: u32) -> Result<()> {
        let counts = &mut self.generations[generation];
        counts.reserve(1).map(|()| _ = counts.insert(key, count))
    }

    pub fn save(&self, draft: &mut Draft, row_group: [usize; 2]) -> Result<()> {
        let mut writer = draft.table(&self.saved_as, row_group, true);
        for (counts, sign) in self.generations.iter().zip([1.0, -1.0]) {
            let mut entries = counts.entries();
            entries.try_for_each(|(key, count)| writer.write(key, &[sign * count as f32], 0))?;
        }
        writer.finish()
    }

    pub fn restore(&mut self, saved: &SavedRows, row_group: [usize; 2]) -> Result<()> {
        saved.replay(&self.saved_as.clone(), row_group, |records| {
            records.iter().try_for_each(|record: &Record| {
                let mut count = [0.0];
                record.copy_into(&mut count, &self.saved_as);
                let generation = usize::from(count[0] < 0.0);
                // Fewer processes may have less room than those that counted.
                match self.generations[generation].count() < self.capacity {
                    true => self.insert(generation, record.key, count[0].abs() as u32),
                    false => Ok(()),
                }
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use sparsemill_core::random::Stream;
    use sparsemill_core::settings::Lifetime;

    use super::*;

    #[test]
    fn no_key_gets_a_row_early_and_only_a_full_counter_makes_one_late() {
        let lifetime = Lifetime { min_count: 4, expire_after: 0 };
        for (capacity, is_exact) in [(1000, true), (100, false)] {
            let table = TableSpec { lifetime, ..TableSpec::plain("t", 1) };
            let mut sightings = Sightings { capacity, ..Sightings::of(&table).unwrap().unwrap() };
            let (mut counts, mut late, mut admitted) = (HashMap::<u64, u32>::new(), 0, 0);
            for at in 0..20_000 {
                let key = Stream::new(1, "keys").below(at, 500).into();
                let count = counts.entry(key).or_default();
                *count += 1;
                if sightings.add(key, 1).unwrap() {
                    assert!(std::mem::take(count) >= 4);
                    admitted += 1;
                }
                late += u32::from(*count == 4);
                assert!(sightings.generations.iter().all(|it| it.count() <= capacity));
            }
            assert!(admitted > 100 && (late == 0) == is_exact, "{admitted} {late}");
        }
    }
}
