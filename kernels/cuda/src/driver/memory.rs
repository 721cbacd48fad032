//! Memory on the device, and pinned memory on the host.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
use bytesize::ByteSize;
use cudarc::driver::sys::{self as cuda, CUresult};
use sparsemill_core::{Failure, Result};

use super::{Context, Status};

/// An address on the device. The host never follows it, so a wrong one cannot harm the host.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Ptr<T>(pub(super) u64, PhantomData<T>);

impl<T> Ptr<T> {
    pub const NULL: Self = Self(0, PhantomData);

    pub fn offset(self, count: usize) -> Self {
        Self(self.0 + (count * size_of::<T>()) as u64, PhantomData)
    }

    /// As another library takes it.
    pub fn foreign<U>(self) -> *mut U {
        std::ptr::without_provenance_mut(self.0 as usize)
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0, PhantomData)
    }
}

impl Context {
    pub fn zero<T>(&self, first: Ptr<T>, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the stream is live, and only device memory is written.
        unsafe { call!(cuda::cuMemsetD8Async(first.0, 0, len * size_of::<T>(), self.compute.0)) }
    }

    pub fn copy<T>(&self, from: Ptr<T>, to: Ptr<T>, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let bytes = len * size_of::<T>();
        // SAFETY: as above.
        unsafe { call!(cuda::cuMemcpyDtoDAsync_v2(to.0, from.0, bytes, self.compute.0)) }
    }
}

pub struct Buffer<T> {
    context: Rc<Context>,
    start: Ptr<T>,
    len: usize,
}

impl<T: Pod> Buffer<T> {
    pub fn empty(context: &Rc<Context>) -> Self {
        Self { context: Rc::clone(context), start: Ptr::NULL, len: 0 }
    }

    pub fn uninitialised(context: &Rc<Context>, len: usize) -> Result<Self> {
        let mut buffer = Self::empty(context);
        if len > 0 {
            let bytes = len.saturating_mul(size_of::<T>());
            // SAFETY: the context is current, and the call writes one address.
            unsafe { call!(cuda::cuMemAlloc_v2(&mut buffer.start.0, bytes)) }?;
            buffer.len = len;
        }
        Ok(buffer)
    }

    pub fn zeros(context: &Rc<Context>, len: usize) -> Result<Self> {
        let buffer = Self::uninitialised(context, len)?;
        context.zero(buffer.start, len).map(|()| buffer)
    }

    /// Makes room for `len` values, and returns whether that lost the present ones.
    pub fn reserve(&mut self, len: usize) -> Result<bool> {
        if len <= self.len {
            return Ok(false);
        }
        let len = len.max(self.len + self.len / 4);
        *self = Self::empty(&self.context);
        *self = Self::uninitialised(&self.context, len)?;
        Ok(true)
    }

    /// For a buffer that is all zeros whenever it is not in use.
    pub fn reserve_zeros(&mut self, len: usize) -> Result<()> {
        if self.reserve(len)? { self.context.zero(self.start, self.len) } else { Ok(()) }
    }

    pub fn ptr(&self) -> Ptr<T> {
        self.start
    }

    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the allocation is this buffer's own, and no work is left that could use it.
            self.context.release(|| unsafe { call!(cuda::cuMemFree_v2(self.start.0)) });
        }
    }
}

/// Host memory that the device copies to and from on its own.
pub(super) struct Pinned {
    context: Rc<Context>,
    pub start: *mut u8,
    len: usize,
}

impl Pinned {
    pub fn empty(context: &Rc<Context>) -> Self {
        Self { context: Rc::clone(context), start: null_mut(), len: 0 }
    }

    /// Makes room for `len` bytes, which may lose the present ones.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.len {
            let (len, mut start) = (len.max(self.len + self.len / 4), null_mut());
            *self = Self::empty(&self.context);
            // SAFETY: the first call writes one address, where `len` bytes then are. With no flags
            // they are not write-combined, so they are quick to read too.
            unsafe {
                symbol!(cuda::cuMemHostAlloc)?;
                match cuda::cuMemHostAlloc(&mut start, len, 0) {
                    CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(cannot_pin(len)),
                    status => status.check("cuMemHostAlloc")?,
                }
                start.cast::<u8>().write_bytes(0, len);
            }
            (self.start, self.len) = (start.cast(), len);
        }
        Ok(())
    }

    /// # Safety
    /// No copy to or from this memory is under way, and some has been reserved.
    pub unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised, and the caller vouches that only the host uses them.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

fn cannot_pin(bytes: usize) -> Failure {
    Failure::input(format!(
        "the host cannot pin {} more of its own memory for copies to and from the GPU; free some, \
         raise this process's limit on memory, or lower train.batch_size",
        ByteSize(bytes as u64)
    ))
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the allocation is this one's own, and no copy is left that could use it.
            self.context.release(|| unsafe { call!(cuda::cuMemFreeHost(self.start.cast())) });
        }
    }
}
