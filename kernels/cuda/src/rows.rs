//! A slab of rows on the device: a whole table, or a cache's copies.

use std::ops::Range;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_kernels::Rule;

use crate::Gpu;
use crate::driver::{Buffer, Kernel, Ptr, QueuedDownload};
use crate::program::TableKernels;
use crate::program::arguments::{Applying, RowList, Table};

/// A table that a step reads.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Device(&'a DeviceRows),
    /// Weights with no optimizer state, which are sent along with the batch.
    Host(&'a [f32]),
}

/// Where a step's gradients for a table go.
pub enum Target<'a> {
    Device(&'a mut DeviceRows),
    /// Becomes the result of updating rows of zeros, which have no optimizer state.
    Host(&'a mut [f32]),
}

/// Rows of `width` weights, each followed by its optimizer state.
pub struct DeviceRows {
    gpu: Rc<Gpu>,
    floats: Buffer<f32>,
    width: usize,
    stride: usize,
    /// Made when it is first needed.
    download: Option<QueuedDownload>,
}

impl DeviceRows {
    pub fn zeros(gpu: &Rc<Gpu>, width: usize, stride: usize, slots: usize) -> Result<Self> {
        let floats = Buffer::zeros(&gpu.context, slots.saturating_mul(stride))?;
        Ok(Self { gpu: Rc::clone(gpu), floats, width, stride, download: None })
    }

    /// Rows with no optimizer state. The last may be short.
    pub fn of_weights(gpu: &Rc<Gpu>, width: usize, weights: &[f32]) -> Result<Self> {
        let mut rows = Self::zeros(gpu, width, width, weights.len().div_ceil(width))?;
        rows.write(0, weights).map(|()| rows)
    }

    pub fn slots(&self) -> usize {
        self.floats.len() / self.stride
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    /// Makes room for `slots` rows, and keeps the present ones.
    pub fn reserve(&mut self, slots: usize) -> Result<()> {
        if slots > self.slots() {
            let slots = slots.max(self.slots() + self.slots() / 4);
            let grown = Self::zeros(&self.gpu, self.width, self.stride, slots)?;
            self.gpu.context.copy(self.floats.ptr(), grown.floats.ptr(), self.floats.len())?;
            self.floats = grown.floats;
        }
        Ok(())
    }

    /// Sets whole rows, from slot `first` on.
    pub fn write(&mut self, first: usize, rows: &[f32]) -> Result<()> {
        assert!(first * self.stride + rows.len() <= self.floats.len());
        self.gpu.write(rows, self.floats.ptr().offset(first * self.stride))
    }

    /// Appends these columns of each row to `values`.
    pub fn read(&self, slots: &[u32], columns: Range<usize>, values: &mut Vec<f32>) -> Result<()> {
        self.hand_out(|kernels| &kernels.read_rows, self.list(self, slots, columns), slots, values)
    }

    /// The same, but the appending may be left to [`Self::collect`].
    pub fn start_read(
        &mut self,
        slots: &[u32],
        columns: Range<usize>,
        values: &mut Vec<f32>,
    ) -> Result<()> {
        let list = self.list(self, slots, columns);
        self.start_handing_out(|kernels| &kernels.read_rows, list, slots, values)
    }

    /// Appends what each row's weights have beyond `synced`, and makes `synced` equal to them. The
    /// appending may be left to its [`Self::collect`].
    pub fn take_changes(
        &self,
        synced: &mut Self,
        slots: &[u32],
        changes: &mut Vec<f32>,
    ) -> Result<()> {
        let list = self.list(synced, slots, 0..self.width);
        synced.start_handing_out(|kernels| &kernels.take_changes, list, slots, changes)
    }

    /// Appends the floats that were queued, if any were.
    pub fn collect(&mut self, values: &mut Vec<f32>) -> Result<()> {
        self.download.iter_mut().try_for_each(|download| download.collect(values))
    }

    /// Sets whole rows, and `synced` to their weights.
    pub fn admit(&mut self, synced: &mut Self, slots: &[u32], rows: &[f32]) -> Result<()> {
        let list = self.list(synced, slots, 0..self.stride);
        self.take_in(&self.gpu.kernels.admit_rows, list, slots, rows)
    }

    /// Sets `synced` to `weights`, and moves the rows by as much.
    pub fn renew(&mut self, synced: &mut Self, slots: &[u32], weights: &[f32]) -> Result<()> {
        let list = self.list(synced, slots, 0..self.width);
        self.take_in(&self.gpu.kernels.renew_rows, list, slots, weights)
    }

    /// Zeroes the first `slots` rows.
    pub fn clear(&mut self, slots: usize) -> Result<()> {
        self.gpu.context.zero(self.start(slots * self.stride), slots * self.stride)
    }

    /// Sets the first rows, which have no state, to the weights of these rows of `from`.
    pub fn copy_weights(&mut self, from: &Self, slots: &[u32]) -> Result<()> {
        let (list, len) = (from.list(from, slots, 0..self.stride), slots.len() * self.stride);
        let [slots] = self.gpu.uploader.borrow_mut().send([bytemuck::cast_slice(slots)])?;
        self.gpu
            .kernels
            .read_rows
            .launch(len, &RowList { slots: slots.cast(), values: self.start(len), ..list })
    }

    /// Updates each listed row once, with the sum of its gradients in the order given. A source is
    /// the row of `gradients` at which it starts, and the slot that each of its rows is for.
    pub fn apply(
        &mut self,
        rule: Rule,
        gradients: &Self,
        sources: &[(usize, &[u32])],
    ) -> Result<()> {
        let listed = |&(first, slots): &(usize, &[u32])| {
            Vec::from_iter(slots.iter().zip(first as u32..).map(|(&slot, row)| [slot, row]))
        };
        let mut terms: Vec<[u32; 2]> = sources.iter().flat_map(listed).collect();
        terms.sort_unstable();
        let [sent] = self.gpu.uploader.borrow_mut().send([bytemuck::cast_slice(&terms)])?;
        let argument = Applying {
            table: self.table(),
            gradients: gradients.table(),
            terms: sent.cast(),
            count: terms.len() as u64,
            rule: rule.into(),
        };
        self.gpu.kernels.apply_gradients.launch(terms.len() * self.width, &argument)
    }

    /// Where the first `floats` floats are.
    pub fn start(&self, floats: usize) -> Ptr<f32> {
        assert!(floats <= self.floats.len());
        self.floats.ptr()
    }

    pub fn table(&self) -> Table {
        Table { rows: self.floats.ptr(), stride: self.stride as u64 }
    }

    fn list(&self, synced: &Self, slots: &[u32], columns: Range<usize>) -> RowList {
        RowList {
            table: self.table(),
            synced: synced.table(),
            slots: Ptr::NULL,
            values: Ptr::NULL,
            count: slots.len() as u64,
            first_column: columns.start as u32,
            columns: columns.len() as u32,
        }
    }

    fn hand_out(
        &self,
        kernel: ListKernel,
        list: RowList,
        slots: &[u32],
        values: &mut Vec<f32>,
    ) -> Result<()> {
        let (start, len) = (values.len(), slots.len() * list.columns as usize);
        if len == 0 {
            return Ok(());
        }
        values.resize(start + len, 0.0);
        self.gpu.fetch(&mut values[start..], |to| launch(&self.gpu, kernel, list, slots, to))
    }

    fn start_handing_out(
        &mut self,
        kernel: ListKernel,
        list: RowList,
        slots: &[u32],
        values: &mut Vec<f32>,
    ) -> Result<()> {
        let (gpu, len) = (&self.gpu, slots.len() * list.columns as usize);
        if !(1..=QueuedDownload::MAX_FLOATS).contains(&len) {
            return self.hand_out(kernel, list, slots, values);
        }
        let download =
            self.download.take().map_or_else(|| QueuedDownload::new(&gpu.context), Ok)?;
        self.download.insert(download).start(len, |to| launch(gpu, kernel, list, slots, to))
    }

    fn take_in(
        &self,
        kernel: &Kernel<RowList>,
        list: RowList,
        slots: &[u32],
        values: &[f32],
    ) -> Result<()> {
        let len = values.len();
        assert_eq!(len, slots.len() * list.columns as usize);
        if len == 0 {
            return Ok(());
        }
        let parts = [bytemuck::cast_slice(slots), bytemuck::cast_slice(values)];
        let [slots, values] = self.gpu.uploader.borrow_mut().send(parts)?;
        kernel.launch(len, &RowList { slots: slots.cast(), values: values.cast(), ..list })
    }
}

/// Picks a kernel that writes some columns of each listed row.
type ListKernel = fn(&TableKernels) -> &Kernel<RowList>;

fn launch(
    gpu: &Gpu,
    kernel: ListKernel,
    list: RowList,
    slots: &[u32],
    values: Ptr<f32>,
) -> Result<()> {
    let len = slots.len() * list.columns as usize;
    let [slots] = gpu.uploader.borrow_mut().send([bytemuck::cast_slice(slots)])?;
    kernel(&gpu.kernels).launch(len, &RowList { slots: slots.cast(), values, ..list })
}
