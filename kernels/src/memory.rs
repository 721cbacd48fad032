//! Zeroed, aligned memory: [`Floats`] for scratch space and [`Pages`] for tables.

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;
use sparsemill_core::{Failure, Result};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

/// Floats that start on a cache line.
#[derive(Clone, Default)]
pub struct Floats {
    lines: Vec<CacheLine>,
    len: usize,
}

impl Floats {
    pub fn zeros(len: usize) -> Self {
        let mut floats = Self::default();
        floats.set_len(len);
        floats
    }

    /// Allocates only to grow. What the floats then hold is left over from earlier use.
    pub fn set_len(&mut self, len: usize) {
        if len.div_ceil(16) > self.lines.len() {
            self.lines.resize(len.div_ceil(16), CacheLine::zeroed());
        }
        self.len = len;
    }
}

impl Deref for Floats {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        // SAFETY: a cache line is 16 floats, and `set_len` keeps enough of them for `len`.
        unsafe { std::slice::from_raw_parts(self.lines.as_ptr().cast(), self.len) }
    }
}

impl DerefMut for Floats {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.lines.as_mut_ptr().cast(), self.len) }
    }
}

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A large array for random access. It asks for huge pages, which spare most TLB misses, and a
/// page takes up memory only once it is touched.
pub struct Pages<T> {
    map: MmapMut,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Pages<T> {
    pub fn zeros(len: usize) -> Result<Self> {
        let map = Self::mapped_bytes(len).and_then(MmapMut::map_anon);
        let map = map.map_err(|cause| Self::out_of_memory(len, &cause))?;
        advise_huge(&map);
        Ok(Self { map, len, element: PhantomData })
    }

    /// Lengthens the array to at least `len`, with zeros.
    pub fn grow(&mut self, len: usize) -> Result<()> {
        if len > self.len {
            Self::mapped_bytes(len)
                .and_then(|bytes| remap(&mut self.map, bytes))
                .map_err(|cause| Self::out_of_memory(len, &cause))?;
            advise_huge(&self.map);
            self.len = len;
        }
        Ok(())
    }

    /// Shortens the array to `len`, and gives the rest back to the system.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        if cfg!(target_os = "linux") {
            // If this fails, the memory goes back when the array is dropped.
            let _ = Self::mapped_bytes(self.len).and_then(|bytes| remap(&mut self.map, bytes));
        }
    }

    fn mapped_bytes(len: usize) -> io::Result<usize> {
        let bytes = len.checked_mul(size_of::<T>()).ok_or(io::ErrorKind::OutOfMemory)?;
        let unit = if bytes > HUGE_PAGE_BYTES / 2 { HUGE_PAGE_BYTES } else { 4096 };
        Ok(bytes.max(1).checked_next_multiple_of(unit).ok_or(io::ErrorKind::OutOfMemory)?)
    }

    fn out_of_memory(len: usize, cause: &io::Error) -> Failure {
        let gibibytes = len as f64 * size_of::<T>() as f64 / f64::from(1 << 30);
        Failure::run(format!(
            "the job does not fit in memory: cannot get {gibibytes:.1} GiB of memory ({cause}); use \
             a narrower model, or spread the job over more machines"
        ))
    }
}

#[cfg(target_os = "linux")]
fn advise_huge(map: &MmapMut) {
    // Only a hint: a kernel without huge pages refuses it, and small pages work too.
    let _ = map.advise(memmap2::Advice::HugePage);
}

#[cfg(not(target_os = "linux"))]
fn advise_huge(_: &MmapMut) {}

#[cfg(target_os = "linux")]
fn remap(map: &mut MmapMut, bytes: usize) -> io::Result<()> {
    // SAFETY: the map is anonymous, so no file can end before the new length, and `&mut` rules
    // out references into the old place.
    unsafe { map.remap(bytes, memmap2::RemapOptions::new().may_move(true)) }
}

#[cfg(not(target_os = "linux"))]
fn remap(map: &mut MmapMut, bytes: usize) -> io::Result<()> {
    let mut larger = MmapMut::map_anon(bytes)?;
    larger[..map.len()].copy_from_slice(map);
    *map = larger;
    Ok(())
}

impl<T: Pod> Deref for Pages<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map[..self.len * size_of::<T>()])
    }
}

impl<T: Pod> DerefMut for Pages<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map[..self.len * size_of::<T>()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_keeps_the_contents_and_adds_zeros() {
        let mut pages = Pages::<u32>::zeros(3).unwrap();
        pages.copy_from_slice(&[1, 2, 3]);
        pages.grow(1 << 20).unwrap();
        assert_eq!(pages[..4], [1, 2, 3, 0]);
        assert_eq!(pages.iter().sum::<u32>(), 6);
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for len in [1 << 58, usize::MAX] {
            assert!(Pages::<f32>::zeros(len).err().unwrap().message.contains("GiB of memory"));
        }
    }
}
