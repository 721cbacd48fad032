//! Who has joined, and with which rank.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Instant;

use sparsemill_core::Failure;
use sparsemill_core::job::{Role, Seat};
use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_proto::{PROTOCOL_VERSION, wire};

use crate::Process;

/// Numbers the connections in the order in which they were made.
pub type Connection = u64;

pub struct Attendee {
    pub role: Role,
    /// Given at assembly to those who brought none, so that they cannot take a later one's.
    pub rank: Option<u32>,
    pub last_heard: Instant,
    pid: u32,
    address: String,
    origin: SocketAddr,
}

impl Attendee {
    pub fn name(&self) -> String {
        match self.rank {
            Some(rank) => {
                format!("{} {rank} (pid {} on {})", self.role, self.pid, self.origin.ip())
            }
            None => format!("a {} (pid {} on {})", self.role, self.pid, self.origin.ip()),
        }
    }
}

pub struct Roster {
    settings: BTreeMap<String, String>,
    seats: [(Role, u32); 2],
    pub attendees: BTreeMap<Connection, Attendee>,
}

impl Roster {
    pub fn new(settings: &Settings, cluster: &ClusterSettings) -> Self {
        Self {
            settings: settings.shared().into_iter().collect(),
            seats: [(Role::Server, cluster.servers), (Role::Worker, cluster.workers)],
            attendees: BTreeMap::new(),
        }
    }

    pub fn admit(
        &mut self,
        (connection, origin): (Connection, SocketAddr),
        join: wire::Join,
        now: Instant,
    ) -> Result<(), Failure> {
        let role =
            if join.role() == wire::join::Role::Server { Role::Server } else { Role::Worker };
        self.check_agreement(&join).and_then(|()| self.check_seat(role, join.rank)).map_err(
            |reason| Failure::input(format!("the scheduler refused this {role}: {reason}")),
        )?;
        let address = if role == Role::Server { join.address } else { origin.to_string() };
        let attendee =
            Attendee { role, rank: join.rank, last_heard: now, pid: join.pid, address, origin };
        self.attendees.insert(connection, attendee);
        Ok(())
    }

    /// Those still awaited, such as "1 of 2 workers"; `None` when all are here.
    pub fn missing(&self) -> Option<String> {
        let missing = self.seats.iter().filter_map(|&(role, wanted)| {
            let absent = wanted - self.with_role(role).count() as u32;
            (absent > 0).then(|| format!("{absent} of {wanted} {role}s"))
        });
        missing.reduce(|servers, workers| format!("{servers} and {workers}"))
    }

    /// Gives the free ranks to those who have none, and lists everyone by role and rank.
    pub fn assemble(&mut self) -> Vec<Process> {
        let mut processes = Vec::new();
        for (role, _) in self.seats {
            let taken: BTreeSet<u32> =
                self.with_role(role).filter_map(|member| member.rank).collect();
            let mut free = (0..).filter(|rank| !taken.contains(rank));
            for member in self.attendees.values_mut().filter(|member| member.role == role) {
                member.rank = member.rank.or_else(|| free.next());
                let seat = Seat { role, rank: member.rank.unwrap_or_default() };
                processes.push(Process { seat, pid: member.pid, address: member.address.clone() });
            }
        }
        processes.sort_by_key(|process| process.seat);
        processes
    }

    pub fn on_host_of(&self, member: &Attendee, role: Role) -> u32 {
        self.neighbours(member, role).count() as u32
    }

    pub fn rank_on_host(&self, member: &Attendee) -> u32 {
        self.neighbours(member, member.role).filter(|other| other.rank < member.rank).count() as u32
    }

    fn neighbours(&self, member: &Attendee, role: Role) -> impl Iterator<Item = &Attendee> {
        self.with_role(role).filter(|other| other.origin.ip() == member.origin.ip())
    }

    /// A worker on another host cannot reach a server's loopback address.
    pub fn check_reachable(&self) -> Result<(), Failure> {
        for server in self.with_role(Role::Server) {
            let address = server.address.parse::<SocketAddr>();
            let is_loopback = address.is_ok_and(|address| address.ip().is_loopback());
            if (is_loopback || server.address.starts_with("localhost:"))
                && let Some(worker) = self
                    .with_role(Role::Worker)
                    .find(|worker| worker.origin.ip() != server.origin.ip())
            {
                return Err(Failure::input(format!(
                    "{} is at {}, which {} cannot reach; give it --listen or --advertise with an \
                     address of its host",
                    server.name(),
                    server.address,
                    worker.name()
                )));
            }
        }
        Ok(())
    }

    fn with_role(&self, role: Role) -> impl Iterator<Item = &Attendee> {
        self.attendees.values().filter(move |member| member.role == role)
    }

    fn check_agreement(&self, join: &wire::Join) -> Result<(), String> {
        if join.protocol_version != PROTOCOL_VERSION {
            return Err(format!(
                "it speaks protocol version {}, and the scheduler {PROTOCOL_VERSION}; run the same \
                 release everywhere",
                join.protocol_version
            ));
        }
        let theirs: BTreeMap<_, _> =
            join.settings.iter().map(|s| (s.key.clone(), s.value.clone())).collect();
        let differs = |key: &&String| self.settings.get(*key) != theirs.get(*key);
        let Some(key) = self.settings.keys().chain(theirs.keys()).find(differs) else {
            return Ok(());
        };
        let [theirs, ours] =
            [&theirs, &self.settings].map(|side| side.get(key).map_or("unset", String::as_str));
        Err(format!(
            "its {key} is {theirs}, but the scheduler's is {ours}; use the same settings everywhere"
        ))
    }

    fn check_seat(&self, role: Role, rank: Option<u32>) -> Result<(), String> {
        let wanted: u32 = self.seats.iter().filter(|seat| seat.0 == role).map(|seat| seat.1).sum();
        match rank {
            Some(rank) if rank >= wanted => {
                Err(format!("its rank, {rank}, is not below cluster.{role}s, {wanted}"))
            }
            Some(rank) if self.with_role(role).any(|member| member.rank == Some(rank)) => {
                Err(format!("{role} {rank} has joined already; give each {role} its own --rank"))
            }
            _ if self.with_role(role).count() as u32 == wanted => {
                Err(format!("the job has all the {role}s that cluster.{role}s asks for, {wanted}"))
            }
            _ => Ok(()),
        }
    }
}
