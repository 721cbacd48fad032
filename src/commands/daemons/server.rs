//! A server's process.

use sparsemill_core::job::Role;
use sparsemill_core::{Failure, machine};
use sparsemill_kernels::SimdLevel;
use sparsemill_proto::transport;
use sparsemill_server::JobIdentity;

use super::Daemon;
use crate::addresses::{self, Door};

pub fn run(daemon: &Daemon) -> Result<(), Failure> {
    let (cluster, level) = (&daemon.cluster, SimdLevel::from_env()?);
    let Door { listener, advertised } = addresses::of_server(daemon.args, cluster)?;
    let member = daemon.join(Role::Server, advertised)?;
    let (welcome, cores) = (&member.welcome, machine::cores() as u32);
    let threads = (cores / (welcome.servers_on_host + welcome.workers_on_host).max(1))
        .clamp(1, cluster.workers);
    let job = JobIdentity { incarnation: welcome.incarnation, workers: cluster.workers };
    let runtime = transport::runtime("server", threads as usize)?;
    let end = runtime.block_on(async {
        tokio::select! {
            end = member.ended() => end,
            end = tokio::spawn(sparsemill_server::serve(listener, job, level)) => end.map_err(Failure::run)?,
        }
    });
    // Waiting for requests in progress would only delay the exit.
    runtime.shutdown_background();
    end.map_err(|failure| member.fail(failure))
}
