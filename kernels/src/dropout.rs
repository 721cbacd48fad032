//! Dropout masks, computed from counters wherever they are needed instead of being stored.

use fearless_simd::{prelude::*, u32x8};
use sparsemill_core::random::Stream;

use crate::simd::{LANES, load};

const COLUMN_STEP: u32 = 0x9E37_79B9;

/// MurmurHash3's 32-bit finaliser (Appleby), for a scalar or a vector.
macro_rules! scatter {
    ($bits:expr, $times:path) => {{
        let bits = $times($bits ^ ($bits >> 16), 0x85EB_CA6Bu32);
        let bits = $times(bits ^ (bits >> 13), 0xC2B2_AE35u32);
        bits ^ (bits >> 16)
    }};
}

#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    pub stream: Stream,
    pub dropped_below: u32,
    pub scale: f32,
}

/// The mask of one vector that enters a layer.
#[derive(Clone, Copy)]
pub struct Mask {
    seed: u32,
    dropped_below: u32,
    scale: f32,
}

impl Dropout {
    /// `None` if `rate` drops nothing.
    pub fn new(rate: f64, seed: u64, epoch: u32) -> Option<Self> {
        (rate > 0.0).then(|| Self {
            stream: Stream::new(seed, "dropout").fork(epoch.into()),
            dropped_below: (rate * 2f64.powi(32)) as u32,
            scale: (1.0 / (1.0 - rate)) as f32,
        })
    }

    /// For an input that all the samples of group `serial` share.
    #[inline(always)]
    pub fn of_group(&self, serial: u64) -> Mask {
        self.mask(serial, u64::MAX)
    }

    /// For one sample's own input to `layer`.
    #[inline(always)]
    pub fn of_sample(&self, serial: u64, member: usize, layer: usize) -> Mask {
        self.mask(serial, (member as u64) << 32 | layer as u64)
    }

    #[inline(always)]
    fn mask(&self, serial: u64, site: u64) -> Mask {
        let seed = self.stream.fork(serial).bits(site) as u32;
        Mask { seed, dropped_below: self.dropped_below, scale: self.scale }
    }
}

impl Mask {
    /// What `column` is multiplied by.
    pub fn factor(self, column: usize) -> f32 {
        let counter = self.seed.wrapping_add((column as u32).wrapping_mul(COLUMN_STEP));
        if scatter!(counter, u32::wrapping_mul) < self.dropped_below { 0.0 } else { self.scale }
    }

    #[inline(always)]
    pub fn apply<S: Simd>(self, simd: S, row: &mut [[f32; LANES]]) {
        let columns = u32x8::load_array(simd, std::array::from_fn(|lane| lane as u32));
        let mut counters = columns * COLUMN_STEP + self.seed;
        for lanes in row {
            let dropped = scatter!(counters, std::ops::Mul::mul).simd_lt(self.dropped_below);
            let kept = load(simd, lanes) * self.scale;
            dropped.select(0.0.simd_into(simd), kept).store_array(lanes);
            counters += COLUMN_STEP.wrapping_mul(LANES as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_drop_at_the_rate_and_keep_the_mean() {
        let factors = |epoch| -> Vec<f32> {
            let dropout = Dropout::new(0.25, 1, epoch).unwrap();
            (0..100_000).map(|n| dropout.of_sample(n / 50, 0, 1).factor(n as usize % 50)).collect()
        };
        let (first, second) = (factors(1), factors(2));
        let mean = first.iter().map(|&factor| f64::from(factor)).sum::<f64>() / 1e5;
        assert!((mean - 1.0).abs() < 0.01);
        let both = first.iter().zip(&second).filter(|&(a, b)| *a == 0.0 && *b == 0.0).count();
        assert!((5900..6600).contains(&both), "epochs are not independent: {both}");
    }
}
