//! The `eval` section.

use super::data::Holdout;
use super::reader::Reader;
use crate::Failure;

#[derive(Clone, Debug, PartialEq)]
pub struct EvalSettings {
    pub k: u32,
    pub negatives: u32,
    /// Epochs between evaluations; 0 for never.
    pub every: u32,
    /// Whether `negatives` is to stand even for a split that has lists of its own.
    pub negatives_chosen: bool,
}

impl EvalSettings {
    pub(super) fn read(reader: &mut Reader, holdout: Holdout) -> Result<Self, Failure> {
        let (k, negatives) = (10, 99);
        if holdout == Holdout::None {
            let reason = "when data.holdout is none, which leaves nothing to evaluate on";
            reader.refuse(&["eval.k", "eval.negatives", "eval.every"], reason)?;
            return Ok(Self { k, negatives, every: 0, negatives_chosen: false });
        }
        Ok(Self {
            k: reader.count("eval.k", k, 1..=100_000)?,
            negatives: reader.count("eval.negatives", negatives, 1..=10_000_000)?,
            every: reader.count("eval.every", 1, 0..=1_000_000)?,
            negatives_chosen: reader.is_set("eval.negatives"),
        })
    }
}
