//! The course of a job: what comes next, given what has been done. Local mode uses it too, with one
//! worker.

use std::time::Instant;

use sparsemill_core::metrics::MetricSet;
use sparsemill_core::orders::{DataIdentity, EpochStats, Order, Report, StepRange};
use sparsemill_core::settings::Settings;
use sparsemill_core::{Notice, Result, Signal};
use sparsemill_store::checkpoint::{Manifest, Position, draft_name};

use crate::event::{EpochSummary, Event};
use crate::save_timer::SaveTimer;
use crate::task::{FolderTask, TaskResult};
use crate::{early_stopping, reports, resume};

#[derive(Debug, PartialEq)]
pub enum Next {
    /// One for each worker, in rank order. Servers get it too if it is to save.
    Orders(Vec<Order>),
    FolderTask(FolderTask),
    Finished,
}

/// What is being waited for.
enum Phase {
    Ready,
    Opening,
    Loading { has_checkpoint: bool },
    Dividing,
    Inspecting,
    Training,
    Evaluating,
    Recording(Box<EpochSummary>),
    FlushingState,
    Saving { draft: String },
    Committing,
    Stopping(Signal),
    LoadingBest,
    PushingHeldRows,
    WritingModel,
    Closing,
}

pub struct JobProgress<'a> {
    settings: &'a Settings,
    metric_set: &'a MetricSet,
    incarnation: u64,
    phase: Phase,
    phase_start: Instant,
    /// `None` until the workers are ready.
    data: Option<DataIdentity>,
    samples_per_epoch: u64,
    steps_per_epoch: u64,
    position: Position,
    save_timer: SaveTimer,
    /// Since the last epoch was recorded.
    checkpoint_seconds: f64,
    /// The latest step at which values were printed or dumped.
    inspected: u64,
    drafts: u64,
    signal: Option<Signal>,
    /// For the caller to take.
    pub events: Vec<Event>,
}

impl<'a> JobProgress<'a> {
    pub fn new(
        settings: &'a Settings,
        metric_set: &'a MetricSet,
        incarnation: u64,
        now: Instant,
    ) -> Self {
        Self {
            settings,
            metric_set,
            incarnation,
            phase: Phase::Ready,
            phase_start: now,
            data: None,
            samples_per_epoch: 0,
            steps_per_epoch: 0,
            position: Position::default(),
            save_timer: SaveTimer::new(settings.checkpoint.every, now),
            checkpoint_seconds: 0.0,
            inspected: 0,
            drafts: 0,
            signal: None,
            events: Vec::new(),
        }
    }

    /// The event for being `samples` into the current epoch, if one is being trained.
    pub fn progress(&self, samples: u64) -> Option<Event> {
        let (epoch, of) = (self.position.epochs_done + 1, self.samples_per_epoch);
        let samples = samples + self.position.earlier_total().samples;
        matches!(self.phase, Phase::Training).then_some(Event::Progress { epoch, samples, of })
    }

    /// Has the job save and stop. It fails at once if there is nothing to save.
    pub fn stop(&mut self, signal: Signal) -> Result<()> {
        if self.signal.is_some() {
            return Ok(());
        }
        if matches!(
            self.phase,
            Phase::Ready | Phase::Opening | Phase::Loading { .. } | Phase::Dividing
        ) {
            return Err(signal.stopped(" before the first step"));
        }
        self.signal = Some(signal);
        let note = "Saving a checkpoint before stopping; a second signal stops at once";
        self.events.push(Event::Note(Notice::info(note)));
        Ok(())
    }

    /// Whether the workers should end their training or evaluation early.
    pub fn wants_pause(&self, now: Instant) -> bool {
        match self.phase {
            Phase::Training => self.signal.is_some() || self.save_timer.is_time_up(now),
            Phase::Evaluating => self.signal.is_some(),
            _ => false,
        }
    }

    /// Takes the answers to the last orders: the servers', if any, and then the workers'.
    pub fn take_reports(&mut self, reports: Vec<Report>, now: Instant) -> Result<Next> {
        let seconds = (now - self.phase_start).as_secs_f64();
        let (phase, next) = match &self.phase {
            Phase::Ready => {
                let (data, samples, steps) = reports::readiness(reports)?;
                (self.samples_per_epoch, self.steps_per_epoch) = (samples, steps);
                (Phase::Opening, Next::FolderTask(FolderTask::Open(self.data.insert(data).clone())))
            }
            Phase::Training => {
                let worker_stats = reports::training(reports)?;
                reports::check_loss(
                    &self.worker_stats(),
                    &worker_stats,
                    self.position.epochs_done + 1,
                )?;
                self.save_timer.is_unsaved |= worker_stats
                    .iter()
                    .zip(self.worker_stats())
                    .any(|(now, before)| now.steps != before.steps);
                self.position.worker_stats = worker_stats;
                self.position.train_seconds += seconds;
                return self.go_on(now);
            }
            Phase::Inspecting => {
                self.events
                    .extend(reports::inspections(reports).map(Notice::Info).map(Event::Note));
                return self.go_on(now);
            }
            Phase::Evaluating if self.signal.is_some() && reports.contains(&Report::Done) => {
                return self.go_on(now);
            }
            Phase::Evaluating => {
                let metrics = (self.metric_set.compute)(&reports::counts(reports)?);
                Self::record(EpochSummary { metrics, eval_seconds: seconds, ..self.summary() })
            }
            Phase::FlushingState => {
                self.drafts += 1;
                let draft = draft_name(self.incarnation, self.drafts);
                (Phase::Saving { draft: draft.clone() }, self.to_all(Order::Save { folder: draft }))
            }
            Phase::Saving { draft } => {
                let manifest = Manifest {
                    position: self.position.clone(),
                    data: self.data.clone().ok_or_else(reports::out_of_step)?,
                    settings: self.settings.shared(),
                    global_batch_size: self.settings.global_batch_size(),
                    pieces: reports::pieces(reports)?,
                };
                let (draft, manifest) = (draft.clone(), Box::new(manifest));
                (Phase::Committing, Next::FolderTask(FolderTask::Commit { draft, manifest }))
            }
            &Phase::Loading { has_checkpoint } => {
                self.save_timer.restart(&self.position, has_checkpoint, now);
                let Position { earlier_stats, epochs_done, .. } = &self.position;
                if earlier_stats.is_empty() {
                    return self.go_on(now);
                }
                let samples = |of: &Vec<EpochStats>| of.iter().map(|it| it.samples).collect();
                let (epoch, done) = (epochs_done + 1, earlier_stats.iter().map(samples).collect());
                (Phase::Dividing, self.to_all(Order::Divide { epoch, done }))
            }
            Phase::Dividing => return self.go_on(now),
            Phase::LoadingBest => (Phase::PushingHeldRows, self.to_all(Order::PushHeldRows)),
            Phase::PushingHeldRows => {
                let epoch = self
                    .position
                    .best
                    .as_ref()
                    .map_or(self.position.epochs_done, |best| best.epoch);
                (Phase::WritingModel, self.to_all(Order::WriteModel { epoch }))
            }
            Phase::WritingModel => (Phase::Closing, Next::FolderTask(FolderTask::Close)),
            _ => return Err(reports::out_of_step()),
        };
        self.phase = phase;
        Ok(next)
    }

    /// Takes the result of the last task.
    pub fn take_result(&mut self, result: TaskResult, now: Instant) -> Result<Next> {
        match (std::mem::replace(&mut self.phase, Phase::Closing), result) {
            (Phase::Opening, TaskResult::Finished(note)) => {
                self.events.push(Event::Note(Notice::Info(note)));
                Ok(Next::Finished)
            }
            (Phase::Opening, TaskResult::Opened { checkpoint, mut notes }) => {
                let checkpoint = checkpoint.map(|(name, manifest)| {
                    self.position = resume::position(*manifest, self.settings, &mut notes);
                    name
                });
                self.phase = Phase::Loading { has_checkpoint: checkpoint.is_some() };
                self.events.extend(notes.into_iter().map(Event::Note));
                let load = |stats: EpochStats| Order::Load {
                    checkpoint: checkpoint.clone(),
                    steps: self.position.steps_before + stats.steps,
                };
                Ok(Next::Orders(self.worker_stats().into_iter().map(load).collect()))
            }
            (Phase::Recording(summary), TaskResult::Done) => {
                self.position = Position {
                    epochs_done: summary.epoch,
                    steps_before: self.position.steps_before + self.steps_of_epoch(),
                    best: early_stopping::best_after(
                        self.position.best.take(),
                        &summary,
                        self.metric_set,
                    ),
                    ..Position::default()
                };
                (self.save_timer.is_unsaved, self.checkpoint_seconds) = (true, 0.0);
                self.events.push(Event::Epoch(summary));
                self.go_on(now)
            }
            (Phase::Committing, TaskResult::Committed(name)) => {
                let seconds = (now - self.phase_start).as_secs_f64();
                tracing::info!("saved a checkpoint at {} in {seconds:.3} s", self.position);
                self.checkpoint_seconds += seconds;
                self.position
                    .best
                    .iter_mut()
                    .for_each(|best| _ = best.checkpoint.get_or_insert(name.clone()));
                self.save_timer.restart(&self.position, true, now);
                self.go_on(now)
            }
            (Phase::Stopping(signal), TaskResult::Done) => {
                Err(match self.position.steps_before + self.position.most_steps() {
                    0 => signal.stopped(" before the first step"),
                    _ => signal.stopped(format_args!(
                        "; a checkpoint at {} is saved, and --resume goes on from there",
                        self.position
                    )),
                })
            }
            (Phase::Closing, TaskResult::Done) => Ok(Next::Finished),
            _ => Err(reports::out_of_step()),
        }
    }

    /// Decides, while all stand still.
    fn go_on(&mut self, now: Instant) -> Result<Next> {
        let epoch = self.position.epochs_done + 1;
        let is_epoch_trained = self.worker_stats().iter().all(|t| t.steps == self.steps_of_epoch());
        let (phase, next) = if is_epoch_trained && !self.settings.evaluates_after(epoch) {
            Self::record(self.summary())
        } else if is_epoch_trained && self.signal.is_none() {
            (Phase::Evaluating, self.to_all(Order::Evaluate))
        } else if self.save_timer.is_unsaved
            && (self.signal.is_some()
                || self.save_timer.is_due(&self.position, self.is_trained(), now))
        {
            (Phase::FlushingState, self.to_all(Order::FlushState))
        } else if let Some(signal) = self.signal {
            (Phase::Stopping(signal), Next::FolderTask(FolderTask::Stop))
        } else if self.is_trained() {
            self.conclude()
        } else if self.step_to_inspect() == self.position.least_steps() + 1 {
            let step = self.step_to_inspect();
            self.inspected = step;
            (Phase::Inspecting, self.ranges(epoch, |range| Order::Inspect { range, step }))
        } else {
            (Phase::Training, self.ranges(epoch, Order::Train))
        };
        (self.phase, self.phase_start) = (phase, now);
        Ok(next)
    }

    /// Those of the current epoch, which are fewer if other workers have done a part of it.
    fn steps_of_epoch(&self) -> u64 {
        if self.position.earlier_stats.is_empty() {
            return self.steps_per_epoch;
        }
        let left = self.samples_per_epoch.saturating_sub(self.position.earlier_total().samples);
        left.div_ceil(self.settings.global_batch_size())
    }

    fn is_trained(&self) -> bool {
        early_stopping::is_trained(&self.position, self.settings)
    }

    /// Goes back to the best epoch, if that is not the last.
    fn conclude(&mut self) -> (Phase, Next) {
        let Position { best: Some(best), epochs_done, .. } = &self.position else {
            return (Phase::PushingHeldRows, self.to_all(Order::PushHeldRows));
        };
        let choice =
            early_stopping::describe_choice(best, *epochs_done, self.settings, self.metric_set);
        self.events.push(Event::Note(Notice::Info(choice)));
        let (checkpoint, steps) = (best.checkpoint.clone(), self.position.least_steps());
        (Phase::LoadingBest, self.to_all(Order::Load { checkpoint, steps }))
    }

    fn ranges(&self, epoch: u32, order: impl Fn(Box<StepRange>) -> Order) -> Next {
        let steps_before = self.position.steps_before;
        let halt = self.save_timer.due_step().min(self.step_to_inspect() - 1);
        let until = halt.saturating_sub(steps_before).min(self.steps_of_epoch());
        let range = |from: EpochStats| StepRange {
            epoch,
            steps_before,
            from,
            until: until.max(from.steps),
        };
        Next::Orders(self.worker_stats().into_iter().map(range).map(Box::new).map(order).collect())
    }

    fn step_to_inspect(&self) -> u64 {
        self.settings
            .debug
            .next_look_after(self.position.least_steps().max(self.inspected))
            .unwrap_or(u64::MAX)
    }

    fn worker_stats(&self) -> Vec<EpochStats> {
        let mut worker_stats = self.position.worker_stats.clone();
        worker_stats.resize(self.settings.workers() as usize, EpochStats::default());
        worker_stats
    }

    fn summary(&self) -> EpochSummary {
        EpochSummary {
            epoch: self.position.epochs_done + 1,
            workers: self.worker_stats(),
            earlier: self.position.earlier_total(),
            train_seconds: self.position.train_seconds,
            checkpoint_seconds: self.checkpoint_seconds,
            ..EpochSummary::default()
        }
    }

    fn record(summary: EpochSummary) -> (Phase, Next) {
        let summary = Box::new(summary);
        (Phase::Recording(summary.clone()), Next::FolderTask(FolderTask::Record(summary)))
    }

    fn to_all(&self, order: Order) -> Next {
        Next::Orders(vec![order; self.settings.workers() as usize])
    }
}
