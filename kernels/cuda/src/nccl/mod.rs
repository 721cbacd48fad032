//! Collectives between GPUs.

mod api;
mod communicator;
mod probe;

use std::rc::Rc;
use std::time::Duration;

use cudarc::nccl::sys::ncclUniqueId;
use sparsemill_core::Result;

use self::api::Api;
use self::communicator::{Collective, Communicator, Mode};
pub use self::probe::NcclProbe;
use crate::{DeviceRows, Gpu};

const ID_WORDS: usize = size_of::<ncclUniqueId>() / size_of::<u32>();

/// Each call is queued behind the GPU's other work. The slabs have no optimizer state.
pub struct Nccl(Rc<Communicator>);

impl Nccl {
    /// Every rank joins with one rank's id, which serves once.
    pub fn new_id(gpu: &Gpu) -> Result<[u32; ID_WORDS]> {
        let (api, mut id) = (Api::load(&gpu.search)?, ncclUniqueId { internal: [0; _] });
        // SAFETY: the call writes one id.
        api.check(unsafe { (api.unique_id)(&mut id) }, "making an id")?;
        Ok(bytemuck::cast(id.internal))
    }

    /// Waits for all ranks. From now on, an error of the network ends any wait for this GPU.
    pub fn join(gpu: &Rc<Gpu>, id: &[u32], rank: usize, ranks: usize) -> Result<Self> {
        let communicator = Rc::new(Communicator::join(gpu, id, rank, ranks, Mode::Blocking)?);
        gpu.context.wait_until(|| communicator.is_ready("joining"))?;
        let watched = Rc::downgrade(&communicator);
        gpu.context.check_while_waiting(move || match watched.upgrade() {
            Some(communicator) => communicator.is_ready("a collective").map(drop),
            None => Ok(()),
        });
        Ok(Self(communicator))
    }

    /// Gives the other ranks `patience`, in place of the GPU's fixed allowance. A collective that they
    /// never join shows only when the host next waits for the GPU.
    pub fn expect_ranks_within(&self, patience: Duration) {
        let deadline = &self.0.context.deadline;
        let advice = "it may be waiting in NCCL, so check that the ranks can reach each other, or raise cluster.timeout";
        deadline.set((deadline.get().0.saturating_sub(Gpu::PATIENCE) + patience, advice));
    }

    pub fn all_reduce(&self, own: &DeviceRows, sums: &mut DeviceRows, floats: usize) -> Result<()> {
        self.queue(Collective::AllReduce, [own, sums], floats)
    }

    /// Each rank gets `floats` of the sum.
    pub fn reduce_scatter(
        &self,
        all: &DeviceRows,
        own: &mut DeviceRows,
        floats: usize,
    ) -> Result<()> {
        self.queue(Collective::ReduceScatter, [all, own], floats)
    }

    /// `all` gets `floats` from each rank.
    pub fn all_gather(&self, own: &DeviceRows, all: &mut DeviceRows, floats: usize) -> Result<()> {
        self.queue(Collective::AllGather, [own, all], floats)
    }

    /// After a failure, earlier collectives may never end, so nothing waits for the GPU again.
    fn queue(
        &self,
        collective: Collective,
        [from, to]: [&DeviceRows; 2],
        floats: usize,
    ) -> Result<()> {
        let (Self(communicator), context) = (self, &self.0.context);
        let [read, written] = collective.lens(floats, communicator.ranks);
        let queued = communicator.start(collective, [from.start(read), to.start(written)], floats);
        let settle = |is_queued| match is_queued {
            true => Ok(()),
            false => context.wait_until(|| communicator.is_ready(collective.name())),
        };
        queued.and_then(settle).map_err(|failure| context.fail(failure))
    }
}

impl Drop for Nccl {
    /// The other ranks need this one's last collectives, which the abort that follows would cancel.
    fn drop(&mut self) {
        // Whatever fails here has been reported, or no longer matters.
        let _ = self.0.context.finish();
    }
}
