//! Which processes run where: `cluster.hosts` and `cluster.launch`.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::cluster::{MAX_MEMBERS, check_address, join_address};
use super::reader::Reader;
use crate::Failure;

pub(super) const HOSTS_KEY: &str = "cluster.hosts";
pub(super) const LAUNCH_KEYS: [&str; 3] =
    ["cluster.launch.scheduler", "cluster.launch.servers", "cluster.launch.workers"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    pub host: String,
    #[serde(default)]
    pub servers: u32,
    #[serde(default)]
    pub workers: u32,
}

impl Host {
    fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }

    /// Empty if the job is not placed by host.
    pub(super) fn read_all(reader: &mut Reader) -> Result<Vec<Self>, Failure> {
        if !reader.is_set(HOSTS_KEY) {
            return Ok(Vec::new());
        }
        let expected = format!(
            "a list such as [{{host: node1, servers: 1, workers: 2}}], with each host once, \
             localhost only on its own, and from 1 to {MAX_MEMBERS} workers in all"
        );
        reader.checked(HOSTS_KEY, Vec::new(), &expected, |hosts: &Vec<Self>| {
            let total = |count: fn(&Self) -> u32| {
                hosts.iter().map(|host| u64::from(count(host))).sum::<u64>()
            };
            let is_sound = |(index, host): (usize, &Self)| {
                // A name that begins with a dash would be a flag to mpirun.
                check_address(&join_address(&host.host, 0)).is_ok()
                    && !host.host.starts_with('-')
                    && !host.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified())
                    && (hosts.len() == 1 || !host.is_loopback())
                    && hosts[..index].iter().all(|earlier| earlier.host != host.host)
            };
            hosts.iter().enumerate().all(is_sound)
                && (1..=MAX_MEMBERS.into()).contains(&total(|host| host.workers))
                && total(|host| host.servers) <= MAX_MEMBERS.into()
        })
    }
}

/// The processes that `train` starts on this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub scheduler: bool,
    pub servers: u32,
    pub workers: u32,
}

impl Launch {
    /// A part of `whole`, which is the default.
    pub(super) fn read(reader: &mut Reader, whole: Self) -> Result<Self, Failure> {
        if !LAUNCH_KEYS.iter().any(|key| reader.is_set(key)) {
            return Ok(whole);
        }
        let [scheduler, servers, workers] = LAUNCH_KEYS;
        let launch = Self {
            scheduler: reader.checked(scheduler, false, "true or false", |_| true)?,
            servers: reader.count(servers, 0, 0..=whole.servers)?,
            workers: reader.count(workers, 0, 0..=whole.workers)?,
        };
        match launch {
            Self { scheduler: false, servers: 0, workers: 0 } => Err(Failure::input(
                "cluster.launch starts no process; give it a scheduler, servers or workers",
            )),
            launch => Ok(launch),
        }
    }
}
