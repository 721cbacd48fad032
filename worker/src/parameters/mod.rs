//! Where the weights live, and how a step's rows get to the kernels and its updates back. Knows
//! tables, keys and steps, but no model.
//!
//! At most one exchange with the servers is ever in flight. With no overlap it is sent when a step
//! ends and awaited before the next begins. With overlap it is awaited when the next step ends, and
//! so asks for the rows of the step after that.

mod cache;
mod collective;
mod gpu_slab;
mod held;
mod host_slab;
mod mirrored;
mod placed;
mod placement;
mod pulled;
mod reduced;
mod slab;
mod transfer;

use std::collections::VecDeque;
use std::rc::Rc;

use sparsemill_core::Failure;
use sparsemill_core::job::Traffic;
use sparsemill_core::profile::{Phase, Profiler};
use sparsemill_kernels::{Rule, SimdLevel, Team};
use sparsemill_store::{OptimizerStep, Slab, TableSpec};

pub use self::cache::{CacheRules, cached_row_bytes};
pub use self::collective::{Collective, GpuRanks};
pub use self::placed::WriteBack;
use self::placed::{PlacedTable, Planning, Step};
pub use self::placement::Placement;
pub use self::slab::{RowSlab, RowSource};
use crate::remote::{ExchangeKind, PushPull, ServerClient};

/// Keeps a message, and the copies made of it, small beside the tables.
const CHUNK_FLOATS: usize = 1 << 21;
pub const NOT_PLACED: &str = "rows were asked for that no process holds";

/// Whom a worker shares tables with.
pub struct Partners<S> {
    pub remote: Option<ServerClient>,
    pub group: Option<Rc<dyn Collective<S>>>,
}

impl<S> Default for Partners<S> {
    fn default() -> Self {
        Self { remote: None, group: None }
    }
}

/// Steps are numbered from 1, across epochs. A step range, which is an epoch or a part of one, is:
///
/// 1. `announce` for the first `steps_ahead` steps, and `begin_range`;
/// 2. for each step: `announce` one more, `acquire`, read `rows`, add to `update_targets`,
///    `release`, `reduce`;
/// 3. `end_range`, and `take_traffic`. Steps announced beyond the last must have had no cached rows.
pub struct ParameterStore<const N: usize, S = Slab> {
    specs: [TableSpec; N],
    placements: [Placement; N],
    tables: [Box<dyn PlacedTable<S>>; N],
    /// For each table, the announced steps from the current one on.
    windows: [VecDeque<Step>; N],
    spare_steps: Vec<Step>,
    push_pull: [PushPull; N],
    remote: Option<ServerClient>,
    group: Option<Rc<dyn Collective<S>>>,
    steps_done: u64,
    /// How many steps of the windows have their slots.
    planned: usize,
}

impl<const N: usize, S: RowSlab> ParameterStore<N, S> {
    pub fn new(
        specs: [TableSpec; N],
        placements: [Placement; N],
        Partners { remote, group }: Partners<S>,
        place: &S::Place,
        level: SimdLevel,
        team: &mut Team,
    ) -> Result<Self, Failure> {
        let mut tables = Vec::new();
        for (spec, placement) in specs.iter().cloned().zip(&placements) {
            tables.push(placement.settle(spec, (group.as_ref(), place), level, team)?);
        }
        Ok(Self {
            tables: std::array::from_fn(|_| tables.remove(0)),
            windows: std::array::from_fn(|_| VecDeque::new()),
            spare_steps: Vec::new(),
            push_pull: std::array::from_fn(|_| PushPull::default()),
            specs,
            placements,
            remote,
            group,
            steps_done: 0,
            planned: 0,
        })
    }

    pub fn placements(&self) -> &[Placement; N] {
        &self.placements
    }

    pub fn group(&self) -> Option<&Rc<dyn Collective<S>>> {
        self.group.as_ref()
    }

    /// For each held table, its first key. A held row's slot is its key minus that, and its keys
    /// are never asked for.
    pub fn held_from(&self) -> [Option<u64>; N] {
        self.placements.each_ref().map(|placement| {
            if let Placement::Held(keys) = placement { Some(keys.start) } else { None }
        })
    }

    pub fn steps_ahead(&self) -> usize {
        self.steps_planned_ahead()
            + self.placements.iter().map(Placement::lookahead_steps).max().unwrap_or(0)
    }

    fn steps_planned_ahead(&self) -> usize {
        self.remote.as_ref().map_or(0, |remote| 1 + usize::from(remote.overlaps()))
    }

    /// Makes one more step known. `list_keys` gives its distinct keys in a table.
    pub fn announce(&mut self, mut list_keys: impl FnMut(usize, &mut Vec<u64>)) {
        for (table, held_from) in self.held_from().into_iter().enumerate() {
            let mut step = self.spare_steps.pop().unwrap_or_default();
            step.number = self.steps_done + self.windows[table].len() as u64 + 1;
            step.keys.clear();
            step.slots.clear();
            if held_from.is_none() {
                list_keys(table, &mut step.keys);
            }
            self.windows[table].push_back(step);
        }
    }

    pub fn begin_range(&mut self) -> Result<(), Failure> {
        // What evaluation and checkpoints moved is not training's.
        self.take_traffic();
        for _ in 0..self.steps_planned_ahead() {
            self.receive()?;
            self.plan_and_send(None)?;
        }
        Ok(())
    }

    /// Waits until the current step's rows are resident.
    pub fn acquire(&mut self) -> Result<(), Failure> {
        if !self.remote.as_ref().is_some_and(ServerClient::overlaps) {
            self.receive()?;
        }
        self.tables
            .iter_mut()
            .zip(&mut self.windows)
            .try_for_each(|(table, window)| table.acquire(&mut window[0]))
    }

    pub fn rows(&self) -> [S::Source<'_>; N] {
        self.tables.each_ref().map(|table| table.rows())
    }

    /// The slab of each table that has resident keys.
    pub fn whole(&mut self) -> [Option<&mut S>; N] {
        self.tables.each_mut().map(|table| table.whole())
    }

    /// The slot of each key that was announced for the current step.
    pub fn slots(&self, table: usize) -> &[u32] {
        &self.windows[table][0].slots
    }

    /// What the current step's gradients are to be applied to, by slot, and how.
    pub fn update_targets(
        &mut self,
        optimizer_step: OptimizerStep,
    ) -> ([S::Target<'_>; N], [Rule; N]) {
        let targets = self.tables.each_mut().map(|table| table.update_target(optimizer_step));
        let rules = targets.each_ref().map(|(_, rule)| *rule);
        (targets.map(|(rows, _)| rows), rules)
    }

    /// Ends the current step.
    pub fn release(&mut self, optimizer_step: OptimizerStep) -> Result<(), Failure> {
        self.receive()?;
        for ((table, window), push_pull) in
            self.tables.iter_mut().zip(&mut self.windows).zip(&mut self.push_pull)
        {
            let step = window.pop_front().unwrap_or_default();
            table.finish_step(&step, push_pull);
            self.spare_steps.push(step);
        }
        self.steps_done += 1;
        self.planned = self.planned.saturating_sub(1);
        self.plan_and_send(Some(optimizer_step))
    }

    /// Joins the other ranks in applying the step just released. Its exchange with the servers is
    /// under way meanwhile. `optimizer_step` counts the whole job's samples.
    pub fn reduce(&mut self, optimizer_step: OptimizerStep) -> Result<(), Failure> {
        self.tables.iter_mut().try_for_each(|table| table.reduce(optimizer_step))
    }

    /// Returns once the servers have every change to a cached row.
    pub fn end_range(&mut self) -> Result<(), Failure> {
        self.receive()?;
        self.windows.iter_mut().for_each(|window| self.spare_steps.extend(window.drain(..)));
        self.planned = 0;
        self.tables.iter_mut().for_each(|table| table.end_range());
        self.write_back(WriteBack::CachedChanges)?;
        if let Some(remote) = &mut self.remote {
            remote.exchange(
                &mut self.push_pull,
                ExchangeKind::EndOfRange { step: self.steps_done },
            )?;
        }
        Ok(())
    }

    /// Does `work`, and gives its time to `phase`, but for what it spends waiting for others.
    pub fn timed<T>(
        &mut self,
        profiler: &mut Profiler,
        phase: Phase,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let (before, result) = (self.wait_seconds(), work(self));
        profiler.lap_after_wait(phase, self.wait_seconds() - before);
        result
    }

    /// Since the traffic was last taken.
    pub fn wait_seconds(&self) -> f64 {
        let of_ranks = self.group.as_ref().map_or(0.0, |group| group.ranks().wait_seconds());
        self.remote.as_ref().map_or(0.0, ServerClient::wait_seconds) + of_ranks
    }

    pub fn take_traffic(&mut self) -> Traffic {
        let mut traffic = self.remote.as_mut().map(ServerClient::take_traffic).unwrap_or_default();
        self.group.iter().for_each(|group| traffic.absorb(&group.ranks().take_traffic()));
        self.tables.iter_mut().for_each(|table| table.take_cache_figures(&mut traffic));
        traffic
    }

    fn plan_and_send(&mut self, finished: Option<OptimizerStep>) -> Result<(), Failure> {
        let Some(remote) = &mut self.remote else { return Ok(()) };
        for ((table, window), push_pull) in
            self.tables.iter_mut().zip(&mut self.windows).zip(&mut self.push_pull)
        {
            let (step, later) = window.make_contiguous()[self.planned..].split_at_mut(1);
            table.plan(Planning { step: &mut step[0], later }, push_pull)?;
        }
        self.planned += 1;
        remote.send(
            &mut self.push_pull,
            ExchangeKind::Step { finished, pulls_for: self.steps_done + self.planned as u64 },
        );
        Ok(())
    }

    fn receive(&mut self) -> Result<(), Failure> {
        if let Some(remote) = &mut self.remote
            && remote.receive(&mut self.push_pull)?
        {
            self.tables
                .iter_mut()
                .zip(&mut self.push_pull)
                .try_for_each(|(table, push_pull)| table.receive(push_pull))?;
        }
        Ok(())
    }
}
