//! Numbers the distinct values of a batch in order of first appearance.

/// The hash table is sized by the batch and not by the embedding table, so it stays in cache.
/// Aligned so that the threads' own, side by side in an array, share no cache line.
#[derive(Clone, Default)]
#[repr(align(128))]
pub struct Distinct<T = u32> {
    /// One more than a place in `values`, or 0 where empty.
    buckets: Vec<u32>,
    shift: u32,
    values: Vec<T>,
}

impl<T: Copy + Eq + Into<u64>> Distinct<T> {
    /// Forgets everything, and makes room for `most` distinct values.
    pub fn reset(&mut self, most: usize) {
        // Sparse while that is cheap, since each collision is a mispredicted branch.
        let buckets = (most * if most <= 1 << 12 { 8 } else { 2 }).next_power_of_two().max(2);
        self.buckets.clear();
        self.buckets.resize(buckets, 0);
        self.shift = 64 - buckets.trailing_zeros();
        self.values.clear();
    }

    /// The place of `value`, or the empty bucket where it belongs.
    #[inline(always)]
    fn search(&self, value: T) -> Result<u32, usize> {
        let mut at = (value.into().wrapping_mul(0x9E37_79B9_7F4A_7C15) >> self.shift) as usize;
        loop {
            match self.buckets[at].checked_sub(1) {
                None => return Err(at),
                Some(place) if self.values[place as usize] == value => return Ok(place),
                Some(_) => at = (at + 1) & (self.buckets.len() - 1),
            }
        }
    }

    #[inline(always)]
    pub fn find(&self, value: T) -> Option<u32> {
        self.search(value).ok()
    }

    /// The place of `value` among the distinct values, which is their count if it is new.
    #[inline(always)]
    pub fn place(&mut self, value: T) -> u32 {
        let at = match self.search(value) {
            Ok(place) => return place,
            Err(empty) => empty,
        };
        assert!(self.values.len() + 1 < self.buckets.len(), "more values than `reset` was told of");
        self.values.push(value);
        self.buckets[at] = self.values.len() as u32;
        self.values.len() as u32 - 1
    }

    /// Starts afresh with `values`, and sets `places` to the place of each.
    pub fn index(&mut self, values: &[T], places: &mut Vec<u32>) {
        self.reset(values.len());
        places.clear();
        places.extend(values.iter().map(|&value| self.place(value)));
    }

    #[inline]
    pub fn values(&self) -> &[T] {
        &self.values
    }
}
