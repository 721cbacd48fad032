//! How a process ends. The command runs on a thread of its own, so that a signal or the job's
//! failure ends the process at once, whatever the command is in the middle of.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use nix::sys::signal::{SigSet, Signal};
use signal_hook::consts::{SIGINT, SIGTERM};
use sparsemill_core::{Failure, FailureKind};

use crate::console;
use crate::uplink::{self, Uplink};

pub const STOPPED_BY_SIGTERM: &str = "stopped by SIGTERM";

enum End {
    Finished(Result<(), Failure>),
    Signal(i32),
}

type Cleanup = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub struct Ending {
    first: SyncSender<End>,
    cleanups: Arc<Mutex<Vec<Cleanup>>>,
}

impl Ending {
    /// Ends the process, unless something else has already.
    pub fn fail(&self, failure: Failure) {
        self.end(End::Finished(Err(failure)));
    }

    /// Runs `cleanup` before the process exits for any reason; the last one added runs first.
    pub fn before_exit(&self, cleanup: impl FnOnce() + Send + 'static) {
        self.cleanups.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(cleanup));
    }

    /// Ends the process when `train` closes its stdin.
    pub fn follow_supervisor(&self) {
        self.spawn("supervisor", |_| End::Finished(Err(uplink::wait_for_supervisor_to_exit())));
    }

    fn end(&self, end: End) {
        // Only the first end counts.
        let _ = self.first.try_send(end);
    }

    /// Ends the process with what `watch` returns.
    fn spawn(&self, name: &str, watch: impl FnOnce(&Self) -> End + Send + 'static) {
        let ending = self.clone();
        let spawned = thread::Builder::new().name(name.into()).spawn(move || {
            let bug =
                || Failure::run("stopped by a bug in sparsemill; please report the panic above");
            let end = catch_unwind(AssertUnwindSafe(|| watch(&ending)));
            ending.end(end.unwrap_or_else(|_| End::Finished(Err(bug()))));
        });
        if let Err(cause) = spawned {
            self.fail(Failure::run(format!("cannot start a thread: {cause}")));
        }
    }
}

/// Every thread blocks these, and one waits for them. A handler would not do, since NVRTC puts its
/// own in place while it compiles.
pub fn awaited_signals() -> SigSet {
    Signal::SIGINT | Signal::SIGTERM
}

pub fn run(
    is_supervised: bool,
    command: impl FnOnce(&Ending) -> Result<(), Failure> + Send + 'static,
) -> ! {
    let (first, ends) = mpsc::sync_channel(1);
    let ending = Ending { first, cleanups: Arc::default() };
    match awaited_signals().thread_block() {
        Ok(()) => ending.spawn("signals", |_| {
            End::Signal(awaited_signals().wait().map_or(SIGTERM, |signal| signal as i32))
        }),
        Err(cause) => ending.fail(Failure::run(format!("cannot watch for signals: {cause}"))),
    }
    ending.spawn("command", |ending| End::Finished(command(ending)));

    let end = ends.recv().unwrap_or(End::Signal(SIGTERM));
    let mut cleanups = ending.cleanups.lock().unwrap_or_else(PoisonError::into_inner);
    cleanups.drain(..).rev().for_each(|cleanup| cleanup());
    let (status, failure) = match end {
        End::Finished(Ok(())) => std::process::exit(0),
        End::Finished(Err(failure)) => {
            (if failure.kind == FailureKind::Input { 2 } else { 1 }, failure)
        }
        End::Signal(SIGINT) => (128 + SIGINT, Failure::run("interrupted by SIGINT")),
        // mpirun sends this to every task once one has failed.
        End::Signal(_) => (128 + SIGTERM, Failure::peer(STOPPED_BY_SIGTERM)),
    };
    console::error(&failure);
    if is_supervised {
        uplink::send(&Uplink::Failed(failure));
    }
    // Without exit handlers, which would tear down CUDA's libraries under the command's thread.
    signal_hook::low_level::exit(status)
}
