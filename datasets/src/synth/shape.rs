//! The published statistics of a dataset, and per-user and per-item counts that fit them.

pub(super) struct Shape {
    pub name: &'static str,
    pub ratings: u64,
    pub users: Spread,
    pub items: Spread,
    pub largest_item_id: u64,
    /// Unix seconds.
    pub times: std::ops::Range<u32>,
}

/// How ratings are spread over users, or over items.
pub(super) struct Spread {
    pub count: u32,
    /// Ratings each, at [`QUANTILES`].
    pub knots: [u32; QUANTILES.len()],
}

pub(super) const QUANTILES: [f64; 7] = [1.0, 0.99, 0.9, 0.75, 0.5, 0.25, 0.0];

pub(super) const ML_25M: Shape = Shape {
    name: "ml-25m",
    ratings: 25_000_095,
    users: Spread { count: 162_541, knots: [32_202, 1_224, 353, 162, 71, 36, 20] },
    items: Spread { count: 59_047, knots: [81_491, 9_872, 412, 36, 6, 2, 1] },
    largest_item_id: 209_171,
    // January 1995 to November 2019.
    times: 789_652_000..1_574_328_000,
};

impl Spread {
    /// Counts, largest first, that pass through the knots and add up to `total`.
    pub fn counts(&self, total: u64) -> Vec<u32> {
        let sum = |counts: &[u32]| counts.iter().map(|&count| u64::from(count)).sum::<u64>();
        // The sum rises with the bend, so bisect for the last bend that does not overshoot.
        let (mut low, mut high) = (0.1, 10.0);
        for _ in 0..24 {
            let bend = (low + high) / 2.0;
            if sum(&self.curve(bend)) <= total { low = bend } else { high = bend }
        }
        let mut counts = self.curve(low);
        let shortfall = total.saturating_sub(sum(&counts));
        counts.iter_mut().skip(1).take(shortfall as usize).for_each(|count| *count += 1);
        counts
    }

    /// A power law between each pair of knots when `bend` is 1, and above it when greater.
    fn curve(&self, bend: f64) -> Vec<u32> {
        let ranks = QUANTILES.map(|quantile| 1.0 + (1.0 - quantile) * f64::from(self.count - 1));
        let count_at = |rank: f64| {
            let next = ranks.partition_point(|&knot| knot < rank).max(1);
            let along =
                libm::log(rank / ranks[next - 1]) / libm::log(ranks[next] / ranks[next - 1]);
            let (from, to) = (f64::from(self.knots[next - 1]), f64::from(self.knots[next]));
            (from * libm::pow(to / from, libm::pow(along, bend))).round() as u32
        };
        (1..=self.count).map(|rank| count_at(rank.into())).collect()
    }
}
