//! The training loop. It is the same in every mode; modes differ in where the weights live
//! ([`Home`]) and in whom the worker meets at a barrier ([`Peers`]).
#![doc(hidden)]

mod feed;
mod home;
mod layout;
mod remote;
mod trainer;

use std::path::Path;

use sparsemill_core::Failure;
use sparsemill_core::job::Report;
use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_datasets::Dataset;
use sparsemill_kernels::{SimdLevel, Team};
use sparsemill_model::{DENSE, initial_dense, table_specs};
use sparsemill_proto::Member;

pub use crate::home::{CacheRules, Home, Placement};
pub use crate::layout::Layout;
pub use crate::remote::{Contact, Remote};
use crate::trainer::Trainer;

/// Everything that a worker needs to know.
#[derive(Clone, Copy)]
pub struct Assignment<'a> {
    pub settings: &'a Settings,
    pub data: &'a Dataset,
    pub level: SimdLevel,
    pub rank: u32,
    /// How many workers share this machine's cores and memory.
    pub workers_here: usize,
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
    train(assignment, None, peers)
}

/// Trains as one worker of a cluster.
pub fn train_with_servers(
    assignment: Assignment,
    cluster: &ClusterSettings,
    mut member: &Member,
) -> Result<(), Failure> {
    let ended = member.ended();
    let contact = Contact {
        addresses: member.welcome.servers.clone(),
        incarnation: member.welcome.incarnation,
        rank: member.seat.rank,
        timeout: cluster.timeout,
        job_failed: Box::pin(async {
            ended.await.err().unwrap_or(Failure::peer("the job is over"))
        }),
    };
    let specs = table_specs(assignment.settings);
    let remote = Remote::connect(contact, &specs, cluster.sharding, cluster.consistency)?;
    train(assignment, Some(remote), &mut member)
}

fn train(
    assignment: Assignment,
    remote: Option<Remote>,
    peers: &mut dyn Peers,
) -> Result<(), Failure> {
    let Assignment { settings, data, level, rank, workers_here, .. } = assignment;
    let layout = Layout::new(settings, data, rank, workers_here);
    tracing::info!("{layout}");
    let mut team = Team::new(layout.threads)?;
    let mut home =
        Home::new(table_specs(settings), layout.placements.clone(), remote, level, &mut team)?;
    if rank == 0 {
        home.assign(DENSE, &initial_dense(&settings.model.shape, settings.train.seed))?;
    }
    Trainer::new(assignment, &layout, team, home)?.run(peers)
}
