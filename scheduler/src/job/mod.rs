//! The scheduler's decisions: messages and the time go in, and actions come out.

mod replacement;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use sparsemill_core::metrics::MetricSet;
use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::orders::Order;
use sparsemill_core::settings::{ClusterSettings, OnFailure, Settings};
use sparsemill_core::{Failure, FailureKind, Notice, Result, Signal};
use sparsemill_proto::wire::{self, member_message, scheduler_message};
use sparsemill_proto::{Liveness, Outage, Wakeup};

use self::replacement::Replacements;
use crate::members::{Admission, Connection, Member, MemberList};
use crate::round::Round;
use crate::{Event, FolderTask, JobProgress, Next, TaskResult};

/// How long the job waits for members before it says so, and then between reminders.
const QUIET_WAIT: Duration = Duration::from_millis(1500);
const REMINDER_INTERVAL: Duration = Duration::from_secs(10);

pub enum Input {
    Message(Connection, SocketAddr, member_message::Body),
    Closed(Connection),
    /// Due every heartbeat interval.
    Tick(Wakeup),
    TaskResult(Result<TaskResult>),
    Signal(Signal),
    /// Something outside the job ends it.
    Abort(Failure),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(Connection, scheduler_message::Body),
    Announce(Event),
    /// Its result is due as [`Input::TaskResult`].
    Do(FolderTask),
}

pub struct Job<'a> {
    cluster: &'a ClusterSettings,
    members: MemberList,
    job_progress: JobProgress<'a>,
    join_deadline: Instant,
    most_joined: usize,
    /// When to say next who has not joined.
    reminder_due: Instant,
    /// `None` until everyone has joined.
    round: Option<Round>,
    /// The number of the latest order to save.
    save_order: u64,
    replacements: Replacements,
    /// Once it is set, whoever joins is told of it.
    pub end: Option<Result<()>>,
    pub actions: Vec<Action>,
}

impl<'a> Job<'a> {
    pub fn new(
        (settings, metric_set): (&'a Settings, &'a MetricSet),
        cluster: &'a ClusterSettings,
        incarnation: u64,
        now: Instant,
    ) -> Self {
        Self {
            cluster,
            members: MemberList::new(settings, cluster, incarnation),
            job_progress: JobProgress::new(settings, metric_set, incarnation, now),
            join_deadline: now + cluster.timeout,
            most_joined: 0,
            reminder_due: now + QUIET_WAIT,
            round: None,
            save_order: 0,
            replacements: Replacements::default(),
            end: None,
            actions: Vec::new(),
        }
    }

    pub fn handle(&mut self, input: Input, now: Instant) {
        if let Some(end) = &self.end {
            if let Input::Message(connection, _, member_message::Body::Join(_)) = input {
                self.actions.push(Action::Send(connection, stop_message(end)));
            }
            return;
        }
        if let Err(failure) = self.decide(input, now).and_then(|()| self.tend_replacements(now)) {
            self.end = Some(Err(failure));
        }
        if self.end.is_none() && self.have_all_persisted() {
            self.actions.extend(self.job_progress.take_commit().map(Action::Do));
        }
        let at_one_step = self.cluster.workers_wait_for_each_other();
        if self.job_progress.wants_pause(now)
            && self.round.as_mut().is_some_and(|r| r.pause(at_one_step))
        {
            self.send_round();
        }
        self.actions.extend(self.job_progress.events.drain(..).map(Action::Announce));
        if let Some(stop_message) = self.end.as_ref().map(stop_message) {
            self.send_to_all(&stop_message);
        }
    }

    /// Workers that can be replaced have no rows to save.
    fn have_all_persisted(&self) -> bool {
        let has_rows = |member: &&Member| match member.node().role {
            Role::Worker => self.cluster.on_failure == OnFailure::Restart,
            role => role == Role::Server,
        };
        self.members.iter().filter(has_rows).all(|it| it.heartbeat.persisted >= self.save_order)
    }

    fn decide(&mut self, input: Input, now: Instant) -> Result<()> {
        match input {
            Input::Message(connection, origin, member_message::Body::Join(join)) => {
                self.join((connection, origin), join, now)
            }
            Input::Message(connection, _, body) => self.receive(connection, body, now),
            Input::Closed(connection) => {
                self.members.close(connection, now);
                self.replacements.candidates.remove(&connection);
                Ok(())
            }
            Input::Tick(wakeup) => self.tick(wakeup, now),
            Input::TaskResult(result) => {
                if let Some(next) = self.job_progress.take_result(result?, now)? {
                    self.begin(next, now);
                }
                Ok(())
            }
            Input::Signal(signal) => self.stop(signal),
            Input::Abort(failure) => Err(failure),
        }
    }

    fn stop(&mut self, signal: Signal) -> Result<()> {
        match self.replacements.first_vacancy() {
            Some(node) => {
                Err(signal.stopped(format_args!(", with no new checkpoint, as {node} is lost")))
            }
            None => self.job_progress.stop(signal),
        }
    }

    fn join(
        &mut self,
        from @ (connection, origin): (Connection, SocketAddr),
        join: wire::Join,
        now: Instant,
    ) -> Result<()> {
        match self.members.admit(from, join.clone(), now) {
            Admission::Ignored => {}
            Admission::Crowded(_) if self.keeps_waiting(from, &join, now) => {}
            Admission::Refused(refusal) | Admission::Crowded(refusal) => {
                tracing::warn!("to {origin}: {refusal}");
                self.actions.push(Action::Send(connection, stop(Some(&refusal))));
            }
            Admission::Succession(node, death) => match self.lose(node, &death, false, now) {
                Ok(()) => return self.join(from, join, now),
                Err(failure) => {
                    self.actions.push(Action::Send(connection, stop_message(&Err(death))));
                    return Err(failure);
                }
            },
            Admission::Replacement(node) => return self.take_replacement(node),
            Admission::Returned(node, welcome) => {
                let bodies = [scheduler_message::Body::Welcome(welcome)]
                    .into_iter()
                    .chain(self.messages_for(node));
                self.actions.extend(bodies.map(|body| Action::Send(connection, body)));
            }
            Admission::Admitted => match self.members.missing() {
                Some(missing) => {
                    tracing::info!("waiting for {missing}");
                    self.reminder_due = self.reminder_due.min(now + QUIET_WAIT);
                    // One that keeps coming and going must not put the deadline off for ever.
                    let count = self.members.iter().count();
                    if count > self.most_joined {
                        (self.most_joined, self.join_deadline) =
                            (count, now + self.cluster.timeout);
                    }
                }
                None => return self.welcome(now),
            },
        }
        Ok(())
    }

    fn welcome(&mut self, now: Instant) -> Result<()> {
        self.members.assemble();
        self.actions.push(Action::Announce(Event::Assembled(self.members.processes())));
        self.members.check_reachable()?;
        self.send_welcomes();
        let workers = nodes(Role::Worker, self.cluster.workers).map(|node| (node, None));
        self.round = Some(Round::new(0, workers.collect(), now));
        Ok(())
    }

    fn send_welcomes(&mut self) {
        for member in self.members.iter() {
            let welcome = scheduler_message::Body::Welcome(self.members.welcome(member));
            self.actions.push(Action::Send(member.connection, welcome));
        }
    }

    fn receive(
        &mut self,
        connection: Connection,
        body: member_message::Body,
        now: Instant,
    ) -> Result<()> {
        let Some(member) = self.members.on_connection(connection) else { return Ok(()) };
        member.liveness = Liveness::new(now);
        let node = member.node();
        let has_changed = match (body, &mut self.round) {
            (member_message::Body::Failure(failure), _) => {
                let Failure { kind, message } = failure.into();
                return match kind {
                    FailureKind::Stopped(signal) => self.stop(signal),
                    kind => Err(Failure { kind, message: format!("{}: {message}", member.name()) }),
                };
            }
            (member_message::Body::Heartbeat(heartbeat), _) => {
                member.heartbeat = heartbeat;
                return Ok(());
            }
            (member_message::Body::Report(report), _) if self.replacements.is_under_way(node) => {
                self.take_replacements_report(node, &report, now)?;
                // The first round may still be waiting for the lost worker to be ready.
                match self.round.as_mut().filter(|round| (round.number, report.number) == (0, 0)) {
                    Some(round) => round.take_report(node, report.read()?),
                    None => return Ok(()),
                }
            }
            (member_message::Body::Report(report), Some(round))
                if report.number == round.number =>
            {
                round.take_report(node, report.read()?)
            }
            (member_message::Body::Reached(reached), Some(round))
                if reached.order == round.number =>
            {
                round.take_reached(node, reached.steps())
            }
            _ => return Ok(()),
        };
        if let Some(reports) = self.round.as_mut().and_then(Round::take_reports_if_all) {
            let next = self.job_progress.take_reports(reports, now)?;
            self.begin(next, now);
        } else if has_changed {
            self.send_round();
        }
        Ok(())
    }

    fn begin(&mut self, next: Next, now: Instant) {
        let number = self.round.as_ref().map_or(0, |round| round.number + 1);
        let to_servers = |order: &Order| {
            BTreeMap::from_iter(
                nodes(Role::Server, self.cluster.servers).map(|it| (it, Some(order.clone()))),
            )
        };
        let mut awaited = BTreeMap::new();
        match next {
            Next::Finished => self.end = Some(Ok(())),
            Next::Wait => {}
            Next::FolderTask(task) => self.actions.push(Action::Do(task)),
            Next::ServerOrder(order) => awaited = to_servers(&order),
            Next::Orders(orders) => {
                if let Some(save @ Order::Save { .. }) = orders.first() {
                    (awaited, self.save_order) = (to_servers(save), number);
                }
                awaited.extend(nodes(Role::Worker, u32::MAX).zip(orders.into_iter().map(Some)));
            }
        }
        self.round = Some(Round::new(number, awaited, now));
        self.send_round();
    }

    fn tick(&mut self, wakeup: Wakeup, now: Instant) -> Result<()> {
        let timeout = humantime::format_duration(self.cluster.timeout);
        if wakeup == Wakeup::Late {
            self.members.iter_mut().for_each(|member| member.liveness.restart(now));
            self.join_deadline = now + self.cluster.timeout;
            self.replacements.restart_deadlines(now);
        }
        let mut lost = Vec::new();
        let mut notes =
            Vec::from_iter(self.round.as_mut().and_then(|round| round.waiting_note(now)));
        for member in self.members.iter_mut() {
            let symptom = match member.liveness.outage(self.cluster.timeout, now) {
                None => continue,
                Some(Outage::Suspected) => {
                    notes.push(format!("waiting for {}, which is silent", member.name()));
                    continue;
                }
                Some(Outage::Closed) => "died or lost its connection".into(),
                Some(Outage::Silent) => format!("has been silent for {timeout} (cluster.timeout)"),
            };
            let may_wake = !member.liveness.is_closed();
            lost.push((
                member.node(),
                Failure::peer(format!("{} {symptom}", member.name())),
                may_wake,
            ));
        }
        for (node, cause, may_wake) in lost {
            self.lose(node, &cause, may_wake, now)?;
        }
        if let Some(missing) = self.members.missing().filter(|_| now > self.join_deadline) {
            return Err(Failure::peer(format!(
                "{missing} did not join within {timeout}; start them, or raise cluster.timeout"
            )));
        }
        if let Some(missing) = self.members.missing().filter(|_| now >= self.reminder_due) {
            self.reminder_due = now + REMINDER_INTERVAL;
            let address = &self.cluster.scheduler;
            notes.push(format!("waiting for {missing} to join the scheduler at {address}"));
        }
        self.send_to_all(&scheduler_message::Body::Heartbeat(wire::Heartbeat::default()));
        let samples =
            self.members.iter().fold(0, |sum: u64, m| sum.saturating_add(m.heartbeat.samples));
        let events = notes.into_iter().map(Notice::Info).map(Event::Note);
        let events = events.chain([self.job_progress.progress(samples).unwrap_or(Event::Idle)]);
        self.actions.extend(events.map(Action::Announce));
        Ok(())
    }

    fn send_round(&mut self) {
        for member in self.members.iter() {
            let bodies = self.messages_for(member.node()).into_iter();
            self.actions.extend(bodies.map(|body| Action::Send(member.connection, body)));
        }
    }

    /// What a member is to do now. Hearing it twice does no harm.
    fn messages_for(&self, node: NodeId) -> Vec<scheduler_message::Body> {
        let of_round = || self.round.iter().flat_map(|round| round.messages_for(node)).collect();
        self.replacements.messages_for(node).unwrap_or_else(of_round)
    }

    fn send_to_all(&mut self, body: &scheduler_message::Body) {
        let members = self.members.iter().map(|member| member.connection);
        let all = members.chain(self.replacements.candidates.keys().copied());
        self.actions.extend(all.map(|connection| Action::Send(connection, body.clone())));
    }
}

fn nodes(role: Role, count: u32) -> impl Iterator<Item = NodeId> {
    (0..count).map(move |rank| NodeId { role, rank })
}

fn stop(failure: Option<&Failure>) -> scheduler_message::Body {
    scheduler_message::Body::Stop(wire::Stop { failure: failure.map(Into::into) })
}

/// How the job ended, as members are told.
fn stop_message(end: &Result<()>) -> scheduler_message::Body {
    let failure = end.as_ref().err().map(|cause| {
        let kind = match cause.kind {
            FailureKind::Stopped(_) | FailureKind::Dismissed => return cause.clone(),
            FailureKind::Peer => FailureKind::Peer,
            _ => FailureKind::Elsewhere,
        };
        Failure { kind, message: format!("the job failed: {cause}") }
    });
    stop(failure.as_ref())
}
