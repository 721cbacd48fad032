//! The `eval` section.

use std::collections::BTreeSet;
use std::slice;

use super::check::{Check, count, parsed, valid};
use super::section::defaults;
use super::{ALL_NEGATIVES, DataSettings, Resolver, Value};
use crate::{Result, section};

const MAX_NEGATIVES: u32 = 10_000_000;
const MAX_USERS: u32 = 1_000_000_000;
const MAX_K: u32 = 100_000;
const MAX_CUTOFFS: usize = 8;

section! {
    #[derive(Clone, Debug, PartialEq)]
    pub struct EvalSettings in "eval" {
        /// At least one. The plain fields belong to the first.
        pub k: Vec<u32> = 10 => cutoffs(),
        pub negatives: u32 = 99 => all_or_up_to(MAX_NEGATIVES, ALL_NEGATIVES),
        /// The size of a fixed sample of each split's users; `None` for all.
        pub users: Option<u32> = all => all_or_up_to(MAX_USERS, None),
        /// Epochs between evaluations; 0 for never.
        pub every: u32 = 1 => count(0..=1_000_000),
        /// Training stops after this many evaluations that are no better on validation.
        pub patience: Option<u32> = null => valid("a whole number above 0", |n| *n != Some(0)),
    } derived {
        /// Whether `negatives` is to stand even for a split that has lists of its own.
        pub negatives_chosen: bool,
        /// Whether the epochs' evaluations leave the test split alone.
        pub validation_only: bool,
    }
}

impl EvalSettings {
    pub(super) fn read(job: &mut Resolver, data: &DataSettings) -> Result<Self> {
        if !data.has_test() && !data.has_validation() {
            let reason = "when data.holdout is none, which leaves nothing to evaluate on (--set eval=null drops the section)";
            job.exclude_unless("eval.every", 0, reason)?;
            job.exclude_all(|key| key.starts_with("eval.") && key != "eval.every", reason)?;
            return Ok(Self { every: 0, ..defaults() });
        }
        let mut eval = Self { negatives_chosen: job.is_set("eval.negatives"), ..job.read()? };
        let reason = match eval.every {
            _ if !data.has_validation() => "without data.validation",
            0 => "when eval.every is 0",
            _ => return Ok(eval),
        };
        job.exclude(&["eval.patience"], reason)?;
        eval.patience = None;
        Ok(eval)
    }

    pub fn largest_k(&self) -> usize {
        self.k.iter().fold(0, |largest, &k| largest.max(k as usize))
    }
}

fn up_to(most: u32, value: &Value) -> Option<u32> {
    u32::try_from(value.as_u64()?).ok().filter(|count| (1..=most).contains(count))
}

fn cutoffs() -> impl Check<Vec<u32>> {
    let expected = format!(
        "a whole number from 1 to {MAX_K}, or a list of up to {MAX_CUTOFFS} different ones"
    );
    parsed(expected, |value| {
        let listed = value.as_sequence().map_or(slice::from_ref(value), Vec::as_slice);
        let cutoffs: Vec<_> = listed.iter().map(|k| up_to(MAX_K, k)).collect::<Option<_>>()?;
        let distinct = BTreeSet::from_iter(&cutoffs).len();
        (distinct == cutoffs.len() && (1..=MAX_CUTOFFS).contains(&distinct)).then_some(cutoffs)
    })
}

fn all_or_up_to<T: From<u32>>(most: u32, all: T) -> impl Check<T> {
    parsed(format!("all, or a whole number from 1 to {most}"), move |value| {
        up_to(most, value).map(T::from).or((value == "all").then_some(all))
    })
}
