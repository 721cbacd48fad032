//! Counter-based randomness: a value depends only on a seed and on what it is for, never on
//! how many values were drawn before it or by which process.

const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

/// The SplitMix64 finaliser (Steele, Lea and Flood, 2014): a bijection that scatters its input.
#[inline]
pub fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}

/// Not 0, and different in every call and process. It is the one exception here: it names things,
/// and never decides a result.
pub fn unique_number() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(std::process::id()).max(1)
}

/// Maps evenly scattered bits onto `0..bound`.
#[inline]
pub fn scale_below(bits: u64, bound: u64) -> u64 {
    ((u128::from(bits) * u128::from(bound)) >> 64) as u64
}

/// An endless sequence of random values, read by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(u64);

impl Stream {
    /// Streams with the same seed and different purposes are independent.
    pub fn new(seed: u64, purpose: &str) -> Self {
        Self(mix(seed.wrapping_add(GOLDEN_GAMMA))).fork_text(purpose)
    }

    /// For a copy of the stream on a GPU or a server.
    pub fn state(self) -> u64 {
        self.0
    }

    pub fn from_state(state: u64) -> Self {
        Self(state)
    }

    /// An independent stream for one epoch, user, row or the like.
    #[inline]
    pub fn fork(self, label: u64) -> Self {
        Self(mix(self.bits(label) ^ self.0.rotate_left(32)))
    }

    /// An independent stream for a name or an original id.
    pub fn fork_text(self, label: &str) -> Self {
        label.as_bytes().chunks(8).fold(self.fork(label.len() as u64), |stream, chunk| {
            stream.fork(chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)))
        })
    }

    #[inline]
    pub fn bits(self, position: u64) -> u64 {
        mix(self.0.wrapping_add(position.wrapping_add(1).wrapping_mul(GOLDEN_GAMMA)))
    }

    /// Uniform in `0..bound`.
    #[inline]
    pub fn below(self, position: u64, bound: u32) -> u32 {
        scale_below(self.bits(position), u64::from(bound)) as u32
    }

    /// Uniform in `[0, 1)`.
    #[inline]
    pub fn unit(self, position: u64) -> f64 {
        (self.bits(position) >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Two independent standard normal values, with the same bits on every platform.
    #[inline]
    pub fn normal_pair(self, position: u64) -> [f32; 2] {
        const STEP: f32 = 1.0 / (1 << 24) as f32;
        let bits = self.bits(position);
        let radius = (-2.0 * libm::logf(((bits >> 40) + 1) as f32 * STEP)).sqrt();
        let (sin, cos) = libm::sincosf((bits & 0xFF_FFFF) as f32 * STEP * std::f32::consts::TAU);
        [radius * cos, radius * sin]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normal_values_have_unit_variance() {
        let stream = Stream::new(1, "test");
        let values: Vec<f64> =
            (0..100_000).flat_map(|at| stream.normal_pair(at)).map(f64::from).collect();
        let moment = |power| values.iter().map(|v| v.powi(power)).sum::<f64>() / 200_000.0;
        assert!(moment(1).abs() < 0.01);
        assert!((moment(2) - 1.0).abs() < 0.01);
        assert!((moment(4) - 3.0).abs() < 0.1);
    }

    #[test]
    fn seeds_purposes_and_labels_give_different_streams() {
        let base = Stream::new(0, "a");
        let streams = [
            base,
            Stream::new(1, "a"),
            Stream::new(0, "b"),
            base.fork(0),
            base.fork(1),
            base.fork_text("7"),
            base.fork_text("007"),
            base.fork_text("\u{0}7"),
        ];
        let distinct: std::collections::HashSet<u64> = streams.iter().map(|s| s.bits(0)).collect();
        assert_eq!(distinct.len(), streams.len());
    }
}
