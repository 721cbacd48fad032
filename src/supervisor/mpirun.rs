//! Open MPI's `mpirun`: its command lines, and what it says of a failure.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use sparsemill_core::settings::{ClusterSettings, Host};
use sparsemill_core::{Failure, Result, machine};

use crate::supervisor_link;

/// Prefixes of the variables that tasks on other hosts need, besides those that lead to CUDA's
/// libraries.
const FORWARDED: [&str; 3] = ["SPARSEMILL_", "NCCL_", "DMLC_INTERFACE"];
/// Prefixes of the variables from which `mpirun` learns a batch system's allocation.
const ALLOCATION: [&str; 4] = ["SLURM_", "PBS_", "LSB_", "PE_HOSTFILE"];
const GET_OPEN_MPI: &str = "install Open MPI, such as with `apt install openmpi-bin`";

/// The `mpirun` on the `PATH` and its major version, if it is Open MPI's.
static OPEN_MPI: LazyLock<Result<(PathBuf, u32)>> = LazyLock::new(|| {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|folder| folder.join("mpirun")).find(|at| at.is_file());
    let found = found
        .ok_or_else(|| Failure::input(format!("mpirun is not on the PATH; {GET_OPEN_MPI}")))?;
    let major = sparsemill_collective::open_mpi_version(&found).map_err(|problem| {
        Failure::input(format!(
            "{} {problem}; {GET_OPEN_MPI}, and put its mpirun first on the PATH",
            found.display()
        ))
    })?;
    Ok((found, major))
});

/// The `mpirun` on the `PATH`, if it can start this program as MPI ranks.
pub fn find() -> Result<PathBuf> {
    let (found, major) = OPEN_MPI.clone()?;
    sparsemill_collective::check_starts_ranks(major).map_err(|problem| {
        Failure::input(format!(
            "{} {problem}; put that Open MPI's mpirun first on the PATH, or build sparsemill with this one",
            found.display()
        ))
    })?;
    Ok(found)
}

/// Fails where `mpirun` could not be run, as it cannot under another.
pub fn check_can_run() -> Result<()> {
    if supervisor_link::mpirun_task_number().is_some() {
        return Err(Failure::input(
            "`train` starts mpirun itself; run it alone, or have mpirun run `sparsemill task` or `sparsemill-worker`",
        ));
    }
    OPEN_MPI.clone().map(drop)
}

/// The task that a signal ended, and that signal, if `mpirun`'s messages name one. A killed task
/// reports nothing itself, and `mpirun` names it only in this sentence.
/// Open MPI 5 wraps the sentence, at a place that depends on the host's name.
pub fn killed_task(messages: &str) -> Option<(usize, String)> {
    let unwrapped = Vec::from_iter(messages.split_whitespace()).join(" ");
    unwrapped.split("noticed that process rank ").skip(1).find_map(|sentence| {
        let (task, rest) = sentence.split_once(' ')?;
        let signal = rest.split_once(" exited on ")?.1.split_inclusive(')').next()?;
        Some((task.parse().ok()?, signal.into()))
    })
}

/// Runs `program` once for each worker, on this machine.
pub fn of_workers(cluster: &ClusterSettings, program: &[OsString]) -> Result<Command> {
    let mut command = start(cluster)?;
    // mpirun would spread the ranks over a batch job's nodes, or those of its default host file.
    for name in variables_starting_with(&ALLOCATION) {
        command.env_remove(name);
    }
    command.args(["--host", &format!("localhost:{}", cluster.workers)]);
    // The ranks use shared memory and loopback. mpirun itself still listens on every interface.
    prefer(
        &mut command,
        &[
            ("OMPI_MCA_pml", "ob1"),
            ("OMPI_MCA_btl", "self,vader"),
            ("OMPI_MCA_oob_tcp_if_include", "lo"),
            ("NCCL_SOCKET_IFNAME", "lo"),
        ],
    );
    // A waiting rank spins, and mpirun does not know that the servers need cores too.
    if (cluster.workers + cluster.servers) as usize > machine::cores() {
        prefer(&mut command, &[("OMPI_MCA_mpi_yield_when_idle", "1")]);
    }
    command.args(["-np", &cluster.workers.to_string()]).args(program);
    Ok(command)
}

/// Runs `program` once for each process of the job, in the order of [`sparsemill_core::tasks::nodes`].
pub fn of_hosts(cluster: &ClusterSettings, program: &[OsString]) -> Result<Command> {
    let mut command = start(cluster)?;
    let for_cuda = sparsemill_cuda::search_variables().filter(|name| env::var_os(name).is_some());
    let names = variables_starting_with(&FORWARDED).chain(for_cuda.map(OsString::from));
    let exports = Vec::from_iter(names.flat_map(|name| ["-x".into(), name]));
    for (index, Host { host, servers, workers, stages }) in cluster.hosts.iter().enumerate() {
        let tasks = u32::from(index == 0) + servers + workers + stages.len() as u32;
        if tasks > 0 {
            command.args((index > 0).then_some(":")).args(&exports);
            command
                .args(["--host", &format!("{host}:{tasks}"), "-np", &tasks.to_string()])
                .args(program);
        }
    }
    Ok(command)
}

/// Tasks are not bound to cores, since mpirun would pin all of a worker's threads to one.
fn start(cluster: &ClusterSettings) -> Result<Command> {
    let program = if cluster.mode.uses_mpi() { find()? } else { OPEN_MPI.clone()?.0 };
    let mut command = Command::new(program);
    command.args(["--bind-to", "none", "--oversubscribe"]);
    command.args(rustix::process::geteuid().is_root().then_some("--allow-run-as-root"));
    Ok(command)
}

fn variables_starting_with(starts: &[&str]) -> impl Iterator<Item = OsString> {
    let names = env::vars_os().map(|(name, _)| name);
    names.filter(|name| starts.iter().any(|start| name.to_string_lossy().starts_with(start)))
}

/// Sets each of the variables that is not set in the environment already.
pub fn prefer(command: &mut Command, variables: &[(&str, &str)]) {
    command.envs(variables.iter().copied().filter(|(name, _)| env::var_os(name).is_none()));
}
