//! An array that is either owned or a view of a mapped cache file.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::Mmap;

#[derive(Clone)]
pub(crate) struct Column<T>(Storage<T>);

#[derive(Clone)]
enum Storage<T> {
    Owned(Vec<T>),
    Mapped(Arc<Mmap>, Range<usize>),
}

#[allow(unsafe_code)]
pub(crate) fn map_file(file: &File) -> io::Result<Mmap> {
    // SAFETY: the file must not change while it is mapped. Only this program's own files are mapped.
    // Each is complete before anyone opens it; after that it is only ever replaced or unlinked, and
    // neither touches the pages of an existing map.
    unsafe { Mmap::map(file) }
}

impl<T: Pod> Column<T> {
    /// `None` unless the range lies in the map and holds whole, aligned values.
    pub fn mapped(map: &Arc<Mmap>, range: Range<usize>) -> Option<Self> {
        bytemuck::try_cast_slice::<u8, T>(map.get(range.clone())?).ok()?;
        Some(Self(Storage::Mapped(Arc::clone(map), range)))
    }

    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl<T> From<Vec<T>> for Column<T> {
    fn from(values: Vec<T>) -> Self {
        Self(Storage::Owned(values))
    }
}

impl<T: Pod> Deref for Column<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match &self.0 {
            Storage::Owned(values) => values,
            Storage::Mapped(map, range) => bytemuck::cast_slice(&map[range.clone()]),
        }
    }
}

/// One list of item numbers for each user, stored end to end.
#[derive(Clone)]
pub(crate) struct Lists {
    /// One more entry than there are lists.
    pub offsets: Column<u64>,
    pub items: Column<u32>,
}

impl Lists {
    #[inline]
    pub fn get(&self, user: u32) -> &[u32] {
        &self.items[span(&self.offsets, user)]
    }
}

#[inline]
pub(crate) fn span(offsets: &[u64], index: u32) -> Range<usize> {
    offsets[index as usize] as usize..offsets[index as usize + 1] as usize
}
