//! Drives a worker's cache from lookups and updates that come in any order. Each lookup is one of
//! the cache's steps, and a step that is given up counts as an update that changes nothing.

use std::collections::VecDeque;

use sparsemill_core::Result;
use sparsemill_core::settings::{CachePolicy, Optimizer};
use sparsemill_kernels::{Gradients, Rows, SimdLevel, Team, Updater};
use sparsemill_store::{OptimizerStep, Slab, TableSpec};

use super::{Lookup, Remote};
use crate::parameters::CHUNK_FLOATS;
use crate::parameters::cache::{Cache, CacheRules, cached_row_bytes};
use crate::parameters::placed::{PlacedTable, Planning, Step, WriteBack};
use crate::remote::ExchangeKind;

#[derive(Clone, Copy)]
pub struct ClientCache {
    pub bytes: u64,
    /// As `cluster.cache.bound`.
    pub bound: u32,
    /// How many clients update the table, this one included.
    pub writers: u32,
}

pub struct CachedTable {
    cache: Cache<Slab>,
    rules: CacheRules,
    updater: Updater,
    team: Team,
    /// At most two, each with its lookup's number. They must be finished in this order.
    planned: VecDeque<(u64, Step)>,
    steps: u64,
    /// Whether a step has come since the changes, and since the state, were last written back.
    is_ahead: [bool; 2],
    chunk_rows: usize,
}

impl CachedTable {
    pub fn new(
        spec: &TableSpec,
        ClientCache { bytes, bound, writers }: ClientCache,
        level: SimdLevel,
    ) -> Result<Self> {
        let is_adam = matches!(spec.optimizer, Optimizer::SparseAdam { .. });
        let rules = CacheRules {
            policy: CachePolicy::Lfu,
            bound,
            writers,
            writers_per_update: 1.0,
            // As for a click model under `asp`.
            damping_power: if is_adam && writers > 1 { 0.5 } else { 0.0 },
            is_dense: false,
            capacity: bytes as usize / cached_row_bytes(spec),
            holds_all: false,
            horizon: 1,
            round_steps: 1,
            shards: 1,
            is_measured: false,
        };
        let (cache, chunk_rows) =
            (Cache::new(spec.clone(), rules, &())?, CHUNK_FLOATS.div_ceil(spec.stride()));
        let (planned, steps, is_ahead) = Default::default();
        Ok(Self {
            cache,
            rules,
            updater: Updater::new(level),
            team: Team::alone(),
            planned,
            steps,
            is_ahead,
            chunk_rows,
        })
    }

    /// Forgets every copy. Their changes must have been written back.
    pub fn clear(&mut self, spec: &TableSpec) -> Result<()> {
        (self.cache, self.steps) = (Cache::new(spec.clone(), self.rules, &())?, 0);
        Ok(())
    }

    pub fn fetch_ahead(&mut self, lookup: &Lookup, remote: &mut Remote) -> Result<()> {
        if self.planned.len() < 2 && self.planned.iter().all(|(number, _)| *number != lookup.number)
        {
            self.plan(lookup, remote)?;
        }
        Ok(())
    }

    pub fn read(&mut self, lookup: &Lookup, remote: &mut Remote) -> Result<(Rows<'_>, &[u32])> {
        self.receive(remote)?;
        self.make_current(lookup, remote)?;
        Ok((self.cache.rows(), &self.planned[0].1.slots))
    }

    pub fn update(
        &mut self,
        lookup: &Lookup,
        gradients: &[f32],
        step: OptimizerStep,
        remote: &mut Remote,
    ) -> Result<()> {
        self.make_current(lookup, remote)?;
        let (mut rows, rule) = self.cache.update_target(step);
        let gradients =
            Gradients { slots: &self.planned[0].1.slots, values: bytemuck::cast_slice(gradients) };
        self.updater.apply(&mut rows, &rule, std::iter::once(gradients));
        self.finish_oldest(remote)
    }

    pub fn write_back(&mut self, with_state: bool, remote: &mut Remote) -> Result<()> {
        self.receive(remote)?;
        while !self.planned.is_empty() {
            self.finish_oldest(remote)?;
        }
        for (at, what) in [WriteBack::CachedChanges, WriteBack::CachedState].into_iter().enumerate()
        {
            if (at == 0 || with_state) && std::mem::take(&mut self.is_ahead[at]) {
                let slots = self.cache.slots_to_write_back(what);
                for first in (0..slots).step_by(self.chunk_rows) {
                    let run = first as u32..slots.min(first + self.chunk_rows) as u32;
                    self.cache.write_back(what, run, &mut remote.push_pull)?;
                    remote.exchange()?;
                }
            }
        }
        // Other programs may change the rows from here on, and one writer gets no notice of that.
        if with_state {
            self.cache.end_range();
        }
        Ok(())
    }

    /// Gives up the steps before that of `lookup`, and plans that if it has none.
    fn make_current(&mut self, lookup: &Lookup, remote: &mut Remote) -> Result<()> {
        while self.planned.front().is_some_and(|(number, _)| *number != lookup.number) {
            self.receive(remote)?;
            self.finish_oldest(remote)?;
        }
        if self.planned.is_empty() && self.plan(lookup, remote)? {
            self.receive(remote)?;
        }
        Ok(())
    }

    /// Returns whether any rows are on their way.
    fn plan(&mut self, lookup: &Lookup, remote: &mut Remote) -> Result<bool> {
        self.receive(remote)?;
        (self.steps, self.is_ahead) = (self.steps + 1, [true; 2]);
        let mut step =
            Step { number: self.steps, keys: lookup.distinct.clone(), slots: Vec::new() };
        self.cache.plan(
            Planning { step: &mut step, later: &[] },
            &mut remote.push_pull,
            &mut self.team,
        )?;
        self.cache.collect(&mut remote.push_pull)?;
        self.planned.push_back((lookup.number, step));
        let pulls = remote.push_pull.rows_pulled() > 0;
        remote.send(ExchangeKind::Transfer);
        Ok(pulls)
    }

    fn receive(&mut self, remote: &mut Remote) -> Result<()> {
        if remote.receive()? {
            self.cache.receive(&mut remote.push_pull, &mut self.team)
        } else {
            Ok(())
        }
    }

    /// The step's updates are counted only now. Planning the next step may send a row's change and
    /// reset its count, and an update after that must still be sent.
    fn finish_oldest(&mut self, remote: &mut Remote) -> Result<()> {
        let Some((_, mut step)) = self.planned.pop_front() else { return Ok(()) };
        self.cache.acquire(&mut step, &mut self.team)?;
        self.cache.finish_step(&step, &mut remote.push_pull)
    }
}
