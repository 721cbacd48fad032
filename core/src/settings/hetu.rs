//! Settings in the forms of Hetu and ps-lite, turned into ours.

use std::path::Path;

use serde::Deserialize;
use serde_yaml::Value;

use super::address::join_address;
use super::entry::{Entry, show};
use super::hosts::{HOSTS_KEY, Host};
use super::raw::RawSettings;
use super::{Launch, Section};
use crate::{Failure, Result};

/// In a job file's `shared` section, or in the environment.
const VARIABLES: [&str; 5] = [
    "DMLC_PS_ROOT_URI",
    "DMLC_PS_ROOT_PORT",
    "DMLC_NUM_WORKER",
    "DMLC_NUM_SERVER",
    "DMLC_PS_VAN_TYPE",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Node {
    host: String,
    #[serde(default)]
    servers: u32,
    #[serde(default)]
    workers: u32,
    #[serde(default)]
    chief: bool,
}

/// The flags of Hetu's examples.
#[derive(Clone, Debug, Default)]
pub struct HetuFlags<'a> {
    pub comm: Option<&'a str>,
    /// -1 for asp, 0 for bsp, and else the staleness of ssp.
    pub bsp: Option<i64>,
    pub cache: Option<&'a str>,
    pub bound: Option<u32>,
}

impl RawSettings {
    /// Takes in ps-lite's variables. `lookup` reads the environment.
    pub fn read_variables(&mut self, lookup: impl Fn(&str) -> Option<String>) -> Result<()> {
        VARIABLES.into_iter().try_for_each(|name| {
            match lookup(name).filter(|text| !text.is_empty()) {
                Some(text) => self.read_variable(name, &text, format!("{name} in the environment")),
                None => Ok(()),
            }
        })
    }

    pub fn read_hetu_flags(&mut self, flags: &HetuFlags) {
        if let Some(comm) = flags.comm {
            self.put("cluster.mode", comm.to_lowercase(), "--comm");
        }
        if let Some(bsp) = flags.bsp {
            self.put(
                "cluster.consistency",
                ["asp", "bsp", "ssp"][(bsp.signum() + 1) as usize],
                "--bsp",
            );
            self.entries.remove("cluster.staleness");
            if bsp > 0 {
                self.put("cluster.staleness", bsp, "--bsp");
            }
        }
        if let Some(cache) = flags.cache {
            self.put("cluster.cache.policy", cache.to_lowercase(), "--cache");
        }
        if let Some(bound) = flags.bound {
            self.put("cluster.cache.bound", bound, "--bound");
        }
    }

    /// Takes in a top-level section of a file, and returns false if it is not one of Hetu's.
    pub(super) fn read_hetu_section(
        &mut self,
        name: &str,
        section: &Value,
        origin: &dyn Fn(&str) -> String,
    ) -> Result<bool> {
        let pairs =
            || {
                let expected =
                    || Failure::input(format!("{}: expected `key: value` settings", origin(name)));
                let pairs = section.as_mapping().ok_or_else(expected)?.iter();
                Ok::<_, Failure>(pairs.map(|(key, value)| {
                    (show(key), value, origin(&format!("{name}.{}", show(key))))
                }))
            };
        match name {
            "shared" => pairs()?.try_for_each(|(key, value, origin)| {
                self.read_variable(&key, &show(value), origin)
            })?,
            "launch" => pairs()?
                .try_for_each(|(key, value, origin)| self.read_launch(&key, value, origin))?,
            "nodes" => self.read_nodes(section, origin(name))?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn read_variable(&mut self, name: &str, text: &str, origin: String) -> Result<()> {
        let number = text.parse::<u64>().map_or(text.into(), Value::from);
        let scheduler = self.value("cluster.scheduler").map(show);
        let (host, port) = scheduler
            .as_deref()
            .and_then(|text| text.rsplit_once(':'))
            .unwrap_or(("127.0.0.1", "0"));
        match name {
            "DMLC_PS_ROOT_URI" => self.put("cluster.scheduler", join_address(text, port), origin),
            "DMLC_PS_ROOT_PORT" => self.put("cluster.scheduler", join_address(host, text), origin),
            "DMLC_NUM_WORKER" => self.put("cluster.workers", number, origin),
            "DMLC_NUM_SERVER" => self.put_hetus("cluster.servers", number, origin),
            "DMLC_PS_VAN_TYPE" => self
                .notes
                .push(format!("{origin}: the van type {text} is ignored; all traffic is gRPC")),
            _ => {
                let known = VARIABLES.join(", ");
                return Err(Failure::input(format!(
                    "{origin}: unknown setting shared.{name}; the section takes {known}, and any other \
                     variable belongs in the environment"
                )));
            }
        }
        Ok(())
    }

    fn read_launch(&mut self, name: &str, value: &Value, origin: String) -> Result<()> {
        match ["scheduler", "server", "worker"].iter().position(|known| *known == name) {
            Some(index) => self.put_hetus(Launch::KEYS[index].name, value.clone(), origin),
            // Hetu's graph examples have it, and its other files may too.
            None if name == "graph_server" && value.as_u64() == Some(0) => {}
            None => {
                return Err(Failure::input(format!(
                    "{origin}: unknown setting launch.{name}; the section takes scheduler, server and worker"
                )));
            }
        }
        Ok(())
    }

    /// The chief comes first, since that host runs the scheduler.
    fn read_nodes(&mut self, section: &Value, origin: String) -> Result<()> {
        let complain = |problem: &dyn std::fmt::Display| {
            Failure::input(format!(
                "{origin}: nodes must list a host, servers, workers and chief for each: {problem}"
            ))
        };
        let mut nodes = Vec::<Node>::deserialize(section).map_err(|cause| complain(&cause))?;
        if nodes.iter().filter(|node| node.chief).count() > 1 {
            return Err(complain(&"only one may be the chief"));
        }
        nodes.sort_by_key(|node| !node.chief);
        let hosts = nodes.into_iter().map(|Node { host, servers, workers, .. }| Host {
            host,
            servers,
            workers,
            stages: Vec::new(),
        });
        let hosts =
            serde_yaml::to_value(Vec::from_iter(hosts)).map_err(|cause| complain(&cause))?;
        self.put_hetus(HOSTS_KEY, hosts, origin);
        Ok(())
    }

    fn put(&mut self, key: &'static str, value: impl Into<Value>, origin: impl Into<String>) {
        self.entries.insert(key, Entry::new(value.into(), origin.into(), Path::new("")));
    }

    fn put_hetus(&mut self, key: &'static str, value: Value, origin: String) {
        self.entries
            .insert(key, Entry { is_hetus: true, ..Entry::new(value, origin, Path::new("")) });
    }

    /// Hetu's files name servers whatever the mode, so under allreduce they count for nothing.
    pub(super) fn without_hetus_servers(&self) -> Self {
        let mut raw = self.clone();
        if raw.value("cluster.mode").is_some_and(|mode| mode == "allreduce") {
            let counts = ["cluster.servers", "cluster.launch.servers"];
            raw.entries.retain(|key, entry| !(entry.is_hetus && counts.contains(key)));
            let hosts = raw.entries.get_mut(HOSTS_KEY).filter(|entry| entry.is_hetus);
            for host in hosts.and_then(|entry| entry.value.as_sequence_mut()).into_iter().flatten()
            {
                host["servers"] = 0.into();
            }
        }
        raw
    }
}
