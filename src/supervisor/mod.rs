//! Runs a cluster's processes, and when one dies or freezes, starts them all again or only that one.

mod attempt;
mod children;
mod launch;
pub mod mpirun;

use std::collections::HashSet;
use std::path::Path;

use sparsemill_core::settings::ClusterSettings;
use sparsemill_core::{Failure, FailureKind, Result};

use self::attempt::Attempt;
use self::children::Children;
use crate::console::{self, JobView};
use crate::run_folder;
use crate::shutdown::Shutdown;

/// For a machine that has only some of a job's members. The scheduler names those that are missing.
pub fn describe_wait(cluster: &ClusterSettings) -> String {
    format!(
        "waiting for the scheduler at {} to run the job; it shows the progress",
        cluster.scheduler
    )
}

#[derive(Clone, Copy)]
pub struct Supervisor<'a> {
    pub run: &'a Path,
    /// The resolved settings, which every child reads.
    pub config: &'a Path,
    pub cluster: &'a ClusterSettings,
    pub shutdown: &'a Shutdown,
}

impl Supervisor<'_> {
    /// Fails if the job needs MPI or `mpirun`, and they are missing.
    pub fn check_tools(cluster: &ClusterSettings) -> Result<()> {
        // The path is noted now, before an upgrade can replace the file.
        let _ = crate::program::words();
        let has_ranks = cluster.mode.uses_mpi() && cluster.launch.workers > 0;
        if has_ranks {
            sparsemill_collective::check_built()?;
        }
        if has_ranks || cluster.has_other_hosts() { mpirun::check_can_run() } else { Ok(()) }
    }

    /// Each start of the processes is shown by a `new_view`.
    pub fn run(self, new_view: impl Fn() -> JobView) -> Result<()> {
        let (children, max_restarts) = (Children::new(self.shutdown), self.cluster.max_restarts);
        let (mut notes, mut restarts) = (HashSet::new(), 0);
        self.shutdown.on_signal(drop);
        if !self.cluster.launch.scheduler {
            console::note(describe_wait(self.cluster));
        }
        loop {
            let mut attempt = Attempt::new(self, &children, &mut notes, restarts);
            let Err(cause) = attempt.run(&mut new_view()) else { return Ok(()) };
            restarts = attempt.restarts;
            children.end_all();
            // Processes that are started elsewhere and never came will not come for a second try.
            let can_restart = cause.kind == FailureKind::Peer
                && (attempt.has_assembled || !self.cluster.is_partly_launched());
            if let Some(signal) = self.shutdown.signal().filter(|_| can_restart) {
                return Err(signal.stopped(format_args!(", with no new checkpoint, as {cause}")));
            } else if !can_restart || max_restarts == 0 {
                return Err(cause);
            } else if restarts == max_restarts {
                return Err(Failure::run(format!(
                    "{cause}; the job has used up cluster.max_restarts, {max_restarts}, and \
                     --resume goes on with it"
                )));
            }
            restarts += 1;
            console::warn(&cause);
            console::note(format_args!("Restarting the job ({restarts} of {max_restarts})"));
            if self.cluster.launch.scheduler {
                run_folder::remove_transient_files(self.run);
            }
        }
    }
}
