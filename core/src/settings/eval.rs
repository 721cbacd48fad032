//! The `eval` section.

use super::check::{Check, count, parsed, valid};
use super::section::defaults;
use super::{ALL_NEGATIVES, DataSettings, Holdout, Resolver};
use crate::{Result, section};

const MAX_NEGATIVES: u64 = 10_000_000;

section! {
    #[derive(Clone, Debug, PartialEq)]
    pub struct EvalSettings in "eval" {
        pub k: u32 = 10 => count(1..=100_000),
        pub negatives: u32 = 99 => negatives(),
        /// Epochs between evaluations; 0 for never.
        pub every: u32 = 1 => count(0..=1_000_000),
        /// Training stops after this many evaluations that are no better on validation.
        pub patience: Option<u32> = null => valid("a whole number above 0", |n| *n != Some(0)),
    } derived {
        /// Whether `negatives` is to stand even for a split that has lists of its own.
        pub negatives_chosen: bool,
    }
}

impl EvalSettings {
    pub(super) fn read(job: &mut Resolver, data: &DataSettings) -> Result<Self> {
        if data.holdout == Holdout::None && data.validation == Holdout::None {
            let reason = "when data.holdout is none, which leaves nothing to evaluate on (--set eval=null drops the section)";
            job.exclude_all(|key| key.starts_with("eval."), reason)?;
            return Ok(Self { every: 0, ..defaults() });
        }
        let mut eval = Self { negatives_chosen: job.is_set("eval.negatives"), ..job.read()? };
        if data.validation == Holdout::None {
            job.exclude(&["eval.patience"], "without data.validation last")?;
            eval.patience = None;
        } else if eval.every == 0 {
            return Err(job.must_be("eval.every", "a whole number from 1 to 1000000"));
        }
        Ok(eval)
    }
}

fn negatives() -> impl Check<u32> {
    let expected = format!("all, or a whole number from 1 to {MAX_NEGATIVES}");
    parsed(expected, |value| match value.as_u64() {
        Some(count @ 1..=MAX_NEGATIVES) => Some(count as u32),
        _ => (value == "all").then_some(ALL_NEGATIVES),
    })
}
