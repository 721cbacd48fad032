//! The `cluster.cache` section.

use bytesize::ByteSize;
use serde::Deserialize;
use serde_yaml::Value;

use super::reader::Reader;
use crate::Failure;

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
    pub(super) fn read(reader: &mut Reader) -> Result<Option<Self>, Failure> {
        let name =
            reader.name("cluster.cache.policy", &["none", "lru", "lfu", "lfuopt", "lookahead"])?;
        if name == "none" {
            let keys = ["cluster.cache.bound", "cluster.cache.capacity"];
            return reader.refuse(&keys, "while cluster.cache.policy is none").map(|()| None);
        }
        let policy = serde_yaml::from_value(name.into()).map_err(Failure::run)?;
        let bound = reader.count("cluster.cache.bound", 100, 0..=1_000_000_000)?;
        let expected = "a size such as 512MiB, or a share of the rows up to 100%, such as 10%";
        let capacity = reader.parse("cluster.cache.capacity", "1GiB", expected, parse_capacity)?;
        Ok((bound > 0).then_some(Self { policy, bound, capacity }))
    }
}

fn parse_capacity(value: &Value) -> Option<Capacity> {
    let bytes = match value.as_str() {
        None => value.as_u64()?,
        Some(text) => match text.strip_suffix('%') {
            None => text.parse::<ByteSize>().ok()?.as_u64(),
            Some(percent) => {
                let share = percent.trim().parse::<f64>().ok()? / 100.0;
                return (share > 0.0 && share <= 1.0).then_some(Capacity::Share(share));
            }
        },
    };
    (bytes > 0).then_some(Capacity::Bytes(bytes))
}
