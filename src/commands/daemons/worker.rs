//! A worker's process.

use std::rc::Rc;

use sparsemill_collective::Ranks;
use sparsemill_core::node::Role;
use sparsemill_core::{Failure, Result, machine};
use sparsemill_kernels::SimdLevel;
use sparsemill_proto::{Member, transport};
use sparsemill_worker::{Assignment, Engine, Layout, Worker};

use super::Daemon;
use crate::commands::device::{self, Choice};
use crate::commands::load_for_run;
use crate::plan::WAYS_TO_FIT;
use crate::{families, memory, run_folder};

pub fn run(mut daemon: Daemon, ranks: Option<Ranks>) -> Result<()> {
    if daemon.args.advertise.is_some() {
        return Err(Failure::input("no process connects to a worker; leave out --advertise"));
    }
    if let Some(ranks) = &ranks {
        daemon.rank = Some(rank_among(ranks, &daemon)?);
    }
    memory::end_when_exhausted(daemon.shutdown);
    let level = SimdLevel::from_env()?;
    let answer_probes = |address| transport::answer_probes(address, &daemon.access);
    let _probes = daemon.args.listen.as_deref().map(answer_probes).transpose()?;
    let member = daemon.join(Role::Worker, String::new())?;
    train(&daemon, level, ranks.map(Rc::new), &member).map_err(|failure| member.fail(failure))
}

fn rank_among(ranks: &Ranks, daemon: &Daemon) -> Result<u32> {
    let (rank, count, workers) =
        (ranks.rank() as u32, ranks.count() as u32, daemon.cluster.workers);
    if count != workers {
        return Err(Failure::input(format!(
            "cluster.workers is {workers}, but MPI has {count} of them; start them together, with \
             `mpirun -np {workers}` or `srun --mpi=pmix`"
        )));
    }
    match daemon.rank {
        Some(given) if given != rank => {
            Err(Failure::input("a worker's rank is MPI's; leave out --rank"))
        }
        _ => Ok(rank),
    }
}

fn train(
    daemon: &Daemon,
    level: SimdLevel,
    ranks: Option<Rc<Ranks>>,
    member: &Member,
) -> Result<()> {
    let _metrics = daemon.expose(member.node, member.gauges())?;
    daemon.check_shared(member.node)?;
    let (Daemon { args, access, .. }, mut settings) = (daemon, daemon.settings.clone());
    let (rank, workers_here) = (member.node.rank, member.welcome.workers_on_host as usize);
    let workload = match args.job.source.config.as_deref().filter(|_| args.supervised) {
        Some(config) => {
            families::of(&settings).load_snapshot(&settings, &run_folder::snapshot_of(config))?
        }
        None => {
            // One that replaces another joins a job that has a checkpoint.
            let resumes = args.job.resume || member.welcome.generation > 1;
            let workload = load_for_run(&mut settings, resumes.then_some(&args.out))?;
            run_folder::restrict(&args.out, &run_folder::inputs(&*workload))?;
            if rank == 0 {
                run_folder::merged::save(&args.out, &*workload)?;
            }
            workload
        }
    };
    workload.data().describe().iter().for_each(|line| tracing::info!("{line}"));
    let assignment = Assignment { model: &*workload, level, rank, workers_here };
    let Choice { engine, notes } =
        device::for_training(assignment, member.welcome.rank_on_host, ranks)?;
    if let Engine::Cpu(_) = engine {
        machine::check_fits(
            "its part of the job",
            Layout::of(assignment).memory_bytes(),
            WAYS_TO_FIT,
        )?;
    }
    daemon.show_notices(notes);
    let (scheduler, member) = (&mut { member }, Some((member, access)));
    let (run_folder, checkpoints) =
        (&*args.out, run_folder::checkpoints::open(&args.out, &settings)?);
    workload.train(
        Worker { assignment, run_folder, checkpoints, scheduler, member, transport: None },
        engine,
    )
}
