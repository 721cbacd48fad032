//! Owning wrappers around cudarc's bindings. Its own safe layer panics on a missing symbol, waits
//! without a deadline, and checks no launch argument.

/// Calls a function of a library that has been loaded. A missing symbol is a failure, not a panic.
macro_rules! call {
    ($library:ident :: $function:ident ($($argument:expr),* $(,)?)) => {{
        let name = stringify!($function);
        symbol!($library::$function).and_then(|()| {
            $crate::driver::Status::check($library::$function($($argument),*), name)
        })
    }};
}

macro_rules! symbol {
    ($library:ident :: $function:ident) => {{
        static IS_PRESENT: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        let name = stringify!($function);
        if *IS_PRESENT.get_or_init(|| $library::culib().get::<*const ()>(name).is_ok()) {
            Ok(())
        } else {
            Err($crate::driver::missing_symbol(name))
        }
    }};
}

pub(crate) use {call, symbol};

mod blas;
mod blas_lt;
mod context;
mod folders;
mod launch;
mod libraries;
mod matrix;
mod memory;
mod transfer;

use cudarc::cublas::sys::cublasStatus_t;
use cudarc::cublaslt::sys::cublasStatus_t as LtStatus;
use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use cudarc::nvrtc::sys::nvrtcResult;
use sparsemill_core::{Failure, Result};

pub use self::blas::Blas;
pub use self::blas_lt::{Epilogue, ReluMask};
pub use self::context::{Card, Driver};
pub use self::context::{Context, Event};
pub use self::folders::search_variables;
pub use self::launch::{Graph, Kernel, Module, THREADS};
pub use self::libraries::{Library, Search};
pub use self::matrix::Matrix;
pub use self::memory::{Buffer, Ptr};
pub use self::transfer::{Download, Downloader, QueuedDownload, Uploader, download};

pub(crate) const HOW_TO_FIT: &str = "use a narrower model, a smaller batch or cache, servers \
                                     (cluster.mode ps), or train.device cpu";

pub(crate) fn missing_symbol(name: &str) -> Failure {
    Failure::input(format!("the CUDA libraries here have no {name}; install CUDA 12 or later"))
}

pub(crate) trait Status {
    fn check(self, function: &str) -> Result<()>;
}

impl Status for CUresult {
    fn check(self, function: &str) -> Result<()> {
        match self {
            Self::CUDA_SUCCESS => Ok(()),
            Self::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(Failure::input(format!("the GPU is out of memory; {HOW_TO_FIT}")))
            }
            _ => {
                let error = DriverError(self);
                let text = error.error_string().unwrap_or(c"no description").to_string_lossy();
                Err(Failure::run(format!("CUDA error {} in {function}: {text}", self as u32)))
            }
        }
    }
}

impl Status for nvrtcResult {
    fn check(self, function: &str) -> Result<()> {
        self.result().map_err(|_| Failure::run(format!("{self:?} in {function}")))
    }
}

impl Status for cublasStatus_t {
    fn check(self, function: &str) -> Result<()> {
        self.result().map_err(|_| Failure::run(format!("{self:?} in {function}")))
    }
}

impl Status for LtStatus {
    fn check(self, function: &str) -> Result<()> {
        self.result().map_err(|_| Failure::run(format!("{self:?} in {function}")))
    }
}
