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
/// Enough for a step's gradients of every table to be on their way at once.
const CHUNKS_IN_FLIGHT: usize = 4;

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

/// Where some bytes are on the device, and their place on the host.
pub type Download<'a> = (Ptr<u8>, &'a mut [u8]);

/// Fetches data a chunk at a time. The host copies one chunk out of pinned memory while the next ones
/// travel, so it waits for the device's work only once.
pub struct Downloader {
    context: Rc<Context>,
    /// Each with the event that follows its copy.
    staging_buffers: Vec<(Pinned, Event)>,
}

impl Downloader {
    pub fn new(context: &Rc<Context>) -> Result<Self> {
        let staging = |_| Ok((Pinned::empty(context), Event::new()?));
        let staging_buffers = (0..CHUNKS_IN_FLIGHT).map(staging).collect::<Result<_>>()?;
        Ok(Self { context: Rc::clone(context), staging_buffers })
    }

    /// Fills each place with what the device has once all work so far is done.
    pub fn read<'a>(&mut self, downloads: impl IntoIterator<Item = Download<'a>>) -> Result<()> {
        let mut chunks = Vec::from_iter(downloads.into_iter().flat_map(|(from, bytes)| {
            let starts = (0..).map(move |index| from.offset(index * CHUNK_BYTES));
            starts.zip(bytes.chunks_mut(CHUNK_BYTES))
        }));
        let mut started = 0;
        for index in 0..chunks.len() {
            while started < chunks.len().min(index + CHUNKS_IN_FLIGHT) {
                self.start(started % CHUNKS_IN_FLIGHT, &chunks[started])?;
                started += 1;
            }
            let (host, arrived) = &mut self.staging_buffers[index % CHUNKS_IN_FLIGHT];
            self.context.wait(arrived)?;
            let chunk = &mut *chunks[index].1;
            // SAFETY: the staging buffer's last copy came before `arrived`.
            chunk.copy_from_slice(unsafe { &host.bytes()[..chunk.len()] });
        }
        Ok(())
    }

    fn start(&mut self, staging_buffer: usize, (from, chunk): &Download) -> Result<()> {
        let ((host, arrived), stream) =
            (&mut self.staging_buffers[staging_buffer], &self.context.compute);
        host.reserve(chunk.len())?;
        // SAFETY: the host's side has room for the chunk, and is read only after `arrived`.
        unsafe {
            call!(cuda::cuMemcpyDtoHAsync_v2(host.start.cast(), from.0, chunk.len(), stream.0))
        }?;
        stream.record(arrived)
    }
}

/// Floats that travel to the host while it queues other work, so that one wait serves several downloads.
pub struct QueuedDownload {
    context: Rc<Context>,
    device: Buffer<f32>,
    host: Pinned,
    arrived: Event,
    /// How many are on their way.
    len: usize,
}

impl QueuedDownload {
    /// It bounds the pinned memory. More floats go through a [`Downloader`].
    pub const MAX_FLOATS: usize = CHUNK_BYTES / size_of::<f32>();

    pub fn new(context: &Rc<Context>) -> Result<Self> {
        let (device, host) = (Buffer::empty(context), Pinned::empty(context));

        Ok(Self { context: Rc::clone(context), device, host, arrived: Event::new()?, len: 0 })
    }

    /// Sends for the `len` floats that the work which `queue` launches writes to the place it is given.
    /// The last ones must have been collected.
    pub fn start(&mut self, len: usize, queue: impl FnOnce(Ptr<f32>) -> Result<()>) -> Result<()> {
        assert_eq!(self.len, 0, "one download at a time");
        let (bytes, stream) = (len * size_of::<f32>(), &self.context.compute);
        self.device.reserve(len)?;
        self.host.reserve(bytes)?;
        queue(self.device.ptr())?;

        let (to, from) = (self.host.start.cast(), self.device.ptr().0);
        // SAFETY: both sides have room for the bytes, and neither is used again before `arrived`.
        unsafe { call!(cuda::cuMemcpyDtoHAsync_v2(to, from, bytes, stream.0)) }?;
        stream.record(&self.arrived).map(|()| self.len = len)
    }

    /// Waits for them, but not for later work, and appends them to `values`.
    pub fn collect(&mut self, values: &mut Vec<f32>) -> Result<()> {
        if self.len > 0 {
            self.context.wait(&self.arrived)?;
            let bytes = std::mem::take(&mut self.len) * size_of::<f32>();
            // SAFETY: the only copy to this memory came before `arrived`.
            values.extend_from_slice(bytemuck::cast_slice(unsafe { &self.host.bytes()[..bytes] }));
        }
        Ok(())
    }
}

pub fn download<T: Pod>(from: Ptr<T>, values: &mut [T]) -> Download<'_> {
    (from.cast(), bytemuck::cast_slice_mut(values))
}
