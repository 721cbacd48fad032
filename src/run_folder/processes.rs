//! `cluster.json`: the scheduler writes it, and by reading it the others find that they share the
//! run folder.

use std::fs;
use std::net::{TcpStream, ToSocketAddrs};
use std::path::Path;
use std::time::{Duration, Instant};

use sparsemill_core::node::NodeId;
use sparsemill_core::{Failure, Result};
use sparsemill_scheduler::Process;

use super::replace;

pub const CLUSTER_FILE: &str = "cluster.json";
/// How long a network file system gets to show a file that has been written.
const SHARING_DELAY: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(50);

pub fn list_processes(run: &Path, scheduler: &Process, members: &[Process]) -> Result<()> {
    let list = serde_json::json!(Vec::from_iter([scheduler].into_iter().chain(members)));
    replace(&run.join(CLUSTER_FILE), &format!("{list:#}\n"))
}

/// Empty unless a cluster is running.
pub fn read_processes(run: &Path) -> Vec<Process> {
    // Opening the folder makes NFS forget that a file was absent.
    let listed = fs::read_dir(run).and_then(|_| fs::read(run.join(CLUSTER_FILE)));
    serde_json::from_slice(&listed.unwrap_or_default()).unwrap_or_default()
}

/// Finds a scheduler that has picked its own port. One that does not answer is an earlier run's.
pub fn wait_for_scheduler(run: &Path, timeout: Duration) -> Result<String> {
    let answers = |process: &Process| {
        let mut found = process.address.to_socket_addrs().into_iter().flatten();
        found.any(|address| TcpStream::connect_timeout(&address, SHARING_DELAY).is_ok())
    };
    let scheduler = wait_for_process(run, timeout, |process| {
        process.node == NodeId::SCHEDULER && answers(process)
    });
    scheduler.map(|process| process.address).ok_or_else(|| {
        Failure::peer(format!(
            "no scheduler that answers has appeared in {} within cluster.timeout; put the run folder \
             on a file system that all hosts share, or give cluster.scheduler a port",
            run.join(CLUSTER_FILE).display()
        ))
    })
}

/// Fails unless this process, which has joined as `node`, sees the folder that the scheduler writes.
pub fn check_shared(run: &Path, node: NodeId) -> Result<()> {
    let is_own = |process: &Process| (process.node, process.pid) == (node, std::process::id());
    wait_for_process(run, SHARING_DELAY, is_own).map(drop).ok_or_else(|| not_shared(run))
}

pub fn not_shared(run: &Path) -> Failure {
    Failure::input(format!(
        "on this host {} is not the job's run folder; give the same --out, on a file system that the \
         hosts share, or set checkpoint.url, or set checkpoint.every to never, so that only worker 0 \
             needs it",
        run.display()
    ))
}

fn wait_for_process(
    run: &Path,
    timeout: Duration,
    is_wanted: impl Fn(&Process) -> bool,
) -> Option<Process> {
    let deadline = Instant::now() + timeout;
    while Instant::now() < deadline {
        if let Some(found) = read_processes(run).into_iter().find(&is_wanted) {
            return Some(found);
        }
        std::thread::sleep(POLL);
    }
    None
}
