//! `sparsemill train`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sparsemill_core::Failure;
use sparsemill_core::job::Report;
use sparsemill_core::settings::Settings;
use sparsemill_datasets::Dataset;
use sparsemill_kernels::SimdLevel;
use sparsemill_scheduler::{Event, Ledger};
use sparsemill_worker::{Assignment, Peers, train_alone};

use super::{daemons, load_data};
use crate::cli::{DaemonArgs, TrainArgs};
use crate::console::{self, JobView};
use crate::device::{self, Choice};
use crate::ending::Ending;
use crate::logging;
use crate::plan::{Plan, describe_mode};
use crate::run_folder::{self, Recorder};
use crate::supervisor::Supervisor;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub fn run(args: &TrainArgs, ending: &Ending) -> Result<(), Failure> {
    let raw = args.job.read()?;
    let (mut settings, level) = (raw.resolve()?, SimdLevel::from_env()?);
    if let Some(role) = daemons::role_from_env()?.filter(|_| !args.dry_run) {
        return daemons::run_as(role, &as_daemon(args, &settings), ending);
    }
    raw.notes.iter().for_each(console::note);
    args.out.iter().try_for_each(|run| run_folder::check_free(run))?;
    if !args.dry_run {
        check_tools(&settings)?;
    }

    // Loading here reports bad data before any process starts, and leaves it cached for them.
    let data = load_data(&mut settings)?;
    let plan = Plan::new(&settings, &data);
    if args.dry_run {
        console::note(data.summary());
        console::result(format_args!(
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
        return train_here(args, assignment, ending);
    };
    let (run, config) = begin(args, &settings, &data, ending)?;
    drop(data);
    Supervisor::new(&run, &config, cluster, ending)
        .run(&mut JobView::new(settings.train.epochs))?;
    if cluster.launch.scheduler { name_model(&run) } else { Ok(()) }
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
        listen: None,
        advertise: None,
        supervised: false,
    }
}

fn check_tools(settings: &Settings) -> Result<(), Failure> {
    settings.cluster.iter().try_for_each(Supervisor::check_tools)?;
    match &settings.cluster {
        Some(cluster) if cluster.has_other_hosts() || cluster.launch.workers == 0 => Ok(()),
        _ => sparsemill_cuda::check_available(settings.train.device),
    }
}

/// Returns the run folder, and the file in it that has the resolved settings.
fn begin(
    args: &TrainArgs,
    settings: &Settings,
    data: &Dataset,
    ending: &Ending,
) -> Result<(PathBuf, PathBuf), Failure> {
    let run = match &settings.cluster {
        Some(cluster) if cluster.is_partly_launched() => common_folder(args, settings),
        _ => args.out.clone().map_or_else(run_folder::create_new, Ok)?,
    };
    // The folder is the scheduler's, even if this machine shares it.
    let is_owner = settings.cluster.as_ref().is_none_or(|cluster| cluster.launch.scheduler);
    let (log, config) = if is_owner {
        run_folder::claim(&run, settings, ending)?;
        (logging::path(&run, "train"), run.join(run_folder::CONFIG_FILE))
    } else {
        let log = logging::provisional_path(&run, "train");
        (log.clone(), log.with_extension("yaml"))
    };
    logging::start(Some(logging::open(&log)?), false);
    if !is_owner {
        run_folder::write_settings(&config, settings)?;
    }
    console::note(data.summary());
    console::note(describe_mode(settings));
    Ok((run, config))
}

fn train_here(args: &TrainArgs, assignment: Assignment, ending: &Ending) -> Result<(), Failure> {
    let Assignment { settings, data, .. } = assignment;
    // A device that is refused leaves no run folder behind.
    let Choice { engine, notes } = device::for_training(assignment, 0, None)?;
    let (run, _) = begin(args, settings, data, ending)?;
    notes.iter().for_each(console::note);
    let (now, view) = (Instant::now(), JobView::new(settings.train.epochs));
    let (ledger, recorder) = (Ledger::new(settings, now), Recorder::new(&run, None)?);
    train_alone(
        assignment,
        engine,
        &run,
        &mut NoPeers { ledger, recorder, view, progress_due: now },
    )?;
    name_model(&run)
}

fn name_model(run: &Path) -> Result<(), Failure> {
    console::result(format_args!("Model: {}", run.join(sparsemill_model::folder::FOLDER).display()))
}

/// Does the scheduler's bookkeeping for a worker that is the whole job.
struct NoPeers<'a> {
    ledger: Ledger<'a>,
    recorder: Recorder<'a>,
    view: JobView,
    progress_due: Instant,
}

impl NoPeers<'_> {
    fn announce(&mut self, event: Option<Event>) -> Result<(), Failure> {
        let Some(event) = event else { return Ok(()) };
        self.recorder.record(&event)?;
        self.view.show(&event)
    }
}

impl Peers for NoPeers<'_> {
    fn meet(&mut self, report: Report) -> Result<(), Failure> {
        let epoch = self.ledger.pass(&[report], Instant::now())?;
        self.announce(epoch)
    }

    fn progress(&mut self, samples: u64) -> Result<(), Failure> {
        let now = Instant::now();
        if now < self.progress_due {
            return Ok(());
        }
        self.progress_due = now + PROGRESS_INTERVAL;
        self.announce(self.ledger.progress(samples))
    }
}
