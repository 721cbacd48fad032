//! Where a placed table keeps its floats: in the host's memory, or in a GPU's.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_kernels::{Rule, Team, Updater};

/// Slots in the order of a cache's shards, and the threads that may each take a shard's.
pub struct ShardedSlots<'a> {
    pub slots: &'a [u32],
    pub shards: usize,
    pub team: &'a mut Team,
}

/// Rows of weights, each followed by its optimizer state. No list of slots has a repeat.
pub trait RowSlab: Sized + 'static {
    /// What it takes to make one.
    type Place;
    /// Rows as this memory's kernels read them, and as they update them.
    type Source<'a>;
    type Target<'a>;

    fn zeros(place: &Self::Place, width: usize, stride: usize, slots: usize) -> Result<Self>;

    fn reserve(&mut self, slots: usize) -> Result<()>;

    /// Before training, has `write` set all rows, a run at a time. It is given the first slot of
    /// the run, and rows that are zeros unless they have been set before.
    fn fill(&mut self, write: impl FnMut(usize, &mut [f32])) -> Result<()>;

    /// Sets whole rows, from slot `first` on.
    fn write(&mut self, first: usize, rows: &[f32]) -> Result<()>;

    /// Sets these whole rows. Neighbouring slots are written together.
    fn set(&mut self, slots: &[u32], mut rows: &[f32]) -> Result<()> {
        let stride = rows.len() / slots.len().max(1);
        slots.chunk_by(|slot, next| slot + 1 == *next).try_for_each(|run| {
            self.write(run[0] as usize, rows.split_off(..run.len() * stride).unwrap_or_default())
        })
    }

    /// Has `write` set every float of these rows, which are `stride` long. `scratch` is room for them.
    fn set_with(
        &mut self,
        (slots, stride): (&[u32], usize),
        scratch: &mut Vec<f32>,
        write: impl FnOnce(&mut [f32]),
    ) -> Result<()> {
        let are_neighbours = slots.is_sorted_by(|slot, next| slot + 1 == *next);
        match (slots.first(), self.on_host()) {
            (Some(&first), Some(floats)) if are_neighbours => {
                write(&mut floats[first as usize * stride..][..slots.len() * stride]);
                Ok(())
            }
            _ => {
                scratch.resize(slots.len() * stride, 0.0);
                write(scratch);
                self.set(slots, scratch)
            }
        }
    }

    /// Its floats, if the host can write them where they are.
    fn on_host(&mut self) -> Option<&mut [f32]> {
        None
    }

    /// Appends these columns of each row to `values`.
    fn read(&self, slots: &[u32], columns: Range<usize>, values: &mut Vec<f32>) -> Result<()>;

    /// The same, but a GPU may leave the appending to [`Self::collect`].
    fn start_read(
        &mut self,
        slots: ShardedSlots,
        columns: Range<usize>,
        values: &mut Vec<f32>,
    ) -> Result<()>;

    fn collect(&mut self, _values: &mut Vec<f32>) -> Result<()> {
        Ok(())
    }

    /// Appends what each row's weights have beyond `synced`, and makes `synced` equal to them. A GPU may leave
    /// the appending to the [`Self::collect`] of `synced`.
    fn take_changes(
        &mut self,
        synced: &mut Self,
        slots: ShardedSlots,
        changes: &mut Vec<f32>,
    ) -> Result<()>;

    /// Sets whole rows, and `synced` to their weights.
    fn admit(&mut self, synced: &mut Self, slots: ShardedSlots, rows: &[f32]) -> Result<()>;

    /// Sets `synced` to `weights`, and moves the rows by as much.
    fn renew(&mut self, synced: &mut Self, slots: ShardedSlots, weights: &[f32]) -> Result<()>;

    /// Zeroes the first `slots` rows.
    fn clear(&mut self, slots: usize) -> Result<()>;

    /// Sets the first rows, which have no state, to the weights of these rows of `from`.
    fn copy_weights(&mut self, from: &Self, slots: &[u32]) -> Result<()>;

    /// Updates each listed row once, with the sum of its gradients in the order given. A source is
    /// the row of `gradients` at which it starts, and the slot that each of its rows is for.
    fn apply(
        &mut self,
        rule: Rule,
        gradients: &Self,
        sources: &[(usize, &[u32])],
        updater: &mut Updater,
    ) -> Result<()>;

    fn source(&self) -> Self::Source<'_>;

    fn target(&mut self) -> Self::Target<'_>;

    /// For rows that stay on the host, and have no optimizer state.
    fn host_source(weights: &[f32], width: usize) -> Self::Source<'_>;

    /// As above, for rows of zeros.
    fn host_target(zeros: &mut [f32], width: usize) -> Self::Target<'_>;
}

/// Sets whole rows, with their optimizer state, from the given key on.
pub type RowSource<'a> = &'a dyn Fn(u64, &mut [f32]) -> Result<()>;

/// Before training, sets every row. Slot 0 is for `first_key`.
pub fn load(slab: &mut impl RowSlab, first_key: u64, source: RowSource) -> Result<()> {
    let mut loaded = Ok(());
    slab.fill(|first, rows| {
        if loaded.is_ok() {
            loaded = source(first_key + first as u64, rows);
        }
    })?;
    loaded
}
