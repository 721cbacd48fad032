//! The best few of many scores.

/// Best first, and on a tie the lower item. A score that is not finite is never among them.
pub fn top_k(scored: impl Iterator<Item = (u32, f64)>, k: usize) -> Vec<(u32, f64)> {
    let order = |a: &(u32, f64), b: &(u32, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let (mut kept, mut floor) = (Vec::new(), f64::MIN);
    for (item, score) in scored {
        if score >= floor && score.is_finite() {
            kept.push((item, score));
            if kept.len() > 2 * k + 16 {
                floor = kept.select_nth_unstable_by(k, order).1.1;
                kept.truncate(k);
            }
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(k);
    kept
}

#[cfg(test)]
mod tests {
    use sparsemill_core::random::Stream;

    use super::*;

    #[test]
    fn it_agrees_with_a_whole_sort() {
        for seed in 0..300 {
            let stream = Stream::new(seed, "scores");
            let score = |item: u32| match stream.below(item.into(), 12) {
                0 => f64::NAN,
                1 => f64::INFINITY,
                draw => f64::from(draw) - 6.0,
            };
            let scored = (0..seed as u32).rev().map(|item| (item, score(item)));
            let mut sorted = Vec::from_iter(scored.clone().filter(|(_, score)| score.is_finite()));
            sorted.sort_by_key(|&(item, score)| (-score as i64, item));
            sorted.truncate(seed as usize % 40);
            assert_eq!(top_k(scored, seed as usize % 40), sorted);
        }
    }
}
