//! How one ranker, a model or the baseline, has ranked the held-out items of one split. All of it is
//! kept in whole numbers, so that the parts of an evaluation add up to the same bits in any order.

use sparsemill_core::metrics::Counts;

use crate::item_set::ItemSet;
use crate::top::top_k;

/// A user's figure is rounded to a multiple of this before it is added.
const UNIT: f64 = 1.0 / (1u64 << 62) as f64;
/// A sum is kept in two bins, which each have room for 2³² users.
const LOW_BITS: u32 = 31;

/// The mean of each figure over a split's users, at one cut-off.
pub struct Means {
    pub hit_rate: f64,
    pub ndcg: f64,
    pub mrr: f64,
    pub recall: f64,
}

pub struct RankCounts<'a> {
    cutoffs: &'a [u32],
    largest_k: usize,
    /// The rank of the first hit, for users with one held-out item and for those with several. Bin
    /// 0 has the misses, and each rank below the largest `k` has the bin after it.
    first_hits: [Vec<u64>; 2],
    /// For each cut-off, the NDCG and the recall of the users with several, each in two bins.
    sums: Vec<[u64; 4]>,
    /// For each cut-off, the items that any user was given; empty if coverage is not measured.
    covered: Vec<ItemSet>,
}

impl<'a> RankCounts<'a> {
    /// Coverage is measured if the size of the `catalogue` is given.
    pub fn new(cutoffs: &'a [u32], catalogue: Option<u32>) -> Self {
        Self {
            cutoffs,
            largest_k: cutoffs.iter().fold(0, |largest, &k| largest.max(k as usize)),
            first_hits: Default::default(),
            sums: vec![[0; 4]; cutoffs.len()],
            covered: cutoffs.iter().filter_map(|_| catalogue.map(ItemSet::new)).collect(),
        }
    }

    /// The first `held_out` of `items` are the user's. Ties and NaN count against them, so that
    /// neither can pass for a hit.
    pub fn add_scores(
        &mut self,
        held_out: usize,
        items: &[u32],
        scores: impl Iterator<Item = f64> + Clone,
    ) {
        let own = scores.clone().take(held_out).filter(|score| !score.is_nan());
        let others = scores.clone().skip(held_out);
        if held_out == 1 {
            let beaten_by = |own| others.filter(|&other| other >= own || other.is_nan()).count();
            self.add_ranks(1, own.last().map(beaten_by).as_slice());
        } else {
            let others = others.map(|other| if other.is_nan() { f64::INFINITY } else { other });
            let (own, others) = (highest(own, self.largest_k), highest(others, self.largest_k));
            let rank = |(ahead, own)| ahead + others.partition_point(|&other| other >= own);
            self.add_ranks(held_out, &Vec::from_iter(own.into_iter().enumerate().map(rank)));
        }
        if !self.covered.is_empty() {
            let top = top_k(items.iter().copied().zip(scores), self.largest_k);
            for (covered, &k) in self.covered.iter_mut().zip(self.cutoffs) {
                top.iter().take(k as usize).for_each(|&(item, _)| _ = covered.insert(item));
            }
        }
    }

    /// `ranks` ascend from 0, and may leave out any that no cut-off reaches.
    pub fn add_ranks(&mut self, held_out: usize, ranks: &[usize]) {
        let bin = ranks.first().filter(|&&rank| rank < self.largest_k).map_or(0, |rank| rank + 1);
        let bins = &mut self.first_hits[usize::from(held_out > 1)];
        bins.resize(bins.len().max(bin + 1), 0);
        bins[bin] += 1;
        if held_out == 1 || bin == 0 {
            return;
        }
        let gain = |rank: usize| 1.0 / (rank as f64 + 2.0).log2();
        for (sums, &k) in self.sums.iter_mut().zip(self.cutoffs) {
            let hits = &ranks[..ranks.partition_point(|&rank| rank < k as usize)];
            let ideal: f64 = (0..held_out.min(k as usize)).map(gain).sum();
            let ndcg = hits.iter().copied().map(gain).sum::<f64>() / ideal;
            let recall = hits.len() as f64 / held_out as f64;
            for ([high, low], figure) in sums.as_chunks_mut().0.iter_mut().zip([ndcg, recall]) {
                let units = (figure / UNIT) as u64;
                *high += units >> LOW_BITS;
                *low += units % (1 << LOW_BITS);
            }
        }
    }

    pub fn add_to(&self, counts: &mut Counts, ranker: &str) {
        counts.add(&format!("{ranker}one"), &self.first_hits[0]);
        counts.add(&format!("{ranker}several"), &self.first_hits[1]);
        for (sums, k) in self.sums.iter().zip(self.cutoffs) {
            counts.add(&format!("{ranker}sums@{k}"), sums);
        }
        for (covered, k) in self.covered.iter().zip(self.cutoffs) {
            counts.unite(&format!("{ranker}covered@{k}"), covered.words());
        }
    }
}

/// Highest first.
fn highest(scores: impl Iterator<Item = f64>, len: usize) -> Vec<f64> {
    let (mut scores, order) = (Vec::from_iter(scores), |a: &f64, b: &f64| b.total_cmp(a));
    if scores.len() > len {
        scores.select_nth_unstable_by(len, order);
        scores.truncate(len);
    }
    scores.sort_unstable_by(order);
    scores
}

/// Reads back what [`RankCounts::add_to`] has added for one ranker.
pub struct Totals<'a> {
    pub counts: &'a Counts,
    pub ranker: &'a str,
}

impl Totals<'_> {
    pub fn users(&self) -> u64 {
        self.bins("one").iter().chain(self.bins("several")).sum()
    }

    pub fn means(&self, k: u64) -> Means {
        let gains = |users: &str, discount: fn(f64) -> f64| {
            let hits = self.bins(users).iter().skip(1).take(k as usize).zip(0u32..);
            hits.fold(0.0, |sum, (&n, rank)| sum + n as f64 / discount(rank.into()))
        };
        let of_all = |discount| gains("one", discount) + gains("several", discount);
        let sums = self.bins(&format!("sums@{k}")).as_chunks().0;
        let sum = |figure: usize| {
            let [high, low] = sums.get(figure).copied().unwrap_or_default().map(u128::from);
            ((high << LOW_BITS) + low) as f64 * UNIT
        };
        let users = self.users() as f64;
        Means {
            hit_rate: of_all(|_| 1.0) / users,
            ndcg: (gains("one", |rank| (rank + 2.0).log2()) + sum(0)) / users,
            mrr: of_all(|rank| rank + 1.0) / users,
            recall: (gains("one", |_| 1.0) + sum(1)) / users,
        }
    }

    pub fn covered(&self, k: u64) -> u32 {
        self.counts.set_len(&format!("{}covered@{k}", self.ranker))
    }

    fn bins(&self, name: &str) -> &[u64] {
        self.counts.histogram(&format!("{}{name}", self.ranker))
    }
}
