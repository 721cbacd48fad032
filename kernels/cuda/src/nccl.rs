//! Collectives between GPUs. The types are cudarc's, but its loader never looks for `libnccl.so.2`,
//! the only name that NVIDIA's wheel has, so the functions are looked up here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::rc::Rc;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};
use sparsemill_core::Failure;

use crate::driver::{Ptr, missing_symbol};
use crate::{DeviceRows, Gpu};

const ID_WORDS: usize = size_of::<ncclUniqueId>() / size_of::<u32>();
const FLOAT: ncclDataType_t = ncclDataType_t::ncclFloat32;

/// An int, since a later NCCL may return a code that the enum lacks.
type Status = c_int;
type Reduce = unsafe extern "C" fn(
    *const c_void,
    *mut c_void,
    usize,
    ncclDataType_t,
    ncclRedOp_t,
    ncclComm_t,
    CUstream,
) -> Status;
type Gather = unsafe extern "C" fn(
    *const c_void,
    *mut c_void,
    usize,
    ncclDataType_t,
    ncclComm_t,
    CUstream,
) -> Status;

struct Functions {
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    init_rank: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Status,
    abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    all_reduce: Reduce,
    reduce_scatter: Reduce,
    all_gather: Gather,
}

impl Functions {
    fn load(gpu: &Gpu) -> Result<Self, Failure> {
        let library = gpu.search.open_nccl()?;
        macro_rules! get {
            ($name:literal) => {
                // SAFETY: each field has its function's signature in every NCCL 2, and the library
                // stays loaded.
                *unsafe { library.get($name) }.map_err(|_| missing_symbol($name))?
            };
        }
        Ok(Self {
            error_string: get!("ncclGetErrorString"),
            unique_id: get!("ncclGetUniqueId"),
            init_rank: get!("ncclCommInitRank"),
            abort: get!("ncclCommAbort"),
            all_reduce: get!("ncclAllReduce"),
            reduce_scatter: get!("ncclReduceScatter"),
            all_gather: get!("ncclAllGather"),
        })
    }

    fn check(&self, status: Status, what: &str) -> Result<(), Failure> {
        if status == ncclResult_t::ncclSuccess as Status {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any code.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Failure::run(format!(
            "NCCL failed in {what}: {text}; NCCL_DEBUG=WARN makes it say more"
        )))
    }
}

/// Each call is queued behind the GPU's other work. The slabs have no optimizer state.
pub struct Nccl {
    gpu: Rc<Gpu>,
    functions: Functions,
    handle: ncclComm_t,
    ranks: usize,
}

impl Nccl {
    /// Every rank joins with one rank's id.
    pub fn new_id(gpu: &Gpu) -> Result<[u32; ID_WORDS], Failure> {
        let (functions, mut id) = (Functions::load(gpu)?, ncclUniqueId { internal: [0; _] });
        // SAFETY: the call writes one id.
        functions.check(unsafe { (functions.unique_id)(&mut id) }, "making an id")?;
        Ok(bytemuck::cast(id.internal))
    }

    /// Waits for all ranks.
    pub fn join(gpu: &Rc<Gpu>, id: &[u32], rank: usize, ranks: usize) -> Result<Self, Failure> {
        let (functions, mut handle) = (Functions::load(gpu)?, null_mut());
        let id = ncclUniqueId { internal: bytemuck::pod_read_unaligned(bytemuck::cast_slice(id)) };
        // SAFETY: the GPU's context is current, and the call writes one handle.
        let status =
            unsafe { (functions.init_rank)(&mut handle, ranks as c_int, id, rank as c_int) };
        if status == ncclResult_t::ncclInvalidUsage as Status {
            return Err(Failure::input(
                "NCCL refused the ranks, as it does when two share a GPU; start no more workers on a \
                 machine than it has GPUs, or use cluster.mode ps",
            ));
        }
        functions.check(status, "joining").map(|()| Self {
            gpu: Rc::clone(gpu),
            functions,
            handle,
            ranks,
        })
    }

    /// Gives the other ranks `patience`, in place of the GPU's fixed allowance. A collective that they
    /// never join shows only when the host next waits for the GPU.
    pub fn expect_ranks_within(&self, patience: Duration) {
        let deadline = &self.gpu.context.deadline;
        let advice = "it may be waiting in NCCL, so check that the ranks can reach each other, or raise cluster.timeout";
        deadline.set((deadline.get().0.saturating_sub(Gpu::PATIENCE) + patience, advice));
    }

    pub fn all_reduce(
        &self,
        own: &DeviceRows,
        sums: &mut DeviceRows,
        floats: usize,
    ) -> Result<(), Failure> {
        self.reduce(self.functions.all_reduce, [own.start(floats), sums.start(floats)], floats)
    }

    /// Each rank gets `floats` of the sum.
    pub fn reduce_scatter(
        &self,
        all: &DeviceRows,
        own: &mut DeviceRows,
        floats: usize,
    ) -> Result<(), Failure> {
        self.reduce(
            self.functions.reduce_scatter,
            [all.start(floats * self.ranks), own.start(floats)],
            floats,
        )
    }

    /// `all` gets `floats` from each rank.
    pub fn all_gather(
        &self,
        own: &DeviceRows,
        all: &mut DeviceRows,
        floats: usize,
    ) -> Result<(), Failure> {
        let (from, to, stream) =
            (own.start(floats), all.start(floats * self.ranks), self.gpu.context.stream());
        // SAFETY: the handles are live, and both addresses are on the device.
        let status = unsafe {
            (self.functions.all_gather)(
                from.foreign(),
                to.foreign(),
                floats,
                FLOAT,
                self.handle,
                stream,
            )
        };
        self.functions.check(status, "an all-gather")
    }

    fn reduce(
        &self,
        function: Reduce,
        [from, to]: [Ptr<f32>; 2],
        floats: usize,
    ) -> Result<(), Failure> {
        let (sum, stream) = (ncclRedOp_t::ncclSum, self.gpu.context.stream());
        // SAFETY: as in `all_gather`.
        let status = unsafe {
            function(from.foreign(), to.foreign(), floats, FLOAT, sum, self.handle, stream)
        };
        self.functions.check(status, "a sum")
    }
}

impl Drop for Nccl {
    /// Aborting, unlike destroying, waits for no other rank.
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        let abort =
            || self.functions.check(unsafe { (self.functions.abort)(self.handle) }, "leaving");
        self.gpu.context.release(abort);
    }
}
