//! Sums the gradients that several sources have for each row, and updates each row once.

mod grouped;
mod repeats;

use self::grouped::Grouped;
use self::repeats::Repeats;
use crate::by_owner::ByOwner;
use crate::team::share_of;
use crate::{Distinct, RowsMut, Rule, SimdLevel, Team};

/// Up to this many threads search each other's slots, which keeps a row on a core that has it. That
/// work grows with their number, so more threads sort their rows by owner instead.
const MAX_SEARCHING_THREADS: usize = 8;

/// One thread's or one worker's gradients: a row of floats for each slot, which may end in padding.
/// They are bytes so that they can be read in place from a message.
#[derive(Clone, Copy)]
pub struct Gradients<'a> {
    pub slots: &'a [u32],
    pub values: &'a [u8],
}

pub struct Updater {
    level: SimdLevel,
    /// Gives each row its place.
    slots: Distinct,
    gradients: Grouped,
    /// The slots of the rows that are to be grouped.
    own: Vec<u32>,
    /// While threads search each other's slots: those that may be shared, and for each place, the thread
    /// that updates the row.
    repeats: Repeats,
    takers: Vec<u32>,
    /// For each table, one for each source that this thread has computed.
    sorted: Vec<ByOwner>,
}

impl Updater {
    pub fn new(level: SimdLevel) -> Self {
        let (slots, gradients, own, repeats, takers, sorted) = Default::default();
        Self { level, slots, gradients, own, repeats, takers, sorted }
    }

    /// Updates the rows of `sources`. Gradients are summed in the order given.
    pub fn apply<'a>(
        &mut self,
        rows: &mut RowsMut,
        rule: &Rule,
        sources: impl Iterator<Item = Gradients<'a>>,
    ) {
        let all =
            |source: Gradients<'a>| (0..source.slots.len()).map(|at| (at as u32, source.slots[at]));
        self.apply_some(rows, rule, sources.map(|source| (source, all(source))));
    }

    /// Does what [`Self::apply`] would for each table, on a team. `sources` has one from each of the
    /// team's threads, table after table. Each of the system's threads has an updater, and takes the
    /// sources that it computed. A lone source must not name a slot twice.
    pub fn apply_together(
        team: &mut Team,
        updaters: &mut [Self],
        tables: &mut [(RowsMut, Rule)],
        sources: &[Gradients],
    ) {
        assert_eq!(sources.len(), tables.len() * team.threads());
        if team.os_threads() > MAX_SEARCHING_THREADS {
            return Self::apply_by_owner(team, updaters, tables, sources);
        }
        let (tables, threads, count) = (&*tables, team.os_threads(), team.threads());
        team.each_os_thread(updaters, |thread, updater| {
            for ((rows, rule), sources) in tables.iter().zip(sources.chunks(count)) {
                // SAFETY: each thread works out its share from the same sources, and so each slot
                // goes to one thread.
                let rows = &mut unsafe { rows.alias() };
                match sources {
                    [only] => updater.apply_alone(rows, rule, *only),
                    _ => updater.apply_share(rows, rule, (thread, threads), sources),
                }
            }
        });
    }

    fn apply_by_owner(
        team: &mut Team,
        updaters: &mut [Self],
        tables: &mut [(RowsMut, Rule)],
        sources: &[Gradients],
    ) {
        let (tables, threads, count) = (&*tables, team.os_threads(), team.threads());
        team.each_os_thread(updaters, |thread, updater| {
            let own = share_of(thread, threads, count);
            updater.sorted.resize_with(tables.len() * own.len(), ByOwner::default);
            let mut sorted = updater.sorted.iter_mut();
            for ((rows, _), sources) in tables.iter().zip(sources.chunks(count)) {
                for (source, sorted) in sources[own.clone()].iter().zip(&mut sorted) {
                    sorted.sort(source.slots, rows.stride(), threads);
                }
            }
        });
        let sorted = Vec::from_iter(updaters.iter_mut().map(|it| std::mem::take(&mut it.sorted)));
        let in_order = (0..tables.len()).flat_map(|table| {
            sorted.iter().flat_map(move |all| {
                &all[table * all.len() / tables.len()..][..all.len() / tables.len()]
            })
        });
        let sources = Vec::from_iter(sources.iter().copied().zip(in_order));
        team.each_os_thread(updaters, |thread, updater| {
            for ((rows, rule), sources) in tables.iter().zip(sources.chunks(count)) {
                let owned = sources
                    .iter()
                    .map(|(source, sorted)| (*source, sorted.of(thread).iter().copied()));
                // SAFETY: a slot's owner depends on nothing but the slot, so no other thread has these.
                updater.apply_some(&mut unsafe { rows.alias() }, rule, owned);
            }
        });
        updaters.iter_mut().zip(sorted).for_each(|(updater, sorted)| updater.sorted = sorted);
    }

    /// As [`Self::apply`], for some rows of each source, which are given by their index and slot.
    pub(crate) fn apply_some<'a>(
        &mut self,
        rows: &mut RowsMut,
        rule: &Rule,
        sources: impl Iterator<
            Item = (Gradients<'a>, impl ExactSizeIterator<Item = (u32, u32)> + Clone),
        >,
    ) {
        let Self { slots, gradients, own, .. } = self;
        gradients.clear();
        own.clear();
        for (source, rows_of_source) in sources.filter(|(_, rows)| rows.len() > 0) {
            gradients.add(source, rows.width(), rows_of_source.clone().map(|(index, _)| index));
            own.extend(rows_of_source.map(|(_, slot)| slot));
        }
        slots.index(own, &mut gradients.places);
        gradients.group(slots.values());
        // SAFETY: the sources are borrowed for this call.
        unsafe { gradients.update(self.level, rows, rule) }
    }

    fn apply_alone(&mut self, rows: &mut RowsMut, rule: &Rule, source: Gradients) {
        self.gradients.clear();
        self.gradients.add_lone(source, rows.width(), 0..source.slots.len() as u32);
        // SAFETY: the source is borrowed for this call.
        unsafe { self.gradients.update(self.level, rows, rule) }
    }

    /// A row goes to a thread that computed a gradient for it, and so has both in its cache. Among
    /// several, it goes to the first from a starting point that depends on the slot.
    fn apply_share(
        &mut self,
        rows: &mut RowsMut,
        rule: &Rule,
        (thread, threads): (usize, usize),
        sources: &[Gradients],
    ) {
        let Self { slots, gradients, own, repeats, takers, .. } = self;
        let sources_of = |thread| &sources[share_of(thread, threads, sources.len())];
        repeats.count(sources.iter().map(|source| source.slots));
        gradients.clear();
        own.clear();
        // Where each thread's gradients end, among those that may be one of several.
        let mut ends = [0; MAX_SEARCHING_THREADS];
        for (other, end) in ends.iter_mut().enumerate().take(threads) {
            for &source in sources_of(other) {
                let [lone, others] = repeats.divide(source.slots);
                if other == thread {
                    gradients.add_lone(source, rows.width(), lone.iter().copied());
                }
                gradients.add(source, rows.width(), others.iter().copied());
                own.extend(others.iter().map(|&index| source.slots[index as usize]));
            }
            *end = own.len();
        }
        slots.index(own, &mut gradients.places);
        // For each place, the earliest turn of any thread that has it, and that thread.
        takers.clear();
        takers.resize(slots.values().len(), u32::MAX);
        let mut start = 0;
        for (other, &end) in (0u32..).zip(&ends[..threads]) {
            for (&slot, &place) in own[start..end].iter().zip(&gradients.places[start..end]) {
                let turn = (other + slot % threads as u32) % threads as u32;
                takers[place as usize] = takers[place as usize].min(turn << 8 | other);
            }
            start = end;
        }
        gradients.group_some(slots.values(), |place| takers[place] as u8 == thread as u8);
        // SAFETY: the sources are borrowed for this call.
        unsafe { gradients.update(self.level, rows, rule) }
    }
}
