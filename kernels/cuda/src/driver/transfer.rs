//! Copies between the host and the device, through pinned memory.

use std::rc::Rc;

use bytemuck::Pod;
use cudarc::driver::sys as cuda;
use sparsemill_core::Result;

use super::context::Event;
use super::memory::Pinned;
use super::{Buffer, Context, Ptr};

const PART_ALIGNMENT: usize = 256;
const CHUNK_BYTES: usize = 4 << 20;

struct StagingBuffer {
    host: Pinned,
    device: Buffer<u8>,
    arrived: Event,
    /// Follows the last work that reads the staging buffer.
    emptied: Event,
}

/// Sends data on the copy stream, so that it travels while earlier work is computed. The number of
/// staging buffers bounds how far the host runs ahead.
pub struct Uploader {
    context: Rc<Context>,
    /// The one that was filled last comes last.
    staging_buffers: Vec<StagingBuffer>,
}

impl Uploader {
    pub fn new(context: &Rc<Context>, staging_buffers: usize) -> Result<Self> {
        let staging = |_| {
            let (host, device) = (Pinned::empty(context), Buffer::empty(context));
            Ok(StagingBuffer { host, device, arrived: Event::new()?, emptied: Event::new()? })
        };
        let staging_buffers = (0..staging_buffers).map(staging).collect::<Result<_>>()?;
        Ok(Self { context: Rc::clone(context), staging_buffers })
    }

    /// Returns where each part will be, for the work that is queued before the next `send`.
    pub fn send<const N: usize>(&mut self, parts: [&[u8]; N]) -> Result<[Ptr<u8>; N]> {
        let (context, last) = (&self.context, self.staging_buffers.len() - 1);
        context.compute.record(&self.staging_buffers[last].emptied)?;
        self.staging_buffers.rotate_left(1);
        let StagingBuffer { host, device, arrived, emptied } = &mut self.staging_buffers[last];
        context.wait(emptied)?;

        let mut len = 0usize;
        let starts = parts.map(|part| {
            let start = len.next_multiple_of(PART_ALIGNMENT);
            len = start + part.len();
            start
        });
        let len = len.max(1);
        host.reserve(len)?;
        device.reserve(len)?;
        // SAFETY: the staging buffer's last copy came before `emptied`.
        let bytes = unsafe { host.bytes() };
        for (part, start) in parts.into_iter().zip(starts) {
            bytes[start..start + part.len()].copy_from_slice(part);
        }
        let (to, from) = (device.ptr().0, host.start.cast());
        // SAFETY: both sides have `len` bytes, and the host's stay untouched until `emptied`.
        unsafe { call!(cuda::cuMemcpyHtoDAsync_v2(to, from, len, context.copies.0)) }?;
        context.copies.record(arrived)?;
        context.compute.follow(arrived)?;
        Ok(starts.map(|start| device.ptr().offset(start)))
    }

    /// Copies any amount to a place of its own.
    pub fn write<T: Pod>(&mut self, values: &[T], to: Ptr<T>) -> Result<()> {
        for (index, chunk) in bytemuck::cast_slice(values).chunks(CHUNK_BYTES).enumerate() {
            let [staging] = self.send([chunk])?;
            self.context.copy(staging, to.cast().offset(index * CHUNK_BYTES), chunk.len())?;
        }
        Ok(())
    }
}

pub struct Downloader {
    context: Rc<Context>,
    host: Pinned,
}

impl Downloader {
    pub fn new(context: &Rc<Context>) -> Self {
        Self { context: Rc::clone(context), host: Pinned::empty(context) }
    }

    /// Fills `values` with what is at `from` once all work so far is done.
    pub fn read<T: Pod>(&mut self, from: Ptr<T>, values: &mut [T]) -> Result<()> {
        let chunks = bytemuck::cast_slice_mut::<T, u8>(values).chunks_mut(CHUNK_BYTES);
        for (index, chunk) in chunks.enumerate() {
            let (len, from) = (chunk.len(), from.cast::<u8>().offset(index * CHUNK_BYTES).0);
            self.host.reserve(len)?;
            let (to, stream) = (self.host.start.cast(), self.context.compute.0);
            // SAFETY: the host's side has `len` bytes, and is read only once the copy has ended.
            unsafe {
                call!(cuda::cuMemcpyDtoHAsync_v2(to, from, len, stream))?;
                self.context.finish()?;
                chunk.copy_from_slice(&self.host.bytes()[..len]);
            }
        }
        Ok(())
    }
}
