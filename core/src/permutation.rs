//! A shuffle that needs no memory: a Feistel network over the next power of two, applied again
//! until the result is in range.

use crate::random::Stream;

const ROUND_PAIRS: usize = 3;

pub struct Permutation {
    len: u64,
    pub low_bits: u32,
    pub high_bits: u32,
    pub keys: [u64; 2 * ROUND_PAIRS],
}

impl Permutation {
    pub fn new(len: u64, stream: Stream) -> Self {
        let bits = len.next_power_of_two().trailing_zeros().max(2);
        let keys = std::array::from_fn(|round| stream.bits(round as u64));
        Self { len, low_bits: bits / 2, high_bits: bits - bits / 2, keys }
    }

    /// What comes at `position`, which must be below the length.
    #[inline]
    pub fn at(&self, position: u64) -> u64 {
        assert!(position < self.len);
        let mut value = self.scramble(position);
        while value >= self.len {
            value = self.scramble(value);
        }
        value
    }

    #[inline]
    fn scramble(&self, value: u64) -> u64 {
        let round = |half: u64, key: u64, bits: u32| {
            let product = (half ^ key).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            (product ^ product >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> (64 - bits)
        };
        let (mut high, mut low) = (value >> self.low_bits, value & ((1 << self.low_bits) - 1));
        for &[first, second] in self.keys.as_chunks().0 {
            high ^= round(low, first, self.high_bits);
            low ^= round(high, second, self.low_bits);
        }
        high << self.low_bits | low
    }
}
