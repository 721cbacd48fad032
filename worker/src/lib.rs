//! The training loop. It is the same in every mode; modes differ in where the weights live
//! ([`Home`]), in what computes, and in whom the worker meets at a barrier ([`Peers`]).
#![doc(hidden)]

mod compute;
mod gpu_ranks;
mod home;
mod layout;
mod pace;
mod remote;
mod replicas;
mod steps;
mod trainer;

use std::path::Path;
use std::rc::Rc;

use sparsemill_collective::Ranks;
use sparsemill_core::Failure;
use sparsemill_core::job::Report;
use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_cuda::Network;
use sparsemill_datasets::Dataset;
use sparsemill_kernels::SimdLevel;
use sparsemill_model::table_specs;
use sparsemill_proto::Member;

use crate::compute::{CpuCompute, GpuCompute};
pub use crate::gpu_ranks::connect as connect_gpus;
pub use crate::home::{CacheRules, GpuRanks, Home, Partners, Placement};
pub use crate::layout::Layout;
pub use crate::remote::{Contact, Remote};
use crate::steps::{Fed, Replayed};
use crate::trainer::{Rig, Trainer};

/// Everything that a worker needs to know.
#[derive(Clone, Copy)]
pub struct Assignment<'a> {
    pub settings: &'a Settings,
    pub data: &'a Dataset,
    pub level: SimdLevel,
    pub rank: u32,
    /// How many workers share this machine's cores and memory.
    pub workers_here: usize,
}

/// What a worker computes on, with its link to the other ranks in the modes that have ranks.
pub enum Engine {
    Cpu(Option<Rc<Ranks>>),
    Gpu(Box<Network>, Option<GpuRanks>),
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
pub fn train_alone(
    assignment: Assignment,
    engine: Engine,
    run_folder: &Path,
    peers: &mut dyn Peers,
) -> Result<(), Failure> {
    train(assignment, engine, None, run_folder, peers)
}

/// Trains as one worker of a cluster. Only worker 0 writes to `run_folder`.
pub fn train_in_cluster(
    assignment: Assignment,
    engine: Engine,
    run_folder: &Path,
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
    let connect = || Remote::connect(contact, &specs, cluster.sharding, cluster.consistency);
    let remote = (cluster.servers > 0).then(connect).transpose()?;
    train(assignment, engine, remote, run_folder, &mut member)
}

fn train(
    assignment: Assignment,
    engine: Engine,
    remote: Option<Remote>,
    run_folder: &Path,
    peers: &mut dyn Peers,
) -> Result<(), Failure> {
    let Assignment { settings, data, level, rank, workers_here } = assignment;
    let layout = Layout::new(settings, data, rank, workers_here);
    tracing::info!("{layout}");
    let (network, ranks) = match engine {
        Engine::Gpu(network, ranks) => (*network, ranks),
        Engine::Cpu(ranks) => {
            let compute = CpuCompute::new(level, settings, layout.threads);
            let partners = Partners { remote, group: ranks.map(|ranks| ranks as _) };
            let rig = Rig::new(assignment, &layout, compute, partners)?;
            return Trainer::new(assignment, &layout, Fed::new(settings, &rig), rig)?
                .run(run_folder, peers);
        }
    };
    let partners = Partners { remote, group: ranks.map(|ranks| Rc::new(ranks) as _) };
    let rig = Rig::new(assignment, &layout, GpuCompute::new(network), partners)?;
    match settings.cluster {
        Some(_) => {
            Trainer::new(assignment, &layout, Fed::new(settings, &rig), rig)?.run(run_folder, peers)
        }
        None => Trainer::new(assignment, &layout, Replayed::new(assignment, &rig)?, rig)?
            .run(run_folder, peers),
    }
}
