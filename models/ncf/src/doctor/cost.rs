//! The least arithmetic and memory traffic that a step needs, and so how fast it could be at best.

use sparsemill_cuda::limits::Limits;

use crate::gpu::{KernelConfig, Tower};
use crate::shape::Shape;

/// The least that one sample takes, with Adam.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    pub flops: f64,
    pub bytes: f64,
}

impl Cost {
    /// Each product forward, and twice backward; each sample's rows read; and each touched row
    /// read and written with its state, as if rows were drawn evenly from tables of `rows` rows.
    pub fn new(shape: &Shape, group_len: usize, batch_groups: usize, rows: [usize; 2]) -> Self {
        let per_sample = [1.0 / group_len as f64, 1.0];
        let weights = shape.layers.iter().enumerate().map(|(index, layer)| {
            let share = if index == 0 { (per_sample[0] + per_sample[1]) / 2.0 } else { 1.0 };
            share * (layer.inputs * layer.outputs) as f64
        });
        let samples = (batch_groups * group_len) as f64;
        let row_floats = per_sample.iter().zip(rows).map(|(uses, rows)| {
            let touched = rows as f64 * -(-uses * samples / rows as f64).exp_m1();
            (uses + 6.0 * touched / samples) * shape.row_width() as f64
        });
        Self {
            flops: 6.0 * (weights.sum::<f64>() + shape.head.inputs as f64),
            bytes: 4.0 * (row_floats.sum::<f64>() + 6.0 * shape.dense_len() as f64 / samples),
        }
    }

    pub fn samples_per_second(self, config: &KernelConfig, limits: Limits) -> f64 {
        let flops = match (config.tower, limits.tf32_flops) {
            (Tower::Wide { .. }, Some(flops)) => flops,
            _ => limits.float32_flops,
        };
        (flops / self.flops).min(limits.bytes_per_second / self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shape::ModelKind;

    #[test]
    fn the_default_model_costs_what_a_count_by_hand_gives() {
        let shape = Shape::new(ModelKind::NeuMf, 8, &[64, 32, 16, 8], true);
        let cost = Cost::new(&shape, 5, 1 << 20, [1000, 1000]);
        assert_eq!(cost.flops.round(), (6.0f64 * (1024.0 * 1.2 + 512.0 + 128.0 + 16.0)).round());
        assert_eq!(cost.bytes.round(), 160.0 * 1.2);
    }
}
