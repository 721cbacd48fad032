//! The `checkpoint` section.

use std::time::Duration;

use serde_yaml::Value;

use super::check::{count, parsed, valid};
use super::{ClusterSettings, OnFailure, Resolver};
use crate::{Result, section};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interval {
    Epochs(u32),
    Steps(u64),
    Time(Duration),
    /// A signal still saves one.
    Never,
}

section! {
    #[derive(Clone, Debug, PartialEq)]
    pub struct CheckpointSettings in "checkpoint" {
        pub every: Interval = "1 epoch" =>
            parsed("such as 1 epoch, 500 steps or 10m, and above 0; or never", parse_interval),
        pub keep: u32 = 2 => count(1..=1_000_000),
        /// The bucket and the prefix that take the place of the run's `checkpoints/`.
        pub url: Option<String> = null =>
            valid("such as s3://bucket/prefix", |url: &Option<String>| url.iter().all(|it| is_url(it))),
    }
}

impl CheckpointSettings {
    pub(super) fn read(job: &mut Resolver, cluster: Option<&ClusterSettings>) -> Result<Self> {
        // The usual message would repeat the value, and with it the secret.
        if job.value("checkpoint.url").and_then(Value::as_str).is_some_and(|url| url.contains('@'))
        {
            return Err(crate::Failure::input(
                "checkpoint.url must hold no credentials; write s3://bucket/prefix, and set \
                 AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            ));
        }
        let checkpoint: Self = job.read()?;
        if checkpoint.every == Interval::Never
            && cluster.is_some_and(|cluster| cluster.on_failure == OnFailure::Replace)
        {
            let problem =
                "but under cluster.on_failure replace, a lost server returns to a checkpoint";
            return Err(job.complain("checkpoint.every", problem));
        }
        Ok(checkpoint)
    }
}

fn is_url(url: &str) -> bool {
    let Some(path) = url.strip_prefix("s3://") else { return false };
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.=".contains(c);
    let mut parts = path.strip_suffix('/').unwrap_or(path).split('/');
    parts.all(|part| !["", ".", ".."].contains(&part) && part.chars().all(is_plain))
}

fn parse_interval(value: &Value) -> Option<Interval> {
    let text = value.as_str()?;
    let (count, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    let count = count.parse::<u32>().ok().filter(|&count| count > 0);
    match unit.trim() {
        "never" if text == "never" => Some(Interval::Never),
        "epoch" | "epochs" => count.map(Interval::Epochs),
        "step" | "steps" => count.map(|count| Interval::Steps(count.into())),
        _ => {
            humantime::parse_duration(text).ok().filter(|time| !time.is_zero()).map(Interval::Time)
        }
    }
}
