//! Starts a cluster's processes on this machine, shows what they report, and if the job fails,
//! picks the one message that names the cause.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use sparsemill_core::job::{Role, Seat};
use sparsemill_core::settings::ClusterSettings;
use sparsemill_core::{Failure, FailureKind};

use crate::console::{self, JobView};
use crate::ending::Ending;
use crate::logging;
use crate::run_folder::CONFIG_FILE;
use crate::uplink::Uplink;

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
    LostAPeer,
}

#[derive(Default)]
struct Children {
    processes: Vec<Child>,
    is_closed: bool,
}

pub struct Supervisor<'a> {
    run: &'a Path,
    children: Arc<Mutex<Children>>,
    /// Each child's seat, and the failure that it has reported.
    seats: Vec<(Seat, Option<Failure>)>,
    running: usize,
    clues: Vec<(Clue, Failure)>,
    tell: SyncSender<News>,
    news: Receiver<News>,
}

impl<'a> Supervisor<'a> {
    pub fn new(run: &'a Path, ending: &Ending) -> Self {
        let children = Arc::<Mutex<Children>>::default();
        let to_kill = Arc::clone(&children);
        ending.before_exit(move || {
            let mut children = lock(&to_kill);
            children.is_closed = true;
            // Both fail only for a child that is gone already.
            children.processes.iter_mut().for_each(|child| drop(child.kill()));
            children.processes.iter_mut().for_each(|child| drop(child.wait()));
        });
        let (tell, news) = mpsc::sync_channel(QUEUED_NEWS);
        Self { run, children, seats: Vec::new(), running: 0, clues: Vec::new(), tell, news }
    }

    pub fn run(mut self, cluster: &ClusterSettings, view: &mut JobView) -> Result<(), Failure> {
        self.start(Seat::SCHEDULER, &[])?;
        // The scheduler speaks every heartbeat. If it freezes, its members say so before this.
        let longest_silence = cluster.timeout + 2 * INQUEST;
        let (mut patience, mut notes) = (longest_silence, HashSet::new());
        while self.running > 0 && !patience.is_zero() {
            let start = Instant::now();
            let news = self.news.recv_timeout(SHORT_INQUEST);
            // Time that this process spent suspended does not count.
            patience = patience.saturating_sub(start.elapsed().min(SHORT_INQUEST));
            match news {
                Err(_) => continue,
                Ok((_, Some(Uplink::Listening(address)))) => {
                    self.start_members(cluster, &address)?
                }
                Ok((_, Some(Uplink::Event(event)))) => view.show(&event)?,
                Ok((_, Some(Uplink::Note(note)))) => {
                    if notes.insert(note.clone()) {
                        console::note(note);
                    }
                }
                Ok((child, Some(Uplink::Failed(failure)))) => self.seats[child].1 = Some(failure),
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
        match self.clues.into_iter().min_by_key(|(clue, _)| *clue) {
            Some((_, cause)) => Err(cause),
            None if self.running == 0 => Ok(()),
            None => Err(Failure::run(format!(
                "the job's processes have been silent for longer than cluster.timeout; see the logs in {}",
                self.run.display()
            ))),
        }
    }

    fn start_members(&mut self, cluster: &ClusterSettings, scheduler: &str) -> Result<(), Failure> {
        let address = format!("--set=cluster.scheduler=\"{scheduler}\"");
        for (role, count) in [(Role::Server, cluster.servers), (Role::Worker, cluster.workers)] {
            for rank in 0..count {
                self.start(Seat { role, rank }, &[&format!("--rank={rank}"), &address])?;
            }
        }
        Ok(())
    }

    fn start(&mut self, seat: Seat, flags: &[&str]) -> Result<(), Failure> {
        let cannot_start = |cause: io::Error| Failure::run(format!("cannot start {seat}: {cause}"));
        let run = std::path::absolute(self.run).map_err(cannot_start)?;
        let mut command = Command::new(std::env::current_exe().map_err(cannot_start)?);
        command
            .arg(seat.role.to_string())
            .arg("-c")
            .arg(run.join(CONFIG_FILE))
            .arg("--out")
            .arg(run);
        command.args(flags).arg("--supervised");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(logging::open(&self.log_of(seat))?);
        // In a group of its own, a child does not get the terminal's Ctrl-C; `train` stops it.
        command.process_group(0);

        let mut children = lock(&self.children);
        if children.is_closed {
            return Err(cannot_start(io::ErrorKind::Interrupted.into()));
        }
        let mut child = command.spawn().map_err(cannot_start)?;
        let (index, tell, stdout) = (self.seats.len(), self.tell.clone(), child.stdout.take());
        children.processes.push(child);
        self.seats.push((seat, None));
        self.running += 1;
        let listener = std::thread::Builder::new().spawn(move || listen(index, stdout, &tell));
        listener.map(drop).map_err(cannot_start)
    }

    /// Collects a child that has exited, and says what kind of clue that is if it failed.
    fn bury(&mut self, child: usize) -> Option<Clue> {
        self.running -= 1;
        let (pid, status) = {
            let process = &mut lock(&self.children).processes[child];
            (process.id(), process.wait())
        };
        let (seat, reported) = (self.seats[child].0, self.seats[child].1.take());
        let (clue, failure) = match (status, reported) {
            (Ok(status), _) if status.success() => return None,
            (_, Some(failure)) if seat == Seat::SCHEDULER => (Clue::SchedulersAccount, failure),
            (_, Some(Failure { kind, message })) => {
                let clue =
                    if kind == FailureKind::Peer { Clue::LostAPeer } else { Clue::OwnFailure };
                (clue, Failure { kind, message: format!("{seat}: {message}") })
            }
            (status, None) => {
                let (fate, log) = (describe_exit(status), self.log_of(seat));
                let message = format!("{seat} (pid {pid}) {fate}; its log is {}", log.display());
                (Clue::DiedWithoutAWord, Failure::run(message))
            }
        };
        self.clues.push((clue, failure));
        Some(clue)
    }

    fn log_of(&self, seat: Seat) -> PathBuf {
        logging::path_of(self.run, seat)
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

fn lock(children: &Mutex<Children>) -> MutexGuard<'_, Children> {
    children.lock().unwrap_or_else(PoisonError::into_inner)
}
