//! A slab that several threads read and update at once, each under the lock of one part of its rows.

use std::sync::{Mutex, MutexGuard};

use sparsemill_core::Result;

use crate::{ByOwner, Gradients, Rows, RowsMut, Rule, SimdLevel, Slab, Updater};

const PREFETCH_ROWS_AHEAD: usize = 16;

pub struct SharedSlab {
    slab: Slab,
    /// The address and the length of its floats. A shared reference reaches them only by these.
    floats: (usize, usize),
    parts: Vec<Mutex<Updater>>,
}

impl SharedSlab {
    /// It has no rows until [`Self::reserve`] gives it some.
    pub fn new(width: usize, stride: usize, parts: usize, level: SimdLevel) -> Result<Self> {
        let parts = (0..parts.max(1)).map(|_| Updater::new(level).into()).collect();
        let mut shared = Self { slab: Slab::new(width, stride, 0)?, floats: (0, 0), parts };
        shared.reserve(0).map(|()| shared)
    }

    pub fn reserve(&mut self, slots: usize) -> Result<()> {
        self.slab.reserve(slots)?;
        let floats = self.slab.floats_mut();
        self.floats = (floats.as_mut_ptr().expose_provenance(), floats.len());
        Ok(())
    }

    pub fn rows(&mut self) -> Rows<'_> {
        self.slab.rows()
    }

    pub fn rows_mut(&mut self) -> RowsMut<'_> {
        self.slab.rows_mut()
    }

    pub fn parts(&self) -> usize {
        self.parts.len()
    }

    /// Whether a thread has panicked while it held a part, whose rows may then be half updated.
    pub fn is_poisoned(&self) -> bool {
        self.parts.iter().any(Mutex::is_poisoned)
    }

    /// Sorts a list of slots by their parts.
    pub fn sort(&self, slots: &[u32]) -> ByOwner {
        let mut sorted = ByOwner::default();
        sorted.sort(slots, self.slab.stride(), self.parts());
        sorted
    }

    /// Waits for a part. It is `None` if a thread has panicked while it held it.
    pub fn lock(&self, part: usize) -> Option<Part<'_>> {
        let (updater, (address, len)) = (self.parts[part].lock().ok()?, self.floats);
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: only `&mut self` moves the floats or reaches them in another way. A `Part` uses no
        // slot but those of `own`, which belong to no other part, and it holds its part's lock.
        let rows = unsafe { RowsMut::from_raw(start, len, self.slab.width(), self.slab.stride()) };
        Some(Part { rows, updater, part, parts: self.parts() })
    }
}

/// The right to the rows of one part. Its calls take whole lists, and pass over other parts' rows.
pub struct Part<'a> {
    rows: RowsMut<'a>,
    updater: MutexGuard<'a, Updater>,
    part: usize,
    parts: usize,
}

/// The rows of a list that belong to one of a slab's parts.
fn own(sorted: &ByOwner, (part, parts): (usize, usize), stride: usize) -> &[(u32, u32)] {
    assert!(sorted.is_for(stride, parts));
    sorted.of(part)
}

impl Part<'_> {
    /// Gives `visit` each row's index in the list, and the row with its state. It leaves out a slot
    /// beyond the slab. Only the first `floats` of a row are prefetched.
    #[inline]
    pub fn for_each(
        &mut self,
        sorted: &ByOwner,
        floats: usize,
        mut visit: impl FnMut(usize, &mut [f32]),
    ) {
        let own = own(sorted, (self.part, self.parts), self.rows.stride());
        let (first, later) = own.split_at(own.len().min(PREFETCH_ROWS_AHEAD));
        first.iter().for_each(|&(_, slot)| self.rows.prefetch(slot, floats));
        for (at, &(index, slot)) in own.iter().enumerate() {
            later.get(at).into_iter().for_each(|&(_, slot)| self.rows.prefetch(slot, floats));
            if self.rows.has(slot) {
                visit(index as usize, self.rows.with_state(slot));
            }
        }
    }

    /// As [`Updater::apply`].
    pub fn update<'a>(
        &mut self,
        rule: &Rule,
        sources: impl Iterator<Item = (Gradients<'a>, &'a ByOwner)>,
    ) {
        let (part, parts, stride) = (self.part, self.parts, self.rows.stride());
        let own = sources
            .map(|(source, sorted)| (source, own(sorted, (part, parts), stride).iter().copied()));
        self.updater.apply_some(&mut self.rows, rule, own);
    }
}
