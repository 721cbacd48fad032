//! One trial of a search, as `trials.jsonl` has it, and what can be told from it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Dotted keys with their values.
pub type Changes = Map<String, Value>;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It ended as `train` would have ended it.
    #[default]
    Finished,
    /// It was stopped for being behind the best trial.
    Pruned,
    OutOfTime,
    Failed,
}

/// Measured times, in seconds, from which the rest of the budget is planned.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Costs {
    /// Before the first step.
    pub start: f64,
    /// The mean of an epoch's training.
    pub epoch: f64,
    pub evaluation: f64,
    pub save: f64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Trial {
    /// From 1.
    #[serde(rename = "trial")]
    pub number: u32,
    /// How it differs from the first trial. It always has `model.kind`.
    pub settings: Changes,
    /// Those of them that it was made to try.
    pub tried: Changes,
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The objective on validation, at the kept epoch.
    pub score: Option<f64>,
    pub kept_epoch: u32,
    pub seconds: f64,
    pub costs: Costs,
    /// The kept epoch's figures on validation.
    #[serde(flatten)]
    pub figures: Map<String, Value>,
    /// Each epoch's line, as for `metrics.jsonl`.
    pub epochs: Vec<Value>,
}

impl Trial {
    pub fn kind(&self) -> &str {
        self.settings.get("model.kind").and_then(Value::as_str).unwrap_or_default()
    }

    /// The best value of `field` in its first `epochs`.
    pub fn best_by(&self, field: &str, epochs: u32) -> Option<f64> {
        let lines = self.epochs.iter().take(epochs as usize);
        lines.filter_map(|line| line[field].as_f64()).reduce(f64::max)
    }
}

/// On a tie the earlier trial stays.
pub fn best<'a>(trials: impl IntoIterator<Item = &'a Trial>) -> Option<&'a Trial> {
    let scored = trials.into_iter().filter(|trial| trial.score.is_some());
    scored.reduce(|best, trial| if trial.score > best.score { trial } else { best })
}
