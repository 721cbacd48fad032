//! When the next checkpoint is due.

use std::time::Instant;

use sparsemill_core::settings::Interval;
use sparsemill_store::checkpoint::Position;

pub struct SaveTimer {
    every: Interval,
    /// The time and the step of the last checkpoint, or of the start.
    last: (Instant, u64),
    pub has_checkpoint: bool,
    /// Whether the job has moved on since then.
    pub is_unsaved: bool,
    /// Whether one is due whatever the interval.
    is_overdue: bool,
}

impl SaveTimer {
    pub fn new(every: Interval, now: Instant) -> Self {
        Self { every, last: (now, 0), has_checkpoint: false, is_unsaved: false, is_overdue: false }
    }

    /// The job has been loaded or saved at `position`.
    pub fn start_at(&mut self, position: &Position, now: Instant) {
        (self.last, self.is_unsaved, self.is_overdue) =
            ((now, position.least_steps()), false, false);
    }

    /// Makes one due the next time that the job stands still.
    pub fn demand(&mut self) {
        (self.is_unsaved, self.is_overdue) = (true, true);
    }

    pub fn is_due(&self, position: &Position, is_trained: bool, now: Instant) -> bool {
        let Position { epochs_done, worker_stats, best, .. } = position;
        match self.every {
            _ if self.is_overdue => true,
            _ if best.as_ref().is_some_and(|best| best.checkpoint.is_none()) => true,
            // Continuing the run must not go back to a checkpoint that is older than its model.
            Interval::Never => self.has_checkpoint && is_trained,
            _ if is_trained => true,
            Interval::Epochs(epochs) => {
                worker_stats.is_empty() && epochs_done.is_multiple_of(epochs)
            }
            _ => position.least_steps() >= self.due_step() || self.is_time_up(now),
        }
    }

    pub fn is_time_up(&self, now: Instant) -> bool {
        matches!(self.every, Interval::Time(time) if now - self.last.0 >= time)
    }

    /// The step after which one is due, if they go by steps.
    pub fn due_step(&self) -> u64 {
        match self.every {
            Interval::Steps(steps) => (self.last.1 + 1).next_multiple_of(steps),
            _ => u64::MAX,
        }
    }
}
