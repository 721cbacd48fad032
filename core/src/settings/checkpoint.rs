//! The `checkpoint` section.

use std::time::Duration;

use serde_yaml::Value;

use super::check::{count, parsed};
use crate::section;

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
    }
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
