//! One thread's gradients of a step, grouped by their rows, and the pass that updates those rows.
//!
//! A gradient stays where its source has it until its row's turn. So it is read once, and can be
//! prefetched from the core that wrote it.

use fearless_simd::prelude::*;

use super::Gradients;
use crate::optimizer::Method;
use crate::prefetch::prefetch_bytes;
use crate::simd::with_simd;
use crate::{Floats, RowsMut, Rule, SimdLevel};

/// About as many cache lines as a core can wait for at once, and half as many again.
const PREFETCH_BYTES_AHEAD: usize = 48 * 64;

/// The sources that are added must outlive the next `update`.
#[derive(Default)]
pub struct Grouped {
    /// For each gradient, in the order of the sums: where it is, and its row's place.
    addresses: Vec<usize>,
    pub places: Vec<u32>,
    /// For each place, where its next gradient goes in `by_row`.
    cursors: Vec<u32>,
    by_row: Vec<usize>,
    /// Each row's slot, and how many gradients it has.
    rows: Vec<(u32, u32)>,
    sum: Floats,
}

impl Grouped {
    pub fn clear(&mut self) {
        self.addresses.clear();
        self.places.clear();
        self.by_row.clear();
        self.rows.clear();
    }

    /// Takes in some rows of `source` that have no other gradient.
    #[inline]
    pub fn add_lone(
        &mut self,
        source: Gradients,
        width: usize,
        indices: impl Iterator<Item = u32> + Clone,
    ) {
        self.by_row.extend(addresses(source, width, indices.clone()));
        self.rows.extend(indices.map(|index| (source.slots[index as usize], 1)));
    }

    /// Takes in some that are to be grouped. The caller appends their places.
    #[inline]
    pub fn add(&mut self, source: Gradients, width: usize, indices: impl Iterator<Item = u32>) {
        self.addresses.extend(addresses(source, width, indices));
    }

    /// `slots` has the slot of each place. The places are numbered as they first appear.
    pub fn group(&mut self, slots: &[u32]) {
        if self.addresses.len() == slots.len() {
            self.rows.extend(slots.iter().map(|&slot| (slot, 1)));
            return self.by_row.extend(&self.addresses);
        }
        self.group_some(slots, |_| true);
    }

    /// The same for the places that are kept, which may be numbered in any order.
    pub fn group_some(&mut self, slots: &[u32], is_kept: impl Fn(usize) -> bool) {
        let (total, lone) = (self.addresses.len(), self.rows.len());
        assert_eq!((self.places.len(), self.by_row.len()), (total, lone));
        self.cursors.clear();
        self.cursors.resize(slots.len(), 0);
        self.rows.resize(lone + slots.len(), (0, 0));
        // The gradients of the other places go to the second half, which spares a branch for each.
        self.by_row.resize(lone + 2 * total, 0);
        let (cursors, rows, by_row) =
            (&mut self.cursors[..], &mut self.rows[lone..], &mut self.by_row[lone..]);
        self.places.iter().for_each(|&place| cursors[place as usize] += 1);
        let (mut kept_rows, mut kept) = (0, 0);
        for (place, (&slot, cursor)) in slots.iter().zip(&mut *cursors).enumerate() {
            let (count, is_kept) = (*cursor, is_kept(place) & (*cursor > 0));
            rows[kept_rows] = (slot, count);
            *cursor = std::hint::select_unpredictable(is_kept, kept, total as u32);
            (kept_rows, kept) =
                (kept_rows + usize::from(is_kept), kept + count * u32::from(is_kept));
        }
        for (&address, &place) in self.addresses.iter().zip(&self.places) {
            let cursor = &mut cursors[place as usize];
            by_row[*cursor as usize] = address;
            *cursor += 1;
        }
        self.rows.truncate(lone + kept_rows);
        self.by_row.truncate(lone + kept as usize);
    }

    /// # Safety
    /// The sources that were added since `clear` are still borrowed, and were added with the width of `rows`.
    pub unsafe fn update(&mut self, level: SimdLevel, rows: &mut RowsMut, rule: &Rule) {
        let rule = *rule;
        self.sum.set_len(rows.width());
        macro_rules! update_by {
            ($apply:ident, $simd:ident, $formula:ident) => {
                self.update_with(
                    rows,
                    #[inline(always)]
                    |row, gradient| rule.$apply($simd, $formula, row, gradient),
                )
            };
        }
        with_simd!(level, simd => match rule.method {
            Method::Sgd(formula) => update_by!(apply, simd, formula),
            Method::Momentum(formula) => update_by!(apply, simd, formula),
            Method::Adagrad(formula) => update_by!(apply, simd, formula),
            Method::RowwiseAdagrad(formula) => update_by!(apply_rowwise, simd, formula),
            Method::Adam(formula) => update_by!(apply, simd, formula),
        });
    }

    #[inline(always)]
    fn update_with(&mut self, rows: &mut RowsMut, apply: impl Fn(&mut [f32], &[[u8; 4]])) {
        let (width, sum, by_row) = (rows.width(), &mut *self.sum, &self.by_row[..]);
        let [row_bytes, stride_bytes] = [width, rows.stride()].map(|len| len * size_of::<f32>());
        let ahead = (PREFETCH_BYTES_AHEAD / stride_bytes).clamp(1, 32);
        // SAFETY: `addresses` checked that a row of a source is there, and `update`'s caller still borrows it.
        let row_at = |address: usize| unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), width)
        };
        // Most gradients are in this core's cache already, and the others take long to come.
        let (mut start, gradients_ahead) = (0, 4 * ahead);
        by_row.iter().take(gradients_ahead).for_each(|&it| prefetch_bytes(it, row_bytes));
        for (at, &(slot, count)) in self.rows.iter().enumerate() {
            if let Some(&(slot, _)) = self.rows.get(at + ahead) {
                prefetch_bytes(rows.address(slot), stride_bytes);
            }
            let end = start + count as usize;
            let gradient = if count == 1 {
                by_row
                    .get(start + gradients_ahead)
                    .into_iter()
                    .for_each(|&it| prefetch_bytes(it, row_bytes));
                row_at(by_row[start])
            } else {
                let later = by_row.iter().skip(start + gradients_ahead).take(count as usize);
                later.for_each(|&it| prefetch_bytes(it, row_bytes));
                add_up(&by_row[start..end], row_at, sum);
                bytemuck::cast_slice(sum)
            };
            apply(rows.with_state(slot), gradient);
            start = end;
        }
    }
}

/// Where some rows of `source` are. Each has at least `width` floats.
#[inline(always)]
fn addresses(
    source: Gradients,
    width: usize,
    indices: impl Iterator<Item = u32>,
) -> impl Iterator<Item = usize> {
    let (start, len) = (source.values.as_ptr().expose_provenance(), source.slots.len());
    let row_bytes = source.values.len().checked_div(len).unwrap_or(0);
    assert!(row_bytes * len == source.values.len());
    assert!(len == 0 || row_bytes >= width * size_of::<f32>());
    indices.map(move |index| {
        assert!((index as usize) < len);
        start + index as usize * row_bytes
    })
}

/// Sets `sum` to that of some rows, which are added in order.
#[inline(always)]
fn add_up<'a>(addresses: &[usize], row_at: impl Fn(usize) -> &'a [[u8; 4]], sum: &mut [f32]) {
    let mut column = 0;
    macro_rules! add_in {
        ($lanes:literal) => {
            while let Some(to) = sum[column..].first_chunk_mut::<$lanes>() {
                let lanes = |address| -> [f32; $lanes] {
                    bytemuck::pod_read_unaligned(row_at(address)[column..][..$lanes].as_flattened())
                };
                let mut sums = lanes(addresses[0]);
                for &address in &addresses[1..] {
                    sums.iter_mut().zip(lanes(address)).for_each(|(sum, term)| *sum += term);
                }
                (*to, column) = (sums, column + $lanes);
            }
        };
    }
    add_in!(64);
    add_in!(16);
    add_in!(8);
    add_in!(1);
}
