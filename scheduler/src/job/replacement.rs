//! Under `cluster.on_failure: replace`, a new process takes a lost member's rank. It first catches up
//! on its own, and then gets what is left of the lost one's order. The others go on or wait for it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Instant;

use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::orders::{Order, Report};
use sparsemill_core::settings::OnFailure;
use sparsemill_core::stream::Reading;
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_proto::wire::{self, scheduler_message::Body};

use super::{Action, Job, stop};
use crate::Event;
use crate::members::Connection;

/// The number of an order to catch up. It is above a new member's, and below that of any later round.
const CATCH_UP: u64 = 1;

enum Stage {
    /// No process has come since this time.
    Vacant(Instant),
    /// A worker is loading its data, or a server waits for its order.
    Starting,
    CatchingUp(Order),
}

#[derive(Default)]
pub struct Replacements {
    /// With the time of each loss.
    stages: BTreeMap<NodeId, (Stage, Instant)>,
    /// Processes that have come before the member that they are to replace was found lost.
    pub candidates: BTreeMap<Connection, (SocketAddr, wire::Join, Instant)>,
}

impl Replacements {
    pub fn is_under_way(&self, node: NodeId) -> bool {
        self.stages.contains_key(&node)
    }

    pub fn first_vacancy(&self) -> Option<NodeId> {
        let mut stages = self.stages.iter();
        stages.find(|(_, (stage, _))| matches!(stage, Stage::Vacant(_))).map(|(&node, _)| node)
    }

    /// `None` for a member that takes part in the rounds.
    pub fn messages_for(&self, node: NodeId) -> Option<Vec<Body>> {
        Some(match &self.stages.get(&node)?.0 {
            Stage::CatchingUp(order) => vec![Body::Order(wire::Numbered::new(CATCH_UP, order))],
            _ => Vec::new(),
        })
    }

    /// The scheduler has been suspended, so nothing could come meanwhile.
    pub fn restart_deadlines(&mut self, now: Instant) {
        self.candidates.values_mut().for_each(|(.., since)| *since = now);
        for (stage, _) in self.stages.values_mut() {
            if let Stage::Vacant(since) = stage {
                *since = now;
            }
        }
    }
}

impl Job<'_> {
    /// Fails with `cause` unless the member can be replaced. One that `may_wake` is only silent.
    pub(super) fn lose(
        &mut self,
        node: NodeId,
        cause: &Failure,
        may_wake: bool,
        now: Instant,
    ) -> Result<()> {
        let can_replace =
            self.members.is_assembled && self.job_progress.can_replace(node, may_wake);
        let member =
            can_replace.then(|| self.members.remove(node)).flatten().ok_or(cause.clone())?;
        let dismissal = Failure::peer(format!("the job goes on without this process: {cause}"));
        self.actions.push(Action::Send(member.connection, stop(Some(&dismissal))));
        self.announce(Notice::Warning(format!("{cause}; only {node} starts again")));
        self.actions.push(Action::Announce(Event::Lost(member.process())));
        self.replacements.stages.insert(node, (Stage::Vacant(now), now));
        if node.role == Role::Server {
            self.members.hidden.insert(node);
            self.send_welcomes();
            self.job_progress.lose_server(now)?.into_iter().for_each(|next| self.begin(next, now));
        } else if let Some(round) = &mut self.round {
            let applied = member.heartbeat.applied.filter(|it| it.number == round.number);
            round.hand_over(node, applied.and_then(|applied| applied.read().ok()));
        }
        Ok(())
    }

    /// Whether a process for which there is no place is to wait, in case a member turns out to be lost.
    pub(super) fn keeps_waiting(
        &mut self,
        (connection, origin): (Connection, SocketAddr),
        join: &wire::Join,
        now: Instant,
    ) -> bool {
        let (candidates, timeout) = (&mut self.replacements.candidates, self.cluster.timeout);
        let since = candidates.remove(&connection).map_or(now, |(.., since)| since);
        let waits = self.cluster.on_failure == OnFailure::Replace
            && self.members.is_assembled
            && now - since < 2 * timeout;
        candidates.extend(waits.then(|| (connection, (origin, join.clone(), since))));
        waits
    }

    pub(super) fn take_replacement(&mut self, node: NodeId) -> Result<()> {
        let Some(member) = self.members.get(node) else { return Ok(()) };
        self.replacements.candidates.remove(&member.connection);
        self.replacements.stages.entry(node).and_modify(|(stage, _)| *stage = Stage::Starting);
        self.actions.push(Action::Announce(Event::Assembled(self.members.processes())));
        self.actions
            .push(Action::Send(member.connection, Body::Welcome(self.members.welcome(member))));
        self.members.check_reachable()
    }

    /// Does what has become possible or due.
    pub(super) fn tend_replacements(&mut self, now: Instant) -> Result<()> {
        for (connection, (origin, join, _)) in self.replacements.candidates.clone() {
            self.join((connection, origin), join, now)?;
        }
        let (limit, mut has_new_orders) = (self.cluster.replacement_timeout(), false);
        for (&node, (stage, _)) in &mut self.replacements.stages {
            match stage {
                Stage::Vacant(since) if now - *since > limit => {
                    return Err(Failure::peer(format!(
                        "no process has taken the place of {node} within {}, ten times cluster.timeout",
                        humantime::format_duration(limit)
                    )));
                }
                Stage::Starting if node.role == Role::Server => {
                    if let Some(order) = self.job_progress.restoration(node.rank) {
                        (*stage, has_new_orders) = (Stage::CatchingUp(order), true);
                    }
                }
                _ => {}
            }
        }
        if has_new_orders {
            self.send_round();
        }
        Ok(())
    }

    pub(super) fn take_replacements_report(
        &mut self,
        node: NodeId,
        report: &wire::Numbered,
        now: Instant,
    ) -> Result<()> {
        let Some((stage, lost_at)) = self.replacements.stages.get_mut(&node) else { return Ok(()) };
        let seconds = (now - *lost_at).as_secs_f64();
        match (&*stage, report.number, report.read()?) {
            (Stage::Starting, 0, Report::Ready { data, .. }) => {
                self.job_progress.check_data(node.rank, &data)?;
                if let Some(order) = self.job_progress.division() {
                    *stage = Stage::CatchingUp(order);
                    self.send_round();
                    return Ok(());
                }
            }
            (Stage::CatchingUp(_), CATCH_UP, Report::Done | Report::Read(Reading::Rows { .. })) => {
            }
            // The file may be gone because its epoch has ended meanwhile.
            (Stage::CatchingUp(order), CATCH_UP, _)
                if self.job_progress.division().as_ref() != Some(order) => {}
            (Stage::CatchingUp(_), CATCH_UP, _) => {
                return Err(Failure::peer(format!(
                    "{node} cannot read the file that the others are training on"
                )));
            }
            _ => return Ok(()),
        }
        self.replacements.stages.remove(&node);
        let mut note = format!("{node} has been replaced after {seconds:.1} s");
        if self.members.hidden.remove(&node) {
            self.send_welcomes();
            note +=
                &format!(", {}", self.job_progress.describe_rollback(|rank| self.steps_of(rank)));
        }
        self.announce(Notice::Info(note));
        self.send_round();
        Ok(())
    }

    /// A worker's steps of the epoch, if the round is one of training.
    fn steps_of(&self, rank: u32) -> Option<u64> {
        let (node, round) = (NodeId { role: Role::Worker, rank }, self.round.as_ref()?);
        let heartbeat = self.members.get(node).map(|member| &member.heartbeat);
        let is_current =
            |it: &&wire::Heartbeat| it.applied.as_ref().is_some_and(|it| it.number == round.number);
        round.steps_of(node).max(heartbeat.filter(is_current).map(|heartbeat| heartbeat.steps))
    }

    fn announce(&mut self, note: Notice) {
        tracing::info!("{note}");
        self.actions.push(Action::Announce(Event::Note(note)));
    }
}
