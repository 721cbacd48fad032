//! A cache of a table that never changes, so that no copy can be stale. Threads share it.

use std::sync::{Mutex, PoisonError, RwLock};

use sparsemill_core::Result;
use sparsemill_core::settings::CachePolicy;
use sparsemill_kernels::Distinct;
use sparsemill_store::KeyIndex;

use super::eviction::Eviction;

/// The key, its place in the index, and its rank for eviction.
const BOOKKEEPING_BYTES: usize = 80;
/// Marks a place among the rows that were fetched for one read.
const FETCHED: u32 = 1 << 31;

pub struct ReadOnlyCache {
    width: usize,
    /// In rows.
    capacity: usize,
    copies: RwLock<Copies>,
    /// With the number of reads so far. `None` if no row is ever evicted.
    eviction: Option<Mutex<(Eviction, u64)>>,
}

struct Copies {
    index: KeyIndex,
    /// By slot.
    keys: Vec<u32>,
    values: Vec<f32>,
}

/// The rows of one read.
#[derive(Clone, Copy)]
pub struct CachedRows<'a> {
    /// Those in the cache, and those that were fetched.
    slabs: [&'a [f32]; 2],
    width: usize,
    /// For each key.
    pub places: &'a [u32],
}

impl<'a> CachedRows<'a> {
    #[inline(always)]
    pub fn row(&self, place: u32) -> &'a [f32] {
        let slab = self.slabs[usize::from(place & FETCHED != 0)];
        &slab[(place & !FETCHED) as usize * self.width..][..self.width]
    }
}

impl ReadOnlyCache {
    pub fn row_bytes(width: usize) -> usize {
        width * size_of::<f32>() + BOOKKEEPING_BYTES
    }

    /// For `capacity` of a table's `rows`. With no capacity, every read fetches its rows.
    pub fn new(policy: CachePolicy, [rows, width]: [usize; 2], capacity: usize) -> Result<Self> {
        let capacity = capacity.min(rows).min(FETCHED as usize);
        let eviction =
            (1..rows).contains(&capacity).then(|| (Eviction::new(policy, capacity), 0).into());
        let values = Vec::with_capacity(capacity * width);
        let copies = Copies { index: KeyIndex::new()?, keys: Vec::new(), values }.into();
        Ok(Self { width, capacity, copies, eviction })
    }

    /// Gives `take` the rows of `keys`. `fetch` is asked for those that the cache lacks, each once,
    /// while other threads go on using it. Returns how many of the keys missed.
    pub fn read(
        &self,
        keys: &[u32],
        fetch: impl Fn(&[u32], &mut [f32]) -> Result<()>,
        take: impl FnOnce(CachedRows),
    ) -> Result<usize> {
        let (mut places, mut missing, mut fetched) = (Vec::new(), Distinct::default(), Vec::new());
        missing.reset(keys.len());
        let mut misses = None;
        // Another thread may evict a row during the fetch, which then takes one more.
        loop {
            let copies = self.copies.read().unwrap_or_else(PoisonError::into_inner);
            places.clear();
            copies.index.find_all(keys, &mut places);
            if misses.is_none() {
                misses = Some(places.iter().filter(|&&slot| slot == KeyIndex::ABSENT).count());
                self.touch(&places);
            }
            for (place, &key) in places.iter_mut().zip(keys).filter(|it| *it.0 == KeyIndex::ABSENT)
            {
                *place = FETCHED | missing.place(key);
            }
            let have = fetched.len() / self.width;
            if have == missing.values().len() {
                take(CachedRows {
                    slabs: [&copies.values, &fetched],
                    width: self.width,
                    places: &places,
                });
                break;
            }
            drop(copies);
            fetched.resize(missing.values().len() * self.width, 0.0);
            fetch(&missing.values()[have..], &mut fetched[have * self.width..])?;
        }
        if self.capacity > 0 && !fetched.is_empty() {
            self.admit(missing.values(), &fetched)?;
        }
        Ok(misses.unwrap_or(0))
    }

    fn touch(&self, slots: &[u32]) {
        let Some(mut guard) = self.eviction.as_ref().and_then(|it| it.lock().ok()) else { return };
        let (eviction, reads) = &mut *guard;
        *reads += 1;
        let hits = slots.iter().filter(|&&slot| slot != KeyIndex::ABSENT);
        hits.for_each(|&slot| eviction.touch(slot, *reads, None));
    }

    fn admit(&self, new_keys: &[u32], rows: &[f32]) -> Result<()> {
        let mut copies = self.copies.write().unwrap_or_else(PoisonError::into_inner);
        let mut guard = self.eviction.as_ref().and_then(|it| it.lock().ok());
        let Copies { index, keys, values } = &mut *copies;
        index.reserve(new_keys.len().min(self.capacity - keys.len() + 1))?;
        let mut known = Vec::new();
        index.find_all(new_keys, &mut known);
        let new = new_keys.iter().zip(rows.chunks(self.width)).zip(known);
        for ((&key, row), _) in new.filter(|(_, slot)| *slot == KeyIndex::ABSENT) {
            let slot = if keys.len() < self.capacity {
                keys.push(key);
                values.extend_from_slice(row);
                keys.len() as u32 - 1
            } else {
                let Some(slot) = guard.as_mut().and_then(|it| it.0.choose(|_| false)) else {
                    break;
                };
                index.remove(std::mem::replace(&mut keys[slot as usize], key).into());
                values[slot as usize * self.width..][..self.width].copy_from_slice(row);
                slot
            };
            index.insert(key.into(), slot);
            if let Some((eviction, reads)) = guard.as_deref_mut() {
                eviction.touch(slot, *reads, None);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use sparsemill_core::random::Stream;

    use super::*;

    #[test]
    fn threads_get_the_right_rows_at_any_capacity_and_a_whole_cache_stops_missing() {
        for (policy, capacity) in [CachePolicy::Lru, CachePolicy::Lfu, CachePolicy::LfuOpt]
            .into_iter()
            .flat_map(|policy| [0, 1, 30, 100].map(|capacity| (policy, capacity)))
        {
            let cache = &ReadOnlyCache::new(policy, [100, 2], capacity).unwrap();
            let row_of = |key: u32| [key as f32, -(key as f32)];
            let read = move |keys: &[u32]| {
                let fetch = |keys: &[u32], rows: &mut [f32]| {
                    std::thread::yield_now();
                    rows.copy_from_slice(
                        Vec::from_iter(keys.iter().map(|&it| row_of(it))).as_flattened(),
                    );
                    Ok(())
                };
                let check = |rows: CachedRows| {
                    assert!(
                        rows.places
                            .iter()
                            .map(|&at| rows.row(at))
                            .eq(keys.iter().map(|&it| row_of(it)))
                    );
                };
                cache.read(keys, fetch, check).unwrap()
            };
            std::thread::scope(|scope| {
                for stream in (0..4).map(|thread| Stream::new(thread, "reads")) {
                    let keys =
                        move |at| Vec::from_iter((0..40).map(|it| stream.fork(at).below(it, 100)));
                    scope.spawn(move || (0..200).for_each(|at| _ = read(&keys(at))));
                }
            });
            assert_eq!(read(&Vec::from_iter(0..100)), 100 - capacity);
        }
    }
}
