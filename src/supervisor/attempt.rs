//! One start of a cluster's processes: shows what they report, and if the job fails, picks the one
//! message that names the cause.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ChildStdout, Command, ExitStatus};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::settings::OnFailure;
use sparsemill_core::{Failure, FailureKind, Notice, Result, tasks};
use sparsemill_scheduler::{Event, Process};

use super::children::Children;
use super::launch::Child;
use super::{Supervisor, mpirun};
use crate::console::{self, JobView};
use crate::logging;
use crate::supervisor_link::SupervisorMessage;

const QUEUED_MESSAGES: usize = 256;
/// After the first failure, how long to listen for one that explains it.
const CAUSE_WAIT: Duration = Duration::from_millis(1500);
/// A wait that is just long enough to find the processes that were killed at the same time.
const SHORT_CAUSE_WAIT: Duration = Duration::from_millis(100);
const MAX_SILENCE_BEFORE_NOTE: Duration = Duration::from_secs(5);

/// A child's index and its message, or `None` when it has closed its stdout by exiting.
type Message = (usize, Option<SupervisorMessage>);

/// Where a failure was learned of. The earlier a source is listed, the better it names the cause.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    /// A process died without reporting a failure.
    Crash,
    /// A member reported a failure of its own.
    Member,
    Scheduler,
    /// A task under `mpirun` reported a failure of its own.
    MpiTask,
    /// A process reported only the effect of a signal, or of another's failure.
    Indirect,
    /// `mpirun` exited with an error, and no task reported one.
    Launcher,
}

pub struct Attempt<'a> {
    job: Supervisor<'a>,
    children: &'a Children,
    /// The notes that have been shown.
    notes: &'a mut HashSet<Notice>,
    /// What each child is, and the failure that it has reported.
    reports: Vec<(Child, Option<Failure>)>,
    /// The indexes in `reports` of the children that have not exited.
    running: BTreeSet<usize>,
    pub has_assembled: bool,
    /// The job's restarts so far, among which each replacement counts.
    pub restarts: u32,
    scheduler: String,
    /// The children that the scheduler has given up.
    lost: BTreeSet<usize>,
    /// The job's members, as the scheduler has listed them.
    members: Vec<Process>,
    failures: Vec<(Source, Failure)>,
    sender: SyncSender<Message>,
    receiver: Receiver<Message>,
}

impl<'a> Attempt<'a> {
    pub fn new(
        job: Supervisor<'a>,
        children: &'a Children,
        notes: &'a mut HashSet<Notice>,
        restarts: u32,
    ) -> Self {
        let ((sender, receiver), (reports, members, failures)) =
            (mpsc::sync_channel(QUEUED_MESSAGES), Default::default());
        Self {
            job,
            children,
            notes,
            reports,
            running: BTreeSet::new(),
            has_assembled: false,
            restarts,
            scheduler: job.cluster.scheduler.clone(),
            lost: BTreeSet::new(),
            members,
            failures,
            sender,
            receiver,
        }
    }

    pub fn run(&mut self, view: &mut JobView) -> Result<()> {
        let cluster = self.job.cluster;
        self.job.first_commands()?.into_iter().try_for_each(|command| self.start(command))?;
        // The scheduler sends a message at every heartbeat, and if it freezes, its members report
        // that before this deadline. If it is on another machine, the members send the heartbeats.
        let note_after = MAX_SILENCE_BEFORE_NOTE.min(cluster.timeout / 2);
        let longest_silence = cluster.timeout + 2 * CAUSE_WAIT;
        let (mut silence, mut wait_left) = (Duration::ZERO, Duration::MAX);
        while !self.running.is_empty() && silence < longest_silence && !wait_left.is_zero() {
            if let Some(signal) = self.job.shutdown.signal() {
                self.children.forward_signal(signal);
            }
            let start = Instant::now();
            let message = self.receiver.recv_timeout(SHORT_CAUSE_WAIT);
            // Time that this process spent suspended does not count.
            let waited = start.elapsed().min(SHORT_CAUSE_WAIT);
            wait_left = wait_left.saturating_sub(waited);
            if let Ok(message) = message {
                (silence, wait_left) = (Duration::ZERO, wait_left.min(self.take(message, view)?));
                continue;
            }
            if (silence..silence + waited).contains(&note_after) && self.failures.is_empty() {
                let silent = self.first_running();
                console::note(format_args!("waiting for {silent}, which is silent"));
            }
            silence += waited;
        }
        self.outcome()
    }

    /// Returns how much longer to listen, at most.
    fn take(&mut self, (child, sent): Message, view: &mut JobView) -> Result<Duration> {
        match sent {
            Some(SupervisorMessage::Listening(_)) if self.job.cluster.has_other_hosts() => {}
            Some(SupervisorMessage::Listening(address)) => {
                self.scheduler = address;
                let commands = self.job.member_commands(&self.scheduler)?;
                commands.into_iter().try_for_each(|command| self.start(command))?;
            }
            Some(SupervisorMessage::Joined) => self.has_assembled = true,
            Some(SupervisorMessage::Event(Event::Assembled(members))) => {
                (self.has_assembled, self.members) = (true, members)
            }
            Some(SupervisorMessage::Event(Event::Lost(Process { node, pid, .. }))) => {
                let own =
                    self.running.iter().filter(|&&at| self.reports[at].0 == Child::Node(node));
                self.lost.extend(own.filter(|&&at| self.children.kill(at, pid)));
            }
            Some(SupervisorMessage::Event(event)) => view.show(&event)?,
            Some(SupervisorMessage::Note(note)) if self.notes.insert(note.clone()) => {
                console::show(&note)
            }
            Some(SupervisorMessage::Note(_)) => {}
            Some(SupervisorMessage::Failed(failure)) => self.record_failure(child, failure),
            None => {
                return Ok(match self.reap(child) {
                    None => Duration::MAX,
                    Some(source) if self.replace(child, source)? => Duration::MAX,
                    Some(Source::Crash | Source::Member) => SHORT_CAUSE_WAIT,
                    Some(_) => CAUSE_WAIT,
                });
            }
        }
        Ok(if self.failures.is_empty() { Duration::MAX } else { CAUSE_WAIT })
    }

    /// Starts another in the place of a child that has just failed, if the job goes on without it.
    fn replace(&mut self, index: usize, source: Source) -> Result<bool> {
        let (cluster, has_scheduler) = (self.job.cluster, self.running.contains(&0));
        let (role, rank) = match self.reports[index].0 {
            Child::Node(NodeId { role, rank }) if has_scheduler => (role, Some(rank)),
            Child::Unranked(role) => (role, None),
            _ => return Ok(false),
        };
        let replaces = cluster.on_failure == OnFailure::Replace
            && (source == Source::Crash || self.lost.contains(&index))
            && self.has_assembled
            && self.failures.len() == 1
            && self.restarts < cluster.max_restarts
            && self.job.shutdown.signal().is_none();
        if replaces {
            self.restarts += 1;
            self.failures.drain(..).for_each(|(_, cause)| tracing::info!("{cause}"));
            let (child, command) = self.job.member_command(role, rank, &self.scheduler)?;
            console::note(format_args!(
                "Starting {child} again ({} of {})",
                self.restarts, cluster.max_restarts
            ));
            self.start((child, command))?;
        }
        Ok(replaces)
    }

    /// The first child that is still running: the scheduler, if that is one.
    fn first_running(&self) -> String {
        self.running.first().map(|&index| self.reports[index].0.to_string()).unwrap_or_default()
    }

    fn outcome(&mut self) -> Result<()> {
        let silent = self.first_running();
        let unreaped = self.reports.drain(..).filter_map(|(child, failure)| {
            let is_scheduler = child == Child::Node(NodeId::SCHEDULER);
            Some((if is_scheduler { Source::Scheduler } else { Source::Indirect }, failure?))
        });
        match self.failures.drain(..).chain(unreaped).min_by_key(|(source, _)| *source) {
            Some((_, cause)) => Err(cause),
            None if self.running.is_empty() => Ok(()),
            None => Err(Failure::peer(format!(
                "{silent} has been silent for longer than cluster.timeout; see the logs in {}",
                self.job.run.display()
            ))),
        }
    }

    fn start(&mut self, (child, mut command): (Child, Command)) -> Result<()> {
        let cannot_start =
            |cause: io::Error| Failure::run(format!("cannot start {child}: {cause}"));
        if child == Child::Mpirun {
            logging::set_aside(&self.job.log_of(child))?;
        }
        let log = logging::open(&self.job.log_of(child))?;
        command.stderr(log.try_clone().map_err(cannot_start)?);
        let stdout =
            self.children.spawn(&mut command, child == Child::Mpirun).map_err(cannot_start)?;
        let (index, sender) = (self.reports.len(), self.sender.clone());
        self.reports.push((child, None));
        self.running.insert(index);
        let listener =
            std::thread::Builder::new().spawn(move || listen(index, stdout, &log, &sender));
        listener.map(drop).map_err(cannot_start)
    }

    /// Many tasks report through one `mpirun`. Each failure of a task's own is kept, but only the
    /// first indirect one.
    fn record_failure(&mut self, child: usize, failure: Failure) {
        match &mut self.reports[child] {
            // Once one task has failed, mpirun stops the others, which says nothing of the cause.
            (Child::Mpirun, _) if failure.kind == FailureKind::Dismissed => {}
            (Child::Mpirun, _) if !is_indirect(failure.kind) => {
                self.failures.push((Source::MpiTask, failure))
            }
            (_, reported) => _ = reported.get_or_insert(failure),
        }
    }

    /// Collects a child that has exited, and if it failed, records that and returns the source.
    fn reap(&mut self, index: usize) -> Option<Source> {
        self.running.remove(&index);
        let (pid, status) = self.children.collect(index);
        let (child, reported) = (self.reports[index].0, self.reports[index].1.take());
        let log = self.job.log_of(child);
        if status.as_ref().is_ok_and(ExitStatus::success) {
            return None;
        }
        let killed = (child == Child::Mpirun).then(|| self.killed_task(&log)).flatten();
        self.failures.extend(killed.map(|failure| (Source::Crash, failure)));
        let (source, failure) = match (status, reported) {
            (_, Some(failure)) if child == Child::Node(NodeId::SCHEDULER) => {
                (Source::Scheduler, failure)
            }
            (_, Some(failure @ Failure { kind: FailureKind::Stopped(_), .. })) => {
                (Source::Indirect, failure)
            }
            (_, Some(Failure { kind, message })) if child == Child::Mpirun => (
                Source::Indirect,
                Failure { kind, message: format!("{message}; see also {}", log.display()) },
            ),
            (_, Some(Failure { kind, message })) => {
                let source = if is_indirect(kind) { Source::Indirect } else { Source::Member };
                (source, Failure { kind, message: format!("{child}: {message}") })
            }
            (status, None) => {
                let is_launcher = child == Child::Mpirun
                    && status.as_ref().is_ok_and(|status| status.signal().is_none());
                let message = format!(
                    "{child} (pid {pid}) {}; its log is {}",
                    describe_exit(status),
                    log.display()
                );
                match is_launcher && !self.has_assembled {
                    true => (Source::Launcher, Failure::run(message)),
                    false if is_launcher => (Source::Launcher, Failure::peer(message)),
                    false => (Source::Crash, Failure::peer(message)),
                }
            }
        };
        self.failures.push((source, failure));
        Some(source)
    }

    /// Reads from mpirun's log which task was killed, since mpirun may stop the scheduler before
    /// the scheduler has noticed.
    fn killed_task(&self, log: &Path) -> Option<Failure> {
        let messages = std::fs::read(log).ok()?;
        let (task, signal) = mpirun::killed_task(&String::from_utf8_lossy(&messages))?;
        let node = match self.job.cluster.has_other_hosts() {
            true => *tasks::nodes(self.job.cluster).get(task)?,
            false => NodeId { role: Role::Worker, rank: task as u32 },
        };
        let member = self.members.iter().find(|member| member.node == node);
        let pid = member.map(|member| format!(" (pid {})", member.pid)).unwrap_or_default();
        Some(Failure::peer(format!("{node}{pid} was ended by {signal}; see {}", log.display())))
    }
}

/// Whether a failure is only the effect of another process's.
fn is_indirect(kind: FailureKind) -> bool {
    !matches!(kind, FailureKind::Input | FailureKind::Run)
}

/// Libraries print to stdout too, as NCCL does its log. Their lines go to the child's `log`.
fn listen(child: usize, stdout: Option<ChildStdout>, mut log: &File, to: &SyncSender<Message>) {
    let lines = stdout.into_iter().flat_map(|stdout| BufReader::new(stdout).split(b'\n'));
    let messages = lines.map_while(Result::ok).filter_map(|line| {
        let message = serde_json::from_slice(&line).ok();
        if message.is_none() {
            // A log that cannot be written is no reason to stop listening.
            let _ = log.write_all(&[&line[..], b"\n"].concat());
        }
        message.map(Some)
    });
    // Sending fails only once the supervisor has stopped listening.
    let _ = messages.chain([None]).try_for_each(|message| to.send((child, message)).map_err(drop));
}

fn describe_exit(status: io::Result<ExitStatus>) -> String {
    match status.as_ref().map(|status| (status, status.signal())) {
        Ok((_, Some(signal_hook::consts::SIGKILL))) => {
            "was killed by SIGKILL, which the system also sends when memory runs out".into()
        }
        Ok((status, _)) => format!("died ({status})"),
        Err(cause) => format!("was lost ({cause})"),
    }
}
