//! The training loop. It is the same in every mode; modes differ in where the weights live
//! (`home`) and in whom the worker meets at a barrier ([`Peers`]).
#![doc(hidden)]

mod home;
mod servers;
mod trainer;

use std::path::Path;
use std::time::Duration;

use sparsemill_core::Failure;
use sparsemill_core::job::Report;
use sparsemill_core::settings::{Consistency, Settings};
use sparsemill_datasets::Dataset;
use sparsemill_kernels::{SimdLevel, Team};
use sparsemill_proto::Member;

use crate::home::{LocalHome, RemoteHome};
use crate::servers::Servers;
use crate::trainer::Trainer;

/// Everything that a worker needs to know.
#[derive(Clone, Copy)]
pub struct Assignment<'a> {
    pub settings: &'a Settings,
    pub data: &'a Dataset,
    pub level: SimdLevel,
    pub threads: usize,
    pub rank: u32,
    /// Where worker 0 writes the model.
    pub run_folder: &'a Path,
}

/// The rest of the job, as a worker sees it. A failure of either call stops the worker.
pub trait Peers {
    /// Waits until every worker has reported.
    fn meet(&mut self, report: Report) -> Result<(), Failure>;

    /// Called after each step, with this worker's samples of the epoch so far.
    fn progress(&mut self, samples: u64) -> Result<(), Failure>;
}

impl Peers for &Member {
    fn meet(&mut self, report: Report) -> Result<(), Failure> {
        Member::meet(self, report)
    }

    fn progress(&mut self, samples: u64) -> Result<(), Failure> {
        Member::progress(self, samples)
    }
}

/// Trains with all weights in this process.
pub fn train_alone(assignment: Assignment, peers: &mut dyn Peers) -> Result<(), Failure> {
    let mut team = Team::new(assignment.threads)?;
    let home = LocalHome::new(assignment, &mut team)?;
    Trainer::new(assignment, team, home)?.run(peers)
}

/// Trains as one worker of a cluster.
pub fn train_with_servers(
    assignment: Assignment,
    mut member: &Member,
    consistency: Consistency,
    timeout: Duration,
) -> Result<(), Failure> {
    let home = RemoteHome::new(assignment, Servers::connect(member, timeout)?, consistency)?;
    Trainer::new(assignment, Team::new(assignment.threads)?, home)?.run(&mut member)
}
