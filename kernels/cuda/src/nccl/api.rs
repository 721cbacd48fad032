//! NCCL's functions, and what their errors mean. The types are cudarc's, but its loader never looks
//! for `libnccl.so.2`, the only name that NVIDIA's wheel has, so the functions are looked up here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{
    ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};
use sparsemill_core::{Failure, Result};

use crate::driver::{Library, Search};

/// An int, since a later NCCL may return a code that the enum lacks.
pub type Status = c_int;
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

const SUCCESS: Status = ncclResult_t::ncclSuccess as Status;
const IN_PROGRESS: Status = ncclResult_t::ncclInProgress as Status;
const INVALID_USAGE: Status = ncclResult_t::ncclInvalidUsage as Status;
const REMOTE_ERROR: Status = ncclResult_t::ncclRemoteError as Status;

unsafe extern "C" {
    static stdout: *mut c_void;
    fn setlinebuf(stream: *mut c_void);
}

pub struct Api {
    library: Library,
    /// The command that installs a build for this driver.
    install: String,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    last_error: unsafe extern "C" fn(ncclComm_t) -> *const c_char,
    pub unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    pub init_rank: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Status,
    pub init_rank_config: unsafe extern "C" fn(
        *mut ncclComm_t,
        c_int,
        ncclUniqueId,
        c_int,
        *mut ncclConfig_t,
    ) -> Status,
    pub async_error: unsafe extern "C" fn(ncclComm_t, *mut Status) -> Status,
    pub abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    pub all_reduce: Reduce,
    pub reduce_scatter: Reduce,
    pub all_gather: Gather,
}

impl Api {
    pub fn load(search: &Search) -> Result<Self> {
        let (library, symbols, install) =
            (search.nccl()?, search.open_nccl()?, search.nccl_installer());
        // NCCL logs to C's stdout. In a pipe that is buffered by the block, so a process that fails
        // would lose the last lines, and half a line could run into one of our own.
        // SAFETY: the stream is the C library's own, and the call locks it.
        unsafe { setlinebuf(stdout) };
        macro_rules! get {
            ($name:literal) => {
                // SAFETY: each field has its function's signature in every NCCL 2, and the library
                // stays loaded.
                *unsafe { symbols.get($name) }.map_err(|_| {
                    Failure::input(format!(
                        "NCCL {library} is too old to have {}; {install}",
                        $name
                    ))
                })?
            };
        }
        Ok(Self {
            error_string: get!("ncclGetErrorString"),
            last_error: get!("ncclGetLastError"),
            unique_id: get!("ncclGetUniqueId"),
            init_rank: get!("ncclCommInitRank"),
            init_rank_config: get!("ncclCommInitRankConfig"),
            async_error: get!("ncclCommGetAsyncError"),
            abort: get!("ncclCommAbort"),
            all_reduce: get!("ncclAllReduce"),
            reduce_scatter: get!("ncclReduceScatter"),
            all_gather: get!("ncclAllGather"),
            library,
            install,
        })
    }

    /// Returns whether the call is complete, and not still in progress.
    pub fn check(&self, status: Status, what: &str) -> Result<bool> {
        match status {
            SUCCESS => Ok(true),
            IN_PROGRESS => Ok(false),
            _ => Err(self.failure(status, what)),
        }
    }

    /// Each code stands for many causes, which only NCCL's last warning tells apart.
    fn failure(&self, status: Status, what: &str) -> Failure {
        // SAFETY: NCCL returns a static string for any code, and another for any communicator.
        let [summary, warning] = unsafe {
            [(self.error_string)(status), (self.last_error)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        // The summary ends with advice in brackets, and the warning may be of something earlier.
        let summary = summary.split(" (run with").next().unwrap_or_default();
        let cause =
            format!("{summary}{}{}", if warning.is_empty() { "" } else { ": " }, warning.trim());
        let failed = format!("NCCL {} failed in {what}: {cause}", self.library);
        let fix = self.fix(&cause);
        let more = "with NCCL_DEBUG=INFO it says more, in logs/mpirun.log or the launcher's output";
        let message = format!("{failed}; {}", fix.as_deref().unwrap_or(more));
        match status {
            REMOTE_ERROR => Failure::peer(message),
            _ if status == INVALID_USAGE || fix.is_some() => Failure::input(message),
            _ => Failure::run(message),
        }
    }

    fn fix(&self, cause: &str) -> Option<String> {
        Some(if cause.contains("Duplicate GPU") || cause.contains("using the same GPU") {
            "two ranks share a GPU, so start no more workers on a machine than it has GPUs, or use \
             cluster.mode ps"
                .into()
        } else if cause.contains("driver version is insufficient") {
            format!(
                "it was built for a later CUDA than the driver's, so remove it and {}",
                self.install
            )
        } else if cause.contains("/dev/shm") {
            "give /dev/shm more room, such as with `docker run --shm-size 1g`".into()
        } else {
            return None;
        })
    }
}
