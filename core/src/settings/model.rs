//! The `model` section, whose keys other than `kind` belong to a family.

use super::check::one_of;
use super::{DataSettings, Key, RawSettings, Resolver, TrainSettings, Value};
use crate::{Failure, Result};

pub(super) const KIND_KEY: &str = "model.kind";

/// One family's `model` section.
#[derive(Clone, Copy, Debug)]
pub struct FamilySchema {
    /// The values of `model.kind` that choose this family.
    pub kinds: &'static [&'static str],
    /// The [`Section::KEYS`](super::Section::KEYS) of the struct that `check` reads.
    pub keys: &'static [Key],
    /// Dotted keys of any section, with their defaults in YAML for a kind, and for `train.loss` if
    /// the job gives one.
    pub defaults: fn(kind: &str, loss: Option<&str>) -> Defaults,
    /// Reads the section for one of `kinds`, and excludes the keys that this kind has no use for.
    pub check:
        fn(&mut Resolver, &'static str, &DataSettings, &TrainSettings) -> Result<ModelOutline>,
}

/// Dotted keys, each with a value in YAML.
pub type Defaults = &'static [(&'static str, &'static str)];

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

impl RawSettings {
    /// The kind that the job names, or the first of all for `auto`. `None` if it is no family's.
    fn kind(&self) -> Option<(&'static FamilySchema, &'static str)> {
        let given = self.value(KIND_KEY).filter(|given| *given != "auto");
        let mut kinds = (self.families.iter())
            .flat_map(|family| family.kinds.iter().map(move |&kind| (family, kind)));
        kinds.find(|(_, kind)| given.is_none_or(|given| given == kind))
    }

    /// Fills the keys that are still unset with the defaults of the job's kind.
    pub(super) fn add_defaults_of_kind(&mut self) -> Result<()> {
        let Some((family, kind)) = self.kind() else { return Ok(()) };
        for (key, text) in (family.defaults)(kind, self.value("train.loss").and_then(Value::as_str))
        {
            if self.value(key).is_none_or(|value| value == "auto") {
                self.set_default(key, serde_yaml::from_str::<Value>(text).map_err(Failure::run)?)?;
            }
        }
        Ok(())
    }

    /// Reads `model.kind`, and excludes the other families' keys.
    pub(super) fn read_kind(
        &self,
        job: &mut Resolver,
    ) -> Result<(&'static FamilySchema, &'static str)> {
        let Some((family, kind)) = self.kind() else {
            let kinds = self.families.iter().flat_map(|family| family.kinds).copied();
            let given = job.value(KIND_KEY).cloned().unwrap_or_default();
            let expected = one_of(&Vec::from_iter(kinds))(given).err().unwrap_or_default();
            return Err(job.must_be(KIND_KEY, expected));
        };
        job.resolved.push((KIND_KEY, kind.into()));
        let is_own = |key: &str| key == KIND_KEY || family.keys.iter().any(|own| own.name == key);
        let reason = format!("to model.kind {kind}");
        job.exclude_all(|key| key.starts_with("model.") && !is_own(key), &reason)?;
        Ok((family, kind))
    }
}

/// A family with no keys of its own.
pub(super) const TEST_FAMILY: FamilySchema = FamilySchema {
    kinds: &["test"],
    keys: &[],
    defaults: |_, _| &[],
    check: |_, kind, data, _| {
        Ok(ModelOutline {
            kind,
            group_len: 1 + data.negatives as usize,
            pipeline_layers: 3,
            sample_fields: &["label"],
            tensor_names: Vec::new(),
        })
    },
};
