//! NCF's part of `doctor --gpu`.

mod cost;
mod kernels;
mod speed;

use sparsemill_family::GpuCheck;

pub fn checks() -> Vec<GpuCheck> {
    kernels::checks().into_iter().chain(speed::checks()).collect()
}
