//! Learning-rate schedules.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    Constant,
    Linear,
    Cosine,
    OneCycle,
}

impl Schedule {
    /// The share of `train.lr` to use after `done` of the job's `total` steps.
    pub fn factor(self, done: u64, total: u64) -> f64 {
        let (done, total) = (done as f64, total as f64);
        match self {
            Self::Constant => 1.0,
            Self::Linear => 1.0 - done / total,
            Self::Cosine => cosine(1.0, 0.0, done / total),
            Self::OneCycle => one_cycle(done, total),
        }
    }
}

fn cosine(from: f64, to: f64, progress: f64) -> f64 {
    to + (from - to) * (1.0 + libm::cos(PI * progress)) / 2.0
}

/// The learning rates of PyTorch's `OneCycleLR` with its default shape.
fn one_cycle(done: f64, total: f64) -> f64 {
    const FIRST: f64 = 1.0 / 25.0;
    const LAST: f64 = FIRST / 1e4;
    let peak = (0.3 * total - 1.0).max(0.0);
    if done < peak {
        cosine(FIRST, 1.0, done / peak)
    } else {
        cosine(1.0, LAST, (done - peak) / (total - 1.0 - peak).max(1.0))
    }
}
