//! The `cluster` section.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_yaml::Value;

use super::access::{AccessSettings, TlsKeys};
use super::address::{check_address, is_unspecified, join_address};
use super::cache::{CacheKeys, CacheSettings, parse_size};
use super::check::{Check, any, choice, count, one_of, parsed, valid};
use super::hosts::{HOSTS_KEY, Host, Launch, MAX_MEMBERS};
use super::pipeline::{FIRST_LATER_STAGE, Stage, WrittenStage, stages};
use super::{Key, Resolver, Section};
use crate::sharding::Sharding;
use crate::{Result, section};

pub(super) const SECTIONS: [&[Key]; 7] = [
    Keys::KEYS,
    ServerKeys::KEYS,
    CacheKeys::KEYS,
    MemoryKeys::KEYS,
    AccessSettings::KEYS,
    TlsKeys::KEYS,
    Launch::KEYS,
];

section! {
    struct Keys in "cluster" {
        mode: &'static str = auto =>
            one_of(&["auto", "local", "ps", "hybrid", "allreduce", "pipeline"]),
        dense: Dense = replicated => choice(&["replicated", "sharded"]),
        hosts: Option<Vec<Host>> => any("a list such as [{host: node1, servers: 1, workers: 2}]"),
        servers: u32 = 1 => count(0..=MAX_MEMBERS),
        workers: u32 = 1 => count(1..=MAX_MEMBERS),
        stages: Vec<WrittenStage> = [{}] => stages(),
        micro_batches: u32 = 4 => count(1..=64),
        scheduler: String = "127.0.0.1:0" => scheduler(),
        timeout: Duration = "30s" => timeout(),
        max_restarts: u32 = 3 => count(0..=1_000_000),
        on_failure: OnFailure = restart => choice(&["restart", "replace"]),
        metrics: Option<String> = null => metrics(),
    }
}

section! {
    /// These apply only to a job with servers.
    struct ServerKeys in "cluster" {
        consistency: &'static str = asp => one_of(&["asp", "bsp", "ssp"]),
        staleness: u32 = 4 => count(0..=1_000_000),
        /// It is checked against the number of servers.
        sharding: Value = row => any("a name or a grid"),
        user_rows: OwnedRows = auto => choice(&["auto", "worker", "servers"]),
    }
}

section! {
    struct MemoryKeys in "cluster" {
        server_memory: Option<u64> = auto => memory(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Ps,
    Hybrid(Dense),
    /// It is `bsp`, with no servers.
    AllReduce(Dense),
    Pipeline,
}

impl Mode {
    pub fn uses_mpi(self) -> bool {
        self.among_ranks().is_some()
    }

    /// How the workers keep the dense weights, if they are MPI ranks.
    pub fn among_ranks(self) -> Option<Dense> {
        match self {
            Self::Ps | Self::Pipeline => None,
            Self::Hybrid(dense) | Self::AllReduce(dense) => Some(dense),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dense {
    Replicated,
    Sharded,
}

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

/// What follows the loss of a server or a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnFailure {
    /// Every process starts again, from the last checkpoint.
    Restart,
    /// Only the lost one does.
    Replace,
}

/// Where the rows live that only one worker uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OwnedRows {
    /// In the worker if they fit.
    Auto,
    Worker,
    Servers,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterSettings {
    pub mode: Mode,
    pub servers: u32,
    pub workers: u32,
    /// Those after the first; empty but in a pipeline.
    pub stages: Vec<Stage>,
    pub micro_batches: u32,
    pub consistency: Consistency,
    pub sharding: Sharding,
    pub owned_rows: OwnedRows,
    pub cache: Option<CacheSettings>,
    /// `host:port`.
    pub scheduler: String,
    pub timeout: Duration,
    pub max_restarts: u32,
    pub on_failure: OnFailure,
    /// The most that a server's tables may take; `None` for `auto`.
    pub server_memory: Option<u64>,
    /// Where this process serves Prometheus.
    pub metrics: Option<String>,
    pub access: AccessSettings,
    /// Empty if the job is not placed by host. The first runs the scheduler.
    pub hosts: Vec<Host>,
    pub launch: Launch,
}

impl ClusterSettings {
    /// `None` for local mode. `layers` is how many a pipeline's later stages share.
    pub(super) fn read(job: &mut Resolver, layers: usize) -> Result<Option<Self>> {
        let mut keys: Keys = job.read()?;
        let Some(mode) = keys.mode(job)? else { return Ok(None) };
        keys.apply_hosts(job, mode)?;
        let (stages, micro_batches) = if mode == Mode::Pipeline {
            (Stage::plan(job, keys.stages, layers, keys.workers)?, keys.micro_batches)
        } else {
            let unused = ["cluster.stages", "cluster.micro_batches", "cluster.launch.stages"];
            job.exclude(&unused, "outside cluster.mode pipeline")?;
            (Vec::new(), 1)
        };
        let mut cluster = Self {
            mode,
            servers: keys.servers,
            workers: keys.workers,
            stages,
            micro_batches,
            consistency: Consistency::Bsp,
            sharding: Sharding::Table,
            owned_rows: OwnedRows::Worker,
            cache: None,
            scheduler: keys.scheduler,
            timeout: keys.timeout,
            max_restarts: keys.max_restarts,
            on_failure: keys.on_failure,
            server_memory: None,
            metrics: keys.metrics,
            access: AccessSettings::read(job)?,
            hosts: keys.hosts.unwrap_or_default(),
            launch: Launch::default(),
        };
        cluster.launch = Launch::read(job, cluster.whole())?;
        if cluster.servers > 0 {
            let keys: ServerKeys = job.read()?;
            cluster.consistency = keys.consistency(job)?;
            cluster.sharding = keys.sharding(job, cluster.servers as usize)?;
            cluster.owned_rows = keys.user_rows;
            cluster.cache = CacheSettings::read(job)?;
            cluster.server_memory = job.read::<MemoryKeys>()?.server_memory;
        }
        if cluster.on_failure == OnFailure::Replace {
            cluster.prepare_replacement(job)?;
        }
        cluster.check_launch(job).map(|()| Some(cluster))
    }

    /// A worker can be replaced only if it keeps no rows of its own, and shares no step with others.
    fn prepare_replacement(&mut self, job: &Resolver) -> Result<()> {
        let problem = if self.mode != Mode::Ps {
            "but that needs cluster.mode ps"
        } else if self.consistency == Consistency::Bsp {
            "but under bsp only a restart keeps the result exact; set cluster.consistency to asp or ssp"
        } else if self.has_other_hosts() {
            "but mpirun, which starts cluster.hosts, ends every process when one dies; start the \
             daemons with systemd or Kubernetes, or run one `train` on each machine"
        } else if self.owned_rows == OwnedRows::Worker {
            "but a lost worker would take its users' rows with it; remove cluster.user_rows"
        } else {
            self.owned_rows = OwnedRows::Servers;
            return Ok(());
        };
        Err(job.complain("cluster.on_failure", problem))
    }

    /// How long the job waits for a process to take the place of a lost one. Kubernetes puts off a
    /// restart by up to five minutes.
    pub fn replacement_timeout(&self) -> Duration {
        10 * self.timeout
    }

    fn check_launch(&self, job: &Resolver) -> Result<()> {
        if !self.hosts.is_empty() {
            let mut placed = Vec::from_iter(self.hosts.iter().flat_map(|host| host.stages.clone()));
            placed.sort_unstable();
            let wanted = self.whole().stages;
            if placed != wanted {
                let problem = format!(
                    "but the hosts' `stages` must together be {wanted:?}, a number for each process of cluster.stages"
                );
                return Err(job.complain(HOSTS_KEY, &problem));
            }
            return Launch::KEYS
                .iter()
                .try_for_each(|key| job.refuse(key.name, "beside cluster.hosts"));
        }
        if self.mode.uses_mpi() && ![0, self.workers].contains(&self.launch.workers) {
            let problem = "but MPI ranks start together, so it must be 0 or cluster.workers";
            return Err(job.complain("cluster.launch.workers", problem));
        }
        if self.is_partly_launched() && !self.scheduler_has_port() {
            let problem =
                "but processes that are started elsewhere need its port; set one other than 0";
            return Err(job.complain("cluster.scheduler", problem));
        }
        Ok(())
    }

    /// Every process of the job.
    pub fn whole(&self) -> Launch {
        let stages =
            self.stages.iter().flat_map(|stage| (0..stage.processes).map(|_| stage.number));
        Launch {
            scheduler: true,
            servers: self.servers,
            workers: self.workers,
            stages: stages.collect(),
        }
    }

    pub fn stage(&self, number: u8) -> Option<&Stage> {
        self.stages.get(usize::from(number.checked_sub(FIRST_LATER_STAGE)?))
    }

    /// Whether no worker may go on while another stands still.
    pub fn workers_wait_for_each_other(&self) -> bool {
        self.mode != Mode::Ps || self.consistency != Consistency::Asp
    }

    /// Whether some processes are left to be started elsewhere.
    pub fn is_partly_launched(&self) -> bool {
        self.launch != self.whole()
    }

    /// Whether `cluster.hosts` names anything but `localhost`, and so takes `mpirun`.
    pub fn has_other_hosts(&self) -> bool {
        self.hosts.iter().any(|host| host.host != "localhost")
    }

    pub fn scheduler_has_port(&self) -> bool {
        self.scheduler.rsplit(':').next().is_some_and(|port| port.parse() != Ok(0u16))
    }
}

impl Keys {
    /// `None` for local mode.
    fn mode(&self, job: &mut Resolver) -> Result<Option<Mode>> {
        let sizes = ["cluster.servers", "cluster.workers", HOSTS_KEY];
        let name = match self.mode {
            "auto" if sizes.iter().any(|key| job.is_set(key)) => "ps",
            "auto" => "local",
            name => name,
        };
        job.record("cluster.mode", name);
        match name {
            "hybrid" => Ok(Some(Mode::Hybrid(self.dense))),
            "allreduce" => Ok(Some(Mode::AllReduce(self.dense))),
            "ps" | "pipeline" => {
                let reason = format!("in {name} mode, only in hybrid and allreduce");
                job.exclude_unless("cluster.dense", "replicated", &reason)?;
                Ok(Some(if name == "ps" { Mode::Ps } else { Mode::Pipeline }))
            }
            _ => {
                let unused = |key: &str| key.starts_with("cluster.") && key != "cluster.mode";
                job.exclude_all(unused, "in local mode, only in a cluster.mode such as ps")?;
                Ok(None)
            }
        }
    }

    /// Where hosts are listed, the totals are theirs, and the scheduler is on the first.
    fn apply_hosts(&mut self, job: &mut Resolver, mode: Mode) -> Result<()> {
        let hosts = self.hosts.as_deref().unwrap_or_default();
        if self.hosts.is_some() {
            Host::check_all(job, hosts)?;
        }
        let total = |job: &mut Resolver, key, given, count: fn(&Host) -> u32| {
            let total = if hosts.is_empty() { given } else { hosts.iter().map(count).sum() };
            if total == 0 {
                let problem =
                    "but a job with no servers needs cluster.mode allreduce (--comm AllReduce)";
                return Err(job.complain(if hosts.is_empty() { key } else { HOSTS_KEY }, problem));
            }
            if job.is_set(key) && given != total {
                return Err(job.must_be(key, format!("the total of cluster.hosts, {total}")));
            }
            job.record(key, total);
            Ok(total)
        };
        self.servers = match mode {
            Mode::AllReduce(_) => exclude_servers(job, hosts).map(|()| 0)?,
            _ => total(job, "cluster.servers", self.servers, |host| host.servers)?,
        };
        self.workers = total(job, "cluster.workers", self.workers, |host| host.workers)?;
        if let Some(first) = hosts.first().filter(|_| !job.is_set("cluster.scheduler")) {
            self.scheduler = join_address(&first.host, 0);
            job.record("cluster.scheduler", &self.scheduler);
        }
        Ok(())
    }
}

fn exclude_servers(job: &mut Resolver, hosts: &[Host]) -> Result<()> {
    const REASON: &str = "in allreduce mode, which is bsp with no servers";
    if hosts.iter().any(|host| host.servers > 0) {
        return Err(job.complain(HOSTS_KEY, &format!("but servers do not apply {REASON}")));
    }
    let keys =
        ["cluster.staleness", "cluster.sharding", "cluster.user_rows", "cluster.server_memory"];
    job.exclude(&keys, REASON)?;
    job.exclude_unless("cluster.servers", 0, REASON)?;
    job.exclude_unless("cluster.consistency", "bsp", REASON)?;
    job.exclude_all(|key| key.starts_with("cluster.cache."), REASON)
}

impl ServerKeys {
    fn consistency(&self, job: &mut Resolver) -> Result<Consistency> {
        let name = self.consistency;
        if name == "ssp" {
            return Ok(Consistency::Ssp { staleness: self.staleness });
        }
        job.exclude(
            &["cluster.staleness"],
            &format!("to cluster.consistency {name}, only to ssp"),
        )?;
        Ok(if name == "bsp" { Consistency::Bsp } else { Consistency::Asp })
    }

    fn sharding(&self, job: &mut Resolver, servers: usize) -> Result<Sharding> {
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Grid {
            rows: usize,
            columns: usize,
        }
        const KEY: &str = "cluster.sharding";
        if self.sharding.is_string() {
            let names = one_of(&["row", "column", "table"]);
            return Ok(match job.check(KEY, self.sharding.clone(), names)? {
                "row" => Sharding::Grid { rows: servers, columns: 1 },
                "column" => Sharding::Grid { rows: 1, columns: servers },
                _ => Sharding::Table,
            });
        }
        let expected = format!(
            "row, column, table, or {{rows: R, columns: C}} where R × C is cluster.servers, {servers}"
        );
        let fits = |grid: &Grid| grid.rows.checked_mul(grid.columns) == Some(servers);
        let Grid { rows, columns } =
            job.check(KEY, self.sharding.clone(), valid(expected, fits))?;
        Ok(Sharding::Grid { rows, columns })
    }
}

fn scheduler() -> impl Check<String> {
    let expected =
        "a host and a port, such as 127.0.0.1:7070; to listen on every address, use --listen";
    valid(expected, |text: &String| check_address(text).is_ok() && !is_unspecified(text))
}

fn metrics() -> impl Check<Option<String>> {
    let is_address = |text: &String| check_address(text).is_ok();
    valid("a host and a port", move |text: &Option<String>| text.iter().all(is_address))
}

fn memory() -> impl Check<Option<u64>> {
    parsed("auto, or a size such as 64GiB", |value| {
        if value == "auto" { Some(None) } else { parse_size(value).map(Some) }
    })
}

fn timeout() -> impl Check<Duration> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(86_400);
    parsed("a duration from 100ms to 24h, such as 30s or 2m", move |value| {
        let timeout = match value.as_f64() {
            Some(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
            None => humantime::parse_duration(value.as_str()?).ok()?,
        };
        allowed.contains(&timeout).then_some(timeout)
    })
}
