//! The process of a pipeline's later stage.

use sparsemill_core::node::Role;
use sparsemill_core::{Failure, Result};
use sparsemill_kernels::SimdLevel;
use sparsemill_ncf::pipeline::{StageAssignment, Upstream, run_stage};

use super::Daemon;
use crate::addresses::{self, BoundListener};
use crate::commands::device::{self, Choice};
use crate::memory;

pub fn run(daemon: &Daemon, number: u8) -> Result<()> {
    memory::end_when_exhausted(daemon.shutdown);
    let (Daemon { args, settings, cluster, access, .. }, level) = (daemon, SimdLevel::from_env()?);
    let stage = cluster.stage(number).ok_or_else(|| {
        Failure::input(format!("the job has no stage {number}; in cluster.mode pipeline, cluster.stages lists those from 2 on"))
    })?;
    let BoundListener { listener, advertised } = addresses::of_server(args, cluster, access)?;
    let member = &daemon.join(Role::Stage(number), advertised)?;
    let serve = || {
        let _metrics = daemon.expose(member.node, Vec::new)?;
        let upstream = Upstream::serve(listener, settings, (cluster, stage), (member, access))?;
        let threads = settings.training_threads(member.welcome.workers_on_host as usize);
        let assignment = StageAssignment { settings, cluster, stage, level, threads };
        let Choice { engine, notes } = device::for_stage(assignment, member.welcome.rank_on_host)?;
        daemon.show_notices(notes);
        run_stage(assignment, (engine, upstream), &args.out, (member, access))
    };
    serve().map_err(|failure| member.fail(failure))
}
