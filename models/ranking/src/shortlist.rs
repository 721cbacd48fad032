//! Finds each user's best few items by a blocked matrix product. A tile of scores is searched while
//! it is still in cache, and no user's scores are ever held whole.

use fearless_simd::{f32x16, prelude::*};
use sparsemill_kernels::matmul::{Activate, Matrix, Product};
use sparsemill_kernels::simd::with_simd;
use sparsemill_kernels::{PrefetchQueue, SimdLevel, Team};

use crate::model::ItemVectors;

/// A tile's users and items. Its scores stay in the second-level cache, beside both operands.
pub const TILE_USERS: usize = 96;
const TILE_ITEMS: usize = 512;
/// Scores are compared with a user's floor this many at a time.
const RUN: usize = 16;
/// The first floor comes from the highest score in each of this many parts of a tile's row.
const PARTS: usize = 4 * RUN;

/// Items' rows as the columns of matrices that are each a tile wide.
pub struct Panels {
    width: usize,
    /// Each with a row of biases. The padding's are minus infinity, so that it is never chosen.
    panels: Vec<[Matrix; 2]>,
}

impl Panels {
    pub fn new(vectors: &ItemVectors, offered: &[u32], level: SimdLevel, team: &mut Team) -> Self {
        let (width, mut panels) =
            (vectors.width(), vec![<[Matrix; 2]>::default(); offered.len().div_ceil(TILE_ITEMS)]);
        team.each_item(&mut panels, |at, panel| {
            let items = offered.chunks(TILE_ITEMS).nth(at).unwrap_or_default();
            let [mut columns, mut biases] = [width, 1].map(|rows| Matrix::zeros(rows, TILE_ITEMS));
            let (own_biases, mut rows) =
                (biases.row_mut(0).as_flattened_mut(), Matrix::zeros(items.len(), width));
            own_biases.fill(f32::NEG_INFINITY);
            for (place, &item) in items.iter().enumerate() {
                rows.set_row(place, vectors.row(item));
                own_biases[place] = vectors.bias(item);
            }
            with_simd!(level, simd => columns.transpose_from(simd, &rows, items.len()));
            *panel = [columns, biases];
        });
        Self { width, panels }
    }
}

/// One user's best places among the offered items. On a tie the lower place wins, and NaN is best.
#[derive(Clone, Default)]
pub struct Shortlist {
    /// Descending. The search takes them off the end.
    pub excluded: Vec<u32>,
    /// Each is a score and a place, as one number that is lower for a better item.
    kept: Vec<u64>,
    /// A score must be above this to be kept.
    floor: f32,
}

impl Shortlist {
    /// In no order.
    pub fn places(&self) -> impl Iterator<Item = u32> {
        self.kept.iter().map(|&key| key as u32)
    }

    #[inline(always)]
    fn search<S: Simd>(&mut self, simd: S, scores: &mut [f32], first: usize, len: usize) {
        while let Some(place) = self.excluded.pop_if(|at| (*at as usize) < first + scores.len()) {
            scores[place as usize - first] = f32::NEG_INFINITY;
        }
        if first == 0 {
            self.kept.clear();
            self.floor = first_floor(scores, len);
        }
        for (parts, first) in scores.as_chunks::<PARTS>().0.iter().zip((first..).step_by(PARTS)) {
            let mut below = 0;
            for (run, shift) in parts.as_chunks::<RUN>().0.iter().zip((0..).step_by(RUN)) {
                let run = f32x16::load_array_ref(simd, run);
                below |= run.simd_le(self.floor).to_bitmask() << shift;
            }
            let mut above: u64 = !below;
            while above != 0 {
                let at = above.trailing_zeros() as usize;
                self.kept.push(u64::from(descending(parts[at])) << 32 | (first + at) as u64);
                above &= above - 1;
            }
            if self.kept.len() > 2 * len + RUN {
                self.cut_to(len);
            }
        }
    }

    fn cut_to(&mut self, len: usize) {
        if self.kept.len() > len {
            let last = *self.kept.select_nth_unstable(len - 1).1;
            self.floor = score_of((last >> 32) as u32);
            self.kept.truncate(len);
        }
    }
}

/// A floor that at least `len` of the scores are above. Starting from it saves keeping, and then
/// dropping, the many items that lead only because they come first.
#[inline(always)]
fn first_floor(scores: &[f32], len: usize) -> f32 {
    if len > PARTS {
        return f32::NEG_INFINITY;
    }
    let mut highest = [f32::NEG_INFINITY; PARTS];
    for parts in scores.as_chunks::<PARTS>().0 {
        for (highest, &score) in highest.iter_mut().zip(parts) {
            *highest = if score > *highest { score } else { *highest };
        }
    }
    let least = score_of(*highest.map(descending).select_nth_unstable(len - 1).1);
    // The float below zero is a denormal, which counts as zero here.
    least.next_down().min(least - f32::MIN_POSITIVE)
}

/// Bits that are lower for a higher score.
#[inline(always)]
fn descending(score: f32) -> u32 {
    flip_unless_negative(if score.is_nan() { f32::INFINITY } else { score }.to_bits())
}

#[inline(always)]
fn score_of(descending: u32) -> f32 {
    f32::from_bits(flip_unless_negative(descending))
}

#[inline(always)]
fn flip_unless_negative(bits: u32) -> u32 {
    if bits >> 31 == 0 { bits ^ (u32::MAX >> 1) } else { bits }
}

/// One thread's buffers.
pub struct Search {
    level: SimdLevel,
    scores: Matrix,
}

impl Search {
    pub fn new(level: SimdLevel) -> Self {
        Self { level, scores: Matrix::zeros(TILE_USERS, TILE_ITEMS) }
    }

    /// Finds the `len` best items for each of the first rows of `users`, one row for each list.
    pub fn fill(&mut self, lists: &mut [Shortlist], users: &Matrix, items: &Panels, len: usize) {
        let Self { level, scores } = self;
        let (rows, inner, queue) = (lists.len(), items.width, &mut PrefetchQueue::default());
        for ([right, offsets], first) in items.panels.iter().zip((0..).step_by(TILE_ITEMS)) {
            let product = Product { left: users, right, rows, inner, avx512: level.avx512 };
            let add_biases =
                Activate { offsets, offset_rows: &[0; TILE_USERS], floor: f32::NEG_INFINITY };
            with_simd!(level, simd => {
                product.compute(simd, add_biases, scores, queue);
                for (row, list) in lists.iter_mut().enumerate() {
                    list.search(simd, scores.row_mut(row).as_flattened_mut(), first, len);
                }
            });
        }
        lists.iter_mut().for_each(|list| list.cut_to(len));
    }
}
