//! A server's process.

use std::sync::Arc;

use indicatif::HumanBytes;
use sparsemill_core::node::Role;
use sparsemill_core::orders::Order;
use sparsemill_core::settings::{Consistency, Task};
use sparsemill_core::{Failure, Result, machine};
use sparsemill_datasets::DatasetLoader;
use sparsemill_datasets::graphs::{Graph, Parts};
use sparsemill_kernels::SimdLevel;
use sparsemill_proto::{Member, transport};
use sparsemill_server::{JobIdentity, RowStorage, Server, Share};
use sparsemill_store::disk::Folder;

use super::Daemon;
use crate::addresses::{self, BoundListener};
use crate::console::LoadingView;
use crate::run_folder;

pub fn run(daemon: &Daemon) -> Result<()> {
    let (cluster, level) = (&daemon.cluster, SimdLevel::from_env()?);
    let BoundListener { listener, advertised } =
        addresses::of_server(daemon.args, cluster, &daemon.access)?;
    let member = daemon.join(Role::Server, advertised)?;
    let (welcome, cores) = (&member.welcome, machine::cores() as u32);
    // Workers on this machine leave their cores idle whenever they wait for a reply, so each of their
    // requests may have a thread. The threads of a synchronous step spin, and so keep to a fair share.
    let threads = match cluster.consistency {
        Consistency::Bsp => cores / (welcome.servers_on_host + welcome.workers_on_host).max(1),
        _ => (cores / welcome.servers_on_host.max(1)).min(cluster.workers),
    };
    let threads = threads.max(1) as usize;
    // A pipeline's later stages take part in synchronous steps, and otherwise keep their own pace.
    let stages = cluster.whole().stages.len() as u32;
    let helpers = if cluster.consistency == Consistency::Bsp { 0 } else { stages };
    let job = JobIdentity {
        incarnation: welcome.incarnation,
        workers: cluster.workers + stages - helpers,
        helpers,
        is_replacement: welcome.generation > 1,
    };
    let disk = open_disk(daemon, &member).map_err(|failure| member.fail(failure))?;
    let storage = RowStorage { memory_bytes: cluster.server_memory, disk, is_saved: true, threads };
    let server = Arc::new(Server::new(job, level, storage));
    // A worker has several calls of the graph service under way, which any thread may take.
    let (has_graph, threads) =
        (daemon.settings.task == Task::Nodes, threads.min(cluster.workers as usize));
    let runtime = transport::runtime("server", if has_graph { threads } else { 1 })?;
    let shutdown = daemon.shutdown.clone();
    let (served, access) = (Arc::clone(&server), daemon.access.clone());
    let fail = move |end: Result<()>| end.map_err(|failure| shutdown.fail(failure));
    let loaded = if has_graph {
        let (serving, loader) = sparsemill_server::serve_with_graph(listener, served, access);
        runtime.spawn(async move { fail(serving.await) });
        load_parts(daemon, member.node.rank).map(|parts| loader.finish(parts))
    } else {
        let serving = sparsemill_server::serve_workers(listener, served, (access, threads));
        runtime.spawn(async move { fail(serving.await) });
        Ok(())
    };
    let end = loaded.and_then(|()| follow_orders(daemon, &member, &server));
    // Waiting for requests in progress would only delay the exit.
    runtime.shutdown_background();
    end.map_err(|failure| member.fail(failure))
}

fn open_disk(daemon: &Daemon, member: &Member) -> Result<Option<Folder>> {
    let Some(path) = daemon.settings.tables.disk.clone() else { return Ok(None) };
    let folder = Folder::open(path, &member.node.label())?;
    let own = folder.clone();
    daemon.shutdown.before_exit(move || own.remove_files());
    Ok(Some(folder))
}

/// This server's parts of the job's graph.
fn load_parts(Daemon { args, settings, cluster, .. }: &Daemon, rank: u32) -> Result<Parts> {
    let graph = match args.job.source.config.as_deref().filter(|_| args.supervised) {
        Some(config) => Graph::open_snapshot(&run_folder::snapshot_of(config), &settings.data)?,
        None => DatasetLoader::from_env().open_graph(
            &settings.data,
            settings.graph_parts(),
            &LoadingView::default(),
        )?,
    };
    let (rank, servers) = (rank as usize, cluster.servers as usize);
    let bytes = graph.part_bytes().iter().skip(rank).step_by(servers).sum();
    if let Some(limit) = cluster.server_memory.filter(|&limit| bytes > limit) {
        return Err(Failure::input(format!(
            "its part of the graph takes {}, and cluster.server_memory is {}; raise that, or add servers",
            HumanBytes(bytes),
            HumanBytes(limit)
        )));
    }
    tracing::info!("loading {} of the graph", HumanBytes(bytes));
    Ok(graph.load_parts((rank, servers))?)
}

fn follow_orders(daemon: &Daemon, member: &Member, server: &Arc<Server>) -> Result<()> {
    let measured = Arc::clone(server);
    let _metrics = daemon.expose(member.node, move || measured.gauges())?;
    daemon.check_shared(member.node)?;
    let checkpoints = run_folder::checkpoints::open(&daemon.args.out, &daemon.settings)?;
    let share = Share { sharding: daemon.cluster.sharding, rank: member.node.rank as usize };
    while let order @ (Order::Save { .. } | Order::Restore { .. }) = member.next_order()? {
        let (report, draft) = server.carry_out(&order, &checkpoints, share)?;
        draft.into_iter().for_each(|draft| member.persist(draft));
        member.report(&report);
    }
    Ok(())
}
