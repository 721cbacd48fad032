//! Local mode: the scheduler's part, played in the worker's own thread.

use std::path::Path;
use std::time::{Duration, Instant};

use sparsemill_core::Result;
use sparsemill_core::gate::Gate;
use sparsemill_core::orders::{Order, Report};
use sparsemill_core::random::unique_number;
use sparsemill_core::settings::Settings;
use sparsemill_scheduler::{JobProgress, Next};
use sparsemill_worker::SchedulerLink;

use crate::console::JobView;
use crate::figures::Figures;
use crate::run_folder::{ProgressFile, RunWriter};
use crate::shutdown::Shutdown;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub struct LocalScheduler<'a> {
    job_progress: JobProgress<'a>,
    writer: RunWriter,
    gate: Gate,
    view: JobView,
    progress: ProgressFile,
    progress_due: Instant,
    shutdown: &'a Shutdown,
}

impl<'a> LocalScheduler<'a> {
    pub fn new(
        run: &Path,
        settings: &'a Settings,
        view: JobView,
        shutdown: &'a Shutdown,
    ) -> Result<Self> {
        let figures = Figures::of(settings);
        Ok(Self {
            job_progress: JobProgress::new(settings, figures.set, unique_number(), Instant::now()),
            writer: RunWriter::new(run, settings)?,
            gate: Gate::default(),
            view,
            progress: ProgressFile::new(run),
            progress_due: Instant::now(),
            shutdown,
        })
    }

    fn catch_up(&mut self) -> Result<()> {
        let heeded = self.shutdown.signal().map_or(Ok(()), |signal| self.job_progress.stop(signal));
        let mut events =
            self.job_progress.events.drain(..).inspect(|event| self.progress.take(event));
        events.try_for_each(|event| self.view.show(&event)).and(heeded)
    }
}

impl SchedulerLink for LocalScheduler<'_> {
    fn answer(&mut self, report: Report) -> Result<Order> {
        self.catch_up()?;
        let mut next = self.job_progress.take_reports(vec![report], Instant::now());
        let order = loop {
            self.catch_up()?;
            match next? {
                Next::Orders(mut orders) => break orders.remove(0),
                Next::Finished => break Order::Exit,
                Next::FolderTask(task) => {
                    next =
                        self.job_progress.take_result(self.writer.run_task(task)?, Instant::now())
                }
            }
        };
        if let Order::Train(_) | Order::Evaluate = order {
            // Until now there was nothing to lose.
            self.shutdown.on_signal(drop);
        }
        self.gate = Gate::for_order(&order);
        Ok(order)
    }

    fn claim(&mut self, steps: u64, samples: u64) -> Result<u64> {
        let (granted, now) = (self.gate.claim(steps), Instant::now());
        if now >= self.progress_due {
            self.progress_due = now + PROGRESS_INTERVAL;
            self.job_progress.events.extend(self.job_progress.progress(samples));
        }
        self.catch_up()?;
        if self.job_progress.wants_pause(now) {
            self.gate.pause_at(0);
        }
        Ok(granted.unwrap_or(steps))
    }
}
