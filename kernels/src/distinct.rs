//! Numbers the distinct values of a batch in order of first appearance.

use std::hint::select_unpredictable;

/// The hash table is sized by the batch and not by the embedding table, so it stays in cache.
/// Aligned so that the threads' own, side by side in an array, share no cache line.
#[derive(Clone, Default)]
#[repr(align(128))]
pub struct Distinct<T = u32> {
    /// A value's number, which is one more than its place, or 0 where empty.
    buckets: Vec<u32>,
    shift: u32,
    /// By number, with one to spare at each end.
    values: Vec<T>,
    len: u32,
}

impl<T: Copy + Default + Into<u64>> Distinct<T> {
    /// Forgets everything, and makes room for `most` distinct values. More than that panic.
    pub fn reset(&mut self, most: usize) {
        // Sparse while that is cheap, since each collision is a mispredicted branch.
        let buckets = (most * if most <= 1 << 12 { 8 } else { 2 }).next_power_of_two().max(2);
        self.buckets.clear();
        self.buckets.resize(buckets, 0);
        self.shift = 64 - buckets.trailing_zeros();
        self.values.resize(most + 2, T::default());
        self.len = 0;
    }

    #[inline(always)]
    pub fn find(&self, value: T) -> Option<u32> {
        search((&self.buckets, self.shift), &self.values, value).1.checked_sub(1)
    }

    /// The place of `value` among the distinct values, which is their count if it is new.
    #[inline(always)]
    pub fn place(&mut self, value: T) -> u32 {
        place((&mut self.buckets, self.shift), (&mut self.values, &mut self.len), value)
    }

    /// Appends the place of each of `values` to `places`.
    pub fn place_all(&mut self, values: impl ExactSizeIterator<Item = T>, places: &mut Vec<u32>) {
        let (start, mut len) = (places.len(), self.len);
        places.resize(start + values.len(), 0);
        let (buckets, shift, known) = (&mut self.buckets[..], self.shift, &mut self.values[..]);
        for (to, value) in places[start..].iter_mut().zip(values) {
            *to = place((buckets, shift), (known, &mut len), value);
        }
        self.len = len;
    }

    /// Starts afresh with `values`, and sets `places` to the place of each.
    pub fn index(&mut self, values: &[T], places: &mut Vec<u32>) {
        self.reset(values.len());
        places.clear();
        self.place_all(values.iter().copied(), places);
    }

    #[inline]
    pub fn values(&self) -> &[T] {
        self.values.get(1..1 + self.len as usize).unwrap_or_default()
    }
}

/// The bucket that has `value` or where it belongs, and the number in it. Whether a value is new
/// cannot be predicted, so only a collision takes a branch.
#[inline(always)]
fn search<T: Copy + Into<u64>>(
    (buckets, shift): (&[u32], u32),
    values: &[T],
    value: T,
) -> (usize, u32) {
    let mut at = (value.into().wrapping_mul(0x9E37_79B9_7F4A_7C15) >> shift) as usize;
    loop {
        let number = buckets[at];
        if (values[number as usize].into() ^ value.into()).min(number.into()) == 0 {
            return (at, number);
        }
        at = (at + 1) & (buckets.len() - 1);
    }
}

#[inline(always)]
fn place<T: Copy + Into<u64>>(
    (buckets, shift): (&mut [u32], u32),
    (values, len): (&mut [T], &mut u32),
    value: T,
) -> u32 {
    let (at, number) = search((buckets, shift), values, value);
    values[*len as usize + 1] = value;
    *len += u32::from(number == 0);
    buckets[at] = select_unpredictable(number == 0, *len, number);
    buckets[at] - 1
}

#[cfg(test)]
mod tests {
    use sparsemill_core::random::Stream;

    use super::*;

    #[test]
    fn values_are_numbered_as_they_first_appear() {
        let (mut distinct, mut places) = (Distinct::default(), Vec::new());
        for (len, bound) in [(0, 1), (1, 1), (5000, 3000), (9, 4), (600, u32::MAX)] {
            let values = Vec::from_iter((0..len).map(|at| Stream::new(1, "d").below(at, bound)));
            let mut expected = Vec::new();
            distinct.index(&values, &mut places);
            for (value, &place) in values.iter().zip(&places) {
                if !expected.contains(value) {
                    expected.push(*value);
                }
                assert_eq!(
                    (expected[place as usize], distinct.find(*value)),
                    (*value, Some(place))
                );
            }
            assert_eq!((distinct.values(), distinct.find(bound)), (&expected[..], None));
            assert_eq!(distinct.find(0).is_some(), expected.contains(&0));
        }
    }
}
