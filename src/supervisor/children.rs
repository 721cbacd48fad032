//! The processes that `train` has started, none of which outlives it.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal::SIGHUP};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::shutdown::Shutdown;

/// `mpirun` starts with SIGINT and SIGTERM blocked, as they are here, so that a signal to every
/// process does not make it kill its tasks before they have saved. It takes this one the same way,
/// so that is unblocked for it.
const END_LAUNCHER: Signal = Signal::HUP;
/// How long `mpirun` gets to end its tasks, which nobody else can reach.
const LAUNCHER_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct State {
    /// Each child, and whether it is `mpirun`.
    processes: Vec<(Child, bool)>,
    /// How many of those have been told of a signal.
    signalled: usize,
    is_closed: bool,
}

#[derive(Clone, Default)]
pub struct Children(Arc<Mutex<State>>);

impl Children {
    pub fn new(shutdown: &Shutdown) -> Self {
        let children = Self::default();
        let to_end = children.clone();
        shutdown.before_exit(move || {
            to_end.lock().is_closed = true;
            to_end.end_all();
        });
        children
    }

    /// Children are numbered from 0, in order, and anew after `end_all`.
    pub fn spawn(
        &self,
        command: &mut Command,
        is_launcher: bool,
    ) -> io::Result<Option<ChildStdout>> {
        let mut state = self.lock();
        if state.is_closed {
            return Err(io::ErrorKind::Interrupted.into());
        }
        // The others exit when their stdin closes, but one that is frozen must be woken to see it.
        let signal = if is_launcher { END_LAUNCHER } else { Signal::CONT };
        let unblocked = if is_launcher { SigSet::from(SIGHUP) } else { SigSet::empty() };
        let follow_parent = move || {
            unblocked.thread_unblock()?;
            Ok(set_parent_process_death_signal(Some(signal))?)
        };
        // SAFETY: between fork and exec this makes two system calls, and neither allocates nor locks.
        #[allow(unsafe_code)]
        unsafe {
            command.pre_exec(follow_parent)
        };
        // In a group of its own, a child does not get the terminal's Ctrl-C; `train` stops it.
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn()?;
        let stdout = child.stdout.take();
        state.processes.push((child, is_launcher));
        Ok(stdout)
    }

    /// For a child that has closed its stdout. Returns its process id too.
    pub fn collect(&self, child: usize) -> (u32, io::Result<ExitStatus>) {
        match self.lock().processes.get_mut(child) {
            Some((process, _)) => (process.id(), process.wait()),
            None => (0, Err(io::ErrorKind::Interrupted.into())),
        }
    }

    /// Kills the child if it has this process id, and returns whether it has.
    pub fn kill(&self, child: usize, pid: u32) -> bool {
        let mut state = self.lock();
        let found = state.processes.get_mut(child).filter(|(process, _)| process.id() == pid);
        // It may be gone already.
        found.map(|(process, _)| process.kill()).is_some()
    }

    /// Asks each child, once, to save and stop. This goes through stdin, since a child that has had
    /// the signal itself would take another for the order to stop at once.
    pub fn forward_signal(&self, signal: sparsemill_core::Signal) {
        let State { processes, signalled, .. } = &mut *self.lock();
        for (child, _) in &mut processes[*signalled..] {
            // It may be gone already.
            let _ =
                child.stdin.as_mut().map(|stdin| writeln!(stdin, "{}", serde_json::json!(signal)));
        }
        *signalled = processes.len();
    }

    /// Kills every child. Errors are ignored, since they mean that a child is gone already.
    pub fn end_all(&self) {
        let mut state = self.lock();
        let is_running = |child: &mut Child| matches!(child.try_wait(), Ok(None));
        for (child, is_launcher) in &mut state.processes {
            let signal = if *is_launcher { END_LAUNCHER } else { Signal::KILL };
            let _ = is_running(child).then(|| kill_process(Pid::from_child(child), signal));
        }
        let deadline = Instant::now() + LAUNCHER_GRACE;
        for (child, is_launcher) in &mut state.processes {
            while *is_launcher && is_running(child) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(10));
            }
            let _ = child.kill().and_then(|()| child.wait());
        }
        (state.processes, state.signalled) = (Vec::new(), 0);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
