//! The `debug` section. Only what is set of it appears among the resolved settings.

use serde_yaml::Value;

use super::check::{any, count, valid};
use super::{ModelOutline, Resolver};
use crate::{Result, section};

const STEP_FIGURES: [&str; 2] = ["loss", "lr"];

section! {
    /// The names under `print` and `dump` are checked against those of the model.
    pub(super) struct Keys in "debug" {
        profile: Option<bool> => any("true or false"),
        print: Value => any("a list"),
        print_every: u32 = 100 => count(1..=u32::MAX),
        dump: Value => any("a list"),
        dump_every: u32 = 1000 => count(1..=u32::MAX),
    }
}

/// Some fields, figures and tensors, by name, and the steps from one look at them to the next.
#[derive(Clone, Debug, PartialEq)]
pub struct Watch {
    pub names: Vec<String>,
    pub every: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DebugSettings {
    pub profile: bool,
    pub print: Option<Watch>,
    pub dump: Option<Watch>,
}

impl DebugSettings {
    pub(super) fn read(job: &mut Resolver, model: &ModelOutline) -> Result<Self> {
        let keys: Keys = job.read()?;
        let tensors = model.tensor_names.iter().map(String::as_str);
        let dumped = Vec::from_iter(model.sample_fields.iter().copied().chain(tensors));
        // A model that is solved has no batch of samples to take a loss of, and no rate.
        let figures = if model.sample_fields.is_empty() { &[][..] } else { &STEP_FIGURES };
        let printed = [figures, &dumped].concat();
        Ok(Self {
            profile: keys.profile == Some(true),
            print: Watch::check(job, "debug.print", keys.print, keys.print_every, &printed)?,
            dump: Watch::check(job, "debug.dump", keys.dump, keys.dump_every, &dumped)?,
        })
    }

    /// The first of the job's steps after `step` at which something is printed or dumped.
    pub fn next_look_after(&self, step: u64) -> Option<u64> {
        self.print
            .iter()
            .chain(&self.dump)
            .map(|watch| (step + 1).next_multiple_of(watch.every.into()))
            .min()
    }
}

impl Watch {
    fn check(
        job: &mut Resolver,
        key: &str,
        names: Value,
        every: u32,
        known: &[&str],
    ) -> Result<Option<Self>> {
        if !job.is_set(key) {
            return job
                .exclude(&[&format!("{key}_every")], &format!("without {key}"))
                .map(|()| None);
        }
        let expected = format!("a list of some of {}", known.join(", "));
        let check = valid(expected, |names: &Vec<String>| {
            let is_new = |at: usize| !names[..at].contains(&names[at]);
            !names.is_empty()
                && (0..names.len()).all(|at| known.contains(&&*names[at]) && is_new(at))
        });
        Ok(Some(Self { names: job.check(key, names, check)?, every }))
    }

    /// Its names, if it is due at this step.
    pub fn due_at(watch: &Option<Self>, step: u64) -> &[String] {
        watch
            .as_ref()
            .filter(|watch| step.is_multiple_of(watch.every.into()))
            .map_or(&[], |watch| &watch.names)
    }
}
