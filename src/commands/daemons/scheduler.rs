//! The scheduler's process, which also writes the job's figures.

use sparsemill_core::metrics::{MetricSet, Metrics};
use sparsemill_core::node::NodeId;
use sparsemill_core::settings::ClusterSettings;
use sparsemill_core::{Failure, Result};
use sparsemill_proto::prometheus::Metric;
use sparsemill_scheduler::{EpochSummary, Event, Input, Process, Service};
use tokio::sync::watch;

use super::Daemon;
use crate::addresses::{self, BoundListener};
use crate::commands::warn_of_weak_model;
use crate::console::{self, JobView};
use crate::figures::Figures;
use crate::plan::describe_mode;
use crate::run_folder::{self, CONFIG_FILE, Progress, ProgressFile, RunWriter};
use crate::supervisor_link::{self, SupervisorMessage};
use crate::{logging, profile, relay};

pub fn run(daemon: &Daemon) -> Result<()> {
    let Daemon { args, settings, cluster, access, shutdown, .. } = daemon;
    if args.rank.is_some_and(|rank| rank != 0) {
        return Err(Failure::input("a job has one scheduler; leave out --rank"));
    }
    let BoundListener { listener, advertised: address } =
        addresses::of_scheduler(args, cluster, access)?;
    if args.supervised {
        run_folder::clean_up_before_exit(&args.out, shutdown);
        supervisor_link::send(&SupervisorMessage::Listening(address.clone()));
    } else {
        run_folder::tuning::refuse(&args.out)?;
        run_folder::checkpoints::check_url(settings, args.job.resume)?;
        run_folder::create_for_daemon(&args.out)?;
        run_folder::acquire(&args.out, args.job.resume, shutdown)?;
        // An earlier run's settings stay until the workers' data has been checked against it.
        if !(args.job.resume && args.out.join(CONFIG_FILE).exists()) {
            run_folder::write_settings(&args.out.join(CONFIG_FILE), settings)?;
        }
    }
    daemon.start_log(&logging::path_of(&args.out, NodeId::SCHEDULER))?;
    if let Some(defaults) = &daemon.defaults {
        console::show(defaults);
        console::note(describe_mode(settings));
    }
    tracing::info!("the scheduler listens at {address}");
    // With the port that it has picked, for its messages.
    let cluster = &ClusterSettings { scheduler: address.clone(), ..cluster.clone() };
    let own = Process { node: NodeId::SCHEDULER, pid: std::process::id(), address };
    run_folder::list_processes(&args.out, &own, &[])?;
    let figures = Figures::of(settings);
    let (mut writer, mut view) =
        (RunWriter::new(&args.out, settings)?, JobView::new("epoch", settings));
    let service = Service::new(move |task| writer.run_task(task))?;
    let handle = service.handle.clone();
    shutdown.on_signal(move |signal| handle.send(Input::Signal(signal)));
    // Under mpirun, the other tasks have no way but this to hear that `train` is gone.
    let handle = service.handle.clone();
    shutdown.on_supervisor_exit(move |failure| handle.send(Input::Abort(failure)));
    let ((latest, watched), mut progress) =
        (watch::channel(Latest::default()), ProgressFile::new(&args.out));
    let _metrics =
        daemon.expose(NodeId::SCHEDULER, move || watched.borrow().gauges(figures.set))?;
    let show = |event: Event| {
        latest.send_modify(|latest| latest.take(&event));
        progress.take(&event);
        if args.supervised {
            supervisor_link::send(&SupervisorMessage::Event(event));
            return Ok(());
        }
        view.show(&event)
    };
    let end = relay::run(show, |relay| {
        service.run((listener, access.clone()), (settings, figures.set), cluster, &mut |event| {
            if let Event::Assembled(members) = &event {
                run_folder::list_processes(&args.out, &own, members)?;
            }
            relay(event);
            Ok(())
        })
    });
    if args.supervised {
        return end;
    }
    profile::conclude(&args.out, settings, end)
        .and_then(|()| warn_of_weak_model(&args.out, settings))
}

/// What Prometheus is told of the job.
#[derive(Default)]
struct Latest {
    progress: Progress,
    epoch: Option<Box<EpochSummary>>,
    /// The latest value of each.
    metrics: Metrics,
}

impl Latest {
    fn take(&mut self, event: &Event) {
        self.progress.take(event);
        if let Event::Epoch(summary) = event {
            self.epoch = Some(summary.clone());
            self.metrics.extend(summary.metrics.clone());
        }
    }

    fn gauges(&self, set: &MetricSet) -> Vec<Metric> {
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
        all.extend(set.specs.iter().filter_map(|spec| {
            let [name, help] = spec.gauge?;
            Some(Metric::new(name, help, spec.value(&self.metrics, "")?))
        }));
        all
    }
}
