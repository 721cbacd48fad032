//! One rank's handle on a group of GPUs. Any call may be left in progress, since
//! `NCCL_COMM_BLOCKING` overrides what the program asks for.

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::atomic::AtomicPtr;
use std::sync::mpsc;
use std::time::Duration;
use std::{mem, thread};

use cudarc::nccl::sys::{ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use sparsemill_core::Result;

use super::api::Api;
use crate::Gpu;
use crate::driver::{Context, Ptr};

/// An abort that needs no other rank takes about a second.
const ABORT_PATIENCE: Duration = Duration::from_secs(5);
const UNSET: c_int = c_int::MIN;
/// `NCCL_CONFIG_INITIALIZER` of NCCL 2.22, but for `blocking`.
const NON_BLOCKING: ncclConfig_t = ncclConfig_t {
    size: size_of::<ncclConfig_t>(),
    magic: 0xcafe_beef,
    version: 22_200,
    blocking: 0,
    cgaClusterSize: UNSET,
    minCTAs: UNSET,
    maxCTAs: UNSET,
    netName: null(),
    splitShare: UNSET,
};

#[derive(Clone, Copy)]
pub enum Mode {
    Blocking,
    NonBlocking,
}

#[derive(Clone, Copy)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
}

impl Collective {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "an all-reduce",
            Self::AllGather => "an all-gather",
            Self::ReduceScatter => "a reduce-scatter",
        }
    }

    /// How many floats it reads and writes, when NCCL's count is `floats`.
    pub fn lens(self, floats: usize, ranks: usize) -> [usize; 2] {
        match self {
            Self::AllReduce => [floats, floats],
            Self::AllGather => [floats, floats * ranks],
            Self::ReduceScatter => [floats * ranks, floats],
        }
    }
}

pub struct Communicator {
    api: Api,
    handle: ncclComm_t,
    pub context: Rc<Context>,
    pub ranks: usize,
}

impl Communicator {
    /// It can be used once it [is ready](Self::is_ready).
    pub fn join(gpu: &Gpu, id: &[u32], rank: usize, ranks: usize, mode: Mode) -> Result<Self> {
        let (api, mut handle, mut config) = (Api::load(&gpu.search)?, null_mut(), NON_BLOCKING);
        let id = ncclUniqueId { internal: bytemuck::pod_read_unaligned(bytemuck::cast_slice(id)) };
        let (count, rank) = (ranks as c_int, rank as c_int);
        // SAFETY: the GPU's context is current, and either call writes one handle before it returns.
        let status = unsafe {
            match mode {
                Mode::Blocking => (api.init_rank)(&mut handle, count, id, rank),
                Mode::NonBlocking => {
                    (api.init_rank_config)(&mut handle, count, id, rank, &mut config)
                }
            }
        };
        api.check(status, "joining")?;
        Ok(Self { api, handle, context: Rc::clone(&gpu.context), ranks })
    }

    /// Whether the last call, which was `what`, is complete. Only this shows an error of the network.
    pub fn is_ready(&self, what: &str) -> Result<bool> {
        let mut state = 0;
        // SAFETY: the handle is live, and the call writes one int.
        self.api.check(unsafe { (self.api.async_error)(self.handle, &mut state) }, what)?;
        self.api.check(state, what)
    }

    /// Returns whether the collective is on the GPU's stream. If not, it will be once this is ready.
    pub fn start(
        &self,
        collective: Collective,
        [from, to]: [Ptr<f32>; 2],
        floats: usize,
    ) -> Result<bool> {
        let (Self { api, handle, .. }, stream) = (self, self.context.stream());
        let (from, to) = (from.foreign(), to.foreign());
        let (float, sum) = (ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum);
        // SAFETY: the handles are live, and both addresses are on the device.
        let status = unsafe {
            match collective {
                Collective::AllReduce => {
                    (api.all_reduce)(from, to, floats, float, sum, *handle, stream)
                }
                Collective::AllGather => (api.all_gather)(from, to, floats, float, *handle, stream),
                Collective::ReduceScatter => {
                    (api.reduce_scatter)(from, to, floats, float, sum, *handle, stream)
                }
            }
        };
        api.check(status, collective.name())
    }

    /// Cancels the collectives under way, and returns whether that is done. Aborting can wait for the
    /// other ranks, so it has a thread of its own, and does not hold up the report of a failure.
    pub fn abort(&mut self) -> bool {
        if self.handle.is_null() {
            return true;
        }
        // The atomic only lets the pointer cross to the thread.
        let handle = AtomicPtr::new(mem::replace(&mut self.handle, null_mut()));
        let (abort, (tell, ended)) = (self.api.abort, mpsc::sync_channel(1));
        // SAFETY: NCCL lets any one thread use a handle, and this one is not used again.
        let abort = move || tell.send(unsafe { abort(handle.into_inner()) });
        let patience = if self.context.has_failed() { Duration::ZERO } else { ABORT_PATIENCE };
        thread::Builder::new().name("nccl-abort".into()).spawn(abort).is_ok()
            && ended.recv_timeout(patience).is_ok()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
