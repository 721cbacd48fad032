//! The scheduler, the server and the worker as processes.

use std::net::TcpListener;

use sparsemill_core::job::{Role, Seat};
use sparsemill_core::settings::{ClusterSettings, RawSettings, Settings};
use sparsemill_core::{Failure, machine};
use sparsemill_kernels::SimdLevel;
use sparsemill_proto::{Application, Member, transport};
use sparsemill_scheduler::{Event, Process};
use sparsemill_server::JobIdentity;
use sparsemill_worker::{Assignment, train_with_servers};

use super::load_data;
use crate::cli::DaemonArgs;
use crate::console::{self, JobView};
use crate::device::{self, Choice};
use crate::ending::Ending;
use crate::plan::describe_mode;
use crate::run_folder::{self, Recorder};
use crate::uplink::{self, Uplink};
use crate::{logging, relay};

pub fn scheduler(args: &DaemonArgs, ending: &Ending) -> Result<(), Failure> {
    if args.rank.is_some_and(|rank| rank != 0) {
        return Err(Failure::input("a job has one scheduler; leave out --rank"));
    }
    let (settings, cluster) = read_settings(args)?;
    let (listener, address) = match &args.listen {
        Some(address) => listen(address, "--listen", args)?,
        None => listen(&cluster.scheduler, "cluster.scheduler", args)?,
    };
    if args.supervised {
        logging::start(None, true);
        run_folder::tidy_before_exit(&args.out, ending);
        uplink::send(&Uplink::Listening(address.clone()));
    } else {
        run_folder::claim(&args.out, &settings, ending)?;
        logging::start(Some(logging::open(&logging::path_of(&args.out, Seat::SCHEDULER))?), true);
        console::note(describe_mode(&settings));
    }
    tracing::info!("the scheduler listens at {address}");
    let own = Process { seat: Seat::SCHEDULER, pid: std::process::id(), address };
    let (mut recorder, mut view) =
        (Recorder::new(&args.out, Some(own))?, JobView::new(settings.train.epochs));
    let show = |event: Event| {
        if args.supervised {
            uplink::send(&Uplink::Event(event));
            return Ok(());
        }
        view.show(&event)
    };
    relay::run(show, |relay| {
        sparsemill_scheduler::serve(listener, &settings, &cluster, &mut |event| {
            recorder.record(&event).map(|()| relay(event))
        })
    })
}

pub fn server(args: &DaemonArgs) -> Result<(), Failure> {
    let ((settings, cluster), level) = (read_settings(args)?, SimdLevel::from_env()?);
    let (listener, address) =
        listen(args.listen.as_deref().unwrap_or("127.0.0.1:0"), "--listen", args)?;
    if address.parse::<std::net::SocketAddr>().is_ok_and(|address| address.ip().is_unspecified()) {
        return Err(Failure::input(format!(
            "workers cannot connect to {address}; add --advertise HOST:PORT"
        )));
    }
    let member = join(
        args,
        Application {
            role: Role::Server,
            rank: args.rank,
            address,
            settings: &settings,
            cluster: &cluster,
        },
    )?;
    let welcome = &member.welcome;
    let cores = machine::cores() as u32;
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

pub fn worker(args: &DaemonArgs, ending: &Ending) -> Result<(), Failure> {
    if args.listen.is_some() || args.advertise.is_some() {
        return Err(Failure::input(
            "a worker accepts no connections; leave out --listen and --advertise",
        ));
    }
    let ((mut settings, cluster), level) = (read_settings(args)?, SimdLevel::from_env()?);
    let member = join(
        args,
        Application {
            role: Role::Worker,
            rank: args.rank,
            address: String::new(),
            settings: &settings,
            cluster: &cluster,
        },
    )?;
    let ending = ending.clone();
    member.on_failure(move |failure| ending.fail(failure));
    let (rank, workers_here) = (member.seat.rank, member.welcome.workers_on_host as usize);
    // This folder may not be the one that the scheduler checked.
    let is_free = if rank == 0 { run_folder::check_no_model(&args.out) } else { Ok(()) };
    let trained = is_free.and_then(|()| load_data(&mut settings)).and_then(|data| {
        tracing::info!("{}", data.summary());
        let assignment = Assignment { settings: &settings, data: &data, level, rank, workers_here };
        let Choice { gpu, notes } = device::for_training(assignment, member.welcome.rank_on_host)?;
        for note in notes {
            tracing::info!("{note}");
            if args.supervised {
                uplink::send(&Uplink::Note(note));
            }
        }
        train_with_servers(assignment, gpu, &args.out, &cluster, &member)
    });
    // The scheduler takes an earlier exit for a death.
    trained.and_then(|()| member.wait_for_end()).map_err(|failure| member.fail(failure))
}

fn read_settings(args: &DaemonArgs) -> Result<(Settings, ClusterSettings), Failure> {
    let mut raw = RawSettings::default();
    raw.read_file(&args.config)?;
    args.overrides.apply(&mut raw)?;
    let (settings, file) = (raw.resolve()?, args.config.display());
    match settings.cluster.clone() {
        Some(cluster) if args.supervised || cluster.scheduler_has_port() => Ok((settings, cluster)),
        Some(_) => Err(Failure::input(format!(
            "{file}: processes started by hand need a scheduler port other than 0; set cluster.scheduler, such as to 127.0.0.1:7070"
        ))),
        None => Err(Failure::input(format!(
            "{file} describes a local job, which has no daemons; set cluster.mode to ps, or use `sparsemill train`"
        ))),
    }
}

/// Also returns the address to give to others.
fn listen(
    address: &str,
    setting: &str,
    args: &DaemonArgs,
) -> Result<(TcpListener, String), Failure> {
    let listener = transport::listen(address, setting)?;
    let bound = listener.local_addr().map_err(Failure::run)?;
    let advertised = args.advertise.as_ref().map_or(bound.to_string(), |address| {
        address
            .strip_suffix(":0")
            .map_or(address.clone(), |host| format!("{host}:{}", bound.port()))
    });
    Ok((listener, advertised))
}

/// Under `train`, stderr is the log. By hand, the log has the process id in its name until the
/// scheduler has confirmed a rank.
fn join(args: &DaemonArgs, application: Application) -> Result<Member, Failure> {
    let provisional =
        logging::path(&args.out, &format!("{}-pid{}", application.role, std::process::id()));
    logging::start(if args.supervised { None } else { Some(logging::open(&provisional)?) }, true);
    let member = Member::join(application)?;
    let log = logging::path_of(&args.out, member.seat);
    if !args.supervised && !log.exists() {
        std::fs::rename(&provisional, &log)
            .map_err(|cause| member.fail(Failure::writing(&log, cause)))?;
    }
    tracing::info!("joined as {}", member.seat);
    Ok(member)
}
