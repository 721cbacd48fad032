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

use sparsemill_core::job::{NodeId, Role};
use sparsemill_core::{Failure, FailureKind, Notice, tasks};
use sparsemill_scheduler::{Event, Process};

use super::children::Children;
use super::launch::Child;
use super::{Supervisor, mpirun};
use crate::console::{self, JobView};
use crate::logging;
use crate::uplink::Uplink;

const QUEUED_NEWS: usize = 256;
/// After the first failure, how long to listen for one that explains it.
const INQUEST: Duration = Duration::from_millis(1500);
/// Enough for a process killed together with others to be found dead.
const SHORT_INQUEST: Duration = Duration::from_millis(100);
const LONGEST_UNREMARKED_SILENCE: Duration = Duration::from_secs(5);

/// What a child said, or `None` when it has closed its stdout by exiting.
type News = (usize, Option<Uplink>);

/// Best explanation first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Clue {
    DiedWithoutAWord,
    OwnFailure,
    SchedulersAccount,
    FromATask,
    LostAPeer,
    LauncherGaveUp,
}

pub struct Attempt<'a> {
    job: Supervisor<'a>,
    children: &'a Children,
    /// Those that have been shown.
    notes: &'a mut HashSet<Notice>,
    /// What each child is, and the failure that it has reported.
    reports: Vec<(Child, Option<Failure>)>,
    /// Their places in `reports`.
    running: BTreeSet<usize>,
    pub has_assembled: bool,
    /// As the scheduler has listed them.
    members: Vec<Process>,
    clues: Vec<(Clue, Failure)>,
    tell: SyncSender<News>,
    news: Receiver<News>,
}

impl<'a> Attempt<'a> {
    pub fn new(
        job: Supervisor<'a>,
        children: &'a Children,
        notes: &'a mut HashSet<Notice>,
    ) -> Self {
        let ((tell, news), (reports, members, clues)) =
            (mpsc::sync_channel(QUEUED_NEWS), Default::default());
        Self {
            job,
            children,
            notes,
            reports,
            running: BTreeSet::new(),
            has_assembled: false,
            members,
            clues,
            tell,
            news,
        }
    }

    pub fn run(&mut self, view: &mut JobView) -> Result<(), Failure> {
        let cluster = self.job.cluster;
        self.job.first_commands()?.into_iter().try_for_each(|command| self.start(command))?;
        // A scheduler speaks at every heartbeat, and if it freezes, its members say so before this.
        // Where it is on another machine, the members speak.
        let worrying = LONGEST_UNREMARKED_SILENCE.min(cluster.timeout / 2);
        let longest_silence = cluster.timeout + 2 * INQUEST;
        let (mut silence, mut inquest) = (Duration::ZERO, Duration::MAX);
        while !self.running.is_empty() && silence < longest_silence && !inquest.is_zero() {
            self.job.ending.signal().into_iter().for_each(|signal| self.children.pass_on(signal));
            let start = Instant::now();
            let news = self.news.recv_timeout(SHORT_INQUEST);
            // Time that this process spent suspended does not count.
            let waited = start.elapsed().min(SHORT_INQUEST);
            inquest = inquest.saturating_sub(waited);
            if let Ok(news) = news {
                (silence, inquest) = (Duration::ZERO, inquest.min(self.take(news, view)?));
                continue;
            }
            if (silence..silence + waited).contains(&worrying) && self.clues.is_empty() {
                console::note(format_args!("waiting for {}, which is silent", self.speaker()));
            }
            silence += waited;
        }
        self.verdict()
    }

    /// Returns how much longer to listen, at most.
    fn take(&mut self, (child, said): News, view: &mut JobView) -> Result<Duration, Failure> {
        match said {
            Some(Uplink::Listening(_)) if self.job.cluster.has_other_hosts() => {}
            Some(Uplink::Listening(address)) => {
                let commands = self.job.member_commands(&address)?;
                commands.into_iter().try_for_each(|command| self.start(command))?;
            }
            Some(Uplink::Joined) => self.has_assembled = true,
            Some(Uplink::Event(Event::Assembled(members))) => {
                (self.has_assembled, self.members) = (true, members)
            }
            Some(Uplink::Event(event)) => view.show(&event)?,
            Some(Uplink::Note(note)) if self.notes.insert(note.clone()) => console::show(&note),
            Some(Uplink::Note(_)) => {}
            Some(Uplink::Failed(failure)) => self.hear(child, failure),
            None => {
                return Ok(match self.bury(child) {
                    None => Duration::MAX,
                    Some(Clue::DiedWithoutAWord | Clue::OwnFailure) => SHORT_INQUEST,
                    Some(_) => INQUEST,
                });
            }
        }
        Ok(if self.clues.is_empty() { Duration::MAX } else { INQUEST })
    }

    /// The first child that is still running: the scheduler, if that is one.
    fn speaker(&self) -> String {
        self.running.first().map(|&index| self.reports[index].0.to_string()).unwrap_or_default()
    }

    fn verdict(&mut self) -> Result<(), Failure> {
        let speaker = self.speaker();
        let unburied = self.reports.drain(..).filter_map(|(child, failure)| {
            let is_scheduler = child == Child::Admitted(NodeId::SCHEDULER);
            Some((if is_scheduler { Clue::SchedulersAccount } else { Clue::LostAPeer }, failure?))
        });
        match self.clues.drain(..).chain(unburied).min_by_key(|(clue, _)| *clue) {
            Some((_, cause)) => Err(cause),
            None if self.running.is_empty() => Ok(()),
            None => Err(Failure::peer(format!(
                "{speaker} has been silent for longer than cluster.timeout; see the logs in {}",
                self.job.run.display()
            ))),
        }
    }

    fn start(&mut self, (child, mut command): (Child, Command)) -> Result<(), Failure> {
        let cannot_start =
            |cause: io::Error| Failure::run(format!("cannot start {child}: {cause}"));
        if child == Child::Mpirun {
            logging::set_aside(&self.job.log_of(child))?;
        }
        let log = logging::open(&self.job.log_of(child))?;
        command.stderr(log.try_clone().map_err(cannot_start)?);
        let stdout =
            self.children.spawn(&mut command, child == Child::Mpirun).map_err(cannot_start)?;
        let (index, tell) = (self.reports.len(), self.tell.clone());
        self.reports.push((child, None));
        self.running.insert(index);
        let listener =
            std::thread::Builder::new().spawn(move || listen(index, stdout, &log, &tell));
        listener.map(drop).map_err(cannot_start)
    }

    /// Many tasks speak through `mpirun`. Those that only lost a peer know the least.
    fn hear(&mut self, child: usize, failure: Failure) {
        match &mut self.reports[child] {
            // That is how mpirun ends the others once one has failed.
            (Child::Mpirun, _) if failure.kind == FailureKind::Dismissed => {}
            (Child::Mpirun, _) if !is_secondhand(failure.kind) => {
                self.clues.push((Clue::FromATask, failure))
            }
            (_, reported) => _ = reported.get_or_insert(failure),
        }
    }

    /// Collects a child that has exited, and says what kind of clue that is if it failed.
    fn bury(&mut self, index: usize) -> Option<Clue> {
        self.running.remove(&index);
        let (pid, status) = self.children.collect(index);
        let (child, reported) = (self.reports[index].0, self.reports[index].1.take());
        let log = self.job.log_of(child);
        if status.as_ref().is_ok_and(ExitStatus::success) {
            return None;
        }
        let killed = (child == Child::Mpirun).then(|| self.killed_task(&log)).flatten();
        self.clues.extend(killed.map(|failure| (Clue::DiedWithoutAWord, failure)));
        let (clue, failure) = match (status, reported) {
            (_, Some(failure)) if child == Child::Admitted(NodeId::SCHEDULER) => {
                (Clue::SchedulersAccount, failure)
            }
            (_, Some(failure @ Failure { kind: FailureKind::Stopped(_), .. })) => {
                (Clue::LostAPeer, failure)
            }
            (_, Some(Failure { kind, message })) if child == Child::Mpirun => (
                Clue::LostAPeer,
                Failure { kind, message: format!("{message}; see also {}", log.display()) },
            ),
            (_, Some(Failure { kind, message })) => {
                let clue = if is_secondhand(kind) { Clue::LostAPeer } else { Clue::OwnFailure };
                (clue, Failure { kind, message: format!("{child}: {message}") })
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
                    true => (Clue::LauncherGaveUp, Failure::run(message)),
                    false if is_launcher => (Clue::LauncherGaveUp, Failure::peer(message)),
                    false => (Clue::DiedWithoutAWord, Failure::peer(message)),
                }
            }
        };
        self.clues.push((clue, failure));
        Some(clue)
    }

    /// mpirun may end the scheduler before that has noticed who died.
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

/// Whether a member only repeats what it has heard, or has seen a mere symptom.
fn is_secondhand(kind: FailureKind) -> bool {
    !matches!(kind, FailureKind::Input | FailureKind::Run)
}

/// Libraries print to stdout too, as NCCL does its log. Their lines go to the child's `log`.
fn listen(child: usize, stdout: Option<ChildStdout>, mut log: &File, tell: &SyncSender<News>) {
    let lines = stdout.into_iter().flat_map(|stdout| BufReader::new(stdout).split(b'\n'));
    let said = lines.map_while(Result::ok).filter_map(|line| {
        let said = serde_json::from_slice(&line).ok();
        if said.is_none() {
            // A log that cannot be written is no reason to stop listening.
            let _ = log.write_all(&[&line[..], b"\n"].concat());
        }
        said.map(Some)
    });
    // Sending fails only once the supervisor has stopped listening.
    let _ = said.chain([None]).try_for_each(|news| tell.send((child, news)).map_err(drop));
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
