//! Maps a key to its place on disk with one read, and takes no memory for a key.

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
    count: usize,
}

impl FileIndex {
    pub fn new(folder: &Folder) -> Result<Self> {
        let file = ScratchFile::create(folder)?;
        file.write(0, &[0; RUN_BLOCKS as usize * BLOCK_BYTES])?;
        Ok(Self { folder: folder.clone(), file, blocks: RUN_BLOCKS, count: 0 })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// The place of each key, or [`KeyIndex::ABSENT`].
    pub fn find_all(&self, keys: &[u64]) -> Result<Vec<u32>> {
        /// So many blocks stay in the processor's cache, and keep a disk busy.
        const AT_ONCE: usize = 256;
        let (mut places, mut blocks) = (Vec::new(), vec![Block::zeroed(); keys.len().min(AT_ONCE)]);
        for keys in keys.chunks(AT_ONCE).filter(|_| self.count > 0) {
            let numbers = keys.iter().map(|&key| block_of(key, self.blocks));
            self.file.read_each(numbers, BLOCK_BYTES, bytemuck::cast_slice_mut(&mut blocks))?;
            places.extend(keys.iter().zip(&blocks).map(|(&key, block)| {
                block.position(key).map_or(KeyIndex::ABSENT, |at| block.entries[at].place)
            }));
        }
        places.resize(keys.len(), KeyIndex::ABSENT);
        Ok(places)
    }

    /// `key` has no place yet.
    pub fn insert(&mut self, key: u64, place: u32) -> Result<()> {
        if self.count + 64 >= KeyIndex::ABSENT as usize {
            return Err(Failure::run("a process holds under 2^32 rows of a table; add servers"));
        }
        let mut block = self.read(block_of(key, self.blocks))?;
        while block.count as usize == BLOCK_KEYS {
            self.double()?;
            block = self.read(block_of(key, self.blocks))?;
        }
        block.push(Entry { key, place });
        self.write(key, &block).map(|()| self.count += 1)
    }

    pub fn remove(&mut self, key: u64) -> Result<()> {
        let mut block = self.read(block_of(key, self.blocks))?;
        let Some(at) = block.position(key) else { return Ok(()) };
        block.count -= 1;
        block.entries[at] = block.entries[block.count as usize];
        self.write(key, &block).map(|()| self.count -= 1)
    }

    /// As [`KeyIndex::part`], for the places that are wanted. It stops soon after `most` keys.
    pub fn part(
        &self,
        (part, parts): (u64, u64),
        most: usize,
        is_wanted: impl Fn(u32) -> bool,
    ) -> Result<Vec<u64>> {
        let number = |part| (u128::from(part) * u128::from(self.blocks) / u128::from(parts)) as u64;
        let mut keys = Vec::new();
        for number in number(part)..self.blocks.min(number(part + 1) + 1) {
            let block = self.read(number)?;
            let wanted = block.entries().iter().filter(|entry| is_wanted(entry.place));
            keys.extend(wanted.map(|entry| entry.key).filter(|&key| block_of(key, parts) == part));
            if keys.len() > most {
                break;
            }
        }
        Ok(keys)
    }

    fn double(&mut self) -> Result<()> {
        // By chance alone, no block fills while the others are nearly empty.
        if self.blocks > self.count as u64 {
            return Err(Failure::run("too many keys have nearly the same hash; use other keys"));
        }
        let (larger, blocks) = (ScratchFile::create(&self.folder)?, 2 * self.blocks);
        for first in (0..blocks).step_by(RUN_BLOCKS as usize) {
            let mut old = [Block::zeroed(); RUN_BLOCKS as usize / 2];
            self.file.read(first / 2 * BLOCK_BYTES as u64, bytemuck::cast_slice_mut(&mut old))?;
            let mut new = [Block::zeroed(); RUN_BLOCKS as usize];
            for &entry in old.iter().flat_map(Block::entries) {
                new[(block_of(entry.key, blocks) - first) as usize].push(entry);
            }
            larger.write(first * BLOCK_BYTES as u64, bytemuck::cast_slice(&new))?;
        }
        (self.file, self.blocks) = (larger, blocks);
        Ok(())
    }

    fn read(&self, number: u64) -> Result<Block> {
        let mut block = Block::zeroed();
        self.file.read(number * BLOCK_BYTES as u64, bytemuck::bytes_of_mut(&mut block))?;
        Ok(block)
    }

    fn write(&self, key: u64, block: &Block) -> Result<()> {
        self.file.write(block_of(key, self.blocks) * BLOCK_BYTES as u64, bytemuck::bytes_of(block))
    }
}

fn block_of(key: u64, blocks: u64) -> u64 {
    scale_below(KeyIndex::hash_of(key), blocks)
}
