//! The scheduler's decisions: messages and the time go in, and actions come out.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use sparsemill_core::job::{Report, Role};
use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_core::{Failure, FailureKind};
use sparsemill_proto::wire::{self, member_message, scheduler_message};

use crate::roster::{Connection, Roster};
use crate::{Event, Ledger};

pub enum Input {
    Message(Connection, SocketAddr, member_message::Body),
    Closed(Connection),
    /// Due every heartbeat interval.
    Tick,
    /// The scheduler itself has not run for a while, so it cannot tell who was silent.
    Resumed,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(Connection, scheduler_message::Body),
    Announce(Event),
}

#[derive(Clone, Default)]
struct WorkerState {
    samples: u64,
    waiting_with: Option<Report>,
}

pub struct Job<'a> {
    roster: Roster,
    ledger: Ledger<'a>,
    timeout: Duration,
    incarnation: u64,
    /// `None` once everyone has joined.
    join_deadline: Option<Instant>,
    workers: Vec<WorkerState>,
    pub actions: Vec<Action>,
}

impl<'a> Job<'a> {
    pub fn new(
        settings: &'a Settings,
        cluster: &ClusterSettings,
        incarnation: u64,
        now: Instant,
    ) -> Self {
        Self {
            roster: Roster::new(settings, cluster),
            ledger: Ledger::new(settings, now),
            timeout: cluster.timeout,
            incarnation,
            join_deadline: Some(now + cluster.timeout),
            workers: vec![WorkerState::default(); cluster.workers as usize],
            actions: Vec::new(),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.ledger.is_finished()
    }

    /// A failure is the end of the job.
    pub fn handle(&mut self, input: Input, now: Instant) -> Result<(), Failure> {
        match input {
            Input::Message(connection, origin, member_message::Body::Join(join)) => {
                self.join((connection, origin), join, now);
                if self.join_deadline.is_none() { self.roster.check_reachable() } else { Ok(()) }
            }
            Input::Message(connection, _, body) => self.hear(connection, body, now),
            Input::Closed(connection) => match self.roster.attendees.remove(&connection) {
                Some(member) if self.join_deadline.is_none() => {
                    Err(Failure::run(format!("{} died or lost its connection", member.name())))
                }
                // Before the job has assembled, another process may take the seat.
                _ => Ok(()),
            },
            Input::Tick => self.tick(now),
            Input::Resumed => {
                self.roster.attendees.values_mut().for_each(|member| member.last_heard = now);
                self.join_deadline = self.join_deadline.map(|_| now + self.timeout);
                Ok(())
            }
        }
    }

    /// Tells every member how the job ended.
    pub fn stop(&mut self, end: &Result<(), Failure>) {
        let failure =
            end.as_ref().err().map(|cause| Failure::peer(format!("the job failed: {cause}")));
        self.send_to_all(&stop(failure.as_ref()), |_| true);
    }

    fn join(&mut self, from: (Connection, SocketAddr), join: wire::Join, now: Instant) {
        if self.roster.attendees.contains_key(&from.0) {
            return;
        }
        if let Err(refusal) = self.roster.admit(from, join, now) {
            tracing::warn!("to {}: {refusal}", from.1);
            return self.actions.push(Action::Send(from.0, stop(Some(&refusal))));
        }
        match self.roster.missing() {
            Some(missing) => {
                tracing::info!("waiting for {missing}");
                self.join_deadline = Some(now + self.timeout);
            }
            None => self.welcome(),
        }
    }

    fn welcome(&mut self) {
        self.join_deadline = None;
        let processes = self.roster.assemble();
        let servers = processes.iter().filter(|process| process.seat.role == Role::Server);
        let servers: Vec<String> = servers.map(|server| server.address.clone()).collect();
        self.actions.push(Action::Announce(Event::Assembled(processes)));
        for (&connection, member) in &self.roster.attendees {
            let welcome = wire::Welcome {
                rank: member.rank.unwrap_or_default(),
                incarnation: self.incarnation,
                servers: servers.clone(),
                workers_on_host: self.roster.on_host_of(member, Role::Worker),
                servers_on_host: self.roster.on_host_of(member, Role::Server),
                rank_on_host: self.roster.rank_on_host(member),
            };
            self.actions.push(Action::Send(connection, scheduler_message::Body::Welcome(welcome)));
        }
    }

    fn hear(
        &mut self,
        connection: Connection,
        body: member_message::Body,
        now: Instant,
    ) -> Result<(), Failure> {
        let Some(member) = self.roster.attendees.get_mut(&connection) else { return Ok(()) };
        member.last_heard = now;
        let rank = member.rank.filter(|_| member.role == Role::Worker);
        match (body, rank.map(|rank| &mut self.workers[rank as usize])) {
            (member_message::Body::Failure(failure), _) => {
                let Failure { kind, message } = failure.into();
                let kind = if kind == FailureKind::Peer { FailureKind::Run } else { kind };
                Err(Failure { kind, message: format!("{}: {message}", member.name()) })
            }
            (member_message::Body::Heartbeat(heartbeat), Some(worker)) => {
                worker.samples = worker.samples.max(heartbeat.samples);
                Ok(())
            }
            (member_message::Body::Report(report), Some(worker)) => {
                let unreadable = || Failure::run(format!("{} sent a bad report", member.name()));
                worker.waiting_with = Some(report.into_checked().ok_or_else(unreadable)?);
                self.release_if_all_wait(now)
            }
            _ => Ok(()),
        }
    }

    fn release_if_all_wait(&mut self, now: Instant) -> Result<(), Failure> {
        if self.workers.iter().any(|worker| worker.waiting_with.is_none()) {
            return Ok(());
        }
        let reports =
            self.workers.iter_mut().filter_map(|worker| std::mem::take(worker).waiting_with);
        let epoch = self.ledger.pass(&reports.collect::<Vec<_>>(), now)?;
        self.actions.extend(epoch.map(Action::Announce));
        self.send_to_all(&scheduler_message::Body::Release(wire::Release {}), |role| {
            role == Role::Worker
        });
        Ok(())
    }

    fn tick(&mut self, now: Instant) -> Result<(), Failure> {
        let timeout = humantime::format_duration(self.timeout);
        let mut members = self.roster.attendees.values();
        if let Some(silent) = members.find(|member| now - member.last_heard > self.timeout) {
            let name = silent.name();
            return Err(Failure::run(format!(
                "{name} has been silent for {timeout} (cluster.timeout)"
            )));
        }
        if self.join_deadline.is_some_and(|deadline| now > deadline) {
            let missing = self.roster.missing().unwrap_or_default();
            return Err(Failure::run(format!(
                "{missing} did not join within {timeout}; start them, or raise cluster.timeout"
            )));
        }
        self.send_to_all(&scheduler_message::Body::Heartbeat(wire::Heartbeat::default()), |_| true);
        let samples = self.workers.iter().map(|worker| worker.samples).sum();
        self.actions.push(Action::Announce(self.ledger.progress(samples).unwrap_or(Event::Idle)));
        Ok(())
    }

    fn send_to_all(&mut self, body: &scheduler_message::Body, wanted: fn(Role) -> bool) {
        let members = self.roster.attendees.iter().filter(|(_, member)| wanted(member.role));
        self.actions.extend(members.map(|(&connection, _)| Action::Send(connection, body.clone())));
    }
}

fn stop(failure: Option<&Failure>) -> scheduler_message::Body {
    scheduler_message::Body::Stop(wire::Stop { failure: failure.map(Into::into) })
}
