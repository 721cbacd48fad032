//! Sums or averages bags of rows, forward and backward, as `torch.nn.EmbeddingBag` does.

use sparsemill_core::{Failure, Result};
use sparsemill_kernels::Rows;

const PREFETCH_USES_AHEAD: usize = 12;

pub struct Bags {
    /// Where each bag's uses of keys start, and then where the last one's end.
    starts: Vec<usize>,
    /// One for each use.
    weights: Option<Vec<f32>>,
    averages: bool,
}

impl Bags {
    pub fn new(
        offsets: &[i64],
        uses: usize,
        weights: Option<Vec<f32>>,
        averages: bool,
    ) -> Result<Self> {
        let rises = offsets.is_sorted() && offsets.last().is_none_or(|&last| last <= uses as i64);
        if !rises || offsets.first().map_or(uses > 0, |&first| first != 0) {
            return Err(Failure::input(format!(
                "offsets must start at 0, never fall, and stay within the {uses} keys"
            )));
        }
        if weights.as_ref().is_some_and(|weights| weights.len() != uses) {
            return Err(Failure::input("per_sample_weights must have the shape of the keys"));
        }
        let starts = offsets.iter().map(|&start| start as usize).chain([uses]).collect();
        Ok(Self { starts, weights, averages })
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// Visits each use, with its bag and what its row is multiplied by.
    #[inline(always)]
    fn for_each_use(&self, mut visit: impl FnMut(usize, usize, f32)) {
        for (bag, ends) in self.starts.windows(2).enumerate() {
            let share = if self.averages { 1.0 / (ends[1] - ends[0]) as f32 } else { 1.0 };
            for at in ends[0]..ends[1] {
                visit(bag, at, self.weights.as_ref().map_or(share, |weights| share * weights[at]));
            }
        }
    }

    /// `slots` has the row of each distinct key, and `places` the distinct key of each use.
    pub fn pool(&self, rows: Rows, slots: &[u32], places: &[u32]) -> Vec<f32> {
        let (width, mut pooled) = (rows.width(), vec![0.0; self.count() * rows.width()]);
        self.for_each_use(|bag, at, factor| {
            if let Some(&ahead) = places.get(at + PREFETCH_USES_AHEAD) {
                rows.prefetch(slots[ahead as usize]);
            }
            add_scaled(
                &mut pooled[bag * width..][..width],
                rows.weights(slots[places[at] as usize]),
                factor,
            );
        });
        pooled
    }

    /// The gradient of each of the `distinct` keys' rows, from that of the pooled ones.
    pub fn row_gradients(
        &self,
        of_pooled: &[f32],
        places: &[u32],
        [distinct, width]: [usize; 2],
    ) -> Vec<f32> {
        let mut gradients = vec![0.0; distinct * width];
        self.for_each_use(|bag, at, factor| {
            let gradient = &mut gradients[places[at] as usize * width..][..width];
            add_scaled(gradient, &of_pooled[bag * width..][..width], factor);
        });
        gradients
    }

    /// The gradient of each use's weight. `rows` are those of the distinct keys.
    pub fn weight_gradients(&self, of_pooled: &[f32], places: &[u32], rows: Rows) -> Vec<f32> {
        let mut gradients = Vec::with_capacity(places.len());
        self.for_each_use(|bag, at, _| {
            let pairs = rows.weights(places[at]).iter().zip(&of_pooled[bag * rows.width()..]);
            let len = if self.averages { self.starts[bag + 1] - self.starts[bag] } else { 1 };
            gradients
                .push(pairs.map(|(weight, gradient)| weight * gradient).sum::<f32>() / len as f32);
        });
        gradients
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], values: &[f32], factor: f32) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}
