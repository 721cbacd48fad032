//! How much each positive counts.

use sparsemill_datasets::Dataset;

const SHORT_HISTORY: usize = 32;

/// What a value of `data.columns.weight` counts for. The logarithm keeps a thousand plays of one
/// song from drowning a listener's others.
pub fn confidence(weight: f32) -> f32 {
    libm::log1pf(weight).max(1e-6)
}

/// What each positive's loss is multiplied by. The mean over the data is 1.
pub struct LossWeights {
    balance: f64,
    scale: f64,
}

impl LossWeights {
    /// With a `balance` of 0 each positive counts alike. With 1, a long history counts no more in all
    /// than one of [`SHORT_HISTORY`] items.
    pub fn new(data: &Dataset, balance: f64) -> Self {
        let unscaled = Self { balance, scale: 1.0 };
        let total_of = |user| {
            (0..data.history_of(user).len())
                .map(unscaled.of(data, user))
                .map(f64::from)
                .sum::<f64>()
        };
        let total: f64 = (0..data.users()).map(total_of).sum();
        Self { balance, scale: data.train_items().len() as f64 / total }
    }

    /// By the place in the user's history.
    pub fn of<'a>(&self, data: &'a Dataset, user: u32) -> impl Fn(usize) -> f32 + use<'a> {
        let (len, weights) =
            (data.history_of(user).len().max(SHORT_HISTORY) as f64, data.weights_of(user));
        let of_user = (self.scale * libm::pow(len, -self.balance)) as f32;
        move |at| weights.map_or(of_user, |weights| of_user * confidence(weights[at]))
    }
}
