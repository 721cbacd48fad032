//! The `cluster` section.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::Deserialize;
use serde_yaml::{Mapping, Value};

use super::cache::CacheSettings;
use super::raw::KEYS;
use super::reader::Reader;
use crate::Failure;
use crate::sharding::Sharding;

const MAX_MEMBERS: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consistency {
    Asp,
    Bsp,
    /// The fastest worker leads the slowest by at most `staleness` steps.
    Ssp {
        staleness: u32,
    },
}

impl fmt::Display for Consistency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Asp => f.write_str("asp"),
            Self::Bsp => f.write_str("bsp"),
            Self::Ssp { staleness } => write!(f, "ssp, staleness {staleness}"),
        }
    }
}

/// Where the rows of a worker's own users live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UserRows {
    /// In the worker if they fit.
    Auto,
    Worker,
    Servers,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterSettings {
    pub servers: u32,
    pub workers: u32,
    pub consistency: Consistency,
    pub sharding: Sharding,
    pub user_rows: UserRows,
    pub cache: Option<CacheSettings>,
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
        let servers = reader.count("cluster.servers", 1, 1..=MAX_MEMBERS)?;
        Ok(Some(Self {
            servers,
            workers: reader.count("cluster.workers", 1, 1..=MAX_MEMBERS)?,
            consistency: read_consistency(reader)?,
            sharding: read_sharding(reader, servers as usize)?,
            user_rows: reader.choice("cluster.user_rows", &["auto", "worker", "servers"])?,
            cache: CacheSettings::read(reader)?,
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

fn read_consistency(reader: &mut Reader) -> Result<Consistency, Failure> {
    let name = reader.name("cluster.consistency", &["asp", "bsp", "ssp"])?;
    if name == "ssp" {
        return Ok(Consistency::Ssp {
            staleness: reader.count("cluster.staleness", 4, 0..=1_000_000)?,
        });
    }
    reader
        .refuse(&["cluster.staleness"], &format!("to cluster.consistency {name}, only to ssp"))?;
    Ok(if name == "bsp" { Consistency::Bsp } else { Consistency::Asp })
}

fn read_sharding(reader: &mut Reader, servers: usize) -> Result<Sharding, Failure> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Grid {
        rows: usize,
        columns: usize,
    }
    const KEY: &str = "cluster.sharding";
    if reader.is_text(KEY) || !reader.is_set(KEY) {
        return Ok(match reader.name(KEY, &["row", "column", "table"])? {
            "row" => Sharding::Grid { rows: servers, columns: 1 },
            "column" => Sharding::Grid { rows: 1, columns: servers },
            _ => Sharding::Table,
        });
    }
    let expected = format!(
        "row, column, table, or {{rows: R, columns: C}} where R × C is cluster.servers, {servers}"
    );
    let Grid { rows, columns } = reader.parse(KEY, (), &expected, |value| {
        Grid::deserialize(value)
            .ok()
            .filter(|grid| grid.rows.checked_mul(grid.columns) == Some(servers))
    })?;
    let sides = [("rows".into(), rows.into()), ("columns".into(), columns.into())];
    reader.record(KEY, Mapping::from_iter(sides));
    Ok(Sharding::Grid { rows, columns })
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
