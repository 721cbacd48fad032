//! Estimates how many distinct keys there are, in fixed memory: HyperLogLog (Flajolet et al., 2007).

/// The error is about 1%.
const INDEX_BITS: u32 = 14;

pub(super) struct DistinctCount(Vec<u8>);

impl DistinctCount {
    pub fn new() -> Self {
        Self(vec![0; 1 << INDEX_BITS])
    }

    /// The key is a hash already.
    #[inline]
    pub fn add(&mut self, key: u64) {
        let register = &mut self.0[(key >> (u64::BITS - INDEX_BITS)) as usize];
        *register = (*register).max((key << INDEX_BITS).leading_zeros() as u8 + 1);
    }

    pub fn estimate(&self) -> u64 {
        let count = self.0.len() as f64;
        let empty = self.0.iter().filter(|&&register| register == 0).count() as f64;
        let sum: f64 = self.0.iter().map(|&register| libm::exp2(-f64::from(register))).sum();
        let estimate = 0.7213 * count * count / sum;
        let is_few = estimate < 2.5 * count && empty > 0.0;
        (if is_few { count * libm::log(count / empty) } else { estimate }).round() as u64
    }
}

#[cfg(test)]
mod tests {
    use sparsemill_core::random::mix;

    use super::*;

    #[test]
    fn the_estimate_is_within_three_in_a_hundred() {
        for keys in [1u64, 70, 5000, 40_000, 900_000] {
            let mut count = DistinctCount::new();
            (0..2 * keys).for_each(|key| count.add(mix(1 + key % keys)));
            assert!(count.estimate().abs_diff(keys) <= 3 * keys / 100, "{keys}");
        }
    }
}
