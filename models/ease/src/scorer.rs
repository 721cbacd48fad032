//! Scores items for any history.

use sparsemill_ranking::{ItemVectors, Query, VectorModel, confidence};

/// An item's squared length is below 1, but rounding could bring it there.
const MIN_DIVISOR: f32 = 1e-6;

pub struct EaseScorer {
    /// Each row is divided by 1 less its squared length. That is what keeps EASE from predicting an
    /// item from itself.
    items: ItemVectors,
    divisors: Vec<f32>,
}

impl EaseScorer {
    pub fn new(mut rows: Vec<f32>, width: usize) -> Self {
        let divisors = Vec::from_iter(rows.chunks_mut(width).map(|row| {
            let square: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
            let divisor = MIN_DIVISOR.max((1.0 - square) as f32);
            row.iter_mut().for_each(|value| *value /= divisor);
            divisor
        }));
        Self { items: ItemVectors::new(width, &rows, &vec![0.0; divisors.len()]), divisors }
    }
}

impl VectorModel for EaseScorer {
    fn items(&self) -> &ItemVectors {
        &self.items
    }

    fn user_vector(&self, Query { history, weights, .. }: Query, vector: &mut [f32]) {
        for (at, &item) in history.iter().enumerate() {
            let factor = self.divisors[item as usize]
                * weights.map_or(1.0, |weights| confidence(weights[at]).sqrt());
            vector
                .iter_mut()
                .zip(self.items.row(item))
                .for_each(|(sum, value)| *sum += factor * value);
        }
    }
}
