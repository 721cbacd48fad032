//! `sparsemill doctor`.

mod check;
mod jobs;
mod nccl;
mod report;
mod runner;
mod start_up;
mod subprocess;
mod survey;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sparsemill_core::{Failure, Result};

use self::check::Check;
pub use self::start_up::{StartUp, select_here};
use crate::cli::DoctorArgs;
use crate::families;
use crate::shutdown::Shutdown;

/// What a child process is asked to do.
#[derive(Serialize, Deserialize)]
enum Task {
    Survey { part: String },
    Check { name: String, folder: PathBuf },
    NcclRank { rank: u32, folder: PathBuf },
    StartUp(StartUp),
}

/// In the order in which they run, which has the measurements of speed last.
fn checks(is_full: bool) -> Vec<Check> {
    let of_families = families::ALL.iter().flat_map(|family| family.gpu_checks());
    let mut checks =
        Vec::from_iter(check::of_shared_kernels().into_iter().chain(of_families).map(Check::from));
    checks.extend(jobs::checks().into_iter().chain([nccl::check()]).filter(|_| is_full));
    checks.sort_by_key(|check| check.name.starts_with("speed/"));
    checks
}

pub fn run(args: &DoctorArgs, shutdown: &Shutdown) -> Result<()> {
    match args {
        DoctorArgs { task: true, .. } => subprocess::serve(perform),
        DoctorArgs { gpu: false, .. } => survey::show(),
        _ => runner::run(args, chosen_checks(args)?, shutdown),
    }
}

fn chosen_checks(DoctorArgs { full, only, .. }: &DoctorArgs) -> Result<Vec<Check>> {
    let mut chosen = checks(*full || !only.is_empty());
    let names = Vec::from_iter(chosen.iter().map(|check| check.name));
    if let Some(start) = only.iter().find(|&start| !names.iter().any(|n| n.starts_with(start))) {
        let names = names.join(", ");
        return Err(Failure::input(format!("--only {start} names no check; there are {names}")));
    }
    chosen
        .retain(|check| only.is_empty() || only.iter().any(|start| check.name.starts_with(start)));
    Ok(chosen)
}

fn perform(task: Task) -> Result<()> {
    let unknown = |name| Failure::run(format!("this sparsemill does not know of {name}"));
    match task {
        Task::Survey { part } => {
            let found = survey::PARTS.iter().find(|known| known.name == part);
            let lines = (found.ok_or_else(|| unknown(&part))?.probe)()?;
            lines
                .into_iter()
                .try_for_each(|line| subprocess::send_finding(line, serde_json::json!({})))
        }
        Task::Check { name, folder } => {
            let found = checks(true).into_iter().find(|check| check.name == name);
            (found.ok_or_else(|| unknown(&name))?.run)(&folder)
        }
        Task::NcclRank { rank, folder } => nccl::run_rank(rank, &folder),
        Task::StartUp(start_up) => start_up.check(),
    }
}
