//! Numbers the distinct values of a batch in order of first appearance.

/// The hash table is sized by the batch and not by the embedding table, so it stays in cache.
#[derive(Clone, Default)]
pub struct Distinct {
    /// One more than a place in `values`, or 0 where empty.
    buckets: Vec<u32>,
    shift: u32,
    values: Vec<u32>,
}

impl Distinct {
    /// Forgets everything, and makes room for `most` distinct values.
    pub fn reset(&mut self, most: usize) {
        // Sparse while that is cheap, since each collision is a mispredicted branch.
        let buckets = (most * if most <= 1 << 12 { 8 } else { 2 }).next_power_of_two().max(2);
        self.buckets.clear();
        self.buckets.resize(buckets, 0);
        self.shift = 64 - buckets.trailing_zeros();
        self.values.clear();
    }

    /// The place of `value` among the distinct values, which is their count if it is new.
    #[inline(always)]
    pub fn place(&mut self, value: u32) -> u32 {
        let mut at = (u64::from(value).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> self.shift) as usize;
        loop {
            match self.buckets[at].checked_sub(1) {
                None => break,
                Some(place) if self.values[place as usize] == value => return place,
                Some(_) => at = (at + 1) & (self.buckets.len() - 1),
            }
        }
        assert!(self.values.len() + 1 < self.buckets.len(), "more values than `reset` was told of");
        self.values.push(value);
        self.buckets[at] = self.values.len() as u32;
        self.values.len() as u32 - 1
    }

    /// Starts afresh with `values`, and sets `places` to the place of each.
    pub fn index(&mut self, values: &[u32], places: &mut Vec<u32>) {
        self.reset(values.len());
        places.clear();
        places.extend(values.iter().map(|&value| self.place(value)));
    }

    #[inline]
    pub fn values(&self) -> &[u32] {
        &self.values
    }
}
