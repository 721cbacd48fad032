//! The `cluster` section.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::Deserialize;
use serde_yaml::Value;

use super::raw::KEYS;
use super::reader::Reader;
use crate::Failure;

const MAX_MEMBERS: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Consistency {
    Asp,
    Bsp,
}

impl fmt::Display for Consistency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Asp => "asp",
            Self::Bsp => "bsp",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterSettings {
    pub servers: u32,
    pub workers: u32,
    pub consistency: Consistency,
    /// `host:port`.
    pub scheduler: String,
    pub timeout: Duration,
}

impl ClusterSettings {
    pub(super) fn read(reader: &mut Reader) -> Result<Option<Self>, Failure> {
        let sized = reader.is_set("cluster.servers") || reader.is_set("cluster.workers");
        let mode = match reader.name("cluster.mode", &["auto", "local", "ps"])? {
            "auto" if sized => "ps",
            "auto" => "local",
            mode => mode,
        };
        reader.record("cluster.mode", mode);
        if mode == "local" {
            let mut keys = KEYS.to_vec();
            keys.retain(|key| key.starts_with("cluster.") && *key != "cluster.mode");
            return reader.refuse(&keys, "in local mode, only in cluster.mode ps").map(|()| None);
        }
        let address = "a host and a port, such as 127.0.0.1:7070";
        let duration = "a duration from 100ms to 24h, such as 30s or 2m";
        Ok(Some(Self {
            servers: reader.count("cluster.servers", 1, 1..=MAX_MEMBERS)?,
            workers: reader.count("cluster.workers", 1, 1..=MAX_MEMBERS)?,
            consistency: reader.choice("cluster.consistency", &["asp", "bsp"])?,
            scheduler: reader.parse("cluster.scheduler", "127.0.0.1:0", address, |value| {
                check_address(value.as_str()?).ok()
            })?,
            timeout: reader.parse("cluster.timeout", "30s", duration, parse_timeout)?,
        }))
    }

    pub fn scheduler_has_port(&self) -> bool {
        self.scheduler.rsplit(':').next().is_some_and(|port| port.parse() != Ok(0u16))
    }
}

/// Accepts `host:port`, with an IPv6 host in brackets.
pub fn check_address(text: &str) -> Result<String, &'static str> {
    let is_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
    let named = text.rsplit_once(':').is_some_and(|(host, port)| {
        !host.is_empty() && host.chars().all(is_name) && port.parse::<u16>().is_ok()
    });
    let is_valid = named || text.parse::<SocketAddr>().is_ok();
    is_valid.then(|| text.to_owned()).ok_or("write a host and a port, such as 127.0.0.1:7070")
}

fn parse_timeout(value: &Value) -> Option<Duration> {
    let timeout = match value.as_f64() {
        Some(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        None => humantime::parse_duration(value.as_str()?).ok()?,
    };
    (Duration::from_millis(100)..=Duration::from_secs(86_400)).contains(&timeout).then_some(timeout)
}
