//! Some items, as a bitmap over the catalogue.

pub struct ItemSet(Vec<u64>);

impl ItemSet {
    pub fn new(items: u32) -> Self {
        Self(vec![0; items.div_ceil(64) as usize])
    }

    #[inline]
    pub fn contains(&self, item: u32) -> bool {
        self.0[item as usize / 64] >> (item % 64) & 1 == 1
    }

    /// Returns whether it was absent.
    #[inline]
    pub fn insert(&mut self, item: u32) -> bool {
        let is_new = !self.contains(item);
        self.insert_all(&[item]);
        is_new
    }

    pub fn words(&self) -> &[u64] {
        &self.0
    }

    #[inline]
    pub fn insert_all(&mut self, items: &[u32]) {
        items.iter().for_each(|&item| self.0[item as usize / 64] |= 1 << (item % 64));
    }

    #[inline]
    pub fn remove_all(&mut self, items: &[u32]) {
        items.iter().for_each(|&item| self.0[item as usize / 64] &= !(1 << (item % 64)));
    }
}
