//! One start of the job's processes, with the faults that befall it.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use sparsemill_core::metrics::MetricSet;
use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_core::{Failure, FailureKind, Signal, tasks};
use sparsemill_proto::{Wakeup, reconnect_timeout};
use sparsemill_scheduler::{Action, Event, Input, Job, TaskResult};

use super::disk::Disk;
use super::member::Process;
use super::network::{Happening, Network, Node, SCHEDULER, Sending};
use super::{Dice, Losses, TIMEOUT};

pub const TICK: Duration = Duration::from_millis(250);
const FAREWELL: Duration = Duration::from_secs(1);
/// Faults fall within this of the start, which is about what a job takes.
const SPAN: Duration = Duration::from_secs(8);
const HANG: Duration = Duration::from_secs(600);

/// A process that a fault has struck which only a replacement or a restart can mend.
struct Victim {
    node: Node,
    at: Instant,
    /// Whether the job has no excuse for ending because of it.
    must_be_replaced: bool,
}

pub struct Attempt<'a> {
    pub settings: &'a Rc<Settings>,
    pub cluster: &'a ClusterSettings,
    pub dice: &'a Dice,
    pub disk: &'a mut Disk,
    pub network: Network<'a>,
    job: Job<'a>,
    job_ended_at: Option<Instant>,
    /// When the job last assembled.
    joined_at: Option<Instant>,
    has_committed: bool,
    has_had_signal: bool,
    pub processes: Vec<Process>,
    /// The member of each connection; and those that carry nothing any more.
    pub connections: Vec<Node>,
    pub cut: BTreeSet<u64>,
    pub sendings: Sending,
    victims: Vec<Victim>,
}

impl<'a> Attempt<'a> {
    pub fn new(
        settings: &'a Rc<Settings>,
        dice: &'a Dice,
        disk: &'a mut Disk,
        incarnation: u64,
    ) -> Self {
        let (cluster, network) = (settings.cluster.as_ref().unwrap(), Network::new(dice));
        Self {
            job: Job::new((settings, &MetricSet::NONE), cluster, incarnation, network.now),
            job_ended_at: None,
            joined_at: None,
            has_committed: false,
            has_had_signal: false,
            processes: Vec::new(),
            connections: Vec::new(),
            cut: BTreeSet::new(),
            sendings: 0,
            victims: Vec::new(),
            settings,
            cluster,
            dice,
            disk,
            network,
        }
    }

    fn start(&mut self, id: NodeId, delay: Duration) {
        let (node, at) = (self.processes.len(), self.network.now + delay);
        self.processes.push(Process::new((id, node), self.settings, self.disk.checkpoints(), at));
        self.network.healed_at.push(self.network.now);
        self.network.at(at + self.dice.up_to(TICK), node, Happening::Tick);
        if node != SCHEDULER {
            self.network.at(at + self.dice.up_to(TICK), node, Happening::Dial);
        }
    }

    /// As a supervisor does, once for each process.
    fn replace(&mut self, node: Node) {
        let is_wanted = self.settings.replaces_lost_members() && self.job.end.is_none();
        if is_wanted
            && node != SCHEDULER
            && !std::mem::replace(&mut self.processes[node].has_successor, true)
        {
            self.start(
                self.processes[node].id,
                self.dice.up_to(self.dice.pick(&[TICK / 50, TIMEOUT])),
            );
            // One in a few is struck too, perhaps before it has caught up.
            if self.dice.one_in(5) {
                self.network.within(TIMEOUT, self.processes.len() - 1, Happening::Crash);
            }
        }
    }

    fn plan_faults(&mut self, has_grave_faults: bool) {
        let (dice, nodes) = (self.dice, self.processes.len());
        let mut plan = |first_node: Node, fault| {
            self.network.within(SPAN, first_node + dice.below(nodes - first_node), fault);
        };
        (0..dice.below(8)).for_each(|_| plan(1, Happening::Cut { is_noticed: true }));
        match dice.below(4) {
            0 => plan(1, Happening::Cut { is_noticed: false }),
            1 => plan(0, Happening::Freeze(dice.up_to(TIMEOUT / 4))),
            2 => plan(0, Happening::Partition(dice.up_to(TIMEOUT / 4))),
            _ => {}
        }
        for _ in 0..if self.settings.replaces_lost_members() { 3 } else { 1 } {
            match dice.below(5) {
                _ if !has_grave_faults => {}
                0 => plan(0, Happening::Crash),
                1 => plan(0, Happening::Freeze(TIMEOUT / 2 + dice.up_to(3 * TIMEOUT))),
                2 => plan(0, Happening::Partition(TIMEOUT / 2 + dice.up_to(3 * TIMEOUT))),
                _ => {}
            }
        }
        if dice.one_in(4) {
            plan(0, Happening::Signal(Signal::Terminate));
        }
    }

    /// Checks that every process ends in time, and that a failure names one that had a fault.
    pub fn run(mut self, has_grave_faults: bool, losses: &mut Losses) -> Result<(), Failure> {
        tasks::nodes(self.cluster).into_iter().for_each(|id| self.start(id, Duration::ZERO));
        self.plan_faults(has_grave_faults);
        let start = self.network.now;
        while self.processes.iter().any(|process| !process.is_gone) {
            let (node, happening) = self.network.next();
            assert!(self.network.now < start + HANG, "the job hangs");
            self.happen(node, happening);
        }
        self.count_losses(losses);
        let mut ends = self.processes.iter().filter_map(|it| it.port.borrow().link.end.clone());
        let lost = || Err(Failure::peer("the scheduler and every member have died"));
        let end = self.job.end.clone().or_else(|| ends.next()).unwrap_or_else(lost);
        if let Err(failure) = &end
            && !matches!(failure.kind, FailureKind::Stopped(_))
        {
            self.check_failure(failure);
        }
        end
    }

    fn check_failure(&self, failure: &Failure) {
        let is_cause = |victim: &Victim| {
            let names = [&*self.processes[victim.node].id.to_string(), "did not join"];
            // A scheduler that is cut off cannot tell that it is the one.
            let is_named =
                victim.node == SCHEDULER || names.iter().any(|it| failure.message.contains(it));
            is_named
                && (!victim.must_be_replaced
                    || self.has_had_signal
                    || failure.message.contains(names[1]))
        };
        assert!(
            failure.kind == FailureKind::Peer && self.victims.iter().any(is_cause),
            "{failure}"
        );
        let thaws = self.processes.iter().map(|process| process.thaws_at);
        let since =
            self.victims.iter().map(|it| it.at).chain(thaws).chain(self.joined_at).max().unwrap();
        // A scheduler that is cut off takes every member for lost, and waits for others.
        let waits = failure.message.contains("no process has taken") as u32
            * self.cluster.replacement_timeout();
        // One timeout for the scheduler to decide, and one for a member that does not hear it.
        assert!(
            self.network.now < since + waits + 2 * TIMEOUT + FAREWELL,
            "slow to end after: {failure}"
        );
    }

    fn count_losses(&self, losses: &mut Losses) {
        for (at, process) in self.processes.iter().enumerate().filter(|(_, it)| it.is_lost) {
            let mut later = self.processes[at + 1..].iter().filter(|it| it.id == process.id);
            let kept = later.find_map(|successor| successor.restored.as_ref());
            losses.samples.extend(kept.iter().flat_map(|kept| process.samples.difference(kept)));
            *if process.id.role == Role::Server {
                &mut losses.servers
            } else {
                &mut losses.workers
            } += 1;
        }
    }

    fn strike(&mut self, node: Node) {
        let NodeId { role, rank } = self.processes[node].id;
        let can_be_replaced = match role {
            Role::Server => self.has_committed,
            // Worker 0 may be writing the model, and the scheduler may hear nothing even of a crash.
            _ => role == Role::Worker && rank != 0,
        };
        let must_be_replaced =
            self.settings.replaces_lost_members() && can_be_replaced && self.joined_at.is_some();
        self.victims.push(Victim { node, at: self.network.now, must_be_replaced });
    }

    fn happen(&mut self, node: Node, happening: Happening) {
        let (now, process) = (self.network.now, &mut self.processes[node]);
        if process.is_gone {
            // The system refuses what comes for it.
            if let Happening::ToScheduler(connection, _) = happening {
                let member = self.connections[connection as usize];
                self.network.send(node, member, None, Happening::Closed(connection));
            }
            return;
        }
        if now < process.thaws_at {
            return self.network.at(process.thaws_at, node, happening);
        }
        self.has_had_signal |= matches!(happening, Happening::Signal(_));
        match happening {
            Happening::ToScheduler(connection, _) | Happening::ToMember(connection, _)
                if self.cut.contains(&connection) => {}
            Happening::Crash => {
                self.strike(node);
                self.exit(node);
                return self.replace(node);
            }
            Happening::Freeze(span) | Happening::Partition(span) => {
                match happening {
                    Happening::Freeze(_) => process.thaws_at = now + span,
                    _ => {
                        self.network.healed_at[node] = self.network.healed_at[node].max(now + span)
                    }
                }
                if span > TIMEOUT / 4 {
                    self.strike(node);
                }
                return;
            }
            Happening::Tick => {
                let delay = now - std::mem::replace(&mut process.ticked_at, now);
                self.network.at(now + TICK, node, Happening::Tick);
                self.tick(node, if delay > TIMEOUT / 2 { Wakeup::Late } else { Wakeup::OnTime });
            }
            happening if node == SCHEDULER => self.at_scheduler(happening),
            happening => self.at_member(node, happening),
        }
        if node != SCHEDULER {
            self.carry_on(node);
        }
    }

    pub fn exit(&mut self, node: Node) {
        self.processes[node].end();
        for (connection, &member) in (0..).zip(&self.connections) {
            if node == member || node == SCHEDULER {
                self.network.send(
                    node,
                    member - node,
                    Some(connection),
                    Happening::Closed(connection),
                );
            }
        }
    }

    fn tick(&mut self, node: Node, wakeup: Wakeup) {
        let (now, process) = (self.network.now, &mut self.processes[node]);
        if node == SCHEDULER {
            match self.job_ended_at {
                Some(at) if now > at + FAREWELL => self.exit(node),
                _ => self.tell_job(Input::Tick(wakeup)),
            }
            return;
        }
        process.port.borrow_mut().link.tick(wakeup, now);
        if let Some(connection) =
            process.connection.take_if(|_| now - process.heard_at > reconnect_timeout(TIMEOUT))
        {
            self.network.send(node, SCHEDULER, Some(connection), Happening::Closed(connection));
            self.network.at(now, node, Happening::Dial);
        }
    }

    fn at_scheduler(&mut self, happening: Happening) {
        let input = match happening {
            Happening::ToScheduler(connection, body) => {
                Input::Message(connection, ([127, 0, 0, 1], 9).into(), body)
            }
            Happening::Closed(connection) => Input::Closed(connection),
            Happening::Signal(signal) => Input::Signal(signal),
            Happening::TaskResult(result) => {
                self.has_committed |= matches!(result, TaskResult::Committed(_));
                Input::TaskResult(Ok(result))
            }
            Happening::FolderTask(task) => {
                let result = Happening::TaskResult(self.disk.run_task(task));
                return self.network.within(self.working_time(), SCHEDULER, result);
            }
            _ => unreachable!(),
        };
        self.tell_job(input);
    }

    fn tell_job(&mut self, input: Input) {
        self.job.handle(input, self.network.now);
        self.job_ended_at = self.job_ended_at.or(self.job.end.as_ref().map(|_| self.network.now));
        for action in std::mem::take(&mut self.job.actions) {
            match action {
                Action::Send(connection, body) => {
                    let (member, message) = (
                        self.connections[connection as usize],
                        Happening::ToMember(connection, body),
                    );
                    self.network.send(SCHEDULER, member, Some(connection), message);
                }
                Action::Do(task) => {
                    self.network.within(self.working_time(), SCHEDULER, Happening::FolderTask(task))
                }
                Action::Announce(Event::Assembled(_)) => self.joined_at = Some(self.network.now),
                Action::Announce(Event::Lost(lost)) => {
                    let node = lost.pid as Node;
                    self.processes[node].is_lost = true;
                    // `train` kills it, but another supervisor may leave it to wake up.
                    if !self.processes[node].is_gone && self.dice.one_in(2) {
                        self.exit(node);
                    }
                    self.replace(node);
                }
                Action::Announce(_) => {}
            }
        }
    }

    /// Now and then far more than the timeout, which must not count as silence.
    pub fn working_time(&self) -> Duration {
        if self.dice.one_in(500) { 4 * TIMEOUT } else { Duration::from_millis(120) }
    }
}
