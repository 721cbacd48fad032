//! Dense tables of which each rank holds a share, as in PyTorch's FSDP. One table at a time is
//! all-gathered into a buffer that they share, and its gradients are reduce-scattered from there.

use std::ops::Range;
use std::rc::Rc;

use sparsemill_core::{Failure, Result};
use sparsemill_kernels::{Rule, SimdLevel, Updater};
use sparsemill_store::{OptimizerStep, TableSpec};

use super::placed::PlacedTable;
use super::{Collective, NOT_PLACED, ParameterStore, Placement, Resident, RowSlab, RowSource};

/// What a rank that wants no table asks for.
const NO_TABLE: u32 = u32::MAX;

/// One rank's rows of a table, with their optimizer state.
pub struct Shard<S> {
    rows: S,
    keys: Range<u64>,
    stride: usize,
}

impl<S: RowSlab> Shard<S> {
    pub fn new(
        spec: &TableSpec,
        rows: usize,
        (group, place): (Rc<dyn Collective<S>>, &S::Place),
    ) -> Result<Self> {
        let (rank, len) = (group.ranks().rank(), rows.div_ceil(group.ranks().count()));
        let boundary = |rank: usize| rows.min(rank * len) as u64;
        let rows = S::zeros(place, spec.width, spec.stride(), len)?;
        Ok(Self { rows, keys: boundary(rank)..boundary(rank + 1), stride: spec.stride() })
    }
}

impl<S: RowSlab> PlacedTable<S> for Shard<S> {
    fn load(&mut self, source: RowSource) -> Option<Result<()>> {
        let mut rows = vec![0.0; (self.keys.end - self.keys.start) as usize * self.stride];
        if rows.is_empty() {
            return Some(Ok(()));
        }
        Some(source(self.keys.start, &mut rows).and_then(|()| self.rows.write(0, &rows)))
    }

    fn kept(&self) -> Option<(Range<u64>, &S)> {
        Some((self.keys.clone(), &self.rows))
    }

    fn shard(&mut self) -> Option<&mut S> {
        Some(&mut self.rows)
    }

    /// A step lists none of its rows, so neither this nor `update_target` is used.
    fn rows(&self) -> S::Source<'_> {
        self.rows.source()
    }

    fn update_target(&mut self, _: OptimizerStep) -> (S::Target<'_>, Rule) {
        (self.rows.target(), Rule::ADD)
    }
}

pub struct BlockBuffers<S> {
    group: Rc<dyn Collective<S>>,
    /// A table's weights, and later its gradients. It is padded to a whole number of shares.
    whole: S,
    /// The same for this rank's share.
    share: S,
    share_slots: Vec<u32>,
    share_floats: usize,
    updater: Updater,
}

impl<S: RowSlab> BlockBuffers<S> {
    /// `None` if no table is sharded.
    pub(super) fn for_tables(
        specs: &[TableSpec],
        placements: &[Placement],
        group: Option<&Rc<dyn Collective<S>>>,
        place: &S::Place,
        level: SimdLevel,
    ) -> Result<Option<Self>> {
        let size = specs.iter().zip(placements).find_map(|(spec, placement)| match placement {
            Placement::Sharded { rows } => Some((*rows, spec.width)),
            _ => None,
        });
        let Some(((rows, width), group)) = size.zip(group) else { return Ok(None) };
        let (ranks, len) = (group.ranks().count(), rows.div_ceil(group.ranks().count()));
        Ok(Some(Self {
            group: Rc::clone(group),
            whole: S::zeros(place, width, width, ranks * len)?,
            share: S::zeros(place, width, width, len)?,
            share_slots: (0..len as u32).collect(),
            share_floats: len * width,
            updater: Updater::new(level),
        }))
    }
}

/// Every rank must make the same calls of these, in the same order.
impl<S: RowSlab> ParameterStore<S> {
    fn shard_and_buffers(&mut self, table: usize) -> Result<(&mut S, &mut BlockBuffers<S>)> {
        self.tables[table].shard().zip(self.block.as_mut()).ok_or(Failure::run(NOT_PLACED))
    }

    fn all_gather(&mut self, table: usize) -> Result<&S> {
        let (shard, block) = self.shard_and_buffers(table)?;
        block.share.copy_weights(shard, &block.share_slots)?;
        block.group.all_gather(&block.share, &mut block.whole, block.share_floats)?;
        Ok(&block.whole)
    }

    /// A sharded table's weights, with each row in the slot of its key.
    pub fn gather_block(&mut self, _: &Resident, table: usize) -> Result<S::Source<'_>> {
        self.all_gather(table).map(S::source)
    }

    /// `add` gets zeros to add this rank's gradients of a sharded table to. Each rank then updates
    /// its share with the sum of all ranks'.
    pub fn update_block(
        &mut self,
        (_, step): (&Resident, OptimizerStep),
        table: usize,
        add: impl FnOnce((S::Target<'_>, Rule)) -> Result<()>,
    ) -> Result<()> {
        let rule = self.specs[table].rule(step);
        let (shard, block) = self.shard_and_buffers(table)?;
        block.whole.clear(block.share_slots.len() * block.group.ranks().count())?;
        add((block.whole.target(), Rule::ADD))?;
        block.group.reduce_scatter(&block.whole, &mut block.share, block.share_floats)?;
        shard.apply(rule, &block.share, &[(0, &block.share_slots)], &mut block.updater)
    }

    /// Outside a step, ranks read sharded tables as they need them, and not all alike. So each says
    /// which table it wants, and all of them gather each one that is wanted. Returns the weights
    /// that this rank wanted, or `None` if no rank wanted any.
    pub(super) fn read_block(
        &mut self,
        wanted: Option<(usize, &[u32])>,
    ) -> Result<Option<Vec<f32>>> {
        let Some(block) = &self.block else { return Ok(None) };
        let (own, mut tables) = (wanted.map_or(NO_TABLE, |(table, _)| table as u32), Vec::new());
        block.group.ranks().all_gather_words(&[own], &mut tables)?;
        tables.retain(|&table| table != NO_TABLE);
        tables.sort_unstable();
        tables.dedup();
        let mut weights = Vec::new();
        for &table in &tables {
            let width = self.specs[table as usize].width;
            let whole = self.all_gather(table as usize)?;
            if let Some((_, slots)) = wanted.filter(|_| table == own) {
                whole.read(slots, 0..width, &mut weights)?;
            }
        }
        Ok((!tables.is_empty()).then_some(weights))
    }

    /// Ends any work in which a rank may read sharded tables: it takes part in the others' reads,
    /// until they too have come here.
    pub(crate) fn finish_reading(&mut self) -> Result<()> {
        while self.read_block(None)?.is_some() {}
        Ok(())
    }
}
