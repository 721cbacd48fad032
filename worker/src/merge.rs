//! Lists the distinct keys of a step's slices. A large step's keys are divided into shards by their
//! lowest bits, so that each thread can merge one shard, and plan that shard's pulls.

use std::ops::Range;

use sparsemill_kernels::{ByOwner, Distinct, Team};

use crate::model::Table;

/// With fewer, waking the threads would take longer than their share of the keys.
const MIN_KEYS_PER_SHARD: usize = 1024;

/// Into how many shards a table's keys are divided. It is a power of two.
pub fn shards_for(table: &Table, threads: usize) -> usize {
    let keys = table.step_keys.min(table.rows as usize);
    1 << (keys / MIN_KEYS_PER_SHARD).clamp(1, threads).ilog2()
}

/// Where a shard's keys or slots are, in a list that is in the order of its `shards`.
pub fn range_of_shard(list: &[impl Copy + Into<u64>], shard: usize, shards: usize) -> Range<usize> {
    let end = |shard| list.partition_point(|&key| shard_of(key, shards) < shard);
    if shards == 1 { 0..list.len() } else { end(shard)..end(shard + 1) }
}

/// Gives `slots` a place for each of `keys`, and divides those places by shard.
pub fn slots_by_shard<'a>(
    slots: &'a mut Vec<u32>,
    keys: &'a [u64],
    shards: usize,
) -> impl Iterator<Item = &'a mut [u32]> {
    slots.resize(keys.len(), 0);
    let mut rest = &mut slots[..];
    (0..shards).map_while(move |at| rest.split_off_mut(..range_of_shard(keys, at, shards).len()))
}

#[inline]
pub fn shard_of(key: impl Into<u64>, shards: usize) -> usize {
    key.into() as usize & (shards - 1)
}

#[derive(Default)]
pub struct Merger<K> {
    /// For each list.
    sorted: Vec<ByOwner<K>>,
    shards: Vec<Shard<K>>,
}

#[derive(Default)]
struct Shard<K> {
    keys: Distinct<K>,
    /// Those of the lists' keys in this shard, list after list, and where each list's start.
    places: Vec<u32>,
    starts: Vec<usize>,
    /// Where its keys start among all.
    first: u32,
}

impl<K: Copy + Default + Into<u64> + Send + Sync> Merger<K> {
    /// Sets `merged` to the distinct keys of `lists`, in the order of their shards. Each list has
    /// distinct keys, and gets the place of each in `merged`.
    pub fn merge(
        &mut self,
        lists: &mut [(&[K], &mut Vec<u32>)],
        shards: usize,
        merged: &mut Vec<u64>,
        team: &mut Team,
    ) {
        merged.clear();
        self.shards.resize_with(self.shards.len().max(shards), Shard::default);
        if shards == 1 {
            return self.merge_alone(lists, merged);
        }
        self.sorted.resize_with(lists.len(), ByOwner::default);
        team.each_item(&mut self.sorted, |at, sorted| {
            sorted.sort_by(lists[at].0, shards, |key| shard_of(key, shards));
        });
        let (sorted, shards) = (&self.sorted, &mut self.shards[..shards]);
        team.each_item(shards, |at, Shard { keys, places, starts, .. }| {
            keys.reset(sorted.iter().map(|list| list.of(at).len()).sum());
            places.clear();
            starts.clear();
            for list in sorted {
                starts.push(places.len());
                keys.place_all(list.of(at).iter().map(|&(_, key)| key), places);
            }
        });
        for shard in &mut *shards {
            shard.first = merged.len() as u32;
            merged.extend(shard.keys.values().iter().map(|&key| key.into()));
        }
        team.each_item(lists, |list, (keys, to)| {
            to.resize(keys.len(), 0);
            for (at, Shard { places, starts, first, .. }) in shards.iter().enumerate() {
                for (&(index, _), place) in sorted[list].of(at).iter().zip(&places[starts[list]..])
                {
                    to[index as usize] = first + place;
                }
            }
        });
    }

    fn merge_alone(&mut self, lists: &mut [(&[K], &mut Vec<u32>)], merged: &mut Vec<u64>) {
        lists.iter_mut().for_each(|(_, places)| places.clear());
        if let [(keys, places)] = lists {
            merged.extend(keys.iter().map(|&key| key.into()));
            return places.extend(0..keys.len() as u32);
        }
        let distinct = &mut self.shards[0].keys;
        distinct.reset(lists.iter().map(|(keys, _)| keys.len()).sum());
        lists
            .iter_mut()
            .for_each(|(keys, places)| distinct.place_all(keys.iter().copied(), places));
        merged.extend(distinct.values().iter().map(|&key| key.into()));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use sparsemill_core::random::Stream;

    use super::*;

    #[test]
    fn each_key_is_listed_once_among_its_shards_and_found_by_every_list() {
        let (mut merger, mut team) = (Merger::default(), Team::on_os_threads(5, 3).unwrap());
        for (lists, shards) in [(1, 1), (4, 1), (7, 16), (1, 4), (3, 2)] {
            let draw = |list: u64| {
                let key = |at| u64::MAX - u64::from(Stream::new(list, "keys").below(at, 300));
                Vec::from_iter(BTreeSet::from_iter((0..(list + 1) % 3 * 100).map(key)))
            };
            let keys = Vec::from_iter((0..lists).map(draw));
            let (mut places, mut merged) = (vec![vec![9; 5]; keys.len()], vec![9]);
            let mut lists = Vec::from_iter(keys.iter().map(Vec::as_slice).zip(&mut places));
            merger.merge(&mut lists, shards, &mut merged, &mut team);
            assert_eq!(merged.len(), BTreeSet::from_iter(keys.concat()).len());
            for (keys, places) in keys.iter().zip(places) {
                assert!(places.iter().map(|&place| &merged[place as usize]).eq(keys));
            }
            let ranges = (0..shards).map(|shard| (shard, range_of_shard(&merged, shard, shards)));
            let listed = ranges.flat_map(|(shard, range)| range.map(move |_| shard));
            assert!(listed.eq(merged.iter().map(|&key| shard_of(key, shards))));
        }
    }
}
