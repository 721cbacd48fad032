//! `sparsemill train`.

use std::path::Path;
use std::time::{Duration, Instant};

use sparsemill_core::Failure;
use sparsemill_core::job::Report;
use sparsemill_core::settings::RawSettings;
use sparsemill_cuda::Network;
use sparsemill_kernels::SimdLevel;
use sparsemill_scheduler::{Event, Ledger};
use sparsemill_worker::{Assignment, Peers, train_alone};

use super::load_data;
use crate::cli::TrainArgs;
use crate::console::{self, JobView};
use crate::device::{self, Choice};
use crate::ending::Ending;
use crate::logging;
use crate::plan::{Plan, describe_mode};
use crate::run_folder::{self, Recorder};
use crate::supervisor::Supervisor;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub fn run(args: &TrainArgs, ending: &Ending) -> Result<(), Failure> {
    let mut raw = RawSettings::default();
    args.config.iter().try_for_each(|file| raw.read_file(file))?;
    args.overrides.apply_with(args.data.as_deref(), &mut raw)?;
    let (mut settings, level) = (raw.resolve()?, SimdLevel::from_env()?);
    args.out.iter().try_for_each(|run| run_folder::check_free(run))?;
    if !args.dry_run {
        sparsemill_cuda::check_available(settings.train.device)?;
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
    // A device that is refused leaves no run folder behind. A cluster's workers choose their own.
    let alone = Assignment { settings: &settings, data: &data, level, rank: 0, workers_here: 1 };
    let choice = if settings.cluster.is_none() {
        device::for_training(alone, 0)?
    } else {
        Choice::default()
    };
    let run = args.out.clone().map_or_else(run_folder::create_new, Ok)?;
    run_folder::claim(&run, &settings, ending)?;
    logging::start(Some(logging::open(&logging::path(&run, "train"))?), false);
    console::note(data.summary());
    console::note(describe_mode(&settings));
    choice.notes.iter().for_each(console::note);

    let mut view = JobView::new(settings.train.epochs);
    match &settings.cluster {
        Some(cluster) => {
            drop(data);
            Supervisor::new(&run, ending).run(cluster, &mut view)?;
        }
        None => train_here(alone, choice.gpu, &run, view)?,
    }
    console::result(format_args!("Model: {}", run.join(sparsemill_model::folder::FOLDER).display()))
}

fn train_here(
    assignment: Assignment,
    gpu: Option<Network>,
    run: &Path,
    view: JobView,
) -> Result<(), Failure> {
    let now = Instant::now();
    let (ledger, recorder) = (Ledger::new(assignment.settings, now), Recorder::new(run, None)?);
    train_alone(assignment, gpu, run, &mut NoPeers { ledger, recorder, view, progress_due: now })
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
