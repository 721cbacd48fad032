//! `sparsemill train`.

use std::path::{Path, PathBuf};

use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_core::{Notice, Result};
use sparsemill_family::Workload;
use sparsemill_kernels::SimdLevel;
use sparsemill_proto::Access;
use sparsemill_store::checkpoint::CheckpointDir;
use sparsemill_worker::{Assignment, Worker};

use super::local_scheduler::LocalScheduler;
use super::{daemons, load_workload};
use crate::cli::{DaemonArgs, TrainArgs};
use crate::commands::device::{self, Choice};
use crate::figures::Figures;
use crate::plan::{Plan, describe_mode};
use crate::run_folder::{self, earlier};
use crate::shutdown::Shutdown;
use crate::supervisor::Supervisor;
use crate::{console, logging, memory, profile, token};

pub fn run(args: &TrainArgs, shutdown: &Shutdown) -> Result<()> {
    let raw = args.job.read(args.out.as_deref())?;
    let (mut settings, level) = (raw.resolve()?, SimdLevel::from_env()?);
    if let Some(role) = daemons::role_from_env()?.filter(|_| !args.dry_run) {
        return daemons::run_as(role, &as_daemon(args, &settings), shutdown);
    }
    memory::end_when_exhausted(shutdown);
    raw.notes.iter().for_each(console::note);
    let own_folder = args.out.as_deref().filter(|_| owns_folder(&settings));
    args.out.iter().try_for_each(|run| run_folder::check_own(run, reads_token(&settings)))?;
    own_folder.iter().try_for_each(|run| run_folder::check_free(run, args.job.resume))?;
    if !args.dry_run {
        check_tools(&settings)?;
    }

    // Loading here reports bad data before any process starts, and leaves it cached for them.
    let workload = load_workload(&mut settings)?;
    if let Some(run) = own_folder.filter(|_| args.job.resume)
        && let Some(finished) = earlier::inspect(run, &settings, &workload.data_identity())?
        // Processes that are started elsewhere have to hear it from a scheduler.
        && !(args.dry_run || settings.cluster.as_ref().is_some_and(ClusterSettings::is_partly_launched))
    {
        console::note(finished);
        return name_model(run);
    }
    let (plan, remarks) = (Plan::new(&*workload, level)?, remarks(args, &*workload)?);
    if args.dry_run {
        remarks.iter().for_each(console::show);
        console::result_lines(format_args!(
            "{}# {}\n{plan}",
            settings.to_yaml()?,
            describe_mode(&settings)
        ))?;
        return plan.check_fits();
    }
    plan.check_fits()?;
    let Some(cluster) = &settings.cluster else {
        return train_here(args, &*workload, level, &remarks, shutdown);
    };
    let (run, config) = begin(args, &*workload, &remarks, shutdown)?;
    if cluster.launch.workers > 0 {
        run_folder::save_snapshot(&config, &*workload, shutdown)?;
    }
    drop(workload);
    // It has no way to give a token to processes that are started elsewhere.
    if !cluster.is_partly_launched() {
        token::make(&run)?;
    }
    let end = Supervisor { run: &run, config: &config, cluster, shutdown }
        .run(settings.train.epochs, Figures::of(&settings));
    if !owns_folder(&settings) {
        return end;
    }
    profile::conclude(&run, &settings, end).and_then(|()| name_model(&run))
}

/// What the user should know of the data and of the first weights, which this checks.
fn remarks(args: &TrainArgs, workload: &dyn Workload) -> Result<Vec<Notice>> {
    let resumed = args.out.as_deref().filter(|_| args.job.resume);
    let starts_fresh = resumed.map_or(Ok(true), |run| CheckpointDir::of(run).is_empty())?;
    Ok([workload.describe_data(), workload.check(!starts_fresh)?].concat())
}

/// The folder is the scheduler's, even if this machine shares it.
fn owns_folder(settings: &Settings) -> bool {
    settings.cluster.as_ref().is_none_or(|cluster| cluster.launch.scheduler)
}

/// Whether it takes the token that it finds in the folder, as the processes elsewhere do.
fn reads_token(settings: &Settings) -> bool {
    settings.cluster.as_ref().is_some_and(ClusterSettings::is_partly_launched)
}

/// Processes that are started apart have nothing but the scheduler's address in common to name a
/// folder by.
fn common_folder(args: &TrainArgs, settings: &Settings) -> PathBuf {
    let name = settings
        .cluster
        .as_ref()
        .map(|cluster| cluster.scheduler.replace(['[', ']'], "").replace(':', "-"));
    args.out.clone().unwrap_or_else(|| Path::new("runs").join(name.unwrap_or_default()))
}

/// With ps-lite, one program is every role.
fn as_daemon(args: &TrainArgs, settings: &Settings) -> DaemonArgs {
    DaemonArgs {
        out: common_folder(args, settings),
        job: args.job.clone(),
        rank: None,
        stage: None,
        listen: None,
        advertise: None,
        supervised: false,
    }
}

fn check_tools(settings: &Settings) -> Result<()> {
    if let Some(cluster) = &settings.cluster {
        Supervisor::check_tools(cluster)?;
        // Other hosts have their own files.
        if !cluster.has_other_hosts() {
            Access::new(token::from_env()?, &cluster.access)?;
        }
    }
    match &settings.cluster {
        Some(cluster) if cluster.has_other_hosts() => Ok(()),
        Some(cluster) if !cluster.stages.is_empty() => {
            let mut here =
                cluster.stages.iter().filter(|stage| cluster.launch.stages.contains(&stage.number));
            here.try_for_each(|stage| {
                let key = if stage.device.is_some() {
                    "a device in cluster.stages"
                } else {
                    "train.device"
                };
                sparsemill_cuda::check_available(key, stage.device.unwrap_or(settings.train.device))
            })
        }
        Some(cluster) if cluster.launch.workers == 0 => Ok(()),
        _ => sparsemill_cuda::check_available("train.device", settings.train.device),
    }
}

/// Returns the run folder, and the file in it that has the resolved settings.
fn begin(
    args: &TrainArgs,
    workload: &dyn Workload,
    remarks: &[Notice],
    shutdown: &Shutdown,
) -> Result<(PathBuf, PathBuf)> {
    let settings = workload.settings();
    let run = match &settings.cluster {
        Some(cluster) if cluster.is_partly_launched() => common_folder(args, settings),
        _ => args.out.clone().map_or_else(run_folder::create_new, Ok)?,
    };
    run_folder::create(&run, reads_token(settings), &run_folder::inputs(workload))?;
    let log = if owns_folder(settings) {
        run_folder::acquire(&run, args.job.resume, shutdown)?;
        logging::path(&run, "train")
    } else {
        logging::provisional_path(&run, "train")
    };
    logging::start(Some(logging::open(&log)?), false);
    let mut config = run.join(run_folder::CONFIG_FILE);
    // An earlier run's settings stay until one of its checkpoints has been found sound.
    if !owns_folder(settings) || (args.job.resume && config.exists()) {
        config = log.with_extension("yaml");
    }
    run_folder::write_settings(&config, settings)?;
    if !owns_folder(settings) {
        run_folder::announce_members(&config, shutdown)?;
    }
    remarks.iter().for_each(console::show);
    console::note(describe_mode(settings));
    Ok((run, config))
}

fn train_here(
    args: &TrainArgs,
    workload: &dyn Workload,
    level: SimdLevel,
    remarks: &[Notice],
    shutdown: &Shutdown,
) -> Result<()> {
    let (settings, assignment) =
        (workload.settings(), Assignment { model: workload, level, rank: 0, workers_here: 1 });
    // A device that is refused leaves no run folder behind.
    let Choice { engine, notes } = device::for_training(assignment, 0, None)?;
    let (run, _) = begin(args, workload, remarks, shutdown)?;
    notes.iter().for_each(console::show);
    let scheduler = &mut LocalScheduler::new(&run, settings, shutdown)?;
    let worker = Worker { assignment, run_folder: &run, scheduler, member: None };
    profile::conclude(&run, settings, workload.train(worker, engine))?;
    name_model(&run)
}

fn name_model(run: &Path) -> Result<()> {
    let (model, report) =
        (run.join(sparsemill_family::folder::FOLDER), run.join(run_folder::REPORT_FILE));
    if report.exists() {
        console::note(format_args!("Report: {}", report.display()));
    }
    console::result(format_args!("Model: {}", model.display()))
}
