//! One start of the job's processes, with the faults that befall it.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use sparsemill_core::metrics::MetricSet;
use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::orders::{Order, Report};
use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_core::{Failure, FailureKind, Signal, tasks};
use sparsemill_kernels::SimdLevel;
use sparsemill_proto::wire::{CreateTableRequest, ExchangeReply, ExchangeRequest, Header};
use sparsemill_proto::{JoinRequest, Membership, PROTOCOL_VERSION, Wakeup, reconnect_timeout};
use sparsemill_scheduler::{Action, Event, Input, Job};
use sparsemill_server::{JobIdentity, Server};
use tonic::{Code, Status};

use super::disk::Disk;
use super::network::{Happening, Network, Node, SCHEDULER, Sending};
use super::worker::{TABLE, Worker, pull, row_in};
use super::{Dice, TIMEOUT};

const TICK: Duration = Duration::from_millis(250);
const FAREWELL: Duration = Duration::from_secs(1);
/// Faults fall within this of the start, which is about what a job takes.
const SPAN: Duration = Duration::from_secs(8);
const HANG: Duration = Duration::from_secs(600);

type Answer = Pin<Box<dyn Future<Output = Result<ExchangeReply, Status>>>>;

struct Process<'a> {
    node: NodeId,
    /// Unused by the scheduler.
    link: Membership,
    connection: Option<u64>,
    heard_at: Instant,
    ticked_at: Instant,
    thaws_at: Instant,
    is_gone: bool,
    is_busy: bool,
    worker: Option<Worker<'a>>,
    /// A worker's latest to each server.
    sendings: BTreeMap<Node, Sending>,
    answers: Vec<(Node, Sending, Answer)>,
}

pub struct Attempt<'a> {
    cluster: &'a ClusterSettings,
    dice: &'a Dice,
    disk: &'a mut Disk,
    network: Network<'a>,
    job: Job<'a>,
    job_ended_at: Option<Instant>,
    /// When the job assembled.
    joined_at: Instant,
    processes: Vec<Process<'a>>,
    servers: Vec<Rc<Server>>,
    header: Header,
    /// The member of each connection; and those that carry nothing any more.
    connections: Vec<Node>,
    cut: BTreeSet<u64>,
    sendings: Sending,
    /// Whom a fault has struck that the job need not survive, and when.
    victim: Option<(Node, Instant)>,
}

impl<'a> Attempt<'a> {
    pub fn new(
        settings: &'a Settings,
        dice: &'a Dice,
        disk: &'a mut Disk,
        incarnation: u64,
    ) -> Self {
        let cluster = settings.cluster.as_ref().unwrap();
        let nodes = tasks::nodes(cluster);
        let network = Network::new(dice, nodes.len());
        let now = network.now;
        let process = |(node, identity): (NodeId, u64)| {
            let (role, rank, address) = (node.role, Some(node.rank), "server:1".into());
            Process {
                node,
                link: Membership::new(
                    JoinRequest { role, rank, address, identity, settings, cluster },
                    now,
                ),
                connection: None,
                heard_at: now,
                ticked_at: now,
                thaws_at: now,
                is_gone: false,
                is_busy: false,
                worker: None,
                sendings: BTreeMap::new(),
                answers: Vec::new(),
            }
        };
        let header =
            Header { protocol_version: PROTOCOL_VERSION, incarnation, ..Header::default() };
        let server = |_| {
            let job = JobIdentity { incarnation, workers: cluster.workers, helpers: 0 };
            let server = Server::new(job, SimdLevel::best(), Some(u64::MAX));
            let (header, name) = (Some(header), TABLE.into());
            server
                .create_table(&CreateTableRequest { header, name, width: 1, ..Default::default() })
                .unwrap();
            Rc::new(server)
        };
        Self {
            job: Job::new((settings, &MetricSet::NONE), cluster, incarnation, now),
            job_ended_at: None,
            joined_at: now,
            processes: nodes.into_iter().zip(1..).map(process).collect(),
            servers: (0..cluster.servers).map(server).collect(),
            connections: Vec::new(),
            cut: BTreeSet::new(),
            sendings: 0,
            victim: None,
            cluster,
            dice,
            disk,
            network,
            header,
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
        match dice.below(5) {
            _ if !has_grave_faults => {}
            0 => plan(0, Happening::Crash),
            1 => plan(0, Happening::Freeze(TIMEOUT / 2 + dice.up_to(3 * TIMEOUT))),
            2 => plan(0, Happening::Partition(TIMEOUT / 2 + dice.up_to(3 * TIMEOUT))),
            _ => {}
        }
        if dice.one_in(4) {
            plan(0, Happening::Signal(Signal::Terminate));
        }
    }

    /// Checks that every process ends in time, and that a failure names one that had a fault.
    pub fn run(mut self, has_grave_faults: bool) -> Result<(), Failure> {
        self.plan_faults(has_grave_faults);
        let start = self.network.now;
        for node in 0..self.processes.len() {
            self.network.within(TICK, node, Happening::Tick);
            if node != SCHEDULER {
                self.network.within(TICK, node, Happening::Dial);
            }
        }
        while self.processes.iter().any(|process| !process.is_gone) {
            let (node, happening) = self.network.next();
            assert!(self.network.now < start + HANG, "the job hangs");
            self.happen(node, happening);
        }
        let of_members = || self.processes.iter().find_map(|process| process.link.end.clone());
        let end = self.job.end.clone().or_else(of_members).unwrap();
        if let Err(failure) = &end
            && !matches!(failure.kind, FailureKind::Stopped(_))
        {
            let (node, at) =
                self.victim.unwrap_or_else(|| panic!("with no grave fault: {failure}"));
            let names = [&*self.processes[node].node.to_string(), "did not join"];
            // A scheduler that is cut off cannot tell that it is the one.
            let is_named = names.iter().any(|name| failure.message.contains(name))
                || (node == SCHEDULER && self.job.end.is_some());
            assert!(failure.kind == FailureKind::Peer && is_named, "{}: {failure}", names[0]);
            let since = at.max(self.processes[node].thaws_at).max(self.joined_at);
            // One timeout for the scheduler to decide, and one for a member that does not hear it.
            assert!(
                self.network.now < since + 2 * TIMEOUT + FAREWELL,
                "slow to end after: {failure}"
            );
        }
        end
    }

    fn happen(&mut self, node: Node, happening: Happening) {
        let (now, process) = (self.network.now, &mut self.processes[node]);
        if process.is_gone {
            // The system refuses what comes for it.
            if let Happening::ToScheduler(connection, _) = happening {
                self.network.send(
                    node,
                    self.connections[connection as usize],
                    None,
                    Happening::Closed(connection),
                );
            }
            return;
        }
        if now < process.thaws_at {
            return self.network.at(process.thaws_at, node, happening);
        }
        match happening {
            Happening::ToScheduler(connection, _) | Happening::ToMember(connection, _)
                if self.cut.contains(&connection) => {}
            Happening::Crash => {
                self.victim = Some((node, now));
                return self.exit(node);
            }
            Happening::Freeze(span) | Happening::Partition(span) => {
                self.victim = self.victim.or((span > TIMEOUT / 4).then_some((node, now)));
                match happening {
                    Happening::Freeze(_) => process.thaws_at = now + span,
                    _ => {
                        self.network.healed_at[node] = self.network.healed_at[node].max(now + span)
                    }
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

    fn exit(&mut self, node: Node) {
        self.processes[node].is_gone = true;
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
        process.link.tick(wakeup, now);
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
            Happening::TaskResult(result) => Input::TaskResult(Ok(result)),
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
                    let member = self.connections[connection as usize];
                    self.network.send(
                        SCHEDULER,
                        member,
                        Some(connection),
                        Happening::ToMember(connection, body),
                    );
                }
                Action::Do(task) => {
                    self.network.within(self.working_time(), SCHEDULER, Happening::FolderTask(task))
                }
                Action::Announce(Event::Assembled(_)) => self.joined_at = self.network.now,
                Action::Announce(_) => {}
            }
        }
    }

    /// Now and then far more than the timeout, which must not count as silence.
    fn working_time(&self) -> Duration {
        if self.dice.one_in(300) { 4 * TIMEOUT } else { Duration::from_millis(120) }
    }

    fn at_member(&mut self, node: Node, happening: Happening) {
        let (now, process) = (self.network.now, &mut self.processes[node]);
        match happening {
            Happening::Signal(signal) => process.link.forward_signal(signal),
            Happening::Dial => {
                (process.connection, process.heard_at) = (Some(self.connections.len() as u64), now);
                self.connections.push(node);
                process.link.begin_connection();
            }
            Happening::Cut { is_noticed } => {
                let Some(connection) = process.connection else { return };
                self.cut.insert(connection);
                for end in [node, SCHEDULER].into_iter().filter(|_| is_noticed) {
                    self.network.within(TICK / 4, end, Happening::Closed(connection));
                }
            }
            Happening::Closed(connection) if process.connection == Some(connection) => {
                process.connection = None;
                process.link.lose_connection("it was reset".into(), now);
                self.network.within(TICK / 2, node, Happening::Dial);
            }
            Happening::ToMember(connection, body) if process.connection == Some(connection) => {
                process.heard_at = now;
                process.link.receive(body, now);
            }
            Happening::Wake => self.work(node),
            Happening::Request(worker, sending, request) => {
                let server = Rc::clone(&self.servers[node - 1]);
                process.answers.push((
                    worker,
                    sending,
                    Box::pin(async move { server.answer(request).await }),
                ));
            }
            Happening::Reply(server, sending, reply)
                if process.sendings.get(&server) == Some(&sending) =>
            {
                process.sendings.remove(&server);
                process.worker.as_mut().unwrap().take_reply(server as u64 - 1, &reply);
            }
            Happening::Dropped(server, sending)
                if process.sendings.get(&server) == Some(&sending) =>
            {
                self.send_request(node, server);
            }
            _ => {}
        }
    }

    /// Whatever a member can do now.
    fn carry_on(&mut self, node: Node) {
        if self.processes[node].link.end.is_some() {
            return self.exit(node);
        }
        self.answer_requests(node);
        let (working_time, process) = (self.working_time(), &mut self.processes[node]);
        if process.node.role == Role::Worker
            && process.worker.is_none()
            && process.link.welcome.is_some()
        {
            process.worker = Some(Worker::new(self.cluster, &mut process.link));
        }
        let has_work = process
            .worker
            .as_ref()
            .map_or(process.link.order.is_some(), |w| w.has_work(&process.link));
        if has_work && !std::mem::replace(&mut process.is_busy, true) {
            self.network.within(working_time, node, Happening::Wake);
        }
        if let Some(connection) = process.connection {
            for body in process.link.outbox.drain(..) {
                self.network.send(
                    node,
                    SCHEDULER,
                    Some(connection),
                    Happening::ToScheduler(connection, body),
                );
            }
        }
    }

    fn work(&mut self, node: Node) {
        let process = &mut self.processes[node];
        process.is_busy = false;
        if let Some(worker) = &mut process.worker {
            worker.work(&mut process.link, self.disk);
            let servers = Vec::from_iter(worker.unanswered.keys().map(|&key| key as Node + 1));
            return servers.into_iter().for_each(|server| self.send_request(node, server));
        }
        let Some(Order::Save { folder }) = process.link.order.take() else {
            panic!("no order to save")
        };
        let key = process.node.rank.into();
        let read = poll(std::pin::pin!(self.servers[node - 1].answer(pull(key, self.header))));
        let Poll::Ready(Ok(reply)) = read else { panic!("a pull has failed") };
        self.disk.drafts.entry(folder).or_default().insert(key, row_in(&reply));
        process.link.report(&Report::Saved(Vec::new()));
    }

    /// When a stream drops, its request may be lost, or arrive before or after the repeated one.
    fn send_request(&mut self, node: Node, server: Node) {
        let process = &mut self.processes[node];
        self.sendings += 1;
        process.sendings.insert(server, self.sendings);
        let request: ExchangeRequest =
            process.worker.as_ref().unwrap().unanswered[&(server as u64 - 1)].clone();
        let request = Happening::Request(node, self.sendings, request);
        match self.dice.below(40) {
            0 => {}
            1 => self.network.within(4 * TICK, server, request),
            2 => self.network.send(node, server, None, request),
            _ => return self.network.send(node, server, None, request),
        }
        self.network.within(TICK / 16, node, Happening::Dropped(server, self.sendings));
    }

    /// Twice, since a later request may complete the step that an earlier one waits for.
    fn answer_requests(&mut self, node: Node) {
        for _ in 0..2 {
            for (worker, sending, mut answer) in std::mem::take(&mut self.processes[node].answers) {
                let is_current = self.processes[worker].sendings.get(&node) == Some(&sending);
                match poll(answer.as_mut()) {
                    Poll::Pending => self.processes[node].answers.push((worker, sending, answer)),
                    Poll::Ready(Ok(reply)) => {
                        self.network.send(
                            node,
                            worker,
                            None,
                            Happening::Reply(node, sending, reply),
                        );
                    }
                    Poll::Ready(Err(status)) => {
                        assert!(
                            !is_current && status.code() == Code::FailedPrecondition,
                            "{status}"
                        );
                    }
                }
            }
        }
    }
}

fn poll<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}
