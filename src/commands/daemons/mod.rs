//! The scheduler, the server and the worker as processes: started by `train`, by hand, or as the
//! tasks of a launcher.

mod scheduler;
mod server;
mod stage;
mod worker;

use std::path::Path;

use sparsemill_collective::Session;
use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::random::unique_number;
use sparsemill_core::settings::{
    CheckpointSettings, ClusterSettings, FIRST_LATER_STAGE, Interval, Settings,
};
use sparsemill_core::{Failure, Notice, Result, tasks};
use sparsemill_proto::prometheus::{self, Metric};
use sparsemill_proto::{Access, JoinRequest, Member, is_beyond_loopback, transport};
use tokio::runtime::Runtime;

use crate::cli::DaemonArgs;
use crate::commands::defaults::{Job, Purpose};
use crate::shutdown::Shutdown;
use crate::supervisor_link::{self, SupervisorMessage};
use crate::{addresses, console, logging, run_folder, token, variable};

struct Daemon<'a> {
    args: &'a DaemonArgs,
    settings: Settings,
    /// The line that says which defaults apply, unless `train` has shown it.
    defaults: Option<Notice>,
    cluster: ClusterSettings,
    access: Access,
    rank: Option<u32>,
    /// Whether stderr is shared with other processes, as under a launcher.
    shares_stderr: bool,
    shutdown: &'a Shutdown,
}

/// The role that ps-lite's `DMLC_ROLE` gives this process, if it is set.
pub fn role_from_env() -> Result<Option<Role>> {
    let find = |name: String| {
        Role::DAEMONS.into_iter().find(|role| role.to_string() == name).ok_or_else(|| {
            Failure::input(format!(
                "DMLC_ROLE is {name}, but it must be scheduler, server or worker"
            ))
        })
    };
    variable("DMLC_ROLE").map(find).transpose()
}

pub fn run_as(role: Role, args: &DaemonArgs, shutdown: &Shutdown) -> Result<()> {
    if let Some(named) = role_from_env()?.filter(|&named| named != role) {
        return Err(Failure::input(format!(
            "DMLC_ROLE is {named}, but this is a {role}; unset it"
        )));
    }
    let mut daemon = Daemon::read(args, shutdown)?;
    let role = match args.stage {
        Some(_) if role != Role::Worker => {
            return Err(Failure::input("only a worker belongs to a stage; leave out --stage"));
        }
        Some(number @ FIRST_LATER_STAGE..) => Role::Stage(number),
        _ => role,
    };
    let is_rank = role == Role::Worker && daemon.cluster.mode.uses_mpi();
    if !args.supervised && !daemon.cluster.scheduler_has_port() {
        return Err(Failure::input(
            "processes started by hand need a scheduler port other than 0; set cluster.scheduler, such as to 127.0.0.1:7070",
        ));
    }
    daemon.shares_stderr = role != Role::Scheduler && (is_rank || args.rank.is_none());
    daemon.run(role, is_rank)
}

pub fn run_task(args: &DaemonArgs, shutdown: &Shutdown) -> Result<()> {
    if args.rank.is_some() || args.stage.is_some() || args.advertise.is_some() {
        return Err(Failure::input(
            "every task gets the same flags; leave out --rank, --stage and --advertise",
        ));
    }
    if let Some(role) = role_from_env()? {
        return run_as(role, args, shutdown);
    }
    let mut daemon = Daemon::read(args, shutdown)?;
    let NodeId { role, rank } = tasks::own_node(&daemon.cluster, variable)?;
    daemon.check_scheduler_is_not_loopback()?;
    (daemon.rank, daemon.shares_stderr) = (Some(rank), true);
    let uses_mpi = daemon.cluster.mode.uses_mpi();
    daemon.run(role, uses_mpi)
}

impl<'a> Daemon<'a> {
    fn read(args: &'a DaemonArgs, shutdown: &'a Shutdown) -> Result<Self> {
        let raw =
            args.job.read(Some(&args.out)).map_err(|failure| match &args.job.source.config {
                Some(file) if args.supervised && !file.exists() => {
                    run_folder::not_shared(&args.out)
                }
                _ => failure,
            })?;
        raw.notes.iter().filter(|_| !args.supervised).for_each(console::note);
        // The settings that `train` passes on are complete.
        let (settings, defaults) = match args.supervised {
            true => (raw.resolve()?, None),
            false => {
                let job = Job::resolve(raw, Purpose::TrainApart)?;
                (job.settings.clone(), Some(job.describe()))
            }
        };
        let cluster = settings.cluster.clone().ok_or_else(|| {
            Failure::input("the settings describe a local job, which has no daemons; set cluster.mode, or use `sparsemill train`")
        })?;
        if !args.supervised {
            run_folder::check_own(&args.out, true)?;
        }
        let access = Access::new(token::of_run(&args.out)?, &cluster.access)?;
        Ok(Self {
            args,
            settings,
            defaults,
            cluster,
            access,
            rank: args.rank,
            shares_stderr: false,
            shutdown,
        })
    }

    /// Every process of one `mpirun` starts MPI if any does, and the workers split off.
    fn run(mut self, role: Role, uses_mpi: bool) -> Result<()> {
        // The folder is created only now, so that bad usage leaves none behind.
        if !self.args.supervised {
            run_folder::create_for_daemon(&self.args.out)?;
        }
        // mpirun passes its stdin on to task 0 alone.
        if self.args.supervised
            && supervisor_link::mpirun_task_number().is_none_or(|task| task == 0)
        {
            self.shutdown.follow_supervisor();
        }
        if self.args.supervised && !self.cluster.launch.scheduler {
            supervisor_link::send_heartbeats(self.cluster.timeout)?;
        }
        let needs_no_token_file =
            self.cluster.access.allow_no_token || token::from_env()?.is_some();
        if !needs_no_token_file && self.is_on_loopback(role) {
            let token = token::find_or_make(&self.args.out)?;
            self.access = Access::new(Some(token), &self.cluster.access)?;
        }
        let shutdown = self.shutdown.clone();
        let start = || Session::start(self.cluster.timeout, move |failure| shutdown.fail(failure));
        let session = uses_mpi.then(start).transpose()?;
        let ranks =
            session.as_ref().and_then(|session| session.split_off_workers(role == Role::Worker));
        if role != Role::Scheduler && !self.cluster.scheduler_has_port() {
            self.cluster.scheduler =
                run_folder::wait_for_scheduler(&self.args.out, self.cluster.timeout)?;
        }
        match role {
            Role::Scheduler => scheduler::run(&self)?,
            Role::Server => server::run(&self)?,
            Role::Worker => worker::run(self, ranks)?,
            Role::Stage(number) => stage::run(&self, number)?,
        }
        session.into_iter().for_each(Session::finish);
        Ok(())
    }

    /// A token is made only on loopback, since other hosts need not share the run folder. A worker's
    /// own address does not count, as it listens only for health checks.
    fn is_on_loopback(&self, role: Role) -> bool {
        let listen = self.args.listen.iter().filter(|_| role != Role::Worker);
        let mut addresses = listen.chain([&self.cluster.scheduler]);
        addresses.all(|address| is_beyond_loopback(address) == Some(false))
    }

    fn check_scheduler_is_not_loopback(&self) -> Result<()> {
        let ClusterSettings { scheduler, timeout, .. } = &self.cluster;
        if tasks::span_hosts(variable)
            && addresses::resolve(scheduler, *timeout)?
                .iter()
                .all(|address| address.ip().is_loopback())
        {
            return Err(Failure::input(format!(
                "the tasks are on several hosts, but on this one cluster.scheduler, {scheduler}, is a \
                 loopback address; set it to an address at which the others reach the first task's host"
            )));
        }
        Ok(())
    }

    /// Serves Prometheus, if that is asked for, until the result is dropped. The processes that
    /// `train` starts share their settings, so they count up from the port.
    fn expose(
        &self,
        node: NodeId,
        measure: impl Fn() -> Vec<Metric> + Send + Sync + 'static,
    ) -> Result<Option<Runtime>> {
        let Some((host, port)) = self.cluster.metrics.as_ref().and_then(|at| at.rsplit_once(':'))
        else {
            return Ok(None);
        };
        let port: usize = port.parse().map_err(Failure::input)?;
        let place = tasks::nodes(&self.cluster).iter().position(|&other| other == node);
        let port = port + place.filter(|_| self.args.supervised && port != 0).unwrap_or(0);
        let listener =
            transport::listen(&format!("{host}:{port}"), "cluster.metrics", &self.access)?;
        prometheus::expose(listener, &self.access, measure).map(Some)
    }

    fn show_notices(&self, notes: Vec<Notice>) {
        for note in notes {
            tracing::info!("{note}");
            if self.args.supervised {
                supervisor_link::send(&SupervisorMessage::Note(note));
            }
        }
    }

    /// Worker 0 needs the run folder for the model, and every member needs it for checkpoints. With
    /// those in a bucket, worker 0 writes the model into its own.
    fn check_shared(&self, node: NodeId) -> Result<()> {
        let writes_model = node == NodeId { role: Role::Worker, rank: 0 };
        let CheckpointSettings { every, url, .. } = &self.settings.checkpoint;
        match url.is_none() && (writes_model || *every != Interval::Never) {
            true => run_folder::check_shared(&self.args.out, node),
            false => Ok(()),
        }
    }

    /// Returns whether it opened `file`. Under `train`, a process's own stderr is its log already.
    fn start_log(&self, file: &Path) -> Result<bool> {
        let needs_file = !self.args.supervised || self.shares_stderr;
        logging::start(
            needs_file.then(|| logging::open(file)).transpose()?,
            !(self.args.supervised && needs_file),
        );
        Ok(needs_file)
    }

    /// The log has a provisional name until the scheduler has confirmed a rank.
    fn join(&self, role: Role, address: String) -> Result<Member> {
        let provisional = logging::provisional_path(&self.args.out, String::from(role));
        let has_file = self.start_log(&provisional)?;
        let (settings, cluster) = (&self.settings, &self.cluster);
        let (rank, identity, shutdown) = (self.rank, unique_number(), self.shutdown.clone());
        let request = JoinRequest { role, rank, address, identity, settings, cluster };
        let member = Member::join(request, &self.access)?;
        self.shutdown.on_signal(member.stopper());
        member.on_failure(move |failure| shutdown.fail(failure));
        if self.args.supervised {
            supervisor_link::send(&SupervisorMessage::Joined);
        }
        let log = logging::path_of(&self.args.out, member.node);
        if has_file {
            let rename = |()| {
                std::fs::rename(&provisional, &log).map_err(|cause| Failure::writing(&log, cause))
            };
            logging::set_aside(&log).and_then(rename).map_err(|failure| member.fail(failure))?;
        }
        tracing::info!("joined as {}", member.node);
        Ok(member)
    }
}
