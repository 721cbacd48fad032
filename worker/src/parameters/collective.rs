//! Collectives on slabs: MPI for the host's memory, and NCCL for a GPU's.

use std::rc::Rc;

use sparsemill_collective::Ranks;
use sparsemill_core::Result;
use sparsemill_cuda::{DeviceRows, Nccl};
use sparsemill_store::Slab;

/// The slabs have no optimizer state, and `floats` counts from their start.
pub trait Collective<S> {
    fn ranks(&self) -> &Ranks;

    fn all_reduce(&self, own: &S, sums: &mut S, floats: usize) -> Result<()>;

    /// `all` gets `floats` from each rank.
    fn all_gather(&self, own: &S, all: &mut S, floats: usize) -> Result<()>;

    /// Each rank gets `floats` of the sum.
    fn reduce_scatter(&self, all: &S, own: &mut S, floats: usize) -> Result<()>;
}

impl Collective<Slab> for Ranks {
    fn ranks(&self) -> &Ranks {
        self
    }

    fn all_reduce(&self, own: &Slab, sums: &mut Slab, floats: usize) -> Result<()> {
        Self::all_reduce(self, &own.floats()[..floats], &mut sums.floats_mut()[..floats])
    }

    fn all_gather(&self, own: &Slab, all: &mut Slab, floats: usize) -> Result<()> {
        Self::all_gather(
            self,
            &own.floats()[..floats],
            &mut all.floats_mut()[..floats * self.count()],
        )
    }

    fn reduce_scatter(&self, all: &Slab, own: &mut Slab, floats: usize) -> Result<()> {
        Self::reduce_scatter(
            self,
            &all.floats()[..floats * self.count()],
            &mut own.floats_mut()[..floats],
        )
    }
}

/// Ranks that each have a GPU. Keys still go over MPI, since the host needs them.
pub struct GpuRanks {
    pub ranks: Rc<Ranks>,
    pub nccl: Nccl,
}

impl Collective<DeviceRows> for GpuRanks {
    fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    fn all_reduce(&self, own: &DeviceRows, sums: &mut DeviceRows, floats: usize) -> Result<()> {
        self.ranks.exchange([floats; 2], || self.nccl.all_reduce(own, sums, floats))?
    }

    fn all_gather(&self, own: &DeviceRows, all: &mut DeviceRows, floats: usize) -> Result<()> {
        self.ranks.exchange([floats, floats * self.ranks.count()], || {
            self.nccl.all_gather(own, all, floats)
        })?
    }

    fn reduce_scatter(&self, all: &DeviceRows, own: &mut DeviceRows, floats: usize) -> Result<()> {
        self.ranks.exchange([floats * self.ranks.count(), floats], || {
            self.nccl.reduce_scatter(all, own, floats)
        })?
    }
}
