//! Sums the gradients that several sources have for each row, and updates each row once.

use fearless_simd::prelude::*;

use crate::optimizer::{Formula, Method};
use crate::prefetch::prefetch_bytes;
use crate::simd::with_simd;
use crate::{Distinct, Floats, RowsMut, Rule, SimdLevel};

/// About as many cache lines as a core can wait for at once, and half as many again.
const PREFETCH_BYTES_AHEAD: usize = 48 * 64;

/// One thread's or one worker's gradients: a row of floats for each slot. They are bytes so that
/// they can be read in place from a message.
#[derive(Clone, Copy)]
pub struct Gradients<'a> {
    pub slots: &'a [u32],
    pub values: &'a [u8],
}

/// Where the summed gradient of a row is.
#[derive(Clone, Copy)]
enum Sum {
    /// At this address in the only source that has one. Most rows are never copied.
    InPlace(usize),
    /// From this index of `Updater::sums` on.
    Summed(usize),
}

pub struct Updater {
    level: SimdLevel,
    slots: Distinct,
    places: Vec<Sum>,
    sums: Floats,
    owned: Vec<u32>,
}

impl Updater {
    pub fn new(level: SimdLevel) -> Self {
        let (slots, sums) = Default::default();
        Self { level, slots, places: Vec::new(), sums, owned: Vec::new() }
    }

    /// Updates those rows of `sources` that `rows` owns. Gradients are summed in the order given.
    pub fn apply<'a>(
        &mut self,
        rows: &mut RowsMut,
        rule: &Rule,
        sources: impl Iterator<Item = Gradients<'a>> + Clone,
    ) {
        self.slots.reset(sources.clone().map(|source| source.slots.len()).sum());
        self.places.clear();
        self.sums.set_len(0);
        sources.for_each(|source| self.collect(rows, source));
        self.update(rows, rule);
    }

    fn collect(&mut self, rows: &RowsMut, source: Gradients) {
        assert_eq!(source.values.len(), source.slots.len() * rows.width() * size_of::<f32>());
        // Without a branch, since whether a row is ours is a coin toss.
        self.owned.resize(source.slots.len(), 0);
        let mut owned = 0;
        for (index, &slot) in source.slots.iter().enumerate() {
            self.owned[owned] = index as u32;
            owned += usize::from(rows.owns(slot));
        }
        self.owned.truncate(owned);
        with_simd!(self.level, _simd => self.sum_repeats(rows.width(), source));
    }

    #[inline(always)]
    fn sum_repeats(&mut self, width: usize, source: Gradients) {
        let floats = source.values.as_chunks::<4>().0;
        for &index in &self.owned {
            let gradient = &floats[index as usize * width..][..width];
            let place = self.slots.place(source.slots[index as usize]) as usize;
            let start = match self.places.get(place) {
                None => {
                    self.places.push(Sum::InPlace(gradient.as_ptr().expose_provenance()));
                    continue;
                }
                Some(&Sum::Summed(start)) => start,
                Some(&Sum::InPlace(address)) => {
                    let start = self.sums.len();
                    self.sums.set_len(start + width);
                    // SAFETY: the address is that of a row of a source of the current `apply`.
                    let first = unsafe { row_at(address, width) };
                    bytemuck::cast_slice_mut(&mut self.sums[start..]).copy_from_slice(first);
                    self.places[place] = Sum::Summed(start);
                    start
                }
            };
            for (sum, bytes) in self.sums[start..start + width].iter_mut().zip(gradient) {
                *sum += f32::from_le_bytes(*bytes);
            }
        }
    }

    fn update(&self, rows: &mut RowsMut, rule: &Rule) {
        with_simd!(self.level, simd => match rule.method {
            Method::Sgd(formula) => self.update_with(simd, formula, rows, rule),
            Method::Momentum(formula) => self.update_with(simd, formula, rows, rule),
            Method::Adagrad(formula) => self.update_with(simd, formula, rows, rule),
            Method::Adam(formula) => self.update_with(simd, formula, rows, rule),
        });
    }

    #[inline(always)]
    fn update_with<S: Simd, const N: usize>(
        &self,
        simd: S,
        formula: impl Formula<N>,
        rows: &mut RowsMut,
        rule: &Rule,
    ) {
        let (slots, width, rule) = (self.slots.values(), rows.width(), *rule);
        let row_bytes = width * size_of::<f32>();
        let ahead = (PREFETCH_BYTES_AHEAD / (N * row_bytes)).clamp(1, 32);
        for (place, (&slot, &sum)) in slots.iter().zip(&self.places).enumerate() {
            if let Some(&slot) = slots.get(place + ahead) {
                prefetch_bytes(rows.address(slot), N * row_bytes);
                if let Sum::InPlace(address) = self.places[place + ahead] {
                    prefetch_bytes(address, row_bytes);
                }
            }
            let gradient = match sum {
                // SAFETY: the address is that of a row of a source of the current `apply`.
                Sum::InPlace(address) => unsafe { row_at(address, width) },
                Sum::Summed(start) => bytemuck::cast_slice(&self.sums[start..start + width]),
            };
            rule.apply(simd, formula, rows.with_state(slot), gradient);
        }
    }
}

/// # Safety
/// `width` floats at `address` are borrowed for as long as the result is used.
#[inline(always)]
unsafe fn row_at<'a>(address: usize, width: usize) -> &'a [[u8; 4]] {
    // SAFETY: promised by the caller; bytes need no alignment.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), width) }
}
