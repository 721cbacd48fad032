//! The processes that `train` has started, none of which outlives it.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::ending::{Ending, awaited_signals};

/// How long `mpirun` gets to end its tasks, which nobody else can reach.
const LAUNCHER_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct State {
    /// With whether each is a launcher.
    processes: Vec<(Child, bool)>,
    is_closed: bool,
}

#[derive(Clone, Default)]
pub struct Children(Arc<Mutex<State>>);

impl Children {
    pub fn new(ending: &Ending) -> Self {
        let children = Self::default();
        let to_end = children.clone();
        ending.before_exit(move || to_end.end_all());
        children
    }

    /// Children are numbered from 0, in order.
    pub fn spawn(
        &self,
        command: &mut Command,
        is_launcher: bool,
    ) -> io::Result<Option<ChildStdout>> {
        let mut state = self.lock();
        if state.is_closed {
            return Err(io::ErrorKind::Interrupted.into());
        }
        if is_launcher {
            let unblock = || Ok(awaited_signals().thread_unblock()?);
            // SAFETY: between fork and exec this only sets the signal mask, which is allowed there.
            #[allow(unsafe_code)]
            unsafe {
                command.pre_exec(unblock)
            };
        }
        // In a group of its own, a child does not get the terminal's Ctrl-C; `train` stops it.
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn()?;
        let stdout = child.stdout.take();
        state.processes.push((child, is_launcher));
        Ok(stdout)
    }

    /// For a child that has closed its stdout. Returns its process id too.
    pub fn collect(&self, child: usize) -> (u32, io::Result<ExitStatus>) {
        let (process, _) = &mut self.lock().processes[child];
        (process.id(), process.wait())
    }

    /// Errors mean that a child is gone already.
    fn end_all(&self) {
        let mut state = self.lock();
        state.is_closed = true;
        let is_running = |child: &mut Child| matches!(child.try_wait(), Ok(None));
        for (child, is_launcher) in &mut state.processes {
            let signal = if *is_launcher { Signal::TERM } else { Signal::KILL };
            let _ = is_running(child).then(|| kill_process(Pid::from_child(child), signal));
        }
        let deadline = Instant::now() + LAUNCHER_GRACE;
        for (child, is_launcher) in &mut state.processes {
            while *is_launcher && is_running(child) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(10));
            }
            let _ = child.kill().and_then(|()| child.wait());
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
