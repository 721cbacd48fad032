//! `sparsemill train`.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use sparsemill_core::settings::{ClusterSettings, Settings, Task};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_family::{Workload, folder};
use sparsemill_kernels::SimdLevel;
use sparsemill_proto::Access;
use sparsemill_worker::{Assignment, Engine, Worker};

use super::local_scheduler::LocalScheduler;
use super::{daemons, warn_of_weak_model};
use crate::cli::{DaemonArgs, TrainArgs};
use crate::commands::defaults::{Job, Purpose};
use crate::commands::device::{self, Choice};
use crate::console::{self, JobView};
use crate::plan::{Plan, describe_mode};
use crate::run_folder::refit::{self, Measured};
use crate::run_folder::{self, CONFIG_FILE, checkpoints, earlier};
use crate::shutdown::Shutdown;
use crate::supervisor::Supervisor;
use crate::{families, logging, memory, profile, token};

pub fn run(args: &TrainArgs, shutdown: &Shutdown) -> Result<()> {
    let (raw, role) = (args.job.read(args.out.as_deref())?, daemons::role_from_env()?);
    let purpose = if role.is_some() { Purpose::TrainApart } else { Purpose::Train };
    let (mut job, level) = (Job::resolve(raw, purpose)?, SimdLevel::from_env()?);
    job.resumed = args.out.clone().filter(|_| args.job.resume);
    let settings = &job.settings;
    if let Some(role) = role.filter(|_| !args.dry_run) {
        return daemons::run_as(role, &as_daemon(args, settings), shutdown);
    }
    memory::end_when_exhausted(shutdown);
    job.given.notes.iter().for_each(console::note);
    let own_folder = args.out.as_deref().filter(|_| owns_folder(settings));
    args.out.iter().try_for_each(|run| run_folder::check_own(run, reads_token(settings)))?;
    if let Some(run) = own_folder {
        run_folder::tuning::refuse(run)?;
        run_folder::check_free(run, args.job.resume)?;
    }
    if !args.dry_run {
        check_tools(settings)?;
        // The folder's owner is the one to refuse an earlier run.
        checkpoints::check_url(settings, args.job.resume || !owns_folder(settings))?;
    }

    // Loading here reports bad data before any process starts, and leaves it cached for them.
    let (workload, settings) = (job.load()?, &job.settings);
    if let Some(run) = own_folder.filter(|_| args.job.resume)
        && let Some(finished) = earlier::inspect(run, settings, &workload.data_identity())?
        // Processes that are started elsewhere have to hear it from a scheduler.
        && !(args.dry_run || reads_token(settings))
    {
        console::note(finished);
        if refit::has_begun(run) {
            run_folder::acquire(run, true, shutdown)?;
            close_refit(run, &*workload)?;
        } else {
            refit::remove(run);
        }
        return name_model(run, settings);
    }
    let plan = Plan::new(&*workload, level)?;
    let remarks = [vec![job.describe()], remarks(args, &*workload)?].concat();
    if args.dry_run {
        remarks.iter().for_each(console::show);
        let (yaml, mode) = (settings.to_yaml()?, describe_mode(settings));
        console::result_lines(format_args!("{yaml}# {mode}\n{plan}"))?;
        return plan.check_fits();
    }
    plan.check_fits()?;
    // A device that is refused leaves no run folder behind.
    let device = choose_device(&*workload, level)?;
    let (run, config) = begin(args, &*workload, &remarks, shutdown)?;
    device.iter().flat_map(|choice| &choice.notes).for_each(console::show);
    let workload = Rc::<dyn Workload>::from(workload);
    let to_refit = settings.train.refit.then(|| Rc::clone(&workload));
    let end = Training { name: "epoch", run: &run, config: &config, level, shutdown }
        .run(workload, device);
    if !owns_folder(settings) {
        return end;
    }
    profile::conclude(&run, settings, end)?;
    match to_refit {
        Some(workload) => refit(&run, &*workload, level, shutdown)?,
        None => refit::remove(&run),
    }
    name_model(&run, settings)
}

/// What the user should know of the data and of the first weights, which this checks.
fn remarks(args: &TrainArgs, workload: &dyn Workload) -> Result<Vec<Notice>> {
    let resumed = args.out.as_deref().filter(|_| args.job.resume);
    let starts_fresh =
        resumed.map_or(Ok(true), |run| checkpoints::open(run, workload.settings())?.is_empty())?;
    Ok([workload.data().describe(), workload.check(!starts_fresh)?].concat())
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
    let mut config = run.join(CONFIG_FILE);
    // An earlier run's settings stay until one of its checkpoints has been found sound.
    if !owns_folder(settings) || (args.job.resume && config.exists()) {
        config = log.with_extension("yaml");
    }
    run_folder::write_settings(&config, settings)?;
    if owns_folder(settings) {
        run_folder::merged::save(&run, workload)?;
    } else {
        run_folder::announce_members(&config, shutdown)?;
    }
    remarks.iter().for_each(console::show);
    console::note(describe_mode(settings));
    Ok((run, config))
}

/// `None` for a cluster, whose workers choose their own.
fn choose_device(model: &dyn Workload, level: SimdLevel) -> Result<Option<Choice>> {
    let assignment = Assignment { model, level, rank: 0, workers_here: 1 };
    model
        .settings()
        .cluster
        .is_none()
        .then(|| device::for_training(assignment, 0, None))
        .transpose()
}

/// One job in one folder, in any mode.
struct Training<'a> {
    /// What the line of each epoch begins with.
    name: &'static str,
    run: &'a Path,
    config: &'a Path,
    level: SimdLevel,
    shutdown: &'a Shutdown,
}

impl Training<'_> {
    /// In a cluster, it lets go of the workload before any process starts.
    fn run(self, workload: Rc<dyn Workload>, device: Option<Choice>) -> Result<()> {
        let (Self { name, run, config, level, shutdown }, settings) =
            (self, &workload.settings().clone());
        let new_view = || JobView::new(name, settings);
        let Some(cluster) = &settings.cluster else {
            let assignment = Assignment { model: &*workload, level, rank: 0, workers_here: 1 };
            let scheduler = &mut LocalScheduler::new(run, settings, new_view(), shutdown)?;
            let engine = device.map_or(Engine::Cpu(None), |choice| choice.engine);
            let checkpoints = scheduler.checkpoints.clone();
            let worker = Worker {
                assignment,
                run_folder: run,
                checkpoints,
                scheduler,
                member: None,
                transport: None,
            };
            return workload.train(worker, engine);
        };
        let serves_graph = settings.task == Task::Nodes && cluster.launch.servers > 0;
        if cluster.launch.workers > 0 || serves_graph {
            run_folder::save_snapshot(config, &*workload, shutdown)?;
        }
        drop(workload);
        // It has no way to give a token to processes that are started elsewhere.
        if !cluster.is_partly_launched() {
            token::make(run)?;
        }
        Supervisor { run, config, cluster, shutdown }.run(new_view)
    }
}

/// Trains the job that has just been measured in `run` again, on every row.
fn refit(
    run: &Path,
    measured_job: &dyn Workload,
    level: SimdLevel,
    shutdown: &Shutdown,
) -> Result<()> {
    let measured = Measured::read(run, measured_job)?;
    let nested = &measured.prepare_folder(run)?;
    if let Some(signal) = shutdown.signal() {
        return Err(signal.stopped(" before the refit; --resume goes on from there"));
    }
    if !nested.join(folder::FOLDER).exists() {
        console::note(format_args!("Refitting on every row, up to epoch {}", measured.kept_epoch));
        let (workload, config) = (measured.refit_of(measured_job)?, &nested.join(CONFIG_FILE));
        run_folder::acquire(nested, true, shutdown)?;
        run_folder::write_settings(config, workload.settings())?;
        let device = choose_device(&*workload, level)?;
        let training = Training { name: "refit", run: nested, config, level, shutdown };
        training.run(workload.into(), device).map_err(|Failure { kind, message }| Failure {
            kind,
            message: format!("in the refit: {message}"),
        })?;
    }
    measured.publish(run)?;
    close_refit(run, measured_job)
}

/// What is left to do once the refitted model is in place.
fn close_refit(run: &Path, workload: &dyn Workload) -> Result<()> {
    let kept_epoch = Some(families::open_model(run)?.kept_epoch());
    run_folder::write_report(run, workload.settings(), &workload.data_identity().size, kept_epoch)?;
    refit::remove(run);
    Ok(())
}

/// A run's last lines.
pub(super) fn name_model(run: &Path, settings: &Settings) -> Result<()> {
    let (model, report) = (run.join(folder::FOLDER), run.join(run_folder::REPORT_FILE));
    if report.exists() {
        console::note(format_args!("Report: {}", report.display()));
    }
    console::result(format_args!("Model: {}", model.display()))?;
    warn_of_weak_model(run, settings)
}
