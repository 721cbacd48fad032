//! Sums the gradients that several sources have for each row, and updates each row once.

use fearless_simd::prelude::*;

use crate::optimizer::{Formula, Method};
use crate::prefetch::prefetch_bytes;
use crate::simd::with_simd;
use crate::{Distinct, Floats, RowsMut, Rule, SimdLevel, Team};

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
    share: Share,
}

/// Which rows of each source one thread of a team updates.
#[derive(Default)]
struct Share {
    own: Distinct,
    /// For each row of the thread's own source, its place in `own`.
    own_places: Vec<u32>,
    /// For each place, whether another thread updates the row.
    is_ceded: Vec<bool>,
    /// For each other source, the indices and places of the rows that are in `own` too.
    common: Vec<Vec<(u32, u32)>>,
}

impl Share {
    /// A row goes to a thread that computed a gradient for it, and so has both in its cache. Among
    /// several, it goes to the first from a starting point that depends on the slot.
    fn work_out<'a>(
        &mut self,
        thread: usize,
        sources: impl ExactSizeIterator<Item = &'a [u32]> + Clone,
    ) {
        let threads = sources.len();
        self.own.index(sources.clone().nth(thread).unwrap_or_default(), &mut self.own_places);
        self.is_ceded.clear();
        self.is_ceded.resize(self.own.values().len(), false);
        self.common.resize(threads, Vec::new());
        for (other, slots) in sources.enumerate().filter(|&(other, _)| other != thread) {
            self.common[other].clear();
            for (index, &slot) in (0..).zip(slots) {
                let Some(place) = self.own.find(slot) else { continue };
                let turn = |thread: usize| (thread + slot as usize) % threads;
                self.is_ceded[place as usize] |= turn(other) < turn(thread);
                self.common[other].push((index, place));
            }
        }
    }
}

impl Updater {
    pub fn new(level: SimdLevel) -> Self {
        let (slots, sums, share) = Default::default();
        Self { level, slots, places: Vec::new(), sums, share }
    }

    /// Updates the rows of `sources`. Gradients are summed in the order given.
    pub fn apply<'a>(
        &mut self,
        rows: &mut RowsMut,
        rule: &Rule,
        sources: impl Iterator<Item = Gradients<'a>> + Clone,
    ) {
        self.begin(sources.clone().map(|source| source.slots.len()).sum());
        sources.for_each(|source| self.collect(rows.width(), source, 0..source.slots.len() as u32));
        self.update(rows, rule);
    }

    /// Does what [`Self::apply`] would for each table, on a team. Each thread has an updater, and
    /// the sources that it computed.
    pub fn apply_together<const N: usize>(
        team: &mut Team,
        updaters: &mut [Self],
        (tables, rules): ([RowsMut; N], [Rule; N]),
        sources: &[[Gradients; N]],
    ) {
        assert_eq!(sources.len(), team.threads());
        team.each(updaters, |thread, updater| {
            for (table, (rows, rule)) in tables.iter().zip(&rules).enumerate() {
                // SAFETY: each thread works out its share from the same sources, and so each slot
                // goes to one thread.
                let rows = &mut unsafe { rows.alias() };
                match sources {
                    [only] => updater.apply(rows, rule, std::iter::once(only[table])),
                    _ => {
                        updater.apply_share(rows, rule, thread, sources.iter().map(|of| &of[table]))
                    }
                }
            }
        });
    }

    fn apply_share<'a>(
        &mut self,
        rows: &mut RowsMut,
        rule: &Rule,
        thread: usize,
        sources: impl ExactSizeIterator<Item = &'a Gradients<'a>> + Clone,
    ) {
        let mut share = std::mem::take(&mut self.share);
        share.work_out(thread, sources.clone().map(|source| source.slots));
        self.begin(share.is_ceded.len());
        let kept = |(index, place): (u32, u32)| (!share.is_ceded[place as usize]).then_some(index);
        for ((number, &source), common) in sources.enumerate().zip(&share.common) {
            if number == thread {
                let own = (0..).zip(share.own_places.iter().copied());
                self.collect(rows.width(), source, own.filter_map(kept));
            } else {
                self.collect(rows.width(), source, common.iter().copied().filter_map(kept));
            }
        }
        self.update(rows, rule);
        self.share = share;
    }

    fn begin(&mut self, most_rows: usize) {
        self.slots.reset(most_rows);
        self.places.clear();
        self.sums.set_len(0);
    }

    /// Takes in the rows of `source` at `indices`.
    fn collect(&mut self, width: usize, source: Gradients, indices: impl Iterator<Item = u32>) {
        assert_eq!(source.values.len(), source.slots.len() * width * size_of::<f32>());
        with_simd!(self.level, _simd => self.sum_repeats(width, source, indices));
    }

    #[inline(always)]
    fn sum_repeats(&mut self, width: usize, source: Gradients, indices: impl Iterator<Item = u32>) {
        let floats = source.values.as_chunks::<4>().0;
        for index in indices {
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
