//! One order, from when it is given until everyone has answered.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::orders::{EpochStats, Order, Report};
use sparsemill_proto::wire;
use sparsemill_proto::wire::scheduler_message::Body;

/// The time between two notes that say whom a round waits for.
const NOTE_INTERVAL: Duration = Duration::from_secs(10);

enum Pause {
    /// The steps that each worker has committed itself to, as far as they have said.
    Asking(BTreeMap<NodeId, u64>),
    At(u64),
}

pub struct Round {
    pub number: u64,
    /// Those who have not answered. Round 0, in which workers get ready, has no order.
    awaited: BTreeMap<NodeId, Option<Order>>,
    reports: BTreeMap<NodeId, Report>,
    pause: Option<Pause>,
    noted_at: Instant,
}

impl Round {
    pub fn new(number: u64, awaited: BTreeMap<NodeId, Option<Order>>, now: Instant) -> Self {
        Self { number, awaited, reports: BTreeMap::new(), pause: None, noted_at: now }
    }

    /// All that `node` needs to hear of this round. Hearing it twice does no harm.
    pub fn messages_for(&self, node: NodeId) -> Vec<Body> {
        let Some(Some(order)) = self.awaited.get(&node) else { return Vec::new() };
        let pause = self.pause.as_ref().map(|pause| {
            let steps = if let Pause::At(steps) = *pause { Some(steps) } else { None };
            Body::Pause(wire::Pause { order: self.number, steps })
        });
        [Body::Order(wire::Numbered::new(self.number, order))].into_iter().chain(pause).collect()
    }

    /// Returns whether the round's messages have changed, and must be sent again.
    pub fn take_report(&mut self, node: NodeId, report: Report) -> bool {
        if self.awaited.remove(&node).is_some() {
            self.reports.insert(node, report);
        }
        self.agree_on_pause()
    }

    /// Returns the reports once, when all have come: the servers' first, each role's by rank.
    pub fn take_reports_if_all(&mut self) -> Option<Vec<Report>> {
        (self.awaited.is_empty() && !self.reports.is_empty())
            .then(|| std::mem::take(&mut self.reports).into_values().collect())
    }

    /// Returns whether the round's messages have changed, and must be sent again.
    pub fn pause(&mut self, at_one_step: bool) -> bool {
        let is_new = self.pause.is_none();
        self.pause.get_or_insert(if at_one_step {
            Pause::Asking(BTreeMap::new())
        } else {
            Pause::At(0)
        });
        is_new
    }

    /// Returns whether the round's messages have changed, and must be sent again.
    pub fn take_reached(&mut self, node: NodeId, steps: u64) -> bool {
        if let Some(Pause::Asking(reached)) = &mut self.pause {
            reached.insert(node, steps);
        }
        self.agree_on_pause()
    }

    /// Leaves what is left of a lost worker's order to the one that replaces it. `applied` is how far
    /// it is known to have come.
    pub fn hand_over(&mut self, node: NodeId, applied: Option<EpochStats>) {
        if let Some(Pause::Asking(reached)) = &mut self.pause {
            reached.remove(&node);
        }
        if let Some(Some(Order::Train(range))) = self.awaited.get_mut(&node) {
            range.from = applied.unwrap_or(range.from);
            // It could otherwise claim more steps before it hears of the pause, and wait for ever.
            if let Some(Pause::At(steps)) = self.pause {
                range.until = range.until.min(steps.max(range.from.steps));
            }
        }
    }

    /// The steps of the epoch that a worker had taken when its training ended, or else began.
    pub fn steps_of(&self, node: NodeId) -> Option<u64> {
        match (self.reports.get(&node), self.awaited.get(&node)) {
            (Some(Report::Trained(stats)), _) => Some(stats.steps),
            (_, Some(Some(Order::Train(range)))) => Some(range.from.steps),
            _ => None,
        }
    }

    fn agree_on_pause(&mut self) -> bool {
        let Some(Pause::Asking(reached)) = &self.pause else { return false };
        if !self.awaited.keys().all(|node| reached.contains_key(node)) {
            return false;
        }
        let finished = self.reports.values().map(|report| match report {
            Report::Trained(stats) => stats.steps,
            _ => 0,
        });
        self.pause = Some(Pause::At(reached.values().copied().chain(finished).max().unwrap_or(0)));
        true
    }

    /// Says at intervals whom the job is waiting for. It says nothing while all the workers train.
    pub fn waiting_note(&mut self, now: Instant) -> Option<String> {
        let first = self.awaited.iter().next();
        let is_all_training = self.reports.is_empty()
            && self.pause.is_none()
            && matches!(first, Some((NodeId { role: Role::Worker, .. }, Some(Order::Train(_)))));
        if is_all_training {
            self.noted_at = now;
        }
        if now - self.noted_at < NOTE_INTERVAL {
            return None;
        }
        self.noted_at = now;
        let Some((node, order)) = first else {
            return Some(
                "waiting for the run folder's disk, or for the store of checkpoints".into(),
            );
        };
        let others = match self.awaited.len() - 1 {
            0 => String::new(),
            others => format!(" and {others} more"),
        };
        let purpose = order.as_ref().map_or("load the data", Order::purpose);
        Some(format!("waiting for {node}{others} to {purpose}"))
    }
}
