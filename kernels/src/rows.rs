//! Views of a slab: rows of `width` weights, each followed by its optimizer state.

use std::marker::PhantomData;

use crate::prefetch::{each_line, prefetch_bytes, prefetch_for_later};

#[derive(Clone, Copy)]
pub struct Rows<'a> {
    floats: &'a [f32],
    width: usize,
    stride: usize,
}

impl<'a> Rows<'a> {
    pub fn new(floats: &'a [f32], width: usize, stride: usize) -> Self {
        assert!(0 < width && width <= stride);
        Self { floats, width, stride }
    }

    #[inline(always)]
    pub fn width(&self) -> usize {
        self.width
    }

    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.stride
    }

    #[inline(always)]
    pub fn weights(&self, slot: u32) -> &'a [f32] {
        let start = slot as usize * self.stride;
        &self.floats[start..start + self.width]
    }

    #[inline(always)]
    pub fn with_state(&self, slot: u32) -> &'a [f32] {
        let start = slot as usize * self.stride;
        &self.floats[start..start + self.stride]
    }

    /// Where a row is, for prefetching.
    #[inline(always)]
    pub(crate) fn address(&self, slot: u32) -> usize {
        self.floats.as_ptr().wrapping_add(slot as usize * self.stride) as usize
    }

    #[inline(always)]
    pub fn prefetch_for_later(&self, slot: u32) {
        each_line(self.address(slot), self.width * size_of::<f32>(), prefetch_for_later);
    }

    /// Starts loading a row's weights.
    #[inline(always)]
    pub fn prefetch(&self, slot: u32) {
        prefetch_bytes(self.address(slot), self.width * size_of::<f32>());
    }
}

/// The right to change the rows of a slab.
pub struct RowsMut<'a> {
    start: *mut f32,
    len: usize,
    width: usize,
    stride: usize,
    slab: PhantomData<&'a mut [f32]>,
}

// SAFETY: this stands for a `&mut` to floats, and reaches them only through `&mut self`.
unsafe impl Send for RowsMut<'_> {}
// SAFETY: as above; a shared reference reaches the floats only through the unsafe `alias`.
unsafe impl Sync for RowsMut<'_> {}

impl<'a> RowsMut<'a> {
    pub fn new(floats: &'a mut [f32], width: usize, stride: usize) -> Self {
        // SAFETY: the floats are borrowed for `'a`.
        unsafe { Self::from_raw(floats.as_mut_ptr(), floats.len(), width, stride) }
    }

    /// # Safety
    /// The `floats` from `start` on live for `'a`, and nothing else uses a slot that this does.
    pub(crate) unsafe fn from_raw(
        start: *mut f32,
        floats: usize,
        width: usize,
        stride: usize,
    ) -> Self {
        assert!(0 < width && width <= stride);
        Self { start, len: floats / stride, width, stride, slab: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn has(&self, slot: u32) -> bool {
        (slot as usize) < self.len
    }

    /// Starts loading the first `floats` of a row.
    #[inline(always)]
    pub(crate) fn prefetch(&self, slot: u32, floats: usize) {
        prefetch_bytes(self.address(slot), floats * size_of::<f32>());
    }

    #[inline(always)]
    pub fn width(&self) -> usize {
        self.width
    }

    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// # Safety
    /// While aliases exist, no two of them, or one and `self`, may use the same slot.
    pub(crate) unsafe fn alias(&self) -> RowsMut<'_> {
        RowsMut { ..*self }
    }

    #[inline(always)]
    pub fn with_state(&mut self, slot: u32) -> &mut [f32] {
        assert!(self.has(slot));
        // SAFETY: the row lies within the slab, and no alias uses it.
        unsafe {
            std::slice::from_raw_parts_mut(self.start.add(slot as usize * self.stride), self.stride)
        }
    }

    /// Where a row is, for prefetching.
    #[inline(always)]
    pub(crate) fn address(&self, slot: u32) -> usize {
        self.start.wrapping_add(slot as usize * self.stride) as usize
    }
}

/// The right to change the rows whose slots leave one remainder.
pub struct Stripe<'a> {
    rows: RowsMut<'a>,
    mask: u32,
    remainder: u32,
}

impl<'a> RowsMut<'a> {
    /// Divides it by the slots' remainders. `count` is a power of two.
    pub fn into_stripes(self, count: usize) -> impl Iterator<Item = Stripe<'a>> {
        assert!(count.is_power_of_two());
        let mask = count as u32 - 1;
        (0..=mask).map(move |remainder| Stripe { rows: RowsMut { ..self }, mask, remainder })
    }
}

impl Stripe<'_> {
    #[inline(always)]
    pub fn with_state(&mut self, slot: u32) -> &mut [f32] {
        // This keeps the stripes of a slab from ever reaching the same row.
        assert!(slot & self.mask == self.remainder);
        self.rows.with_state(slot)
    }

    /// Starts loading the first `floats` of a row, or all that it has.
    #[inline(always)]
    pub fn prefetch(&self, slot: u32, floats: usize) {
        self.rows.prefetch(slot, floats.min(self.rows.stride));
    }
}
