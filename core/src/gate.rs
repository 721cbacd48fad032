//! How a worker comes to a halt in the middle of an epoch.
//!
//! It samples ahead, and others may be waiting on its next step, so it cannot stop where it is.
//! Instead it claims steps before it commits itself to them, and a pause never takes a claim back.
//! An evaluation claims the parts of its work in the same way.

use crate::orders::Order;

#[derive(Clone, Copy, Debug, Default)]
enum Limit {
    #[default]
    Open,
    /// Until the workers have agreed on a step.
    Held,
    At(u64),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Gate {
    claimed: u64,
    limit: Limit,
}

impl Gate {
    pub fn for_order(order: &Order) -> Self {
        let claimed = if let Order::Train(range) = order { range.from.steps } else { 0 };
        Self { claimed, limit: Limit::Open }
    }

    /// Asks to go on to `steps` of the epoch's steps. Returns how far the worker may go, or `None`
    /// if it has to ask again.
    pub fn claim(&mut self, steps: u64) -> Option<u64> {
        let granted = match self.limit {
            Limit::Held if steps > self.claimed => return None,
            Limit::At(limit) => steps.min(limit),
            _ => steps,
        };
        self.claimed = self.claimed.max(granted);
        Some(granted)
    }

    /// Returns the steps claimed, which stay so until `pause_at`.
    pub fn hold(&mut self) -> u64 {
        if let Limit::Open = self.limit {
            self.limit = Limit::Held;
        }
        self.claimed
    }

    pub fn pause_at(&mut self, steps: u64) {
        self.limit = Limit::At(steps.max(self.claimed));
    }
}
