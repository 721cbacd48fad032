//! Maps a key to its place on disk with at most one read, in about a byte of memory for each key.
//!
//! Most keys of a click log are new. So a Bloom filter spares nearly all reads for keys that have no
//! place, and new keys are gathered in memory and then added a page at a time.

use bytemuck::{Pod, Zeroable};
use sparsemill_core::random::scale_below;
use sparsemill_core::{Failure, Result};

use super::Folder;
use super::file::ScratchFile;
use crate::KeyIndex;

const BLOCK_KEYS: usize = 85;
const BLOCK_BYTES: usize = size_of::<Block>();
/// How many blocks are written at once. It is one page, since the system would cache a larger write
/// as one unit, which makes each small write to it slower.
const RUN_BLOCKS: u64 = 4;
const MAX_RECENT_KEYS: usize = if cfg!(test) { 100 } else { 1 << 19 };

/// A Bloom filter of one block's keys.
type Filter = [u64; 4];

/// The keys whose hashes lie in one of the file's equal ranges.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(4))]
struct Block {
    count: u32,
    entries: [Entry; BLOCK_KEYS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(4))]
struct Entry {
    key: u64,
    place: u32,
}

impl Block {
    fn entries(&self) -> &[Entry] {
        &self.entries[..self.count as usize]
    }

    fn position(&self, key: u64) -> Option<usize> {
        self.entries().iter().position(|entry| { entry.key } == key)
    }

    fn filter(&self) -> Filter {
        let mut filter = Filter::default();
        self.entries()
            .iter()
            .map(|entry| bits_of(entry.key))
            .for_each(|(word, bits)| filter[word] |= bits);
        filter
    }

    fn push(&mut self, entry: Entry) {
        self.entries[self.count as usize] = entry;
        self.count += 1;
    }
}

/// When a block is full, every block is cut in two.
pub struct FileIndex {
    folder: Folder,
    file: ScratchFile,
    blocks: u64,
    filters: Vec<Filter>,
    /// The keys that have yet to be added to the file. After a failure, some may be in both.
    recent: KeyIndex,
    count: usize,
}

impl FileIndex {
    pub fn new(folder: &Folder) -> Result<Self> {
        let file = ScratchFile::create(folder)?;
        file.write(0, &[0; RUN_BLOCKS as usize * BLOCK_BYTES])?;
        let (filters, recent) = (vec![Filter::default(); RUN_BLOCKS as usize], KeyIndex::new()?);
        Ok(Self { folder: folder.clone(), file, blocks: RUN_BLOCKS, filters, recent, count: 0 })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// What grows with the keys.
    pub fn memory_bytes(&self) -> u64 {
        size_of_val(&self.filters[..]) as u64
    }

    /// The place of each key, or [`KeyIndex::ABSENT`].
    pub fn find_all(&self, keys: &[u64]) -> Result<Vec<u32>> {
        /// So many blocks stay in the processor's cache, and keep a disk busy.
        const AT_ONCE: usize = 256;
        let mut places = Vec::new();
        self.recent.find_all(keys, &mut places);
        let may_be_in_file = |&at: &usize| {
            let (word, bits) = bits_of(keys[at]);
            places[at] == KeyIndex::ABSENT
                && self.filters[block_of(keys[at], self.blocks) as usize][word] & bits == bits
        };
        let sought = Vec::from_iter((0..keys.len()).filter(may_be_in_file));
        let mut blocks = vec![Block::zeroed(); sought.len().min(AT_ONCE)];
        for sought in sought.chunks(AT_ONCE) {
            let numbers = sought.iter().map(|&at| block_of(keys[at], self.blocks));
            self.file.read_each(numbers, BLOCK_BYTES, bytemuck::cast_slice_mut(&mut blocks))?;
            for (&at, block) in sought.iter().zip(&blocks) {
                places[at] =
                    block.position(keys[at]).map_or(KeyIndex::ABSENT, |it| block.entries[it].place);
            }
        }
        Ok(places)
    }

    /// `key` has no place yet.
    pub fn insert(&mut self, key: u64, place: u32) -> Result<()> {
        if self.count + 64 >= KeyIndex::ABSENT as usize {
            return Err(Failure::run("a process holds under 2^32 rows of a table; add servers"));
        }
        if self.recent.count() >= MAX_RECENT_KEYS {
            self.add_recent()?;
        }
        self.recent.reserve(1)?;
        self.recent.insert(key, place);
        self.count += 1;
        Ok(())
    }

    /// `key` has a place.
    pub fn remove(&mut self, key: u64) -> Result<()> {
        let number = block_of(key, self.blocks);
        let mut block = self.read(number)?;
        if let Some(at) = block.position(key) {
            block.count -= 1;
            block.entries[at] = block.entries[block.count as usize];
            self.file.write(number * BLOCK_BYTES as u64, bytemuck::bytes_of(&block))?;
        }
        self.recent.remove(key);
        self.count -= 1;
        Ok(())
    }

    /// As [`KeyIndex::part`], for the places that are wanted. It stops soon after `most` keys.
    pub fn part(
        &self,
        (part, parts): (u64, u64),
        most: usize,
        is_wanted: impl Fn(u32) -> bool,
    ) -> Result<Vec<u64>> {
        let number = |part| (u128::from(part) * u128::from(self.blocks) / u128::from(parts)) as u64;
        let is_wanted_key = |&key: &u64| self.recent.find(key).is_some_and(&is_wanted);
        let mut keys = Vec::from_iter(self.recent.part(part, parts).filter(is_wanted_key));
        for number in number(part)..self.blocks.min(number(part + 1) + 1) {
            let block = self.read(number)?;
            let wanted = block
                .entries()
                .iter()
                .filter(|entry| is_wanted(entry.place) && self.recent.find(entry.key).is_none());
            keys.extend(wanted.map(|entry| entry.key).filter(|&key| block_of(key, parts) == part));
            if keys.len() > most {
                break;
            }
        }
        Ok(keys)
    }

    fn add_recent(&mut self) -> Result<()> {
        let mut entries =
            Vec::from_iter(self.recent.entries().map(|(key, place)| Entry { key, place }));
        entries.sort_unstable_by_key(|entry| KeyIndex::hash_of(entry.key));
        let mut rest = &entries[..];
        'pages: while let Some(next) = rest.first() {
            let first = block_of(next.key, self.blocks) / RUN_BLOCKS * RUN_BLOCKS;
            let len = rest
                .iter()
                .take_while(|entry| block_of(entry.key, self.blocks) < first + RUN_BLOCKS)
                .count();
            let (offset, mut page) =
                (first * BLOCK_BYTES as u64, [Block::zeroed(); RUN_BLOCKS as usize]);
            self.file.read(offset, bytemuck::cast_slice_mut(&mut page))?;
            for &entry in &rest[..len] {
                let block = &mut page[(block_of(entry.key, self.blocks) - first) as usize];
                match block.position(entry.key) {
                    Some(_) => {}
                    None if (block.count as usize) < BLOCK_KEYS => block.push(entry),
                    None => {
                        self.double()?;
                        continue 'pages;
                    }
                }
            }
            self.file.write(offset, bytemuck::cast_slice(&page))?;
            self.filters[first as usize..][..page.len()]
                .copy_from_slice(&page.map(|block| block.filter()));
            rest = &rest[len..];
        }
        self.recent.clear();
        Ok(())
    }

    fn double(&mut self) -> Result<()> {
        // By chance alone, no block fills while the others are nearly empty.
        if self.blocks > self.count as u64 {
            return Err(Failure::run("too many keys have nearly the same hash; use other keys"));
        }
        let (larger, blocks) = (ScratchFile::create(&self.folder)?, 2 * self.blocks);
        let mut filters = Vec::with_capacity(blocks as usize);
        for first in (0..blocks).step_by(RUN_BLOCKS as usize) {
            let mut old = [Block::zeroed(); RUN_BLOCKS as usize / 2];
            self.file.read(first / 2 * BLOCK_BYTES as u64, bytemuck::cast_slice_mut(&mut old))?;
            let mut new = [Block::zeroed(); RUN_BLOCKS as usize];
            for &entry in old.iter().flat_map(Block::entries) {
                new[(block_of(entry.key, blocks) - first) as usize].push(entry);
            }
            larger.write(first * BLOCK_BYTES as u64, bytemuck::cast_slice(&new))?;
            filters.extend(new.iter().map(Block::filter));
        }
        (self.file, self.blocks, self.filters) = (larger, blocks, filters);
        Ok(())
    }

    fn read(&self, number: u64) -> Result<Block> {
        let mut block = Block::zeroed();
        self.file.read(number * BLOCK_BYTES as u64, bytemuck::bytes_of_mut(&mut block))?;
        Ok(block)
    }
}

/// A key's word of its filter, and its bits there. The high bits of the hash choose the block.
fn bits_of(key: u64) -> (usize, u64) {
    let hash = KeyIndex::hash_of(key);
    (
        (hash & 3) as usize,
        [2, 8, 14].into_iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63)),
    )
}

fn block_of(key: u64, blocks: u64) -> u64 {
    scale_below(KeyIndex::hash_of(key), blocks)
}
