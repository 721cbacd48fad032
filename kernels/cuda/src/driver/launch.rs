//! Modules, their kernels, and graphs of launches.

use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::ptr::{null_mut, without_provenance_mut};
use std::rc::Rc;

use bytemuck::Pod;
use cudarc::driver::sys as cuda;
use sparsemill_core::{Failure, Result};

use super::Context;

/// In every block of every kernel.
pub const THREADS: usize = 256;

pub struct Module {
    context: Rc<Context>,
    handle: cuda::CUmodule,
}

impl Module {
    /// `cubin` is the whole of what NVRTC produced.
    pub fn load(context: &Rc<Context>, cubin: &[u8]) -> Result<Rc<Self>> {
        let mut handle = null_mut();
        // SAFETY: a cubin states its own length, and the call writes one handle.
        unsafe { call!(cuda::cuModuleLoadData(&mut handle, cubin.as_ptr().cast())) }?;
        Ok(Rc::new(Self { context: Rc::clone(context), handle }))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: each of its kernels holds the module, so none is left to launch.
        self.context.release(|| unsafe { call!(cuda::cuModuleUnload(self.handle)) });
    }
}

/// A kernel whose one parameter is an `A`. Each loops over its work, so any grid serves.
pub struct Kernel<A> {
    module: Rc<Module>,
    handle: cuda::CUfunction,
    shared_bytes: usize,
    /// As many as the card runs at once.
    max_blocks: usize,
    argument: PhantomData<A>,
}

impl<A: Pod> Kernel<A> {
    pub fn new(module: &Rc<Module>, name: &str, shared_bytes: usize) -> Result<Self> {
        let name = CString::new(name).map_err(Failure::run)?;
        let limit = cuda::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let (mut handle, mut blocks_each) = (null_mut(), 0);
        // SAFETY: the module is live, and each call writes one value at most.
        unsafe {
            call!(cuda::cuModuleGetFunction(&mut handle, module.handle, name.as_ptr()))?;
            call!(cuda::cuFuncSetAttribute(handle, limit, shared_bytes as i32))?;
            call!(cuda::cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut blocks_each,
                handle,
                THREADS as i32,
                shared_bytes
            ))?;
        }
        let max_blocks = blocks_each.max(1) as usize * module.context.card.multiprocessors;
        let module = Rc::clone(module);
        Ok(Self { module, handle, shared_bytes, max_blocks, argument: PhantomData })
    }

    /// Queues the kernel for work that could keep `threads` threads busy.
    pub fn launch(&self, threads: usize, argument: &A) -> Result<()> {
        const POINTER: usize = 1;
        const SIZE: usize = 2;
        let blocks = threads.div_ceil(THREADS).clamp(1, self.max_blocks) as u32;
        let (mut argument, mut size) = (*argument, size_of::<A>());
        // In this form the driver is told the argument's size.
        let mut extra: [*mut c_void; 5] = [
            without_provenance_mut(POINTER),
            (&raw mut argument).cast(),
            without_provenance_mut(SIZE),
            (&raw mut size).cast(),
            null_mut(),
        ];
        let (shared, stream) = (self.shared_bytes as u32, self.module.context.compute.0);
        let (kernel, threads, extra) = (self.handle, THREADS as u32, extra.as_mut_ptr());
        // SAFETY: the driver copies the argument before it returns. A kernel is given addresses on
        // the device only.
        unsafe {
            call!(cuda::cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared,
                stream,
                null_mut(),
                extra
            ))
        }
    }
}

/// Launches that were recorded with their arguments. It keeps no buffer or module alive.
pub struct Graph {
    context: Rc<Context>,
    handle: cuda::CUgraphExec,
}

impl Graph {
    /// Records what `queue` launches, and runs none of it. `queue` must not wait or allocate.
    pub fn capture(context: &Rc<Context>, queue: impl FnOnce() -> Result<()>) -> Result<Self> {
        // cuBLAS may load a kernel on first use, which the stricter modes forbid.
        let mode = cuda::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let (stream, mut graph, mut handle) = (context.compute.0, null_mut(), null_mut());
        // SAFETY: the stream is live.
        unsafe { call!(cuda::cuStreamBeginCapture_v2(stream, mode)) }?;
        let queued = queue();
        // SAFETY: each call writes one handle, and the template is not used once it is destroyed.
        unsafe {
            queued.and(call!(cuda::cuStreamEndCapture(stream, &mut graph)))?;
            let instantiated = call!(cuda::cuGraphInstantiateWithFlags(&mut handle, graph, 0));
            instantiated.and(call!(cuda::cuGraphDestroy(graph)))?;
        }
        Ok(Self { context: Rc::clone(context), handle })
    }

    pub fn launch(&self) -> Result<()> {
        // SAFETY: both handles are live, and the graph reaches device memory only.
        unsafe { call!(cuda::cuGraphLaunch(self.handle, self.context.compute.0)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        self.context.release(|| unsafe { call!(cuda::cuGraphExecDestroy(self.handle)) });
    }
}
