//! Who has joined, and with which rank.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Instant;

use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::settings::{ClusterSettings, Settings, differences};
use sparsemill_core::{Failure, Result};
use sparsemill_proto::{JOB_PROTOCOL_VERSION, Liveness, wire};

use crate::Process;

/// Numbers the connections in the order in which they were made.
pub type Connection = u64;

pub struct Member {
    /// Its latest connection, which may have closed.
    pub connection: Connection,
    pub liveness: Liveness,
    /// Its latest.
    pub heartbeat: wire::Heartbeat,
    generation: u64,
    role: Role,
    /// What it sent on joining. One that asked for no rank gets it only when the job assembles, so
    /// that it cannot take the rank that a later one asks for.
    join: wire::Join,
    origin: SocketAddr,
}

impl Member {
    /// The rank is final only once the job has assembled.
    pub fn node(&self) -> NodeId {
        NodeId { role: self.role, rank: self.join.rank.unwrap_or_default() }
    }

    pub fn process(&self) -> Process {
        Process { node: self.node(), pid: self.join.pid, address: self.join.address.clone() }
    }

    pub fn name(&self) -> String {
        let node = self.join.rank.map_or(format!("a {}", self.role), |_| self.node().to_string());
        format!("{node} (pid {} on {})", self.join.pid, self.origin.ip())
    }
}

pub enum Admission {
    /// It has joined a job that has not assembled yet.
    Admitted,
    /// A member has connected again.
    Returned(NodeId, wire::Welcome),
    /// The message came on a connection that a later one has replaced.
    Ignored,
    Refused(Failure),
    /// Another process has its rank, or every rank.
    Crowded(Failure),
    /// A new process asks for the rank of this member, which has disconnected and so must have died.
    Succession(NodeId, Failure),
    /// It has taken the place of a member that was removed.
    Replacement(NodeId),
}

pub struct MemberList {
    settings: BTreeMap<String, String>,
    /// How many processes the job has in each role.
    wanted: Vec<(Role, u32)>,
    incarnation: u64,
    pub is_assembled: bool,
    /// That of the latest member.
    generation: u64,
    /// The servers whose addresses the workers are not to know yet.
    pub hidden: BTreeSet<NodeId>,
    by_connection: BTreeMap<Connection, Member>,
}

impl MemberList {
    pub fn new(settings: &Settings, cluster: &ClusterSettings, incarnation: u64) -> Self {
        let roles = [(Role::Server, cluster.servers), (Role::Worker, cluster.workers)];
        let stages =
            cluster.stages.iter().map(|stage| (Role::Stage(stage.number), stage.processes));
        Self {
            settings: settings.shared(),
            wanted: roles.into_iter().chain(stages).collect(),
            incarnation,
            is_assembled: false,
            generation: 1,
            hidden: BTreeSet::new(),
            by_connection: BTreeMap::new(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.by_connection.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        self.by_connection.values_mut()
    }

    pub fn on_connection(&mut self, connection: Connection) -> Option<&mut Member> {
        self.by_connection.get_mut(&connection)
    }

    pub fn get(&self, node: NodeId) -> Option<&Member> {
        self.iter().find(|member| member.node() == node)
    }

    /// Frees its rank for another process.
    pub fn remove(&mut self, node: NodeId) -> Option<Member> {
        let connection = self.get(node)?.connection;
        self.by_connection.remove(&connection)
    }

    /// Before the job has assembled, this frees the rank for another process.
    pub fn close(&mut self, connection: Connection, now: Instant) {
        if !self.is_assembled {
            self.by_connection.remove(&connection);
        } else if let Some(member) = self.on_connection(connection) {
            tracing::info!("waiting for {} to connect again", member.name());
            member.liveness.close(now);
        }
    }

    pub fn admit(
        &mut self,
        (connection, origin): (Connection, SocketAddr),
        mut join: wire::Join,
        now: Instant,
    ) -> Admission {
        let known = self.iter().find(|member| member.join.identity == join.identity);
        let is_stale = known.is_some_and(|member| member.join.attempt >= join.attempt);
        if is_stale || self.by_connection.contains_key(&connection) {
            return Admission::Ignored;
        }
        if let Some(earlier) = known.map(|member| member.connection) {
            return self.readmit(earlier, connection, join.attempt, now);
        }
        if join.incarnation != 0 {
            let problem = match join.incarnation == self.incarnation {
                true => "the job has taken this process for lost, and gone on without it",
                false => "the scheduler has been started again since this process joined",
            };
            return Admission::Refused(Failure::peer(problem));
        }
        let role = match (join.role(), join.stage) {
            (wire::join::Role::Server, _) => Role::Server,
            (_, None) => Role::Worker,
            (_, Some(number)) => Role::Stage(number.try_into().unwrap_or(u8::MAX)),
        };
        let refused =
            |reason| Failure::input(format!("the scheduler refused this {role}: {reason}"));
        if let Err(reason) = self.check_agreement(&join) {
            return Admission::Refused(refused(reason));
        }
        let is_replaced = |member: &&Member| {
            member.liveness.is_closed()
                && join.rank.is_none_or(|rank| member.join.rank == Some(rank))
        };
        let crowding = self.check_vacancy(role, join.rank);
        let dead = self.with_role(role).find(is_replaced).filter(|_| crowding.is_err());
        if let Some(dead) = dead {
            let death = format!("{} died", dead.name());
            return Admission::Succession(dead.node(), Failure::peer(death));
        }
        if let Err(reason) = self.check_rank(role, join.rank) {
            return Admission::Refused(refused(reason));
        } else if let Err(reason) = crowding {
            return Admission::Crowded(refused(reason));
        }
        if role == Role::Worker {
            join.address = origin.to_string();
        }
        if self.is_assembled {
            let is_free = |&rank: &u32| self.get(NodeId { role, rank }).is_none();
            join.rank = join.rank.or_else(|| (0..).find(is_free));
            self.generation += 1;
        }
        let (liveness, heartbeat, generation) =
            (Liveness::new(now), Default::default(), self.generation);
        let member = Member { connection, liveness, heartbeat, generation, role, join, origin };
        let node = member.node();
        self.by_connection.insert(connection, member);
        if self.is_assembled { Admission::Replacement(node) } else { Admission::Admitted }
    }

    fn readmit(
        &mut self,
        earlier: Connection,
        connection: Connection,
        attempt: u64,
        now: Instant,
    ) -> Admission {
        let Some(mut member) = self.by_connection.remove(&earlier) else {
            return Admission::Ignored;
        };
        tracing::info!("{} has connected again", member.name());
        member.join.attempt = attempt;
        let member = Member { connection, liveness: Liveness::new(now), ..member };
        self.by_connection.insert(connection, member);
        let member = &self.by_connection[&connection];
        match self.is_assembled {
            true => Admission::Returned(member.node(), self.welcome(member)),
            false => Admission::Admitted,
        }
    }

    /// Those that the job has yet to assemble, such as "1 of 2 workers"; `None` when all have come.
    pub fn missing(&self) -> Option<String> {
        let missing = self.wanted.iter().filter_map(|&(role, wanted)| {
            let absent = wanted - self.with_role(role).count() as u32;
            (absent > 0 && !self.is_assembled).then(|| format!("{absent} of {wanted} {role}s"))
        });
        missing.reduce(|servers, workers| format!("{servers} and {workers}"))
    }

    /// Gives the free ranks to those who have none.
    pub fn assemble(&mut self) {
        self.is_assembled = true;
        for &(role, _) in &self.wanted {
            let taken: BTreeSet<u32> =
                self.with_role(role).filter_map(|member| member.join.rank).collect();
            let mut free = (0..).filter(|rank| !taken.contains(rank));
            for member in self.by_connection.values_mut().filter(|member| member.role == role) {
                member.join.rank = member.join.rank.or_else(|| free.next());
            }
        }
    }

    /// By role and rank.
    pub fn processes(&self) -> Vec<Process> {
        let mut processes = Vec::from_iter(self.iter().map(Member::process));
        processes.sort_by_key(|process| process.node);
        processes
    }

    pub fn welcome(&self, member: &Member) -> wire::Welcome {
        let addresses = |is_wanted: fn(Role) -> bool| {
            let roles = self.wanted.iter().filter(|(role, _)| is_wanted(*role));
            let nodes =
                roles.flat_map(|&(role, count)| (0..count).map(move |rank| NodeId { role, rank }));
            let shown = nodes.map(|node| self.get(node).filter(|_| !self.hidden.contains(&node)));
            shown.map(|other| other.map(|it| it.join.address.clone()).unwrap_or_default()).collect()
        };
        let neighbours = || self.iter().filter(|other| other.origin.ip() == member.origin.ip());
        let servers_on_host =
            neighbours().filter(|other| other.role == Role::Server).count() as u32;
        let is_stage = |role| matches!(role, Role::Stage(_));
        let is_alike = |role| role == member.role || (is_stage(role) && is_stage(member.role));
        let lower =
            neighbours().filter(|other| is_alike(other.role) && other.node() < member.node());
        wire::Welcome {
            rank: member.node().rank,
            incarnation: self.incarnation,
            generation: member.generation,
            servers: addresses(|role| role == Role::Server),
            stages: addresses(is_stage),
            workers_on_host: neighbours().count() as u32 - servers_on_host,
            servers_on_host,
            rank_on_host: lower.count() as u32,
        }
    }

    /// A worker on another host cannot reach a server's or a stage's loopback address.
    pub fn check_reachable(&self) -> Result<()> {
        for server in self.iter().filter(|member| member.role != Role::Worker) {
            let address = server.join.address.parse::<SocketAddr>();
            let is_loopback = address.is_ok_and(|address| address.ip().is_loopback());
            if (is_loopback || server.join.address.starts_with("localhost:"))
                && let Some(worker) = (self.iter()).find(|other| {
                    other.role != Role::Server && other.origin.ip() != server.origin.ip()
                })
            {
                return Err(Failure::input(format!(
                    "{} is at {}, which {} cannot reach; give it --listen or --advertise with an \
                     address of its host",
                    server.name(),
                    server.join.address,
                    worker.name()
                )));
            }
        }
        Ok(())
    }

    fn with_role(&self, role: Role) -> impl Iterator<Item = &Member> {
        self.by_connection.values().filter(move |member| member.role == role)
    }

    fn check_agreement(&self, join: &wire::Join) -> Result<(), String> {
        if join.protocol_version != JOB_PROTOCOL_VERSION {
            return Err(format!(
                "it speaks protocol version {}, and the scheduler {JOB_PROTOCOL_VERSION}; run the same \
                 release everywhere",
                join.protocol_version
            ));
        }
        let Some((key, [theirs, ours])) = differences([&join.settings, &self.settings]).pop_first()
        else {
            return Ok(());
        };
        Err(format!(
            "its {key} is {theirs}, but the scheduler's is {ours}; use the same settings everywhere"
        ))
    }

    /// How many processes the job has in a role, and the key that says so.
    fn size_of(&self, role: Role) -> (u32, String) {
        let wanted = self.wanted.iter().filter(|pair| pair.0 == role).map(|pair| pair.1).sum();
        match role {
            Role::Stage(_) => (wanted, "cluster.stages".into()),
            _ => (wanted, format!("cluster.{role}s")),
        }
    }

    fn check_rank(&self, role: Role, rank: Option<u32>) -> Result<(), String> {
        match (rank, self.size_of(role)) {
            (Some(rank), (wanted, key)) if rank >= wanted => {
                Err(format!("its rank, {rank}, is not below {key}, {wanted}"))
            }
            _ => Ok(()),
        }
    }

    fn check_vacancy(&self, role: Role, rank: Option<u32>) -> Result<(), String> {
        let (wanted, key) = self.size_of(role);
        match rank {
            Some(rank) if self.with_role(role).any(|member| member.join.rank == Some(rank)) => {
                Err(format!("{role} {rank} has joined already; give each {role} its own --rank"))
            }
            _ if self.with_role(role).count() as u32 == wanted => {
                Err(format!("the job has all the {role}s that {key} asks for, {wanted}"))
            }
            _ => Ok(()),
        }
    }
}
