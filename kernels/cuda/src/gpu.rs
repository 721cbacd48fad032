//! One open GPU, with what everything on it shares.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use bytemuck::Pod;
use sparsemill_core::Failure;

use crate::driver::{Buffer, Card, Context, Downloader, Driver, Module, Ptr, Search, Uploader};
use crate::program::kernels::TableKernels;
use crate::program::{Compiler, tables_source};

/// Enough for all the rows that one exchange brings to be queued behind the step under way.
const STAGING_BUFFERS: usize = 8;

pub struct Gpu {
    pub(crate) context: Rc<Context>,
    pub(crate) search: Search,
    pub(crate) kernels: TableKernels,
    pub(crate) uploader: RefCell<Uploader>,
    downloader: RefCell<Downloader>,
    /// What a kernel hands to the host goes through here.
    results: RefCell<Buffer<u32>>,
    compiler: Compiler,
}

impl Gpu {
    /// Far longer than the work that is queued at once, unless that is a single huge step.
    pub const PATIENCE: Duration = Duration::from_secs(120);

    /// Compiled kernels are kept in `cache_folder`. No wait for the GPU outlasts `patience`.
    pub fn open(
        driver: &Driver,
        ordinal: u32,
        cache_folder: Option<&Path>,
        patience: Duration,
    ) -> Result<Rc<Self>, Failure> {
        let (card, search) = (driver.card(ordinal)?, driver.search(ordinal));
        let compiler = Compiler::new(&search, cache_folder)?;
        let cubin = compiler.cubin(&tables_source(), card.architecture)?;
        let context = Context::new(card, patience)?;
        Ok(Rc::new(Self {
            kernels: TableKernels::new(&Module::load(&context, &cubin)?, 0)?,
            uploader: Uploader::new(&context, STAGING_BUFFERS)?.into(),
            downloader: Downloader::new(&context).into(),
            results: Buffer::empty(&context).into(),
            context,
            search,
            compiler,
        }))
    }

    pub fn card(&self) -> &Card {
        &self.context.card
    }

    pub(crate) fn load(&self, source: &str) -> Result<Rc<Module>, Failure> {
        Module::load(&self.context, &self.compiler.cubin(source, self.card().architecture)?)
    }

    pub(crate) fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>, Failure> {
        let buffer = Buffer::uninitialised(&self.context, values.len())?;
        self.write(values, buffer.ptr()).map(|()| buffer)
    }

    pub(crate) fn write<T: Pod>(&self, values: &[T], to: Ptr<T>) -> Result<(), Failure> {
        self.uploader.borrow_mut().write(values, to)
    }

    /// Waits for all work so far.
    pub(crate) fn read<T: Pod>(&self, from: Ptr<T>, values: &mut [T]) -> Result<(), Failure> {
        self.downloader.borrow_mut().read(from, values)
    }

    /// Fills `values` with what the work that `queue` launches writes to the place it is given.
    pub(crate) fn fetch<T: Pod>(
        &self,
        values: &mut [T],
        queue: impl FnOnce(Ptr<T>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut results = self.results.borrow_mut();
        results.reserve(size_of_val(values).div_ceil(size_of::<u32>()))?;
        queue(results.ptr().cast())?;
        self.read(results.ptr().cast(), values)
    }
}
