//! Which server holds which row.

use crate::random::{mix, scale_below};

/// The server that holds `key`. Hashed, so that runs of small ids spread over all servers.
#[inline]
pub fn server_of(key: u64, servers: usize) -> usize {
    scale_below(mix(key ^ 0x5348_4152_4449_4E47), servers as u64) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_and_strided_keys_spread_evenly() {
        for (servers, stride) in [(2, 1), (3, 3), (7, 1 << 32)] {
            let mut held = vec![0; servers];
            (0..7000 * servers as u64).for_each(|n| held[server_of(n * stride, servers)] += 1);
            assert!(held.iter().all(|rows| (6700..7300).contains(rows)), "{held:?}");
        }
    }
}
