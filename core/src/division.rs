//! How the workers divide an epoch that has one order of samples, and what is left of one that
//! other workers have begun.

use std::ops::Range;

/// The positions among `total` that a worker trains, in order. `done` has an entry for each earlier
/// division of this epoch: how many samples each of its workers had trained.
pub fn share_of(total: u64, done: &[Vec<u64>], (rank, workers): (usize, usize)) -> Vec<Range<u64>> {
    let whole = Vec::from_iter(std::iter::once(0..total));
    let left = done.iter().fold(whole, |left, done| {
        let rests = done.iter().enumerate().map(|(rank, &trained)| {
            let own = even_part(&left, (rank, done.len()));
            pick(&left, own.start + trained..own.end)
        });
        rests.flatten().collect()
    });
    pick(&left, even_part(&left, (rank, workers)))
}

pub fn len_of(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// The positions at `places`, when those of `ranges` are counted through.
pub fn pick(ranges: &[Range<u64>], places: Range<u64>) -> Vec<Range<u64>> {
    let mut before = 0;
    let picked = ranges.iter().map(|range| {
        let position = |place: u64| (range.start + place.saturating_sub(before)).min(range.end);
        let picked = position(places.start)..position(places.end);
        before += range.end - range.start;
        picked
    });
    picked.filter(|range| !range.is_empty()).collect()
}

fn even_part(ranges: &[Range<u64>], (rank, workers): (usize, usize)) -> Range<u64> {
    let boundary = |rank: usize| len_of(ranges) * rank as u64 / workers as u64;
    boundary(rank)..boundary(rank + 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Stream;

    #[test]
    fn every_position_is_trained_once_however_often_the_workers_change() {
        for seed in 0..200 {
            let stream = Stream::new(seed, "division");
            let total = u64::from(stream.below(0, 300));
            let (mut done, mut trained) = (Vec::new(), Vec::new());
            for round in 1..=4 {
                let workers = 1 + stream.below(round, 7) as usize;
                let counts = (0..workers).map(|rank| {
                    let share = share_of(total, &done, (rank, workers));
                    let (all, own) = (len_of(&share), stream.fork(round));
                    let count = if round == 4 {
                        all
                    } else {
                        own.below(rank as u64, all as u32 + 1).into()
                    };
                    trained.extend(pick(&share, 0..count).into_iter().flatten());
                    count
                });
                let counts = counts.collect();
                done.push(counts);
            }
            trained.sort_unstable();
            assert!(trained.into_iter().eq(0..total), "seed {seed}");
        }
    }
}
