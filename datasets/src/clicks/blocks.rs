//! Parsed rows on disk, in blocks that can be read in any order.
//!
//! A row is 64-bit words: a head with its length and its class, the bits of its numbers, a key for
//! each categorical column, and for each multi-valued one a count and then the keys. An index has
//! where each block starts, and then where the last one ends.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

/// Only the last block of a section has fewer.
pub const BLOCK_ROWS: u64 = 64;
const WORD_BYTES: u64 = size_of::<u64>() as u64;
/// More than the limits on a row allow, so that only a damaged index reaches it.
const MAX_BLOCK_BYTES: u64 = 1 << 30;
const BUFFER_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub is_positive: bool,
    numbers: &'a [u64],
    /// One for each categorical column.
    pub keys: &'a [u64],
    lists: &'a [u64],
}

impl<'a> Row<'a> {
    /// `words` are a whole row with so many numbers and keys.
    #[inline]
    pub(super) fn new(words: &'a [u64], [numbers, keys]: [usize; 2], positive_class: bool) -> Self {
        let (numbers, rest) = words[1..].split_at(numbers);
        let (keys, lists) = rest.split_at(keys);
        Self { is_positive: (words[0] & 1 == 1) == positive_class, numbers, keys, lists }
    }

    /// A missing one is NaN.
    #[inline]
    pub fn numbers(&self) -> impl Iterator<Item = f64> + use<'a> {
        self.numbers.iter().map(|&bits| f64::from_bits(bits))
    }

    /// For each multi-valued column, one key or more.
    #[inline]
    pub fn lists(&self) -> impl Iterator<Item = &'a [u64]> + use<'a> {
        let mut rest = self.lists;
        std::iter::from_fn(move || {
            let count = *rest.split_off_first()?;
            rest.split_off(..count as usize)
        })
    }
}

/// Gives a row its head, and returns a hash of its features.
pub(super) fn end_row(words: &mut [u64]) -> u64 {
    words[0] = (words.len() as u64) << 1;
    words
        .iter()
        .fold(0, |hash, word| (hash.rotate_left(29) ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15))
}

/// Each row's words. It ends early where they make no sense.
#[inline]
pub(super) fn rows_in(mut words: &[u64]) -> impl Iterator<Item = &[u64]> {
    std::iter::from_fn(move || words.split_off(..(*words.first()? >> 1).max(1) as usize))
}

/// Some rows that follow each other.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Section {
    pub rows: u64,
    /// Where its part of the index starts.
    pub index_start: u64,
}

impl Section {
    pub fn blocks(&self) -> u64 {
        self.rows.div_ceil(BLOCK_ROWS)
    }

    /// Appends a block to `words`.
    pub fn read(
        &self,
        [data, index]: [&File; 2],
        block: u64,
        words: &mut Vec<u64>,
    ) -> io::Result<()> {
        let (mut ends, before) = ([0u64; 2], words.len());
        index.read_exact_at(
            bytemuck::bytes_of_mut(&mut ends),
            self.index_start + block * WORD_BYTES,
        )?;
        let bytes = ends[1].checked_sub(ends[0]).filter(|&bytes| bytes <= MAX_BLOCK_BYTES);
        words.resize(before + (bytes.ok_or(io::ErrorKind::InvalidData)? / WORD_BYTES) as usize, 0);
        data.read_exact_at(bytemuck::cast_slice_mut(&mut words[before..]), ends[0])
    }
}

/// Writes sections into one file, and their index into another.
pub(super) struct BlockWriter<'a> {
    data: BufWriter<&'a File>,
    index: BufWriter<&'a File>,
    /// What has been written to each.
    bytes: [u64; 2],
    section: Section,
}

impl<'a> BlockWriter<'a> {
    pub fn new([data, index]: [&'a File; 2]) -> Self {
        let (data, index) = (BufWriter::with_capacity(BUFFER_BYTES, data), BufWriter::new(index));
        Self { data, index, bytes: [0; 2], section: Section::default() }
    }

    /// `class` is added to the row's head.
    #[inline]
    pub fn write(&mut self, row: &[u64], class: bool) -> io::Result<()> {
        if self.section.rows.is_multiple_of(BLOCK_ROWS) {
            self.mark()?;
        }
        self.section.rows += 1;
        self.bytes[0] += size_of_val(row) as u64;
        self.data.write_all(&(row[0] | u64::from(class)).to_ne_bytes())?;
        self.data.write_all(bytemuck::cast_slice(&row[1..]))
    }

    fn mark(&mut self) -> io::Result<()> {
        self.bytes[1] += WORD_BYTES;
        self.index.write_all(&self.bytes[0].to_ne_bytes())
    }

    /// The rows since the last call can then be read.
    pub fn end_section(&mut self) -> io::Result<Section> {
        self.mark().and_then(|()| self.data.flush()).and_then(|()| self.index.flush())?;
        Ok(std::mem::replace(&mut self.section, Section { rows: 0, index_start: self.bytes[1] }))
    }
}
