//! Which processes run where: `cluster.hosts` and `cluster.launch`.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::address::{check_address, is_unspecified, join_address};
use super::check::{any, count};
use super::{Resolver, Section};
use crate::node::Role;
use crate::{Failure, Result, section};

pub(super) const MAX_MEMBERS: u32 = 4096;
pub(super) const HOSTS_KEY: &str = "cluster.hosts";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    pub host: String,
    #[serde(default)]
    pub servers: u32,
    #[serde(default)]
    pub workers: u32,
    /// A stage's number for each process of it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<u8>,
}

impl Host {
    /// Leaves out the scheduler.
    pub fn share(&self) -> Launch {
        Launch {
            scheduler: false,
            servers: self.servers,
            workers: self.workers,
            stages: self.stages.clone(),
        }
    }

    fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }

    pub(super) fn check_all(job: &Resolver, hosts: &[Self]) -> Result<()> {
        let total =
            |count: fn(&Self) -> u32| hosts.iter().map(|host| u64::from(count(host))).sum::<u64>();
        let counts_fit = (1..=MAX_MEMBERS.into()).contains(&total(|host| host.workers))
            && total(|host| host.servers) <= MAX_MEMBERS.into();
        let of_counts =
            format!("a job has from 1 to {MAX_MEMBERS} workers, and at most as many servers");
        let of_names = hosts
            .iter()
            .find_map(|host| Some(format!("{} {}", host.host, host.fault_among(hosts)?)));
        match of_names.or((!counts_fit).then_some(of_counts)) {
            Some(fault) => Err(job.complain(HOSTS_KEY, &format!("but {fault}"))),
            None => Ok(()),
        }
    }

    fn fault_among(&self, hosts: &[Self]) -> Option<&'static str> {
        let address = join_address(&self.host, 0);
        // A name that begins with a dash would be a flag to mpirun.
        if check_address(&address).is_err()
            || is_unspecified(&address)
            || self.host.starts_with('-')
        {
            Some("is not a host's name or address")
        } else if self.host.contains(':') {
            Some("is an IPv6 address, which mpirun does not take; give the host's name")
        } else if hosts.len() > 1 && self.is_loopback() {
            Some("means another machine to each host; give a name that the others know")
        } else if hosts.iter().filter(|other| other.host == self.host).count() > 1 {
            Some("is listed twice")
        } else {
            None
        }
    }
}

section! {
    /// The processes that `train` starts on this machine.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Launch in "cluster.launch" {
        pub scheduler: bool = false => any("true or false"),
        pub servers: u32 = 0 => count(0..=MAX_MEMBERS),
        pub workers: u32 = 0 => count(0..=MAX_MEMBERS),
        /// A stage's number for each process of it.
        pub stages: Vec<u8> = [] => any("a list with a stage's number for each process"),
    }
}

impl Launch {
    /// The role of each process but the scheduler.
    pub fn members(&self) -> impl Iterator<Item = Role> {
        let each = |role, count: u32| std::iter::repeat_n(role, count as usize);
        let stages = self.stages.iter().copied().map(Role::Stage);
        each(Role::Server, self.servers).chain(each(Role::Worker, self.workers)).chain(stages)
    }

    pub fn count(&self, role: Role) -> u32 {
        self.members().filter(|&member| member == role).count() as u32
    }

    /// A part of `whole`, which is the default.
    pub(super) fn read(job: &mut Resolver, whole: Self) -> Result<Self> {
        if !Self::KEYS.iter().any(|key| job.is_set(key.name)) {
            return Ok(whole);
        }
        let mut launch: Self = job.read()?;
        for (key, role) in
            [("cluster.launch.servers", Role::Server), ("cluster.launch.workers", Role::Worker)]
        {
            if launch.count(role) > whole.count(role) {
                return Err(
                    job.must_be(key, format!("a whole number from 0 to {}", whole.count(role)))
                );
            }
        }
        if whole.stages.is_empty() {
            job.omit("cluster.launch.stages");
            launch.stages.clear();
        } else if launch
            .stages
            .iter()
            .any(|&n| launch.count(Role::Stage(n)) > whole.count(Role::Stage(n)))
        {
            let expected =
                format!("a stage's number for each process, and so a part of {:?}", whole.stages);
            return Err(job.must_be("cluster.launch.stages", expected));
        }
        launch.stages.sort_unstable();
        if launch == Self::default() {
            return Err(Failure::input(
                "cluster.launch starts no process; give it a scheduler, servers or workers",
            ));
        }
        Ok(launch)
    }
}
