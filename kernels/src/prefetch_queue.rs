//! Fetches rows in between blocks of arithmetic.

use crate::prefetch::{each_line, prefetch_for_later};
use crate::rows::Rows;

const ROWS_LOCATED_AT_ONCE: usize = 16;

/// Rows to fetch a few at a time between blocks of arithmetic. A CPU tracks only a couple of
/// dozen misses, so asking for a tile's rows all at once would stall it.
#[derive(Default)]
pub struct PrefetchQueue {
    /// Addresses and lengths in bytes.
    spans: Vec<(usize, usize)>,
    next: usize,
    /// Whether a row's optimizer state is fetched with it, for the update.
    pub with_state: bool,
}

impl PrefetchQueue {
    #[inline(always)]
    pub fn push(&mut self, rows: Rows, slot: u32) {
        let floats = if self.with_state { rows.stride() } else { rows.width() };
        self.spans.push((rows.address(slot), floats * size_of::<f32>()));
    }

    #[inline(always)]
    pub fn fetch_one(&mut self) {
        if let Some(&(address, len)) = self.spans.get(self.next) {
            if self.next.is_multiple_of(ROWS_LOCATED_AT_ONCE) {
                self.locate_pages();
            }
            self.next += 1;
            each_line(address, len, prefetch_for_later);
        }
    }

    /// A prefetch stalls until its page is found, which is slow in a virtual machine. The pages of
    /// prefetches that follow each other closely are looked for together.
    #[inline(never)]
    fn locate_pages(&self) {
        for &(address, len) in self.spans[self.next..].iter().take(ROWS_LOCATED_AT_ONCE) {
            prefetch_for_later(address as *const u8);
            prefetch_for_later((address + len - 1) as *const u8);
        }
    }

    #[inline(always)]
    pub fn fetch_rest(&mut self) {
        while self.next < self.spans.len() {
            self.fetch_one();
        }
        self.spans.clear();
        self.next = 0;
    }
}
