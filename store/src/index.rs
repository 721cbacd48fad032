//! Maps any `u64` key to a slot, with one cache miss that can be prefetched.

use bytemuck::{Pod, Zeroable};
use sparsemill_core::random::{mix, scale_below};
use sparsemill_core::{Failure, Result};
use sparsemill_kernels::{Pages, prefetch};

/// Twelve bytes. No key is set aside to mean "empty".
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(4))]
struct Bucket {
    key: u64,
    /// One more than the slot, or 0 where empty.
    number: u32,
}

const PREFETCH_KEYS_AHEAD: usize = 24;
const REHASH_RUN_BUCKETS: usize = 1 << 20;

/// Below this many keys, collisions cost more than memory does.
const SMALL_INDEX_KEYS: usize = 1 << 18;

/// Open addressing with linear probing.
pub struct KeyIndex {
    buckets: Pages<Bucket>,
    /// In a small index, each low key's `number` again, by key. Most tables number their rows from 0,
    /// and this finds those with no hash and no probe.
    low_keys: Pages<u32>,
    count: usize,
}

impl KeyIndex {
    /// What [`find_all`](Self::find_all) gives for a key that has no slot.
    pub const ABSENT: u32 = u32::MAX;
    /// What a key takes in a large index that has just grown.
    pub const BYTES_PER_KEY: usize = size_of::<Bucket>() * 7 / 4;

    pub fn new() -> Result<Self> {
        Ok(Self { buckets: Pages::zeros(256)?, low_keys: Pages::zeros(0)?, count: 0 })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Each key and its slot, in no useful order.
    pub fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.buckets.iter().filter_map(|bucket| Some((bucket.key, bucket.number.checked_sub(1)?)))
    }

    /// The keys whose [`Self::hash_of`] is in one of `parts` equal ranges, in no useful order. They lie
    /// together, so listing all the parts takes as long as listing the index once.
    pub fn part(&self, part: u64, parts: u64) -> impl Iterator<Item = u64> {
        let len = self.buckets.len();
        let place = |part: u64| (u128::from(part) * len as u128 / u128::from(parts)) as usize;
        let (start, last_home) = (place(part), place(part + 1));
        let buckets = (start..start + len).map(move |at| (at, self.buckets[at % len]));
        let near = buckets.take_while(move |(at, bucket)| *at <= last_home || bucket.number != 0);
        let keys = near.filter(|(_, bucket)| bucket.number != 0).map(|(_, bucket)| bucket.key);
        keys.filter(move |&key| scale_below(Self::hash_of(key), parts) == part)
    }

    /// Puts keys in the order of their hashes, which is nearly the order in which `part` gives them.
    pub fn sort_by_hash(keys: &mut [u64]) {
        keys.sort_by_cached_key(|&key| Self::hash_of(key));
    }

    /// No two keys have the same.
    #[inline]
    pub fn hash_of(key: u64) -> u64 {
        mix(key)
    }

    /// Forgets every key, and keeps the room.
    pub fn clear(&mut self) {
        if std::mem::take(&mut self.count) > 0 {
            self.buckets.fill(Bucket::zeroed());
            self.low_keys.fill(0);
        }
    }

    /// Makes room for `more` new keys.
    pub fn reserve(&mut self, more: usize) -> Result<()> {
        let needed = self.count + more;
        if needed >= Self::ABSENT as usize {
            return Err(Failure::run("a process holds under 2^32 rows of a table; add servers"));
        }
        let is_small = needed < SMALL_INDEX_KEYS;
        let (least, ample) =
            if is_small { (needed * 2, needed * 3) } else { (needed * 5 / 4, needed * 7 / 4) };
        if self.buckets.len() < least {
            let (buckets, low_keys) =
                (Pages::zeros(ample)?, Pages::zeros(2 * ample * usize::from(is_small))?);
            let mut old = std::mem::replace(&mut self.buckets, buckets);
            self.low_keys = low_keys;
            // Keys keep their order, so the old pages can go as fast as the new ones are touched.
            while !old.is_empty() {
                let rest = old.len().saturating_sub(REHASH_RUN_BUCKETS);
                for bucket in old[rest..].iter().filter(|bucket| bucket.number != 0) {
                    let at = search(&self.buckets, bucket.key);
                    self.buckets[at] = *bucket;
                    set_low_key(&mut self.low_keys, bucket.key, bucket.number);
                }
                old.truncate(rest);
            }
        }
        Ok(())
    }

    #[inline]
    pub fn find(&self, key: u64) -> Option<u32> {
        self.buckets[search(&self.buckets, key)].number.checked_sub(1)
    }

    #[inline]
    pub fn prefetch(&self, key: u64) {
        prefetch_home(&self.buckets, key);
    }

    /// Appends the slot of each key to `slots`.
    pub fn find_all(&self, keys: &[impl Copy + Into<u64>], slots: &mut Vec<u32>) {
        let (buckets, low_keys) = (&*self.buckets, &*self.low_keys);
        if keys.iter().all(|&key| key.into() < low_keys.len() as u64) {
            return slots
                .extend(keys.iter().map(|&key| low_keys[key.into() as usize].wrapping_sub(1)));
        }
        slots.extend(keys.iter().enumerate().map(|(at, &key)| {
            if let Some(&ahead) = keys.get(at + PREFETCH_KEYS_AHEAD) {
                prefetch_home(buckets, ahead.into());
            }
            buckets[search(buckets, key.into())].number.wrapping_sub(1)
        }));
    }

    /// Returns the slot that `key` had. Room must have been reserved.
    #[inline]
    pub fn insert(&mut self, key: u64, slot: u32) -> Option<u32> {
        let at = search(&self.buckets, key);
        let old = std::mem::replace(&mut self.buckets[at], Bucket { key, number: slot + 1 });
        set_low_key(&mut self.low_keys, key, slot + 1);
        self.count += usize::from(old.number == 0);
        old.number.checked_sub(1)
    }

    pub fn remove(&mut self, key: u64) {
        set_low_key(&mut self.low_keys, key, 0);
        let buckets = &mut *self.buckets;
        let mut hole = search(buckets, key);
        self.count -= usize::from(buckets[hole].number != 0);
        // Moves back each later key that a search would no longer reach across the hole.
        let mut at = hole;
        while buckets[at].number != 0 {
            let distance =
                |from: usize| if from <= at { at - from } else { at + buckets.len() - from };
            if distance(home(buckets, buckets[at].key)) >= distance(hole) {
                buckets[hole] = buckets[at];
                hole = at;
            }
            at = after(buckets, at);
        }
        buckets[hole].number = 0;
    }
}

#[inline]
fn set_low_key(low_keys: &mut [u32], key: u64, number: u32) {
    if key < low_keys.len() as u64 {
        low_keys[key as usize] = number;
    }
}

#[inline]
fn home(buckets: &[Bucket], key: u64) -> usize {
    scale_below(KeyIndex::hash_of(key), buckets.len() as u64) as usize
}

#[inline]
fn prefetch_home(buckets: &[Bucket], key: u64) {
    // A probe often runs on into the next cache line.
    let home = buckets.as_ptr().wrapping_add(home(buckets, key));
    prefetch(home);
    prefetch(home.wrapping_add(3));
}

#[inline]
fn after(buckets: &[Bucket], at: usize) -> usize {
    if at + 1 == buckets.len() { 0 } else { at + 1 }
}

/// The bucket that holds `key`, or the empty one where it belongs.
#[inline]
fn search(buckets: &[Bucket], key: u64) -> usize {
    let mut at = home(buckets, key);
    while buckets[at].number != 0 && { buckets[at].key } != key {
        at = after(buckets, at);
    }
    at
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use sparsemill_core::random::Stream;

    use super::*;

    #[test]
    fn agrees_with_a_hash_map_through_inserts_and_removals() {
        for (keys, operations) in [(200, 50_000), (1_500_000, 2_500_000)] {
            let (mut index, mut map) = (KeyIndex::new().unwrap(), HashMap::new());
            let stream = Stream::new(1, "index");
            for operation in 0..operations {
                let key = u64::from(stream.below(operation.into(), keys)).wrapping_sub(100);
                if stream.fork(1).below(operation.into(), 5) == 0 {
                    index.remove(key);
                    map.remove(&key);
                } else {
                    index.reserve(1).unwrap();
                    assert_eq!(index.insert(key, operation), map.insert(key, operation));
                }
            }
            assert_eq!(index.count(), map.len());
            assert!(map.iter().all(|(&key, &slot)| index.find(key) == Some(slot)));
            let low = Vec::from_iter(0..u64::from(keys) - 100);
            let find_low = |index: &KeyIndex| {
                let mut slots = Vec::new();
                index.find_all(&low, &mut slots);
                slots.into_iter()
            };
            let slot_of = |key| map.get(key).copied().unwrap_or(KeyIndex::ABSENT);
            assert!(find_low(&index).eq(low.iter().map(slot_of)));
            assert_eq!(index.low_keys.len() > low.len(), keys == 200);

            let (mut expected, mut entries) =
                (Vec::from_iter(map), Vec::from_iter(index.entries()));
            expected.sort_unstable();
            entries.sort_unstable();
            assert!(entries == expected);
            for parts in [1, 7, 1000] {
                let mut listed =
                    Vec::from_iter((0..parts).flat_map(|part| index.part(part, parts)));
                listed.sort_unstable();
                assert!(listed.into_iter().eq(expected.iter().map(|(key, _)| *key)));
            }
            index.clear();
            assert!(find_low(&index).all(|slot| slot == KeyIndex::ABSENT));
        }
    }
}
