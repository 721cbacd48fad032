//! The `cluster.cache` section.

use bytesize::ByteSize;
use serde::Deserialize;
use serde_yaml::Value;

use super::Resolver;
use super::check::{Check, count, one_of, parsed};
use super::section::defaults;
use crate::{Failure, Result, section};

section! {
    pub(super) struct CacheKeys in "cluster.cache" {
        policy: &'static str = none => one_of(&["none", "lru", "lfu", "lfuopt", "lookahead"]),
        bound: u32 = 100 => count(0..=1_000_000_000),
        capacity: Capacity = "1GiB" => capacity(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CachePolicy {
    Lru,
    Lfu,
    LfuOpt,
    Lookahead,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Capacity {
    Bytes(u64),
    /// Of each table's rows; above 0, and at most 1.
    Share(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheSettings {
    pub policy: CachePolicy,
    /// At least 1.
    pub bound: u32,
    pub capacity: Capacity,
}

impl CacheSettings {
    /// `None` with no policy, and with bound 0, which bypasses the cache.
    pub(super) fn read(job: &mut Resolver) -> Result<Option<Self>> {
        let CacheKeys { policy, bound, capacity } = job.read()?;
        if policy == "none" {
            // The defaults may stand, so that changing the policy alone switches a cache off.
            let (default, reason) = (defaults::<CacheKeys>(), "while cluster.cache.policy is none");
            if bound != default.bound {
                job.refuse("cluster.cache.bound", reason)?;
            }
            if capacity != default.capacity {
                job.exclude(&["cluster.cache.capacity"], reason)?;
            }
            return Ok(None);
        }
        let policy = serde_yaml::from_value(policy.into()).map_err(Failure::run)?;
        Ok((bound > 0).then_some(Self { policy, bound, capacity }))
    }
}

/// A number of bytes above 0, or a size such as `512MiB`.
pub(super) fn parse_size(value: &Value) -> Option<u64> {
    let sized = || Some(value.as_str()?.parse::<ByteSize>().ok()?.as_u64());
    value.as_u64().or_else(sized).filter(|&bytes| bytes > 0)
}

fn capacity() -> impl Check<Capacity> {
    let expected = "a size such as 512MiB, or a share of the rows up to 100%, such as 10%";
    parsed(expected, |value| {
        let Some(percent) = value.as_str().and_then(|text| text.strip_suffix('%')) else {
            return parse_size(value).map(Capacity::Bytes);
        };
        let share = percent.trim().parse::<f64>().ok()? / 100.0;
        (share > 0.0 && share <= 1.0).then_some(Capacity::Share(share))
    })
}
