//! A feature's key: a hash of its column's name and its value. Saved models depend on it, and
//! `docs/clicks.md` has it in Python.

use sparsemill_core::random::mix;

const OFFSET: u64 = 0x9E37_79B9_7F4A_7C15;

pub fn key_of(column: &str, value: &[u8]) -> u64 {
    absorb(seed_of(column), value)
}

pub(super) fn seed_of(column: &str) -> u64 {
    absorb(0, column.as_bytes())
}

#[inline]
pub(super) fn absorb(hash: u64, bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let start = mix(hash.wrapping_add(OFFSET).wrapping_add(bytes.len() as u64));
    let hash = words.iter().fold(start, |hash, word| mix(hash ^ u64::from_le_bytes(*word)));
    match rest {
        [] => hash,
        _ => mix(hash ^ rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))),
    }
}
