//! Asks for memory before it is needed.

const LINE_BYTES: usize = 64;

/// Starts loading the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes no register or memory.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// The same, but only as far as the second-level cache. That leaves the first level to the tile at
/// hand, and lets more misses be under way at once.
#[inline(always)]
pub fn prefetch_for_later<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

#[inline(always)]
pub fn each_line(address: usize, len: usize, fetch: impl Fn(*const u8)) {
    let mut line = address & !(LINE_BYTES - 1);
    while line < address + len {
        fetch(line as *const u8);
        line += LINE_BYTES;
    }
}

#[inline(always)]
pub fn prefetch_bytes(address: usize, len: usize) {
    each_line(address, len, prefetch);
}
