//! A list, sorted by its values' owners: the threads that are to take them, or a shared slab's locks.

/// Neighbouring slots have one owner until they fill this much, so that threads seldom share a cache line.
const RUN_FLOATS: usize = 32;

#[derive(Clone, Default)]
#[repr(align(128))]
pub struct ByOwner<T = u32> {
    /// Each value's index in the list, and the value.
    values: Vec<(u32, T)>,
    /// Where each owner's values end.
    ends: Vec<u32>,
    /// If the values are slots, that of their rows.
    stride: usize,
}

impl<T: Copy + Default> ByOwner<T> {
    /// It keeps the order of each owner's values.
    pub fn sort_by(&mut self, list: &[T], owners: usize, owner_of: impl Fn(T) -> usize) {
        let Self { values, ends, stride } = self;
        // A shared slab must refuse a list that has been sorted by another rule.
        *stride = 0;
        ends.clear();
        if owners == 1 {
            values.clear();
            values.extend((0..list.len() as u32).zip(list.iter().copied()));
            return ends.push(list.len() as u32);
        }
        ends.resize(owners, 0);
        values.resize(list.len(), Default::default());
        let (values, ends) = (&mut values[..], &mut ends[..]);
        list.iter().for_each(|&value| ends[owner_of(value)] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for (index, &value) in list.iter().enumerate() {
            let end = &mut ends[owner_of(value)];
            values[*end as usize] = (index as u32, value);
            *end += 1;
        }
    }

    #[inline]
    pub fn of(&self, owner: usize) -> &[(u32, T)] {
        let start = owner.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.values[start as usize..self.ends[owner] as usize]
    }
}

impl ByOwner {
    /// A slot's owner depends on nothing but the slot and these two sizes.
    pub(crate) fn sort(&mut self, slots: &[u32], stride: usize, owners: usize) {
        let shift = RUN_FLOATS.div_ceil(stride).next_power_of_two().trailing_zeros();
        // Multiples of √2 spread any range of runs evenly, and need no division. With the golden ratio,
        // which `Distinct` hashes by, all of an owner's slots would crowd into a few of its buckets.
        let fraction = |slot: u32| u64::from((slot >> shift).wrapping_mul(0x6A09_E667));
        self.sort_by(slots, owners, |slot| ((fraction(slot) * owners as u64) >> 32) as usize);
        self.stride = stride;
    }

    pub(crate) fn is_for(&self, stride: usize, owners: usize) -> bool {
        (self.stride, self.ends.len()) == (stride, owners)
    }
}
