//! How much memory a worker needs, on the host and on a GPU.

use sparsemill_core::settings::Dense;
use sparsemill_cuda::GpuRequest;
use sparsemill_store::{Table, TableSpec};

use super::Layout;
use crate::model::TableKind;
use crate::parameters::{Placement, cached_row_bytes};

/// The program, its threads and its network buffers.
const BASE_BYTES: u64 = 32 << 20;
/// What a sample takes of a batch, with its keys and slots.
const SAMPLE_BYTES: u64 = 32;

impl Layout<'_> {
    /// An estimate of the peak, without the data, which the processes of a machine share.
    pub fn memory_bytes(&self) -> u64 {
        let (settings, bytes) =
            (self.model.settings(), |floats| (floats * size_of::<f32>()) as u64);
        let tables = self.tables().map(|(spec, placement, touched)| {
            // A step's gradients; and for rows on the servers, two steps' rows and their messages.
            let (gradients, in_flight) =
                (touched * bytes(spec.width), 4 * touched * bytes(spec.stride()));
            let rows = match placement {
                Placement::Held(keys) => (keys.end - keys.start) * bytes(spec.stride()),
                Placement::Keyed { rows } => {
                    (rows * Table::bytes_per_row(spec, true, false)) as u64
                }
                Placement::Pulled { .. } => in_flight,
                // Its gradients are in the buffer that such tables share.
                Placement::Sharded { .. } => {
                    return bytes(floats_among_ranks(placement, spec, settings.workers()));
                }
                Placement::Mirrored { .. } | Placement::Reduced { .. } => {
                    bytes(floats_among_ranks(placement, spec, settings.workers()))
                }
                Placement::Cached(rules) => {
                    let beyond = if rules.holds_all { 0 } else { 2 * touched };
                    in_flight + (rules.slots() as u64 + beyond) * cached_row_bytes(spec) as u64
                }
            };
            gradients + rows
        });
        let steps = 4 + self.placements.iter().map(Placement::lookahead_steps).max().unwrap_or(0);
        let batches = (steps * self.step_groups * settings.group_len()) as u64 * SAMPLE_BYTES;
        BASE_BYTES
            + tables.sum::<u64>()
            + batches
            + self.model.host_bytes(&self.share, self.threads)
    }

    /// What this worker would ask of a GPU. It is number `turn` of this machine's workers.
    pub fn gpu_request(&self, turn: u32) -> GpuRequest {
        let (settings, mut rows, mut floats) = (self.model.settings(), Vec::new(), 0);
        for (spec, placement, touched) in self.tables() {
            let touched = touched as usize;
            // A pulled row is in two staging buffers, and has its gradient. A cache is copied when it grows.
            let (slots, floats_each) = match placement {
                Placement::Held(keys) => ((keys.end - keys.start) as usize, spec.stride()),
                Placement::Keyed { rows } => (*rows, spec.stride()),
                Placement::Pulled { .. } => (touched, 3 * spec.width),
                Placement::Mirrored { .. }
                | Placement::Reduced { .. }
                | Placement::Sharded { .. } => {
                    floats += floats_among_ranks(placement, spec, settings.workers());
                    (touched, 0)
                }
                Placement::Cached(rules) if rules.holds_all => {
                    (rules.slots(), spec.stride() + spec.width)
                }
                Placement::Cached(rules) => {
                    (rules.slots() + 2 * touched, 2 * spec.stride() + spec.width)
                }
            };
            rows.push(slots);
            floats += slots * floats_each;
        }
        let dense = self.model.tables().iter().filter(|table| table.kind == TableKind::Dense);
        GpuRequest {
            turn,
            batch_groups: self.step_groups,
            batch_samples: self.step_groups * settings.group_len(),
            rows,
            dense_weights: dense.map(|table| table.rows as usize * table.spec.width).sum(),
            is_split: false,
            bytes: floats * size_of::<f32>() + self.model.gpu_bytes(),
        }
    }

    /// With how many of its rows a step touches.
    fn tables(&self) -> impl Iterator<Item = (&TableSpec, &Placement, u64)> {
        let tables = self.model.tables().iter().zip(&self.placements).zip(&self.step_rows);
        tables.map(|((table, placement), &touched)| (&table.spec, placement, touched))
    }
}

/// What one of `ranks` ranks keeps of a table that is not on any server.
fn floats_among_ranks(placement: &Placement, spec: &TableSpec, ranks: u32) -> usize {
    let (width, stride, ranks) = (spec.width, spec.stride(), ranks as usize);
    match *placement {
        Placement::Mirrored { rows, step_rows } => rows * stride + (2 + ranks) * step_rows * width,
        Placement::Reduced { rows, dense: Dense::Replicated } => rows * (stride + 2 * width),
        Placement::Reduced { rows, dense: Dense::Sharded } => {
            rows.div_ceil(ranks) * (stride + width) + 2 * rows * width
        }
        Placement::Sharded { rows } => rows.div_ceil(ranks) * stride,
        _ => 0,
    }
}
