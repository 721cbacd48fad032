//! Brings a column of numbers to a mean of 0 and a deviation of 1, whatever its scale and its tails.

use serde::{Deserialize, Serialize};

/// A column whose extremes lie within this many deviations is only shifted and scaled.
const TAME_DEVIATIONS: f64 = 4.0;
/// Where the line through such a column ends.
const MAX_DEVIATIONS: f64 = 6.0;
/// Any other column goes by its ranks, through this many quantiles.
const QUANTILES: i32 = 31;

/// A piecewise linear function, which is level beyond its first and last points.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scaling {
    /// Ascending.
    pub from: Vec<f64>,
    pub to: Vec<f64>,
    /// Whether any value was missing.
    pub has_gaps: bool,
}

impl Scaling {
    /// NaN stands for a missing value.
    pub(super) fn fit(sample: &[f64]) -> Self {
        let mut sorted = Vec::from_iter(sample.iter().copied().filter(|value| !value.is_nan()));
        sorted.sort_by(f64::total_cmp);
        let has_gaps = sorted.len() < sample.len();
        let (Some(&least), Some(&most)) = (sorted.first(), sorted.last()) else {
            return Self { from: vec![0.0], to: vec![0.0], has_gaps };
        };
        let (mean, deviation) = moments(sorted.iter().copied());
        let quantile = |share: f64| sorted[(share * (sorted.len() - 1) as f64).round() as usize];
        let to = vec![-MAX_DEVIATIONS, MAX_DEVIATIONS];
        let line =
            Self { from: to.iter().map(|end| mean + end * deviation).collect(), to, has_gaps };
        if line.is_sound() && (most - mean).max(mean - least) <= 2.0 * MAX_DEVIATIONS * deviation {
            let is_tame = |share| (quantile(share) - mean).abs() <= TAME_DEVIATIONS * deviation;
            if is_tame(0.001) && is_tame(0.999) {
                return line;
            }
        }
        // The shares crowd towards both ends, as the normal distribution's even steps do.
        let share = |step: i32| 1.0 / (1.0 + libm::exp(0.45 * f64::from(QUANTILES / 2 - step)));
        let mut from = Vec::from_iter((0..QUANTILES).map(|step| quantile(share(step))));
        from.dedup();
        let middle_rank = |value: f64| {
            let ends = [
                sorted.partition_point(|&it| it < value),
                sorted.partition_point(|&it| it <= value),
            ];
            (ends[0] + ends[1]) as f64 / (2 * sorted.len()) as f64
        };
        let to = from.iter().map(|&value| normal_score(middle_rank(value))).collect();
        let mut ranked = Self { from, to, has_gaps };
        let (mean, deviation) = moments(sorted.iter().map(|&value| ranked.apply(value)));
        // A column that is nearly always the same must not make its rare values huge.
        ranked.to.iter_mut().for_each(|score| *score = (*score - mean) / deviation.max(0.5));
        ranked
    }

    #[inline]
    pub fn apply(&self, value: f64) -> f64 {
        let Self { from, to, .. } = self;
        match from.partition_point(|&point| point <= value) {
            0 => to[0],
            above if above == from.len() => to[above - 1],
            above => {
                // Halves, so that the difference of two huge numbers is finite.
                let span = |end: f64| end / 2.0 - from[above - 1] / 2.0;
                let share = span(value) / span(from[above]).max(f64::MIN_POSITIVE);
                to[above - 1] + share * (to[above] - to[above - 1])
            }
        }
    }

    pub(super) fn is_sound(&self) -> bool {
        let Self { from, to, .. } = self;
        !from.is_empty()
            && from.len() == to.len()
            && from.is_sorted_by(|first, second| first < second)
            && from.iter().chain(to).all(|point| point.is_finite())
    }
}

fn moments(values: impl ExactSizeIterator<Item = f64> + Clone) -> (f64, f64) {
    let count = values.len() as f64;
    let mean = values.clone().sum::<f64>() / count;
    (mean, (values.map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt())
}

/// Tukey's approximation of the normal distribution's quantile.
fn normal_score(share: f64) -> f64 {
    4.91 * (libm::pow(share, 0.14) - libm::pow(1.0 - share, 0.14))
}

#[cfg(test)]
mod tests {
    use sparsemill_core::random::Stream;

    use super::*;

    #[test]
    fn any_column_comes_out_finite_in_order_and_near_a_deviation_of_one() {
        type Shape = fn(f64) -> f64;
        let shapes: [(Shape, f64); 7] = [
            (|normal| 1e12 + normal, 1.0),
            (|normal| -1e-30 * (4.0 * normal).exp(), 1.0),
            (|normal| (normal * normal * normal).floor() - 3.0, 1.0),
            (|normal| if normal > 1.3 { normal.powi(20) } else { 0.0 }, 1.0),
            (|normal| if normal > 0.0 { f64::NAN } else { normal }, 1.0),
            (|normal| normal.signum() * f64::MAX, 1.0),
            (|_| 7.0, 0.0),
        ];
        let normal = |at| f64::from(Stream::new(1, "scaling").normal_pair(at)[0]);
        for (number, (shape, expected)) in shapes.into_iter().enumerate() {
            let mut sample = Vec::from_iter((0..5000).map(normal).map(shape));
            let scaling = Scaling::fit(&sample);
            sample.retain(|value| !value.is_nan());
            let (mean, deviation) = moments(sample.iter().map(|&value| scaling.apply(value)));
            assert!(mean.abs() < 0.05 && (deviation - expected).abs() < 0.05, "shape {number}");
            sample.extend([f64::MIN, 0.0, f64::MAX]);
            sample.sort_by(f64::total_cmp);
            let scaled = Vec::from_iter(sample.iter().map(|&value| scaling.apply(value)));
            assert!(scaled.is_sorted() && scaled.iter().all(|it| it.abs() < 8.0), "shape {number}");
        }
    }
}
