//! One hop of a sampled neighbourhood, and the mean over it.

use fearless_simd::prelude::*;
use sparsemill_datasets::graphs::Neighbours;
use sparsemill_kernels::simd::add_scaled;
use sparsemill_kernels::{SimdLevel, prefetch, with_simd};
use sparsemill_nn::Bags;

const PREFETCH_ROWS_AHEAD: usize = 8;
const LINE_FLOATS: usize = 16;
const PREFETCHED_LINES: usize = 8;

/// Two bags for each target: the node itself, and its neighbours with equal weights.
#[derive(Clone, Default)]
pub struct Hop {
    /// The targets' numbers, which fix their dropout.
    pub serials: Vec<u64>,
    pub starts: Vec<u32>,
    /// For each entry: its node, or else that node's place among the next hop's targets.
    pub rows: Vec<u32>,
    pub weights: Vec<f32>,
}

impl Hop {
    /// The rows become nodes. A node with no neighbours has a mean of zeros.
    pub fn set(&mut self, targets: &[u32], neighbours: &Neighbours) {
        let Self { serials, starts, rows, weights } = self;
        serials.clear();
        serials.extend(targets.iter().copied().map(u64::from));
        weights.clear();
        rows.clear();
        starts.clear();
        let mut rest = &neighbours.nodes[..];
        for (&target, &count) in targets.iter().zip(&neighbours.counts) {
            starts.extend([rows.len() as u32, rows.len() as u32 + 1]);
            rows.push(target);
            weights.push(1.0);
            match rest.split_off(..count as usize).unwrap_or_default() {
                [] => rows.push(target),
                own => rows.extend_from_slice(own),
            }
            weights.resize(rows.len(), if count == 0 { 0.0 } else { 1.0 / count as f32 });
        }
        starts.push(rows.len() as u32);
    }

    pub fn bags(&self) -> Bags<'_> {
        Bags { fields: 2, starts: &self.starts, rows: &self.rows, weights: &self.weights }
    }

    pub fn has_neighbours(&self, target: usize) -> bool {
        self.weights[self.starts[2 * target + 1] as usize] > 0.0
    }
}

/// What `LayerOps::embed` computes, for rows that stay where they are. `rows` has only the entries
/// from the first bag's on, and `out` has room for each bag.
pub fn aggregate<'a>(
    level: SimdLevel,
    Bags { starts, rows, weights, .. }: Bags,
    row_of: impl Fn(u32) -> &'a [f32],
    out: &mut [f32],
) {
    let (first, width) = (starts[0] as usize, out.len() / (starts.len() - 1).max(1));
    with_simd!(level, simd => for (sum, bag) in out.chunks_exact_mut(width.max(1)).zip(starts.windows(2)) {
        sum.fill(0.0);
        for entry in bag[0] as usize..bag[1] as usize {
            if let Some(&ahead) = rows.get(entry - first + PREFETCH_ROWS_AHEAD) {
                let lines = row_of(ahead).chunks(LINE_FLOATS).take(PREFETCHED_LINES);
                lines.for_each(|line| prefetch(line.as_ptr()));
            }
            add_scaled(simd, sum, row_of(rows[entry - first]), weights[entry]);
        }
    });
}
