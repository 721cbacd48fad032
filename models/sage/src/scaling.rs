//! Brings features of wild scales to a size that trains well.

use serde::{Deserialize, Serialize};
use sparsemill_datasets::graphs::FeatureColumn;

use crate::hop::Hop;

/// A column whose values stay within this is left as it is. Word counts and embeddings do.
const MAX_PLAIN_VALUE: f32 = 16.0;

/// A feature `x` enters the model as `(x − shift) × scale`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Scaling {
    /// Empty for a column with no name.
    pub names: Vec<String>,
    pub shift: Vec<f32>,
    pub scale: Vec<f32>,
}

impl Scaling {
    pub fn of(columns: &[FeatureColumn]) -> Self {
        let of_column =
            |&FeatureColumn { mean, deviation, largest, .. }: &FeatureColumn| match largest {
                ..=MAX_PLAIN_VALUE => (0.0, 1.0),
                _ => (mean as f32, if deviation > 0.0 { deviation.recip() as f32 } else { 1.0 }),
            };
        let (shift, scale) = columns.iter().map(of_column).unzip();
        Self { names: columns.iter().map(|column| column.name.clone()).collect(), shift, scale }
    }

    pub fn is_sound(&self) -> bool {
        [&self.shift, &self.scale]
            .iter()
            .all(|it| it.len() == self.names.len() && it.iter().all(|value| value.is_finite()))
    }

    /// `inputs` has each target's features and the mean of its neighbours'. Scaling a mean is the same
    /// as scaling its terms.
    pub fn apply(&self, hop: &Hop, inputs: &mut [f32]) {
        if self.shift.iter().all(|&shift| shift == 0.0)
            && self.scale.iter().all(|&scale| scale == 1.0)
        {
            return;
        }
        let rows = inputs.chunks_exact_mut(self.names.len()).enumerate();
        for (_, row) in rows.filter(|(bag, _)| bag % 2 == 0 || hop.has_neighbours(bag / 2)) {
            for ((value, shift), scale) in row.iter_mut().zip(&self.shift).zip(&self.scale) {
                *value = (*value - shift) * scale;
            }
        }
    }
}
