//! The `model` section, whose keys other than `kind` belong to a family.

use super::check::one_of;
use super::{DataSettings, Key, Resolver};
use crate::Result;

pub(super) const KIND_KEY: &str = "model.kind";

/// One family's `model` section.
#[derive(Clone, Copy, Debug)]
pub struct FamilySchema {
    /// The values of `model.kind` that choose this family.
    pub kinds: &'static [&'static str],
    /// The [`Section::KEYS`](super::Section::KEYS) of the struct that `check` reads.
    pub keys: &'static [Key],
    /// Reads the section for one of `kinds`, and excludes the keys that this kind has no use for.
    pub check: fn(&mut Resolver, &'static str, &DataSettings) -> Result<ModelOutline>,
}

/// What the other sections, and code that knows no family, need to know of the model.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelOutline {
    pub kind: &'static str,
    /// A step's samples are a multiple of this.
    pub group_len: usize,
    /// How many layers a pipeline's later stages share.
    pub pipeline_layers: usize,
    /// What each sample of a step has.
    pub sample_fields: &'static [&'static str],
    pub tensor_names: Vec<String>,
}

impl ModelOutline {
    pub(super) fn read(
        job: &mut Resolver,
        families: &[FamilySchema],
        data: &DataSettings,
    ) -> Result<Self> {
        let kinds = Vec::from_iter(families.iter().flat_map(|family| family.kinds).copied());
        let given = job.value(KIND_KEY).cloned().or(kinds.first().map(|&kind| kind.into()));
        let given = given.unwrap_or_default();
        job.resolved.push((KIND_KEY, given.clone()));
        let kind = job.check(KIND_KEY, given, one_of(&kinds))?;
        let family = families.iter().find(|family| family.kinds.contains(&kind));
        let family = family.expect("the kind is one of the families'");
        let is_own = |key: &str| key == KIND_KEY || family.keys.iter().any(|own| own.name == key);
        let reason = format!("to model.kind {kind}");
        job.exclude_all(|key| key.starts_with("model.") && !is_own(key), &reason)?;
        (family.check)(job, kind, data)
    }
}

/// A family with no keys of its own.
pub(super) const TEST_FAMILY: FamilySchema = FamilySchema {
    kinds: &["test"],
    keys: &[],
    check: |_, kind, data| {
        Ok(ModelOutline {
            kind,
            group_len: 1 + data.negatives as usize,
            pipeline_layers: 3,
            sample_fields: &["label"],
            tensor_names: Vec::new(),
        })
    },
};
