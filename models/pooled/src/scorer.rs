//! Scores items for any history.

use sparsemill_ranking::{ItemVectors, Query, VectorModel, confidence, set_length};

use crate::network::DECAYS;

/// An older item's share of a decayed sum is below a float's precision.
const MAX_AGE: usize = 72;

pub struct PooledScorer {
    /// Each row has length 1.
    items: ItemVectors,
    /// The rows' lengths before that.
    lengths: Vec<f32>,
    gates: Vec<f32>,
    temperature: f32,
}

impl PooledScorer {
    pub fn new([mut rows, gates, biases]: [Vec<f32>; 3], width: usize, temperature: f64) -> Self {
        let lengths = rows.chunks_mut(width).map(|row| set_length(row, 1.0)).collect();
        let items = ItemVectors::new(width, &rows, &biases);
        Self { items, lengths, gates, temperature: temperature as f32 }
    }

    fn add_row(&self, sum: &mut [f32], item: u32, factor: f32) {
        let factor = factor * self.lengths[item as usize];
        sum.iter_mut().zip(self.items.row(item)).for_each(|(sum, value)| *sum += factor * value);
    }
}

impl VectorModel for PooledScorer {
    fn items(&self) -> &ItemVectors {
        &self.items
    }

    fn user_vector(&self, Query { history, weights, .. }: Query, vector: &mut [f32]) {
        let weight = |at: usize| weights.map_or(1.0, |weights| confidence(weights[at]));
        let total: f32 = (0..history.len()).map(weight).sum();
        history
            .iter()
            .enumerate()
            .for_each(|(at, &item)| self.add_row(vector, item, weight(at) / total));
        let (of_mean, of_recent) = self.gates.split_at(vector.len());
        vector.iter_mut().zip(of_mean).for_each(|(value, gate)| *value *= gate);
        let mut sum = vec![0.0; vector.len()];
        for (gates, decay) in of_recent.chunks(vector.len()).zip(DECAYS) {
            sum.fill(0.0);
            let mut factor = 1.0 - decay;
            for &item in history
                .iter()
                .rev()
                .take(MAX_AGE)
                .take_while(|_| gates.iter().any(|&gate| gate != 0.0))
            {
                self.add_row(&mut sum, item, factor);
                factor *= decay;
            }
            vector
                .iter_mut()
                .zip(gates)
                .zip(&sum)
                .for_each(|((value, gate), sum)| *value += gate * sum);
        }
        set_length(vector, self.temperature.recip());
    }
}
