//! The training loop. It is the same in every mode; modes differ in where the weights live
//! ([`ParameterStore`]), in what computes, and in who gives the orders ([`Peers`]).
#![doc(hidden)]

mod compute;
mod debug;
mod gpu_ranks;
mod layout;
mod pace;
mod parameters;
mod pipeline;
mod remote;
mod replicas;
mod steps;
mod trainer;
mod waiter;

use std::path::Path;
use std::rc::Rc;

use sparsemill_collective::Ranks;
use sparsemill_core::Failure;
use sparsemill_core::job::{NodeId, Role};
use sparsemill_core::orders::{Order, Report};
use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_cuda::Network;
use sparsemill_datasets::Dataset;
use sparsemill_kernels::SimdLevel;
use sparsemill_model::table_specs;
use sparsemill_proto::{Access, Member};

use crate::compute::{Compute, CpuCompute, GpuCompute, StagedCompute};
pub use crate::gpu_ranks::connect as connect_gpus;
pub use crate::layout::Layout;
pub use crate::parameters::{CacheRules, GpuRanks, ParameterStore, Partners, Placement};
use crate::pipeline::Downstream;
pub use crate::pipeline::{StageAssignment, Upstream, run_stage};
pub use crate::remote::{Contact, ServerClient};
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

impl Assignment<'_> {
    fn node(&self) -> NodeId {
        NodeId { role: Role::Worker, rank: self.rank }
    }
}

/// What a worker computes on, with its link to the other ranks in the modes that have ranks.
pub enum Engine {
    Cpu(Option<Rc<Ranks>>),
    Gpu(Box<Network>, Option<GpuRanks>),
}

/// The rest of the job, as a worker sees it. A failure of either call stops the worker.
pub trait Peers {
    /// Answers the last order, and waits for the next.
    fn meet(&mut self, report: Report) -> Result<Order, Failure>;

    /// Asks to go on to `steps` of the epoch's steps, and returns how far the worker may go.
    /// `samples` are its samples of the epoch so far.
    fn claim(&mut self, steps: u64, samples: u64) -> Result<u64, Failure>;
}

impl Peers for &Member {
    fn meet(&mut self, report: Report) -> Result<Order, Failure> {
        self.report(&report);
        self.next_order()
    }

    fn claim(&mut self, steps: u64, samples: u64) -> Result<u64, Failure> {
        Member::claim(self, steps, samples)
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

/// Trains as one worker of a cluster.
pub fn train_in_cluster(
    assignment: Assignment,
    engine: Engine,
    run_folder: &Path,
    cluster: &ClusterSettings,
    (mut member, access): (&Member, Access),
) -> Result<(), Failure> {
    let contact = Contact::of_servers(member, cluster, &access);
    let specs = table_specs(assignment.settings);
    let connect = || ServerClient::connect(contact, &specs, cluster.sharding, cluster.consistency);
    let remote = (cluster.servers > 0).then(connect).transpose()?;
    let Some(next) = cluster.stages.first() else {
        return train(assignment, engine, remote, run_folder, &mut member);
    };
    let Assignment { rank, level, .. } = assignment;
    let compute = StagedCompute::new(
        Downstream::new(next, &[rank], cluster, (member, &access))?,
        rank,
        level,
    );
    feed(
        assignment,
        &Layout::of(assignment),
        compute,
        Partners { remote, group: None },
        (run_folder, &mut member),
    )
}

fn train(
    assignment: Assignment,
    engine: Engine,
    remote: Option<ServerClient>,
    run_folder: &Path,
    peers: &mut dyn Peers,
) -> Result<(), Failure> {
    let (Assignment { settings, level, .. }, layout) = (assignment, Layout::of(assignment));
    match engine {
        Engine::Cpu(ranks) => {
            let partners = Partners { remote, group: ranks.map(|ranks| ranks as _) };
            feed(
                assignment,
                &layout,
                CpuCompute::new(level, settings, layout.threads),
                partners,
                (run_folder, peers),
            )
        }
        Engine::Gpu(network, ranks) if settings.cluster.is_some() => {
            let partners = Partners { remote, group: ranks.map(|ranks| Rc::new(ranks) as _) };
            feed(assignment, &layout, GpuCompute::new(*network), partners, (run_folder, peers))
        }
        Engine::Gpu(network, _) => {
            let rig =
                Rig::new(assignment, &layout, GpuCompute::new(*network), Partners::default())?;
            Trainer::new(assignment, &layout, Replayed::new(assignment, &rig)?, rig)?
                .run(run_folder, peers)
        }
    }
}

/// Trains with steps that the host samples.
fn feed<C: Compute>(
    assignment: Assignment,
    layout: &Layout,
    compute: C,
    partners: Partners<C::Slab>,
    (run_folder, peers): (&Path, &mut dyn Peers),
) -> Result<(), Failure> {
    let rig = Rig::new(assignment, layout, compute, partners)?;
    Trainer::new(assignment, layout, Fed::new(assignment.settings, &rig), rig)?
        .run(run_folder, peers)
}
