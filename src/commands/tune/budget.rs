//! How much of the budget must be kept back for what follows the search.

use std::time::{Duration, Instant};

use super::trial::{Costs, Trial};

/// How much slower than it was measured the machine may turn out to be.
const MARGIN: f64 = 1.25;
/// For the last files and for exiting: some seconds, and a share of the budget.
const SLACK: (f64, f64) = (0.4, 0.01);

/// Its times are seconds since the command began.
#[derive(Clone, Copy)]
pub struct Budget {
    pub start: Instant,
    pub total: Duration,
    /// What the trials of earlier commands have taken.
    pub spent_before: f64,
    /// An epoch of the refit over an epoch of a trial; 0 if there is no refit.
    pub refit_ratio: f64,
}

impl Budget {
    pub fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    /// Until the command must begin to exit.
    pub fn left(&self) -> f64 {
        self.total.as_secs_f64() * (1.0 - SLACK.1) - SLACK.0 - self.now()
    }

    /// Whether `seconds` more of searching still leave `reserve`.
    pub fn allows(&self, seconds: f64, reserve: f64) -> bool {
        self.spent_before + seconds + reserve < self.left()
    }

    /// What a winner with these costs needs: to be saved, tested and refitted.
    pub fn reserve(&self, costs: Costs, epochs: u32) -> f64 {
        MARGIN * (costs.save + costs.start + 2.0 * costs.evaluation) + self.for_refit(costs, epochs)
    }

    pub fn reserve_for(&self, leader: Option<&Trial>) -> f64 {
        leader.map_or(0.0, |leader| self.reserve(leader.costs, leader.kept_epoch))
    }

    pub fn for_refit(&self, costs: Costs, epochs: u32) -> f64 {
        let training = costs.start + costs.epoch * f64::from(epochs);
        MARGIN * self.refit_ratio * training + Self::for_saving(costs)
    }

    /// Whether an epoch of the refit fits in the slack.
    pub fn is_refit_brief(&self, costs: Costs) -> bool {
        MARGIN * self.refit_ratio * costs.epoch < SLACK.0
    }

    /// To write a model, and then put it in place.
    pub fn for_saving(costs: Costs) -> f64 {
        2.0 * MARGIN * costs.save
    }
}
