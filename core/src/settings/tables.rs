//! The `tables` section.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::check::{Check, as_path, count, parsed};
use super::{ClusterSettings, Resolver, Task};
use crate::{Result, section};

const DISK_KEY: &str = "tables.disk";

section! {
    #[derive(Clone, Debug, PartialEq)]
    pub struct TablesSettings in "tables" {
        min_count: u32 = 1 => count(1..=Lifetime::MAX_MIN_COUNT),
        expire_after: u32 = never => steps(),
        /// Where a server keeps the rows that do not fit in its memory.
        pub disk: Option<PathBuf> = null => parsed("a folder", |value| match value.is_null() {
            true => Some(None),
            false => as_path(value).filter(|path| !path.as_os_str().is_empty()).map(Some),
        }),
    }
}

impl TablesSettings {
    pub(super) fn read(
        job: &mut Resolver,
        task: Task,
        cluster: Option<&ClusterSettings>,
    ) -> Result<Self> {
        let mut tables: Self = job.read()?;
        if task != Task::Clicks {
            let reason = "to a model whose ids are known beforehand, only to click models";
            job.exclude_unless("tables.min_count", 1, reason)?;
            job.exclude_unless("tables.expire_after", "never", reason)?;
        }
        if cluster.is_none_or(|cluster| cluster.servers == 0) {
            job.exclude(&[DISK_KEY], "without servers, which cluster.servers gives a job")?;
            tables.disk = None;
        } else if let Some(folder) = &mut tables.disk {
            *folder = job.locate(DISK_KEY, folder)?;
            job.record(DISK_KEY, &folder);
        }
        Ok(tables)
    }

    /// That of a table with open keys.
    pub fn lifetime(&self) -> Lifetime {
        Lifetime { min_count: self.min_count, expire_after: self.expire_after }
    }
}

/// When a key gets a row, and when it loses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifetime {
    /// The sightings that a key needs. At least 1.
    pub min_count: u32,
    /// The steps without an update after which a row is freed; 0 for never.
    pub expire_after: u32,
}

impl Lifetime {
    /// A key gets a row when it is first touched, and keeps it.
    pub const FOREVER: Self = Self { min_count: 1, expire_after: 0 };
    pub const MAX_MIN_COUNT: u32 = 1_000_000;
    /// A row's last update is kept modulo 2^32, so an age must stay below that.
    pub const MAX_EXPIRE_AFTER: u32 = 2_000_000_000;
    const SWEEPS_PER_LIFETIME: u32 = 16;

    pub fn counts_sightings(self) -> bool {
        self.min_count > 1
    }

    pub fn expires(self) -> bool {
        self.expire_after > 0
    }

    /// The steps between two searches for expired rows.
    pub fn sweep_steps(self) -> u64 {
        (self.expire_after / Self::SWEEPS_PER_LIFETIME).max(1).into()
    }

    /// Once `step` is done, the rows that were last updated before this step are gone. It depends
    /// on nothing else, so a checkpoint need not list the rows that have been freed.
    pub fn expired_before(self, step: u64) -> u64 {
        let swept_at = step - step % self.sweep_steps();
        if self.expires() { swept_at.saturating_sub(u64::from(self.expire_after) - 1) } else { 0 }
    }
}

fn steps() -> impl Check<u32> {
    let most = Lifetime::MAX_EXPIRE_AFTER;
    parsed(format!("never, or a number of steps from 1 to {most}"), move |value| {
        let count = match value.as_str() {
            Some("never") => return Some(0),
            Some(text) => text.trim_end_matches('s').strip_suffix("step")?.trim().parse().ok()?,
            None => u32::try_from(value.as_u64()?).ok()?,
        };
        (1..=most).contains(&count).then_some(count)
    })
}
