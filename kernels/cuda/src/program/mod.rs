//! Puts kernels' source together, and compiles it.

pub mod arguments;
pub mod compiler;
pub mod declare;

use self::arguments::{Applying, Ranking, RowList};
use self::declare::constants;
use crate::driver::THREADS;
use crate::{cuda_kernels, device_files};

cuda_kernels! {
    struct TableKernels {
        read_rows: RowList,
        take_changes: RowList,
        admit_rows: RowList,
        renew_rows: RowList,
        apply_gradients: Applying,
        rank_first: Ranking,
    }
}

/// What every source begins with: the shared types and helpers, the optimizers and the randomness.
pub fn preamble() -> String {
    let types = "using i32 = int;\nusing u32 = unsigned;\nusing i64 = long long;\n\
                 using u64 = unsigned long long;\nusing f32 = float;\nusing f64 = double;\n";
    let methods = arguments::METHODS.into_iter().zip(0..);
    constants(methods.chain([("THREADS", THREADS)]))
        + types
        + &arguments::declarations()
        + device_files!("common.cuh", "optimizer.cuh", "random.cuh")
}

/// The kernels that are the same for every model.
pub fn tables_source() -> String {
    preamble() + &TableKernels::declarations() + device_files!("tables.cu")
}
