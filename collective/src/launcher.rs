//! Checks that an `mpirun` can start a job. Each error completes a sentence that begins with the
//! program's path.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use process_control::{ChildExt, Control};

use crate::World;

const VERSION_TIMEOUT: Duration = Duration::from_secs(30);

/// Its major version, if it is Open MPI's. The others take different flags.
pub fn open_mpi_version(mpirun: &Path) -> Result<u32, String> {
    let mut command = Command::new(mpirun);
    command.arg("--version").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let output = command.spawn().and_then(|child| {
        child.controlled_with_output().time_limit(VERSION_TIMEOUT).terminate_for_timeout().wait()
    });
    let output = output.map_err(|cause| format!("cannot be run ({cause})"))?;
    let output = output.ok_or("does not answer `--version`")?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let first_line = text.lines().find(|line| line.contains(char::is_alphabetic));
    let answer = format!("`--version` gives {:?}", first_line.unwrap_or_default().trim());
    match (output.status.success(), major_after("(Open MPI) ", &text)) {
        (true, Some(major)) => Ok(major),
        (true, None) => Err(format!("is not Open MPI's ({answer})")),
        (false, _) => Err(format!("does not work ({answer})")),
    }
}

/// A library that does not know its launcher starts each rank as a job of its own. Open MPI 5's
/// library runs under version 4's `mpirun`, but not the other way round.
pub fn check_starts_ranks(mpirun_major: u32) -> Result<(), String> {
    match World::library() {
        Some(library) if major_after("Open MPI v", &library) < Some(mpirun_major) => Err(format!(
            "is Open MPI {mpirun_major}'s, which cannot start the ranks of a program that uses {}",
            library.split([',', '\n']).next().unwrap_or_default()
        )),
        _ => Ok(()),
    }
}

fn major_after(name: &str, text: &str) -> Option<u32> {
    text.split_once(name)?.1.split_once('.')?.0.parse().ok()
}
