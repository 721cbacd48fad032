//! Where the weights live, and how a step's rows get to the kernels and its updates back. Knows
//! tables, keys and steps, but no model.
//!
//! At most one exchange with the servers is ever in flight. With no overlap it is sent when a step
//! ends and awaited before the next begins. With overlap it is awaited when the next step ends, and
//! so asks for the rows of the step after that.

mod cache;
mod client;
mod collective;
mod first_rows;
mod gpu_slab;
mod held;
mod host_slab;
mod keyed;
mod mirrored;
mod placed;
mod placement;
mod pulled;
mod reduced;
mod sharded;
mod slab;
mod transfer;

use std::collections::VecDeque;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::profile::{Phase, Profiler};
use sparsemill_core::traffic::Traffic;
use sparsemill_kernels::{Rule, SimdLevel, Team};
use sparsemill_store::{OptimizerStep, Slab, TableSpec};

pub use self::cache::{CacheRules, CachedRows, ReadOnlyCache, cached_row_bytes};
pub use self::client::{ClientCache, Lookup, TableClient};
pub use self::collective::{Collective, GpuRanks};
use self::keyed::Keyed;
pub use self::placed::WriteBack;
use self::placed::{PlacedTable, Planning, Step};
pub use self::placement::Placement;
use self::sharded::BlockBuffers;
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

/// The store's calls must come in a fixed order, so each takes the value that the one before it has
/// returned. This one means that a range of steps has begun, and that no step is under way.
#[must_use]
pub struct BetweenSteps(());

/// The keys of one more step are known, so the current step may begin.
#[must_use]
pub struct Announced(());

/// The current step's rows may be read and updated.
#[must_use]
pub struct Resident(());

impl Resident {
    /// Gives up a step that has changed nothing, so that the range can end.
    pub fn abandon(self) -> BetweenSteps {
        BetweenSteps(())
    }
}

/// A worker's tables, wherever they are kept. Steps are numbered from 1, across epochs.
pub struct ParameterStore<S = Slab> {
    specs: Vec<TableSpec>,
    placements: Vec<Placement>,
    tables: Vec<Box<dyn PlacedTable<S>>>,
    /// For each table, the announced steps from the current one on.
    windows: Vec<VecDeque<Step>>,
    spare_steps: Vec<Step>,
    push_pull: Vec<PushPull>,
    remote: Option<ServerClient>,
    group: Option<Rc<dyn Collective<S>>>,
    /// For the one sharded table that is gathered, if there are any.
    block: Option<BlockBuffers<S>>,
    steps_done: u64,
    /// How many steps of the windows have their slots.
    planned: usize,
    /// Whether the servers are told the keys of a step before those are pulled.
    pub(crate) reads_ahead: bool,
}

impl<S: RowSlab> ParameterStore<S> {
    pub fn new(
        specs: Vec<TableSpec>,
        placements: Vec<Placement>,
        Partners { remote, group }: Partners<S>,
        place: &S::Place,
        level: SimdLevel,
        team: &mut Team,
    ) -> Result<Self> {
        let mut tables = Vec::new();
        for (spec, placement) in specs.iter().cloned().zip(&placements) {
            tables.push(placement.create(spec, (group.as_ref(), place), level, team)?);
        }
        Ok(Self {
            tables,
            block: BlockBuffers::for_tables(&specs, &placements, group.as_ref(), place, level)?,
            windows: specs.iter().map(|_| VecDeque::new()).collect(),
            spare_steps: Vec::new(),
            push_pull: specs.iter().map(|_| PushPull::default()).collect(),
            specs,
            placements,
            remote,
            group,
            steps_done: 0,
            planned: 0,

            reads_ahead: false,
        })
    }

    pub fn placements(&self) -> &[Placement] {
        &self.placements
    }

    pub fn group(&self) -> Option<&Rc<dyn Collective<S>>> {
        self.group.as_ref()
    }

    /// How many steps beyond the current one it needs the keys of.
    pub fn steps_ahead(&self) -> usize {
        let of_caches = self.placements.iter().map(Placement::lookahead_steps).max().unwrap_or(0);
        self.steps_planned_ahead() + of_caches.max(self.reads_ahead.into())
    }

    /// Whether a step is planned before the one before it has ended.
    pub fn overlaps(&self) -> bool {
        self.steps_planned_ahead() > 1
    }

    fn steps_planned_ahead(&self) -> usize {
        self.remote.as_ref().map_or(0, |remote| 1 + usize::from(remote.overlaps()))
    }

    /// Begins an epoch, or a part of one. `list_keys` gives the distinct keys of each of the first
    /// [`Self::steps_ahead`] steps, counted from 0, in each table that is not held. For a cache, and for
    /// pulled rows if steps overlap, they are in the order of the table's shards.
    pub fn begin_range(
        &mut self,
        team: &mut Team,
        mut list_keys: impl FnMut(usize, usize, &mut Vec<u64>, &mut Team),
    ) -> Result<BetweenSteps> {
        (0..self.steps_ahead())
            .for_each(|step| self.add_step(|table, keys| list_keys(step, table, keys, team)));
        // What evaluation and checkpoints moved is not training's.
        self.take_traffic();
        for _ in 0..self.steps_planned_ahead() {
            self.receive(team)?;
            self.plan_and_send(None, team)?;
        }
        Ok(BetweenSteps(()))
    }

    /// Makes one more step known. A step beyond the end of the range must have no cached rows.
    pub fn announce(
        &mut self,
        _: BetweenSteps,
        list_keys: impl FnMut(usize, &mut Vec<u64>),
    ) -> Announced {
        self.add_step(list_keys);
        Announced(())
    }

    fn add_step(&mut self, mut list_keys: impl FnMut(usize, &mut Vec<u64>)) {
        for (table, window) in self.windows.iter_mut().enumerate() {
            let mut step = self.spare_steps.pop().unwrap_or_default();
            step.number = self.steps_done + window.len() as u64 + 1;
            step.keys.clear();
            step.slots.clear();
            if !matches!(self.placements[table], Placement::Held(_) | Placement::Keyed { .. }) {
                list_keys(table, &mut step.keys);
            }
            window.push_back(step);
        }
    }

    /// Waits until the current step's rows are resident.
    pub fn acquire(&mut self, _: Announced, team: &mut Team) -> Result<Resident> {
        if !self.remote.as_ref().is_some_and(ServerClient::overlaps) {
            self.receive(team)?;
        }
        let mut tables = self.tables.iter_mut().zip(&mut self.windows);
        tables.try_for_each(|(table, window)| table.acquire(&mut window[0], team)).map(Resident)
    }

    pub fn rows(&self, _: &Resident) -> Vec<S::Source<'_>> {
        self.tables.iter().map(|table| table.rows()).collect()
    }

    /// The slab of each table that has resident keys. Any of their rows may be changed.
    pub fn whole(&mut self) -> Vec<Option<&mut S>> {
        self.tables
            .iter_mut()
            .filter_map(|table| table.changes())
            .for_each(|changes| *changes = None);
        self.tables.iter_mut().map(|table| table.whole()).collect()
    }

    /// The table, if it has open keys and is in this worker. Its keys are not announced.
    pub(crate) fn keyed(&mut self, table: usize) -> Option<&mut Keyed<S>> {
        self.tables[table].keyed()
    }

    /// The number of the current step, or between steps of the next.
    pub(crate) fn step(&self) -> u64 {
        self.steps_done + 1
    }

    /// Notes the rows that one slice of the current step uses: a slot for each of its distinct keys,
    /// and for each use of a key, the index of its slot.
    pub(crate) fn note_uses(&mut self, table: usize, slots: &[u32], places: &[u32]) {
        if let Some(Some(changes)) = self.tables[table].changes() {
            slots.iter().for_each(|&slot| changes.insert(slot));
        }
        if self.specs[table].lifetime.counts_sightings() {
            let mut times = vec![0; slots.len()];
            places.iter().for_each(|&place| times[place as usize] += 1);
            self.tables[table].sight(slots, &times);
        }
    }

    /// The slot of each key that was announced for the current step.
    pub fn slots(&self, _: &Resident, table: usize) -> &[u32] {
        &self.windows[table][0].slots
    }

    /// For each table, what the current step's gradients are to be applied to, by slot, and how.
    pub fn update_targets(
        &mut self,
        _: &Resident,
        step: OptimizerStep,
    ) -> Vec<(S::Target<'_>, Rule)> {
        self.tables.iter_mut().map(|table| table.update_target(step)).collect()
    }

    /// Ends the current step. The servers are told `sent`. While that exchange is under way, the
    /// ranks apply the step together, by `of_job`, which counts the whole job's samples.
    pub fn release(
        &mut self,
        _: Resident,
        sent: OptimizerStep,
        of_job: OptimizerStep,
        team: &mut Team,
    ) -> Result<BetweenSteps> {
        self.receive(team)?;
        for ((table, window), push_pull) in
            self.tables.iter_mut().zip(&mut self.windows).zip(&mut self.push_pull)
        {
            let step = window.pop_front().unwrap_or_default();
            table.finish_step(&step, push_pull)?;
            self.spare_steps.push(step);
        }
        self.steps_done += 1;
        self.planned = self.planned.saturating_sub(1);
        self.plan_and_send(Some(sent), team)?;
        self.tables.iter_mut().try_for_each(|table| table.reduce(of_job)).map(BetweenSteps)
    }

    /// Returns once the servers have every change to a cached row.
    pub fn end_range(&mut self, _: BetweenSteps) -> Result<()> {
        self.receive(&mut Team::alone())?;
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

    fn plan_and_send(&mut self, finished: Option<OptimizerStep>, team: &mut Team) -> Result<()> {
        let Some(remote) = &mut self.remote else { return Ok(()) };
        for ((table, window), push_pull) in
            self.tables.iter_mut().zip(&mut self.windows).zip(&mut self.push_pull)
        {
            let (step, later) = window.make_contiguous()[self.planned..].split_at_mut(1);
            table.plan(Planning { step: &mut step[0], later }, push_pull, team)?;
            if let Some(next) = later.first().filter(|_| self.reads_ahead) {
                table.list_coming(&next.keys, &mut push_pull.read_ahead);
            }
        }
        self.planned += 1;
        let mut tables = self.tables.iter_mut().zip(&mut self.push_pull);
        tables.try_for_each(|(table, push_pull)| table.collect(push_pull))?;
        let pulls_for = self.steps_done + self.planned as u64;
        remote.send(&mut self.push_pull, ExchangeKind::Step { finished, pulls_for });
        Ok(())
    }

    fn receive(&mut self, team: &mut Team) -> Result<()> {
        if let Some(remote) = &mut self.remote
            && remote.receive(&mut self.push_pull)?
        {
            self.tables
                .iter_mut()
                .zip(&mut self.push_pull)
                .try_for_each(|(table, push_pull)| table.receive(push_pull, team))?;
        }
        Ok(())
    }
}
