//! The buffers in which a step's gradients are summed. See `sums.cuh`.

use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_cuda::driver::{Buffer, Context};

use super::arguments::{MAX_GRADIENT, Sums};

/// What 1 is in fixed point: as much as leaves room for every sample to add the largest gradient.
/// A term's share of the step's mean gradient is then rounded by 2⁻⁴⁶ at most.
pub fn fixed_scale(samples: usize) -> f32 {
    ((1 << 62) / MAX_GRADIENT / samples.next_power_of_two()) as f32
}

/// Between steps, `places` and `values` are all zeros.
pub struct SumBuffers {
    places: Buffer<u32>,
    slots: Buffer<u32>,
    values: Buffer<u64>,
}

impl SumBuffers {
    pub fn new(context: &Rc<Context>) -> Self {
        Self {
            places: Buffer::empty(context),
            slots: Buffer::empty(context),
            values: Buffer::empty(context),
        }
    }

    pub fn memory_bytes(rows: usize, entries: usize, width: usize) -> usize {
        rows * size_of::<u32>() + rows.min(entries) * (size_of::<u32>() + width * size_of::<u64>())
    }

    /// For a step with `entries` uses of a table of `rows` rows.
    pub fn reserve(&mut self, rows: usize, entries: usize, width: usize) -> Result<Sums> {
        self.places.reserve_zeros(rows)?;
        self.slots.reserve(rows.min(entries))?;
        self.values.reserve_zeros(rows.min(entries) * width)?;
        Ok(Sums { places: self.places.ptr(), slots: self.slots.ptr(), values: self.values.ptr() })
    }
}
