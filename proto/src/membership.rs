//! A member's side of the protocol with the scheduler. It does no I/O, and is given the time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use sparsemill_core::gate::Gate;
use sparsemill_core::node::Role;
use sparsemill_core::orders::{EpochStats, Order, Report};
use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_core::{Failure, FailureKind, Result, Signal};

use crate::JOB_PROTOCOL_VERSION;
use crate::heartbeat::{Liveness, Outage, Wakeup};
use crate::wire::member_message::Body;
use crate::wire::{self, scheduler_message};

/// What a process tells the scheduler about itself.
pub struct JoinRequest<'a> {
    pub role: Role,
    pub rank: Option<u32>,
    /// Where workers reach a server or a stage.
    pub address: String,
    /// Differs from every other process's.
    pub identity: u64,
    pub settings: &'a Settings,
    pub cluster: &'a ClusterSettings,
}

/// The messages that are sent again on each new connection.
#[derive(Default)]
struct Resend {
    report: Option<Body>,
    signal: Option<Body>,
    failure: Option<Body>,
}

pub struct Membership {
    pub welcome: Option<wire::Welcome>,
    /// The latest order, until it is taken.
    pub order: Option<Order>,
    pub gate: Gate,
    /// A worker's part of the epoch so far, and as far as the servers have answered for its steps.
    pub done: EpochStats,
    applied: EpochStats,
    /// The latest order to save whose pieces are durable.
    persisted: u64,
    pub end: Option<Result<()>>,
    /// To be sent on the current connection.
    pub outbox: VecDeque<Body>,
    join: wire::Join,
    pub order_number: u64,
    resend: Resend,
    scheduler: String,
    timeout: Duration,
    liveness: Liveness,
    has_been_heard: bool,
    /// Why the last connection failed.
    cause: String,
    /// The failure of an earlier scheduler, which was still exiting when this process connected.
    earlier_failure: Option<String>,
}

impl Membership {
    pub fn new(request: JoinRequest, now: Instant) -> Self {
        let JoinRequest { role, rank, address, identity, settings, cluster } = request;
        let stage = if let Role::Stage(number) = role { Some(number.into()) } else { None };
        let role =
            if role == Role::Server { wire::join::Role::Server } else { wire::join::Role::Worker };
        Self {
            welcome: None,
            order: None,
            gate: Gate::default(),
            done: EpochStats::default(),
            applied: EpochStats::default(),
            persisted: 0,
            end: None,
            outbox: VecDeque::new(),
            join: wire::Join {
                protocol_version: JOB_PROTOCOL_VERSION,
                role: role.into(),
                rank,
                stage,
                pid: std::process::id(),
                address,
                settings: settings.shared(),
                identity,
                ..wire::Join::default()
            },
            order_number: 0,
            resend: Resend::default(),
            scheduler: cluster.scheduler.clone(),
            timeout: cluster.timeout,
            liveness: Liveness::new(now),
            has_been_heard: false,
            cause: "no answer".into(),
            earlier_failure: None,
        }
    }

    /// How many connections have begun.
    pub fn attempt(&self) -> u64 {
        self.join.attempt
    }

    pub fn begin_connection(&mut self) {
        self.join.attempt += 1;
        let Resend { report, signal, failure } = &self.resend;
        self.outbox = [Body::Join(self.join.clone())].into();
        self.outbox.extend([signal, failure, report].into_iter().flatten().cloned());
    }

    /// A connection has failed, or could not be made.
    pub fn lose_connection(&mut self, cause: String, now: Instant) {
        self.cause = cause;
        if self.welcome.is_some() {
            self.liveness.close(now);
        }
    }

    pub fn receive(&mut self, body: scheduler_message::Body, now: Instant) {
        // This process has been started again sooner than its scheduler, and waits for the next one.
        if let scheduler_message::Body::Stop(wire::Stop { failure: Some(failure) }) = &body
            && Failure::from(failure.clone()).kind == FailureKind::Peer
            && !self.has_been_heard
        {
            self.earlier_failure = Some(failure.message.clone());
            return;
        }
        (self.liveness, self.has_been_heard) = (Liveness::new(now), true);
        match body {
            scheduler_message::Body::Heartbeat(_) => {}
            scheduler_message::Body::Welcome(welcome) => {
                self.join.incarnation = welcome.incarnation;
                // The scheduler counts the steps that a lost server has cost.
                if self.welcome.replace(welcome).is_some() {
                    self.beat();
                }
            }
            scheduler_message::Body::Order(order) if order.number > self.order_number => {
                match order.read() {
                    Ok(read) => self.accept(order.number, read),
                    Err(failure) => self.finish(Err(failure)),
                }
            }
            scheduler_message::Body::Pause(pause) if pause.order == self.order_number => {
                match pause.steps {
                    Some(steps) => self.gate.pause_at(steps),
                    None => {
                        let steps = Some(self.gate.hold());
                        self.outbox.push_back(Body::Reached(wire::Pause { steps, ..pause }));
                    }
                }
            }
            scheduler_message::Body::Order(_) | scheduler_message::Body::Pause(_) => {}
            scheduler_message::Body::Stop(stop) => {
                self.finish(stop.failure.map_or(Ok(()), |failure| Err(failure.into())));
            }
        }
    }

    fn accept(&mut self, number: u64, order: Order) {
        if let Order::Train(range) = &order {
            (self.done, self.applied) = (range.from, range.from);
        }
        self.gate = Gate::for_order(&order);
        (self.order_number, self.order) = (number, Some(order));
    }

    pub fn tick(&mut self, wakeup: Wakeup, now: Instant) {
        if wakeup == Wakeup::Late {
            self.liveness.restart(now);
        }
        let (scheduler, cause) = (&self.scheduler, &self.cause);
        let timeout = humantime::format_duration(self.timeout);
        let message = match self.liveness.outage(self.timeout, now) {
            None => {
                if self.outbox.is_empty() {
                    self.beat();
                }
                return;
            }
            Some(Outage::Suspected) => {
                return tracing::info!("waiting for the scheduler at {scheduler}, which is silent");
            }
            Some(_) if !self.has_been_heard && self.earlier_failure.is_some() => format!(
                "{}, and no new scheduler has come to {scheduler} within {timeout}",
                self.earlier_failure.as_deref().unwrap_or_default()
            ),
            Some(_) if !self.has_been_heard => format!(
                "cannot reach the scheduler at {scheduler} within {timeout} ({cause}); start it, \
                 correct cluster.scheduler or cluster.tls, or raise cluster.timeout"
            ),
            Some(Outage::Closed) => format!("lost the scheduler at {scheduler}: {cause}"),
            Some(Outage::Silent) => format!(
                "lost the scheduler at {scheduler}: it has been silent for {timeout} (cluster.timeout)"
            ),
        };
        self.finish(Err(Failure::peer(message)));
    }

    fn beat(&mut self) {
        let EpochStats { samples, steps, .. } = self.done;
        let applied = Some(wire::Numbered::new(self.order_number, &self.applied));
        let heartbeat = wire::Heartbeat { samples, steps, applied, persisted: self.persisted };
        self.outbox.push_back(Body::Heartbeat(heartbeat));
    }

    /// As [`Gate::claim`], but never once the job has ended. A step's push is in flight until the
    /// next step is `done`.
    pub fn claim(&mut self, steps: u64, done: &EpochStats) -> Option<u64> {
        if done.steps > self.done.steps {
            self.applied = std::mem::replace(&mut self.done, *done);
        }
        self.gate.claim(steps).filter(|_| self.end.is_none())
    }

    /// The pieces that were written for this order are durable.
    pub fn note_persisted(&mut self, order: u64) {
        self.persisted = order;
        self.beat();
    }

    /// Answers the latest order.
    pub fn report(&mut self, report: &Report) {
        let body = Body::Report(wire::Numbered::new(self.order_number, report));
        self.outbox.push_back(self.resend.report.insert(body).clone());
    }

    /// Asks the job to save and stop.
    pub fn forward_signal(&mut self, signal: Signal) {
        let body = Body::Failure((&signal.stopped("")).into());
        self.outbox.push_back(self.resend.signal.insert(body).clone());
    }

    pub fn fail(&mut self, failure: &Failure) {
        let body = Body::Failure(failure.into());
        self.outbox.push_back(self.resend.failure.insert(body).clone());
    }

    pub fn has_failed(&self) -> bool {
        self.resend.failure.is_some()
    }

    /// Only the first end counts.
    pub fn finish(&mut self, end: Result<()>) {
        self.end.get_or_insert(end);
    }
}
