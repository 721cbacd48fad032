//! Which family a job's `model.kind` chooses, and the defaults that follow from it.

use super::check::one_of;
use super::model::KIND_KEY;
use super::{FamilySchema, RawSettings, Resolver, Task, Value};
use crate::{Failure, Result};

impl RawSettings {
    /// The kind that the job names, or the first of all for `auto`. `None` if it is no family's.
    fn kind(&self) -> Option<(&'static FamilySchema, &'static str)> {
        let given = self.value(KIND_KEY).filter(|given| *given != "auto");
        let mut kinds = (self.families.iter())
            .flat_map(|family| family.kinds.iter().map(move |&kind| (family, kind)));
        kinds.find(|(_, kind)| given.is_none_or(|given| given == kind))
    }

    /// That of the job's kind, on which its defaults depend.
    pub fn task(&self) -> Task {
        self.kind().map_or(Task::Ranking, |(family, _)| family.task)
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
