//! A server's process.

use std::sync::Arc;

use sparsemill_core::node::Role;
use sparsemill_core::orders::{Order, Report};
use sparsemill_core::settings::Consistency;
use sparsemill_core::{Result, machine};
use sparsemill_kernels::SimdLevel;
use sparsemill_proto::{Member, transport};
use sparsemill_server::{JobIdentity, Server};
use sparsemill_store::checkpoint;

use super::Daemon;
use crate::addresses::{self, BoundListener};

pub fn run(daemon: &Daemon) -> Result<()> {
    let (cluster, level) = (&daemon.cluster, SimdLevel::from_env()?);
    let BoundListener { listener, advertised } =
        addresses::of_server(daemon.args, cluster, &daemon.access)?;
    let member = daemon.join(Role::Server, advertised)?;
    let (welcome, cores) = (&member.welcome, machine::cores() as u32);
    let threads = (cores / (welcome.servers_on_host + welcome.workers_on_host).max(1))
        .clamp(1, cluster.workers);
    // A pipeline's later stages take part in synchronous steps, and otherwise keep their own pace.
    let stages = cluster.whole().stages.len() as u32;
    let helpers = if cluster.consistency == Consistency::Bsp { 0 } else { stages };
    let job = JobIdentity {
        incarnation: welcome.incarnation,
        workers: cluster.workers + stages - helpers,
        helpers,
    };
    let server = Arc::new(Server::new(job, level, cluster.server_memory));
    let (runtime, shutdown) =
        (transport::runtime("server", threads as usize)?, daemon.shutdown.clone());
    let serving = sparsemill_server::serve(listener, Arc::clone(&server), daemon.access.clone());
    runtime.spawn(async move { serving.await.map_err(|failure| shutdown.fail(failure)) });
    let end = follow_orders(daemon, &member, &server);
    // Waiting for requests in progress would only delay the exit.
    runtime.shutdown_background();
    end.map_err(|failure| member.fail(failure))
}

fn follow_orders(daemon: &Daemon, member: &Member, server: &Arc<Server>) -> Result<()> {
    let measured = Arc::clone(server);
    let _metrics = daemon.expose(member.node, move || measured.gauges())?;
    daemon.check_shared(member.node)?;
    while let Order::Save { folder } = member.next_order()? {
        let folder = checkpoint::folder_of(&daemon.args.out, &folder)?;
        member.report(&Report::Saved(server.save(&folder, member.node)?));
    }
    Ok(())
}
