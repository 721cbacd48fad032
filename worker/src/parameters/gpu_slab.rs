//! Rows in a GPU's memory.

use std::ops::Range;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_cuda::{DeviceRows, Gpu, Source, Target};
use sparsemill_kernels::{Rule, Updater};

use super::slab::ShardedSlots;
use super::{CHUNK_FLOATS, RowSlab};

impl RowSlab for DeviceRows {
    type Place = Rc<Gpu>;
    type Source<'a> = Source<'a>;
    type Target<'a> = Target<'a>;

    fn zeros(gpu: &Rc<Gpu>, width: usize, stride: usize, slots: usize) -> Result<Self> {
        Self::zeros(gpu, width, stride, slots)
    }

    fn reserve(&mut self, slots: usize) -> Result<()> {
        Self::reserve(self, slots)
    }

    fn fill(&mut self, mut write: impl FnMut(usize, &mut [f32])) -> Result<()> {
        let (mut floats, chunk_slots) = (Vec::new(), CHUNK_FLOATS.div_ceil(self.stride()));
        (0..self.slots()).step_by(chunk_slots).try_for_each(|first| {
            floats.clear();
            floats.resize(chunk_slots.min(self.slots() - first) * self.stride(), 0.0);
            write(first, &mut floats);
            self.write(first, &floats)
        })
    }

    fn write(&mut self, first: usize, rows: &[f32]) -> Result<()> {
        Self::write(self, first, rows)
    }

    fn read(&self, slots: &[u32], columns: Range<usize>, values: &mut Vec<f32>) -> Result<()> {
        Self::read(self, slots, columns, values)
    }

    fn start_read(
        &mut self,
        slots: ShardedSlots,
        columns: Range<usize>,
        values: &mut Vec<f32>,
    ) -> Result<()> {
        Self::start_read(self, slots.slots, columns, values)
    }

    fn collect(&mut self, values: &mut Vec<f32>) -> Result<()> {
        Self::collect(self, values)
    }

    fn take_changes(
        &mut self,
        synced: &mut Self,
        slots: ShardedSlots,
        changes: &mut Vec<f32>,
    ) -> Result<()> {
        Self::take_changes(self, synced, slots.slots, changes)
    }

    fn admit(&mut self, synced: &mut Self, slots: ShardedSlots, rows: &[f32]) -> Result<()> {
        Self::admit(self, synced, slots.slots, rows)
    }

    fn renew(&mut self, synced: &mut Self, slots: ShardedSlots, weights: &[f32]) -> Result<()> {
        Self::renew(self, synced, slots.slots, weights)
    }

    fn clear(&mut self, slots: usize) -> Result<()> {
        Self::clear(self, slots)
    }

    fn copy_weights(&mut self, from: &Self, slots: &[u32]) -> Result<()> {
        Self::copy_weights(self, from, slots)
    }

    fn apply(
        &mut self,
        rule: Rule,
        gradients: &Self,
        sources: &[(usize, &[u32])],
        _: &mut Updater,
    ) -> Result<()> {
        Self::apply(self, rule, gradients, sources)
    }

    fn source(&self) -> Source<'_> {
        Source::Device(self)
    }

    fn target(&mut self) -> Target<'_> {
        Target::Device(self)
    }

    fn host_source(weights: &[f32], _: usize) -> Source<'_> {
        Source::Host(weights)
    }

    fn host_target(zeros: &mut [f32], _: usize) -> Target<'_> {
        Target::Host(zeros)
    }
}
