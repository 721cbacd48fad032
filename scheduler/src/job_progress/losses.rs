//! What the course of the job means for a member that is lost.

use std::time::Instant;

use sparsemill_core::Result;
use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::orders::{DataIdentity, EpochStats, Order, RestoredTables};

use super::{JobProgress, Next, Phase};
use crate::reports;

impl JobProgress<'_> {
    /// If not, the whole job has to start again. A member that `may_wake` may be only frozen.
    pub(crate) fn can_replace(&self, node: NodeId, may_wake: bool) -> bool {
        let writes_model =
            node.rank == 0 && matches!(self.phase, Phase::WritingModel | Phase::Publishing);
        match node.role {
            _ if !self.settings.replaces_lost_members() || self.signal.is_some() => false,
            Role::Server => self.checkpointing.last.is_some(),
            // Two processes must not write one model folder.
            _ => !(writes_model && may_wake),
        }
    }

    pub(crate) fn lose_server(&mut self, now: Instant) -> Result<Option<Next>> {
        self.checkpointing.abandon();
        self.end_wait_for_commit(now)
    }

    /// The order for a server that takes a lost one's place. It is `None` while a commit may be
    /// removing the checkpoint.
    pub(crate) fn restoration(&self, server: u32) -> Option<Order> {
        let last =
            self.checkpointing.last.as_ref().filter(|_| !self.checkpointing.is_under_way())?;
        let best = self.position.best.as_ref().and_then(|best| best.checkpoint.as_ref());
        let is_concluding = matches!(
            self.phase,
            Phase::Restoring(_) | Phase::Loading | Phase::PushingHeldRows | Phase::WritingModel
        );
        let checkpoint = best.filter(|_| is_concluding).unwrap_or(&last.name).clone();
        let tables = RestoredTables::Described(last.specs.get(server as usize)?.clone());
        Some(Order::Restore { checkpoint, tables })
    }

    /// Says what a server has lost by going back. `steps_of` has a worker's steps of the epoch, if it
    /// is training.
    pub(crate) fn describe_rollback(&self, steps_of: impl Fn(u32) -> Option<u64>) -> String {
        let Some(last) = &self.checkpointing.last else { return String::new() };
        let steps = |(stats, rank): (&EpochStats, u32)| {
            let latest = steps_of(rank).filter(|_| matches!(self.phase, Phase::Training));
            self.position.steps_before + latest.unwrap_or(0).max(stats.steps)
        };
        let updates = self.worker_stats().iter().zip(0..).map(steps).sum::<u64>();
        let lost = updates.saturating_sub(last.updates);
        format!("from the checkpoint at {}; {lost} updates were lost on that server", last.place)
    }

    /// Refuses a worker that joins late with other data than the rest.
    pub(crate) fn check_data(&self, rank: u32, data: &DataIdentity) -> Result<()> {
        self.ready
            .iter()
            .try_for_each(|ready| reports::check_data(rank, data, ("the others", &ready.data)))
    }
}
