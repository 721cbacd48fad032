//! The `model` section, whose keys other than `kind` belong to a family.

use super::{DataSettings, Key, Resolver, Task, TrainSettings};
use crate::Result;

pub(super) const KIND_KEY: &str = "model.kind";

/// One family's `model` section.
#[derive(Clone, Copy, Debug)]
pub struct FamilySchema {
    pub task: Task,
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

/// A family with no keys of its own.
pub(super) const TEST_FAMILY: FamilySchema = FamilySchema {
    task: Task::Ranking,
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
