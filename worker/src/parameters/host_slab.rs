//! Rows in the host's memory.

use std::ops::Range;
use std::slice::ChunksMut;

use sparsemill_core::Result;
use sparsemill_kernels::{Gradients, Rows, RowsMut, Rule, Updater};
use sparsemill_store::Slab;

use super::RowSlab;
use super::slab::ShardedSlots;
use crate::merge::range_of_shard;

const PREFETCH_ROWS_AHEAD: usize = 8;

impl RowSlab for Slab {
    type Place = ();
    type Source<'a> = Rows<'a>;
    type Target<'a> = RowsMut<'a>;

    fn zeros((): &(), width: usize, stride: usize, slots: usize) -> Result<Self> {
        Self::new(width, stride, slots)
    }

    fn reserve(&mut self, slots: usize) -> Result<()> {
        Self::reserve(self, slots)
    }

    fn fill(&mut self, mut write: impl FnMut(usize, &mut [f32])) -> Result<()> {
        write(0, self.floats_mut());
        Ok(())
    }

    fn write(&mut self, first: usize, rows: &[f32]) -> Result<()> {
        let start = first * self.rows().stride();
        self.floats_mut()[start..start + rows.len()].copy_from_slice(rows);
        Ok(())
    }

    fn on_host(&mut self) -> Option<&mut [f32]> {
        Some(self.floats_mut())
    }

    fn read(&self, slots: &[u32], columns: Range<usize>, values: &mut Vec<f32>) -> Result<()> {
        for (at, &slot) in slots.iter().enumerate() {
            slots
                .get(at + PREFETCH_ROWS_AHEAD)
                .into_iter()
                .for_each(|&ahead| self.rows().prefetch(ahead));
            values.extend_from_slice(&self.rows().with_state(slot)[columns.clone()]);
        }
        Ok(())
    }

    fn start_read(
        &mut self,
        slots: ShardedSlots,
        columns: Range<usize>,
        values: &mut Vec<f32>,
    ) -> Result<()> {
        let values_of = room_in(values, slots.slots.len(), columns.len());
        each_row(([self], columns.end), slots, values_of, |[row], to| {
            to.copy_from_slice(&row[columns.clone()])
        });
        Ok(())
    }

    fn take_changes(
        &mut self,
        synced: &mut Self,
        slots: ShardedSlots,
        changes: &mut Vec<f32>,
    ) -> Result<()> {
        let width = self.rows().width();
        let changes_of = room_in(changes, slots.slots.len(), width);
        each_row(([self, synced], width), slots, changes_of, |[row, synced], change| {
            for ((change, synced), &weight) in change.iter_mut().zip(synced).zip(&*row) {
                *change = weight - std::mem::replace(synced, weight);
            }
        });
        Ok(())
    }

    fn admit(&mut self, synced: &mut Self, slots: ShardedSlots, rows: &[f32]) -> Result<()> {
        let stride = self.rows().stride();
        let rows_of = |own: Range<usize>| rows[own.start * stride..].chunks(stride);
        each_row(([self, synced], stride), slots, rows_of, |[row, synced], fetched| {
            row.copy_from_slice(fetched);
            synced.copy_from_slice(&fetched[..synced.len()]);
        });
        Ok(())
    }

    fn renew(&mut self, synced: &mut Self, slots: ShardedSlots, weights: &[f32]) -> Result<()> {
        let width = self.rows().width();
        let weights_of = |own: Range<usize>| weights[own.start * width..].chunks(width);
        each_row(([self, synced], width), slots, weights_of, |[row, synced], fetched| {
            for ((weight, synced), &fetched) in row.iter_mut().zip(synced).zip(fetched) {
                *weight = fetched + (*weight - std::mem::replace(synced, fetched));
            }
        });
        Ok(())
    }

    fn clear(&mut self, slots: usize) -> Result<()> {
        let stride = self.rows().stride();
        self.floats_mut()[..slots * stride].fill(0.0);
        Ok(())
    }

    fn copy_weights(&mut self, from: &Self, slots: &[u32]) -> Result<()> {
        let from = from.rows();
        for (at, (row, &slot)) in self.floats_mut().chunks_mut(from.width()).zip(slots).enumerate()
        {
            slots.get(at + PREFETCH_ROWS_AHEAD).into_iter().for_each(|&ahead| from.prefetch(ahead));
            row.copy_from_slice(from.weights(slot));
        }
        Ok(())
    }

    fn apply(
        &mut self,
        rule: Rule,
        gradients: &Self,
        sources: &[(usize, &[u32])],
        updater: &mut Updater,
    ) -> Result<()> {
        let width = self.rows().width();
        let sources = sources.iter().map(|&(first, slots)| {
            let values = &gradients.floats()[first * width..][..slots.len() * width];
            Gradients { slots, values: bytemuck::cast_slice(values) }
        });
        updater.apply(&mut self.rows_mut(), &rule, sources);
        Ok(())
    }

    fn source(&self) -> Rows<'_> {
        self.rows()
    }

    fn target(&mut self) -> RowsMut<'_> {
        self.rows_mut()
    }

    fn host_source(weights: &[f32], width: usize) -> Rows<'_> {
        Rows::new(weights, width, width)
    }

    fn host_target(zeros: &mut [f32], width: usize) -> RowsMut<'_> {
        RowsMut::new(zeros, width, width)
    }
}

/// Appends room for `rows` of `width`, and hands it out a run of rows at a time.
fn room_in<'a>(
    floats: &'a mut Vec<f32>,
    rows: usize,
    width: usize,
) -> impl FnMut(Range<usize>) -> ChunksMut<'a, f32> {
    let start = floats.len();
    floats.resize(start + rows * width, 0.0);
    let mut rest = &mut floats[start..];
    move |run| rest.split_off_mut(..run.len() * width).unwrap_or_default().chunks_mut(width)
}

/// Gives `work` each slot's row in the slabs, of which it uses the first `floats`, and that row's part of
/// a message. `message_of` is called for one shard after another, with where its slots are in the list.
fn each_row<const N: usize, M: Iterator + Send>(
    (slabs, floats): ([&mut Slab; N], usize),
    ShardedSlots { slots, shards, team }: ShardedSlots,
    mut message_of: impl FnMut(Range<usize>) -> M,
    work: impl Fn([&mut [f32]; N], M::Item) + Sync,
) {
    if slots.is_empty() {
        return;
    }
    let mut stripes = slabs.map(|slab| slab.rows_mut().into_stripes(shards));
    let mut parts = Vec::from_iter((0..shards).map(|shard| {
        let own = range_of_shard(slots, shard, shards);
        let stripes = stripes.each_mut().map(|it| it.next().expect("each shard has a stripe"));
        (stripes, &slots[own.clone()], message_of(own))
    }));
    team.each_item(&mut parts, |_, (stripes, slots, message)| {
        for ((at, &slot), part) in slots.iter().enumerate().zip(message) {
            if let Some(&ahead) = slots.get(at + PREFETCH_ROWS_AHEAD) {
                stripes.iter().for_each(|stripe| stripe.prefetch(ahead, floats));
            }
            work(stripes.each_mut().map(|stripe| stripe.with_state(slot)), part);
        }
    });
}
