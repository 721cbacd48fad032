//! `sparsemill train`.

use std::path::{Path, PathBuf};

use sparsemill_core::settings::{ClusterSettings, Holdout, Settings};
use sparsemill_core::{Failure, Notice};
use sparsemill_datasets::Dataset;
use sparsemill_kernels::SimdLevel;
use sparsemill_model::WarmStart;
use sparsemill_proto::Access;
use sparsemill_store::checkpoint::CheckpointDir;
use sparsemill_worker::{Assignment, train_alone};

use super::alone::NoPeers;
use super::{daemons, load_data, remark_on_negatives};
use crate::cli::{DaemonArgs, TrainArgs};
use crate::console;
use crate::device::{self, Choice};
use crate::ending::Ending;
use crate::plan::{Plan, describe_mode};
use crate::run_folder::{self, earlier};
use crate::supervisor::Supervisor;
use crate::{logging, memory, profile, token};

pub fn run(args: &TrainArgs, ending: &Ending) -> Result<(), Failure> {
    let raw = args.job.read(args.out.as_deref())?;
    let (mut settings, level) = (raw.resolve()?, SimdLevel::from_env()?);
    if let Some(role) = daemons::role_from_env()?.filter(|_| !args.dry_run) {
        return daemons::run_as(role, &as_daemon(args, &settings), ending);
    }
    memory::end_when_exhausted(ending);
    raw.notes.iter().for_each(console::note);
    let own_folder = args.out.as_deref().filter(|_| owns_folder(&settings));
    args.out.iter().try_for_each(|run| run_folder::check_own(run, reads_token(&settings)))?;
    own_folder.iter().try_for_each(|run| run_folder::check_free(run, args.job.resume))?;
    if !args.dry_run {
        check_tools(&settings)?;
    }

    // Loading here reports bad data before any process starts, and leaves it cached for them.
    let data = load_data(&mut settings)?;
    if let Some(run) = own_folder.filter(|_| args.job.resume)
        && let Some(finished) = earlier::inspect(run, &settings, &data.identity())?
        // Processes that are started elsewhere have to hear it from a scheduler.
        && !(args.dry_run || settings.cluster.as_ref().is_some_and(ClusterSettings::is_partly_launched))
    {
        console::note(finished);
        return name_model(run);
    }
    let (plan, remarks) = (Plan::new(&settings, &data), remarks(args, &settings, &data)?);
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
        let assignment =
            Assignment { settings: &settings, data: &data, level, rank: 0, workers_here: 1 };
        return train_here(args, assignment, &remarks, ending);
    };
    let (run, config) = begin(args, (&settings, &data), &remarks, ending)?;
    if cluster.launch.workers > 0 {
        run_folder::save_snapshot(&config, &data, ending)?;
    }
    drop(data);
    // It has no way to give a token to processes that are started elsewhere.
    if !cluster.is_partly_launched() {
        token::make(&run)?;
    }
    let end = Supervisor { run: &run, config: &config, cluster, ending }.run(settings.train.epochs);
    if !owns_folder(&settings) {
        return end;
    }
    profile::conclude(&run, &settings, end).and_then(|()| name_model(&run))
}

/// What the user should know of the data and of the first weights, which this checks.
fn remarks(args: &TrainArgs, settings: &Settings, data: &Dataset) -> Result<Vec<Notice>, Failure> {
    if settings.data.validation != Holdout::None && data.summary().validated_users == 0 {
        return Err(Failure::input(
            "no user has enough interactions to set one aside for validation; set data.validation to none",
        ));
    }
    let mut remarks = data.summary().notices();
    remarks.extend(remark_on_negatives(settings, data));
    let resumed = args.out.as_deref().filter(|_| args.job.resume);
    if resumed.map_or(Ok(true), |run| CheckpointDir::of(run).is_empty())?
        && let Some(start) = WarmStart::open(settings, data)?
    {
        remarks.extend(start.describe()?);
    }
    Ok(remarks)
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

fn check_tools(settings: &Settings) -> Result<(), Failure> {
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
    (settings, data): (&Settings, &Dataset),
    remarks: &[Notice],
    ending: &Ending,
) -> Result<(PathBuf, PathBuf), Failure> {
    let run = match &settings.cluster {
        Some(cluster) if cluster.is_partly_launched() => common_folder(args, settings),
        _ => args.out.clone().map_or_else(run_folder::create_new, Ok)?,
    };
    run_folder::create(&run, reads_token(settings), &run_folder::inputs(settings, data))?;
    let log = if owns_folder(settings) {
        run_folder::claim(&run, args.job.resume, ending)?;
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
        run_folder::announce_members(&config, ending)?;
    }
    remarks.iter().for_each(console::show);
    console::note(describe_mode(settings));
    Ok((run, config))
}

fn train_here(
    args: &TrainArgs,
    assignment: Assignment,
    remarks: &[Notice],
    ending: &Ending,
) -> Result<(), Failure> {
    let settings = assignment.settings;
    // A device that is refused leaves no run folder behind.
    let Choice { engine, notes } = device::for_training(assignment, 0, None)?;
    let (run, _) = begin(args, (settings, assignment.data), remarks, ending)?;
    notes.iter().for_each(console::show);
    let mut peers = NoPeers::new(&run, settings, ending)?;
    profile::conclude(&run, settings, train_alone(assignment, engine, &run, &mut peers))?;
    name_model(&run)
}

fn name_model(run: &Path) -> Result<(), Failure> {
    let (model, report) =
        (run.join(sparsemill_model::folder::FOLDER), run.join(run_folder::REPORT_FILE));
    if report.exists() {
        console::note(format_args!("Report: {}", report.display()));
    }
    console::result(format_args!("Model: {}", model.display()))
}
