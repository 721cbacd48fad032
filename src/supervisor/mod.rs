//! Starts a cluster's processes, shows what they report, and if the job fails, picks the one message
//! that names the cause.

mod children;
pub mod mpirun;

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, ExitStatus};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use sparsemill_core::job::{Role, Seat};
use sparsemill_core::settings::{ClusterSettings, Launch, Mode};
use sparsemill_core::{Failure, FailureKind, tasks};
use sparsemill_scheduler::{Event, Process};

use self::children::Children;
use crate::console::{self, JobView};
use crate::ending::{Ending, STOPPED_BY_SIGTERM};
use crate::logging;
use crate::uplink::{SUPERVISOR_IS_GONE, Uplink};

const QUEUED_NEWS: usize = 256;
/// After the first failure, how long to listen for one that explains it.
const INQUEST: Duration = Duration::from_millis(1500);
/// Enough for a process killed together with others to be found dead.
const SHORT_INQUEST: Duration = Duration::from_millis(100);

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Child {
    Seated(Seat),
    /// It gets its rank on joining.
    Unranked(Role),
    Mpirun,
}

pub struct Supervisor<'a> {
    run: &'a Path,
    /// The resolved settings, which every child reads.
    config: &'a Path,
    cluster: &'a ClusterSettings,
    children: Children,
    /// What each child is, and the failure that it has reported.
    reports: Vec<(Child, Option<Failure>)>,
    running: usize,
    /// Once the job has assembled.
    members: Vec<Process>,
    clues: Vec<(Clue, Failure)>,
    tell: SyncSender<News>,
    news: Receiver<News>,
}

impl<'a> Supervisor<'a> {
    /// Fails if the job needs MPI or `mpirun`, and they are missing.
    pub fn check_tools(cluster: &ClusterSettings) -> Result<(), Failure> {
        let has_ranks = cluster.mode != Mode::Ps && cluster.launch.workers > 0;
        if has_ranks {
            sparsemill_collective::check_built()?;
        }
        if has_ranks || cluster.has_other_hosts() { mpirun::check_can_run() } else { Ok(()) }
    }

    pub fn new(
        run: &'a Path,
        config: &'a Path,
        cluster: &'a ClusterSettings,
        ending: &Ending,
    ) -> Self {
        let ((tell, news), children) = (mpsc::sync_channel(QUEUED_NEWS), Children::new(ending));
        Self {
            run,
            config,
            cluster,
            children,
            reports: Vec::new(),
            running: 0,
            members: Vec::new(),
            clues: Vec::new(),
            tell,
            news,
        }
    }

    pub fn run(mut self, view: &mut JobView) -> Result<(), Failure> {
        let longest_silence = self.start_job()?;
        let (mut patience, mut notes) = (longest_silence, HashSet::new());
        while self.running > 0 && !patience.is_zero() {
            let start = Instant::now();
            let news = self.news.recv_timeout(SHORT_INQUEST);
            // Time that this process spent suspended does not count.
            patience = patience.saturating_sub(start.elapsed().min(SHORT_INQUEST));
            match news {
                Err(_) => continue,
                Ok((_, Some(Uplink::Listening(_)))) if self.cluster.has_other_hosts() => {}
                Ok((_, Some(Uplink::Listening(address)))) => self.start_members(&address)?,
                Ok((_, Some(Uplink::Event(event)))) => {
                    if let Event::Assembled(members) = &event {
                        self.members.clone_from(members);
                    }
                    view.show(&event)?
                }
                Ok((_, Some(Uplink::Note(note)))) => {
                    if notes.insert(note.clone()) {
                        console::note(note);
                    }
                }
                Ok((child, Some(Uplink::Failed(failure)))) => {
                    self.hear(child, failure);
                    patience = patience.min(INQUEST);
                }
                Ok((child, None)) => {
                    patience = patience.min(match self.bury(child) {
                        None => longest_silence,
                        Some(Clue::DiedWithoutAWord | Clue::OwnFailure) => SHORT_INQUEST,
                        Some(_) => INQUEST,
                    });
                }
            }
            if self.clues.is_empty() {
                patience = longest_silence;
            }
        }
        let of_tasks =
            self.reports.into_iter().filter_map(|(_, failure)| Some((Clue::LostAPeer, failure?)));
        match self.clues.into_iter().chain(of_tasks).min_by_key(|(clue, _)| *clue) {
            Some((_, cause)) => Err(cause),
            None if self.running == 0 => Ok(()),
            None => Err(Failure::run(format!(
                "the job's processes have been silent for longer than cluster.timeout; see the logs in {}",
                self.run.display()
            ))),
        }
    }

    /// Returns how long the children may be silent. A scheduler speaks at every heartbeat, and if it
    /// freezes, its members say so before that.
    fn start_job(&mut self) -> Result<Duration, Failure> {
        let (cluster, silence) = (self.cluster, self.cluster.timeout + 2 * INQUEST);
        if cluster.has_other_hosts() {
            let command = mpirun::of_hosts(&cluster.hosts, &self.program("task", &[])?)?;
            self.start(Child::Mpirun, command).map(|()| silence)
        } else if cluster.launch.scheduler {
            self.start_daemon(Child::Seated(Seat::SCHEDULER), Role::Scheduler, &[])
                .map(|()| silence)
        } else {
            // Members have nothing to say, and deadlines of their own.
            self.start_members(&cluster.scheduler).map(|()| Duration::MAX)
        }
    }

    /// Those beside the scheduler get the first ranks, so that the model is written there.
    fn start_members(&mut self, scheduler: &str) -> Result<(), Failure> {
        let address = format!("--set=cluster.scheduler=\"{scheduler}\"");
        let Launch { scheduler: is_first, servers, workers } = self.cluster.launch;
        let ranks = if self.cluster.mode == Mode::Ps { 0 } else { workers };
        for (role, count) in [(Role::Server, servers), (Role::Worker, workers - ranks)] {
            (0..count).try_for_each(|rank| match is_first {
                true => self.start_daemon(
                    Child::Seated(Seat { role, rank }),
                    role,
                    &[&address, &format!("--rank={rank}")],
                ),
                false => self.start_daemon(Child::Unranked(role), role, &[&address]),
            })?;
        }
        if ranks > 0 {
            self.start(
                Child::Mpirun,
                mpirun::of_workers(self.cluster, &self.program("worker", &[&address])?)?,
            )?;
        }
        Ok(())
    }

    /// This program and its arguments.
    fn program(&self, command: &str, flags: &[&str]) -> Result<Vec<OsString>, Failure> {
        let paths = [
            std::env::current_exe(),
            std::path::absolute(self.config),
            std::path::absolute(self.run),
        ];
        let [program, config, run] = paths.map(|path| {
            path.map(OsString::from)
                .map_err(|cause| Failure::run(format!("cannot start a {command}: {cause}")))
        });
        let start = [
            program?,
            command.into(),
            "-c".into(),
            config?,
            "--out".into(),
            run?,
            "--supervised".into(),
        ];
        Ok(start.into_iter().chain(flags.iter().map(OsString::from)).collect())
    }

    fn start_daemon(&mut self, child: Child, role: Role, flags: &[&str]) -> Result<(), Failure> {
        let program = self.program(&role.to_string(), flags)?;
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]);
        self.start(child, command)
    }

    fn start(&mut self, child: Child, mut command: Command) -> Result<(), Failure> {
        let cannot_start =
            |cause: io::Error| Failure::run(format!("cannot start {child}: {cause}"));
        if child == Child::Mpirun {
            logging::set_aside(&self.log_of(child))?;
        }
        command.stderr(logging::open(&self.log_of(child))?);
        let stdout =
            self.children.spawn(&mut command, child == Child::Mpirun).map_err(cannot_start)?;
        let (index, tell) = (self.reports.len(), self.tell.clone());
        self.reports.push((child, None));
        self.running += 1;
        let listener = std::thread::Builder::new().spawn(move || listen(index, stdout, &tell));
        listener.map(drop).map_err(cannot_start)
    }

    /// Many tasks speak through `mpirun`. Those that only lost a peer know the least.
    fn hear(&mut self, child: usize, failure: Failure) {
        match &mut self.reports[child] {
            // That is how mpirun ends the others once one has failed.
            (Child::Mpirun, _)
                if [STOPPED_BY_SIGTERM, SUPERVISOR_IS_GONE].contains(&&*failure.message) => {}
            (Child::Mpirun, _) if failure.kind != FailureKind::Peer => {
                self.clues.push((Clue::FromATask, failure))
            }
            (_, reported) => _ = reported.get_or_insert(failure),
        }
    }

    /// Collects a child that has exited, and says what kind of clue that is if it failed.
    fn bury(&mut self, index: usize) -> Option<Clue> {
        self.running -= 1;
        let (pid, status) = self.children.collect(index);
        let (child, reported) = (self.reports[index].0, self.reports[index].1.take());
        let log = self.log_of(child);
        if status.as_ref().is_ok_and(ExitStatus::success) {
            return None;
        }
        let killed = (child == Child::Mpirun).then(|| self.killed_task(&log)).flatten();
        self.clues.extend(killed.map(|failure| (Clue::DiedWithoutAWord, failure)));
        let (clue, failure) = match (status, reported) {
            (_, Some(failure)) if child == Child::Seated(Seat::SCHEDULER) => {
                (Clue::SchedulersAccount, failure)
            }
            (_, Some(Failure { kind, message })) if child == Child::Mpirun => (
                Clue::LostAPeer,
                Failure { kind, message: format!("{message}; see also {}", log.display()) },
            ),
            (_, Some(Failure { kind, message })) => {
                let clue =
                    if kind == FailureKind::Peer { Clue::LostAPeer } else { Clue::OwnFailure };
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
                (
                    if is_launcher { Clue::LauncherGaveUp } else { Clue::DiedWithoutAWord },
                    Failure::run(message),
                )
            }
        };
        self.clues.push((clue, failure));
        Some(clue)
    }

    /// mpirun may end the scheduler before that has noticed who died.
    fn killed_task(&self, log: &Path) -> Option<Failure> {
        let messages = std::fs::read_to_string(log).ok()?;
        let (task, signal) = mpirun::killed_task(&messages)?;
        let seat = match self.cluster.has_other_hosts() {
            true => *tasks::seats(self.cluster).get(task)?,
            false => Seat { role: Role::Worker, rank: task as u32 },
        };
        let member = self.members.iter().find(|member| member.seat == seat);
        let pid = member.map(|member| format!(" (pid {})", member.pid)).unwrap_or_default();
        Some(Failure::run(format!("{seat}{pid} was ended by {signal}; see {}", log.display())))
    }

    /// Where its stderr goes.
    fn log_of(&self, child: Child) -> PathBuf {
        match child {
            Child::Seated(seat) => logging::path_of(self.run, seat),
            Child::Unranked(_) => logging::provisional_path(self.run, "train"),
            Child::Mpirun => logging::path(self.run, "mpirun"),
        }
    }
}

impl std::fmt::Display for Child {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Seated(seat) => seat.fmt(f),
            Self::Unranked(role) => write!(f, "a {role}"),
            Self::Mpirun => f.write_str("mpirun"),
        }
    }
}

fn listen(child: usize, stdout: Option<ChildStdout>, tell: &SyncSender<News>) {
    let lines =
        stdout.into_iter().flat_map(|stdout| BufReader::new(stdout).lines().map_while(Result::ok));
    let said = lines.filter_map(|line| serde_json::from_str(&line).ok()).map(Some);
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
