//! Maps any `u64` key to a slot, with one cache miss that can be prefetched.

use bytemuck::{Pod, Zeroable};
use sparsemill_core::Failure;
use sparsemill_core::random::{mix, scale_below};
use sparsemill_kernels::{Pages, prefetch};

/// Twelve bytes. No key is set aside to mean "empty".
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(4))]
struct Bucket {
    key: u64,
    /// One more than the slot, or 0 where empty.
    number: u32,
}

/// Slots are given out in order, and never taken back.
pub struct KeyIndex {
    buckets: Pages<Bucket>,
    len: usize,
}

impl KeyIndex {
    pub fn new() -> Result<Self, Failure> {
        Ok(Self { buckets: Pages::zeros(256)?, len: 0 })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Makes room for `more` new keys, keeping at least a fifth of the buckets empty.
    pub fn reserve(&mut self, more: usize) -> Result<(), Failure> {
        let needed = self.len + more;
        if needed >= u32::MAX as usize {
            return Err(Failure::run("a server holds under 2^32 rows of a table; add servers"));
        }
        if needed * 5 > self.buckets.len() * 4 {
            // A small index stays sparse, since there collisions cost more than memory does.
            let buckets = if needed < 1 << 20 { needed * 4 } else { needed * 7 / 4 };
            let old = std::mem::replace(&mut self.buckets, Pages::zeros(buckets)?);
            for bucket in old.iter().filter(|bucket| bucket.number != 0) {
                *self.bucket_for(bucket.key) = *bucket;
            }
        }
        Ok(())
    }

    #[inline]
    pub fn prefetch(&self, key: u64) {
        prefetch(self.buckets.as_ptr().wrapping_add(self.home(key)));
    }

    /// The slot of `key`, and whether it is new. Room must have been reserved.
    #[inline]
    pub fn find_or_insert(&mut self, key: u64) -> (u32, bool) {
        let next = self.len as u32;
        let bucket = self.bucket_for(key);
        if bucket.number != 0 {
            return (bucket.number - 1, false);
        }
        *bucket = Bucket { key, number: next + 1 };
        self.len += 1;
        (next, true)
    }

    #[inline]
    fn home(&self, key: u64) -> usize {
        scale_below(mix(key), self.buckets.len() as u64) as usize
    }

    /// The bucket that holds `key`, or the empty one where it belongs.
    #[inline]
    fn bucket_for(&mut self, key: u64) -> &mut Bucket {
        let mut at = self.home(key);
        let buckets = &mut *self.buckets;
        while buckets[at].number != 0 && { buckets[at].key } != key {
            at = if at + 1 == buckets.len() { 0 } else { at + 1 };
        }
        &mut buckets[at]
    }
}
