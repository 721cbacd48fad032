//! The scheduler's process, which also writes the job's figures.

use sparsemill_core::Failure;
use sparsemill_core::job::{NodeId, RankCounts};
use sparsemill_core::settings::ClusterSettings;
use sparsemill_proto::prometheus::Metric;
use sparsemill_scheduler::{EpochSummary, Event, Input, Process, Service};
use tokio::sync::watch;

use super::Daemon;
use crate::addresses::{self, Door};
use crate::console::{self, JobView};
use crate::plan::describe_mode;
use crate::run_folder::{self, CONFIG_FILE, Progress, ProgressFile, RunWriter};
use crate::uplink::{self, Uplink};
use crate::{logging, profile, relay};

pub fn run(daemon: &Daemon) -> Result<(), Failure> {
    let Daemon { args, settings, cluster, access, ending, .. } = daemon;
    if args.rank.is_some_and(|rank| rank != 0) {
        return Err(Failure::input("a job has one scheduler; leave out --rank"));
    }
    let Door { listener, advertised: address } = addresses::of_scheduler(args, cluster, access)?;
    if args.supervised {
        run_folder::tidy_before_exit(&args.out, ending);
        uplink::send(&Uplink::Listening(address.clone()));
    } else {
        run_folder::create_for_daemon(&args.out)?;
        run_folder::claim(&args.out, args.job.resume, ending)?;
        // An earlier run's settings stay until the workers' data has been checked against it.
        if !(args.job.resume && args.out.join(CONFIG_FILE).exists()) {
            run_folder::write_settings(&args.out.join(CONFIG_FILE), settings)?;
        }
    }
    daemon.start_log(&logging::path_of(&args.out, NodeId::SCHEDULER))?;
    if !args.supervised {
        console::note(describe_mode(settings));
    }
    tracing::info!("the scheduler listens at {address}");
    // With the port that it has picked, for its messages.
    let cluster = &ClusterSettings { scheduler: address.clone(), ..cluster.clone() };
    let own = Process { node: NodeId::SCHEDULER, pid: std::process::id(), address };
    run_folder::list_processes(&args.out, &own, &[])?;
    let (mut writer, mut view) =
        (RunWriter::new(&args.out, settings)?, JobView::new(settings.train.epochs));
    let service = Service::new(move |task| writer.file(task))?;
    let handle = service.handle.clone();
    ending.on_signal(move |signal| handle.tell(Input::Signal(signal)));
    // Under mpirun, the other tasks have no way but this to hear that `train` is gone.
    let handle = service.handle.clone();
    ending.on_dismissal(move |failure| handle.tell(Input::Abort(failure)));
    let ((latest, watched), mut progress) =
        (watch::channel(Latest::default()), ProgressFile::new(&args.out));
    let _metrics = daemon.expose(NodeId::SCHEDULER, move || watched.borrow().gauges())?;
    let show = |event: Event| {
        latest.send_modify(|latest| latest.take(&event));
        progress.take(&event);
        if args.supervised {
            uplink::send(&Uplink::Event(event));
            return Ok(());
        }
        view.show(&event)
    };
    let end = relay::run(show, |relay| {
        service.run((listener, access.clone()), settings, cluster, &mut |event| {
            if let Event::Assembled(members) = &event {
                run_folder::list_processes(&args.out, &own, members)?;
            }
            relay(event);
            Ok(())
        })
    });
    if args.supervised { end } else { profile::conclude(&args.out, settings, end) }
}

/// What Prometheus is told of the job.
#[derive(Default)]
struct Latest {
    progress: Progress,
    epoch: Option<Box<EpochSummary>>,
    ranks: Option<RankCounts>,
}

impl Latest {
    fn take(&mut self, event: &Event) {
        self.progress.take(event);
        if let Event::Epoch(summary) = event {
            self.epoch = Some(summary.clone());
            self.ranks =
                summary.evaluation.as_ref().map(|found| found.model.clone()).or(self.ranks.take());
        }
    }

    fn gauges(&self) -> Vec<Metric> {
        let mut all = vec![
            Metric::new("epoch", "The epoch that is being trained.", self.progress.epoch.into()),
            Metric::new(
                "epoch_done_ratio",
                "The share of it that is done.",
                self.progress.share_done,
            ),
        ];
        if let Some(epoch) = &self.epoch {
            all.push(Metric::new("loss", "The last epoch's mean loss.", epoch.loss()));
            all.push(Metric::new(
                "samples_per_second",
                "The last epoch's speed.",
                epoch.samples_per_second(),
            ));
        }
        if let Some(ranks) = &self.ranks {
            all.push(Metric::new("hit_rate", "HR@k at the last evaluation.", ranks.hit_rate()));
            all.push(Metric::new("ndcg", "NDCG@k at the last evaluation.", ranks.ndcg()));
        }
        all
    }
}
