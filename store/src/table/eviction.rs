//! Moves a table's rows between memory and the disk. The row that leaves is chosen by a clock: a hand
//! passes over the slots and takes a credit from each, and an update gives one back.

use sparsemill_core::Result;

use super::Table;
use crate::disk::{DiskRow, DiskRows, Folder};
use crate::{BitSet, KeyIndex};

const MAX_CREDITS: u8 = 15;

#[derive(Clone, Copy, Default)]
struct Resident {
    /// One more than its place on disk, or 0 if it has none.
    number: u32,
    /// The last use that needed it, modulo 2^16. A row that seems pinned by mistake only stays longer.
    pinned_by: u16,
    credits: u8,
}

pub(super) struct Overflow {
    pub folder: Folder,
    /// It is made when the first row leaves memory.
    disk: Option<DiskRows>,
    /// By slot.
    residents: Vec<Resident>,
    /// The slots whose rows the disk does not have as they are.
    unwritten: BitSet,
    hand: usize,
    uses: u16,
}

impl Overflow {
    pub const BYTES_PER_ROW: usize = size_of::<Resident>();

    pub fn new(folder: &Folder) -> Self {
        let (disk, residents, unwritten, hand, uses) = Default::default();
        Self { folder: folder.clone(), disk, residents, unwritten, hand, uses }
    }

    pub fn unpin_all(&mut self) {
        self.uses = self.uses.wrapping_add(1);
    }

    /// `place` is where on disk the row has come from, if it is not new.
    pub fn admit(&mut self, slot: u32, place: Option<u32>) {
        if slot as usize >= self.residents.len() {
            self.residents.resize(slot as usize + 1, Resident::default());
        }
        let number = place.map_or(0, |place| place + 1);
        self.residents[slot as usize] = Resident { number, pinned_by: self.uses, credits: 1 };
        self.unwritten.remove(slot);
    }

    pub fn note_updates(&mut self, slots: &[u32]) {
        for &slot in slots {
            let credits = &mut self.residents[slot as usize].credits;
            *credits = MAX_CREDITS.min(*credits + 1);
            self.unwritten.insert(slot);
        }
    }

    /// Removes the disk's copy of a row that has expired in memory.
    pub fn forget(&mut self, key: u64, slot: u32) -> Result<()> {
        match (&mut self.disk, self.residents[slot as usize].number.checked_sub(1)) {
            (Some(disk), Some(place)) => disk.remove(key, place),
            _ => Ok(()),
        }
    }

    /// `None` if the current use needs every row.
    fn choose(&mut self, is_live: impl Fn(u32) -> bool) -> Option<u32> {
        let mut passed = 0;
        while passed < self.residents.len() {
            self.hand = if self.hand + 1 < self.residents.len() { self.hand + 1 } else { 0 };
            let resident = &mut self.residents[self.hand];
            if resident.pinned_by == self.uses || !is_live(self.hand as u32) {
                passed += 1;
            } else if resident.credits == 0 {
                return Some(self.hand as u32);
            } else {
                (resident.credits, passed) = (resident.credits - 1, 0);
            }
        }
        None
    }
}

impl Table {
    pub(super) fn disk(&self) -> Option<&DiskRows> {
        self.overflow.as_ref()?.disk.as_ref()
    }

    pub(super) fn disk_mut(&mut self) -> Option<&mut DiskRows> {
        self.overflow.as_mut()?.disk.as_mut()
    }

    /// Pins the rows that have been found, and gives slots to those that are on disk.
    pub(super) fn load_missing(&mut self, keys: &[u64], slots: &mut [u32]) -> Result<()> {
        let (Some(overflow), mut missing) = (&mut self.overflow, Vec::new()) else { return Ok(()) };
        for (&key, &slot) in keys.iter().zip(&*slots) {
            match overflow.residents.get_mut(slot as usize) {
                Some(resident) => resident.pinned_by = overflow.uses,
                None => missing.push(key),
            }
        }
        if missing.is_empty() || overflow.disk.is_none() {
            return Ok(());
        }
        missing.sort_unstable();
        missing.dedup();
        self.make_room(missing.len())?;
        let Self { overflow: Some(overflow), index, slab, .. } = self else { return Ok(()) };
        let mut loaded = Vec::new();
        let read = overflow.disk.iter_mut().try_for_each(|disk| {
            disk.load(&missing, |row, place, has_changed| {
                let slot = index.insert(row.key);
                index.note_loaded(slot, row.last_update, has_changed);
                slab.rows_mut().with_state(slot).copy_from_slice(row.floats);
                loaded.push((slot, place));
            })
        });
        loaded.into_iter().for_each(|(slot, place)| overflow.admit(slot, Some(place)));
        for (&key, slot) in keys.iter().zip(slots).filter(|(_, slot)| **slot == KeyIndex::ABSENT) {
            *slot = index.slots_by_key().find(key).unwrap_or(KeyIndex::ABSENT);
        }
        read
    }

    /// Makes room in memory for `more` rows.
    pub(super) fn make_room(&mut self, more: usize) -> Result<()> {
        while self.index.count() + more > self.current.capacity && self.evict_one()? {}
        self.slab.reserve(self.index.reserve(more)?)
    }

    /// Returns false if no row can leave. If the write fails, the row stays.
    fn evict_one(&mut self) -> Result<bool> {
        let Self { overflow: Some(overflow), index, slab, .. } = self else { return Ok(false) };
        let Some(slot) = overflow.choose(|slot| index.is_live(slot)) else { return Ok(false) };
        let disk = match &mut overflow.disk {
            Some(disk) => disk,
            none => none.insert(DiskRows::new(&overflow.folder, self.spec.stride())?),
        };
        let has_changed = index.changed().contains(slot);
        match overflow.residents[slot as usize].number.checked_sub(1) {
            Some(place) if !overflow.unwritten.contains(slot) => disk.release(place, has_changed),
            place => {
                let (key, floats) = (index.key(slot), slab.rows().with_state(slot));
                let last_update = index.last_update(slot, self.current.step);
                disk.store(DiskRow { key, last_update, floats }, place, has_changed)?;
            }
        }
        self.vacate(slot);
        Ok(true)
    }
}
