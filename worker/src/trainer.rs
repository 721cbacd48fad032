//! A worker's loop: it carries out one order after another.

use std::ops::Range;
use std::path::Path;

use sparsemill_core::Failure;
use sparsemill_core::orders::{Order, Report, StepRange};
use sparsemill_core::profile::{Phase, Profiler};
use sparsemill_core::shape::USERS;
use sparsemill_datasets::sample::{Sampler, Target};
use sparsemill_kernels::{Batch, Team};
use sparsemill_model::folder::{self, ReadRows};
use sparsemill_model::{
    DENSE, Scorer, TABLES, WarmStart, initial_dense_rows, table_rows, table_specs,
};
use sparsemill_store::checkpoint::{self, SavedRows};

use crate::compute::Compute;
use crate::debug::{Inspection, save_profile};
use crate::layout::Layout;
use crate::pace::Pace;
use crate::parameters::{ParameterStore, Partners, RowSlab, WriteBack};
use crate::steps::Steps;
use crate::{Assignment, Peers, replicas};

/// What a step is taken with.
pub struct Rig<C: Compute> {
    pub store: ParameterStore<TABLES, C::Slab>,
    pub team: Team,
    pub compute: C,
    pub profiler: Profiler,
}

impl<C: Compute> Rig<C> {
    pub fn new(
        assignment @ Assignment { settings, level, .. }: Assignment,
        layout: &Layout,
        compute: C,
        partners: Partners<C::Slab>,
    ) -> Result<Self, Failure> {
        tracing::info!("{layout}");
        let (mut team, placements) = (Team::new(layout.threads)?, layout.placements.clone());
        let specs = table_specs(settings);
        let store =
            ParameterStore::new(specs, placements, partners, compute.place(), level, &mut team)?;
        Ok(Self {
            store,
            team,
            compute,
            profiler: Profiler::new(assignment.node(), settings.debug.profile),
        })
    }
}

pub struct Trainer<'a, C: Compute, S> {
    assignment: Assignment<'a>,
    users: Range<u32>,
    pace: Pace<'a>,
    sampler: Sampler<'a>,
    steps: S,
    rig: Rig<C>,
    has_stepped: bool,
}

impl<'a, C: Compute, S: Steps<C>> Trainer<'a, C, S> {
    pub fn new(
        assignment: Assignment<'a>,
        layout: &Layout,
        steps: S,
        rig: Rig<C>,
    ) -> Result<Self, Failure> {
        let (Assignment { settings, data, .. }, users) = (assignment, layout.users.clone());
        let sampler =
            Sampler::new(data, users.clone(), settings.data.negatives, settings.train.seed)?;
        let pace = Pace::new(assignment);
        Ok(Self { assignment, users, pace, sampler, steps, rig, has_stepped: false })
    }

    pub fn run(mut self, run: &Path, peers: &mut dyn Peers) -> Result<(), Failure> {
        let Assignment { settings, data, rank, .. } = self.assignment;
        let batches = self.sampler.groups().div_ceil(settings.groups_per_step() as u64);
        tracing::info!("training {} users, in {batches} batches an epoch", self.users.len());
        let (samples, steps_per_epoch) = (self.sampler.samples(), self.pace.steps_per_epoch);
        let mut report = Report::Ready { data: data.identity(), samples, steps_per_epoch };
        loop {
            let store = &mut self.rig.store;
            let done = |()| Report::Done;
            report = match peers.meet(report)? {
                Order::Load { checkpoint, steps } => {
                    self.load(run, checkpoint)?;
                    self.rig.store.start_after(steps).map(done)
                }
                Order::Inspect { range, step } => self.inspect(run, &range, step),
                Order::Train(range) => self.train(run, *range, peers),
                Order::Evaluate => self.evaluate(peers),
                Order::FlushState => store.write_back(WriteBack::CachedState).map(done),
                Order::Save { folder } => {
                    let node = self.assignment.node();
                    store.save(&checkpoint::folder_of(run, &folder)?, node).map(Report::Saved)
                }
                Order::PushHeldRows => replicas::check(store)
                    .and_then(|()| store.write_back(WriteBack::HeldRows))
                    .map(done),
                Order::WriteModel { epoch } if rank == 0 => {
                    folder::write(run, settings, data, epoch, store).map(done)
                }
                Order::WriteModel { .. } => Ok(Report::Done),
                Order::Exit => return Ok(()),
            }?;
        }
    }

    fn load(&mut self, run: &Path, checkpoint: Option<String>) -> Result<(), Failure> {
        let Assignment { settings, data, rank, .. } = self.assignment;
        let share = |table: usize| {
            let rows = u64::from(table_rows(settings, data)[table]);
            let boundary = |rank: u32| rows * u64::from(rank) / u64::from(settings.workers());
            // The servers must not get users that another worker holds.
            match table {
                USERS => self.users.start.into()..self.users.end.into(),
                _ => boundary(rank)..boundary(rank + 1),
            }
        };
        let store = &mut self.rig.store;
        let Some(name) = checkpoint else {
            let Some(start) = WarmStart::open(settings, data)? else {
                return store.load(DENSE, share(DENSE), &initial_dense_rows(settings));
            };
            let set_rows = start.rows()?;
            return (0..TABLES).try_for_each(|table| {
                store.load(table, share(table), &|first, rows| {
                    set_rows(table, first, rows);
                    Ok(())
                })
            });
        };
        let saved = SavedRows::open(checkpoint::folder_of(run, &name)?)?;
        table_specs(settings).iter().enumerate().try_for_each(|(table, spec)| {
            store.load(table, share(table), &|first, rows| saved.read(spec, first, rows))
        })
    }

    fn evaluate(&mut self, peers: &mut dyn Peers) -> Result<Report, Failure> {
        let Assignment { settings, data, level, .. } = self.assignment;
        let (Rig { store, team, compute, .. }, summary, mut runs) =
            (&mut self.rig, data.summary(), 0);
        let mut may_go_on = || {
            runs += 1;
            peers.claim(runs, 0).map(|granted| granted == runs)
        };
        let mut evaluate = |(target, users): (Target, u32)| {
            let scorer = Scorer { settings, data, level, target };
            match users {
                0 => Ok(Some(scorer.empty())),
                _ => compute.evaluate(&scorer, self.users.clone(), store, team, &mut may_go_on),
            }
        };
        let test = evaluate((Target::Test, summary.evaluated_users))?;
        let both = test.zip(evaluate((Target::Validation, summary.validated_users))?);
        Ok(both.map_or(Report::Done, |both| Report::Evaluated(Box::new(both.into()))))
    }

    fn inspect(&mut self, run: &Path, range: &StepRange, step: u64) -> Result<Report, Failure> {
        // After a stop under `asp`, this worker may be ahead of the others.
        if range.steps_before + range.from.steps + 1 != step {
            return Ok(Report::Inspected(None));
        }
        let (assignment, sampler, mut batch) =
            (self.assignment, &mut self.sampler, Batch::default());
        sampler.begin_epoch(range.epoch, &mut self.rig.team);
        let boundary = |steps: u64| {
            (steps * assignment.settings.groups_per_step() as u64).min(sampler.groups())
        };
        sampler.fill(boundary(range.from.steps)..boundary(range.from.steps + 1), &mut batch);
        let (lr, users) = (self.pace.beat(range, range.from.steps).sent.lr, self.users.clone());
        let inspection = Inspection { assignment, node: assignment.node(), users, step, lr, batch };
        inspection.carry_out(run, &mut self.rig.store).map(Report::Inspected)
    }

    /// `range.from` moves on with each step, and `range.until` comes nearer if the job pauses.
    fn train(
        &mut self,
        run: &Path,
        mut range: StepRange,
        peers: &mut dyn Peers,
    ) -> Result<Report, Failure> {
        let (reach, start) = (self.steps.reach(), range.from);
        self.rig.profiler.resume();
        let mut claim = |range: &mut StepRange| {
            let wanted = range.until.min(range.from.steps + reach);
            let granted = peers.claim(wanted, range.from.samples)?;
            range.until = if granted < wanted { granted } else { range.until };
            Ok::<_, Failure>(())
        };
        claim(&mut range)?;
        self.rig.compute.begin_range(range.from.loss_sum);
        self.steps.begin_range(&range, &mut self.sampler, &mut self.rig)?;
        while range.from.steps < range.until {
            self.steps.advance(&mut range, &self.pace, &self.sampler, &mut self.rig)?;
            claim(&mut range)?;
            if !std::mem::replace(&mut self.has_stepped, true) {
                tracing::info!("the first step is done");
            }
        }
        let Rig { store, compute, profiler, .. } = &mut self.rig;
        range.from.loss_sum = compute.end_range(range.epoch)?;
        profiler.lap(Phase::Wait);
        store.timed(profiler, Phase::Push, ParameterStore::end_range)?;
        [store.take_traffic(), compute.take_traffic()]
            .iter()
            .for_each(|traffic| range.from.traffic.absorb(traffic));
        profiler.count(range.from.steps - start.steps, range.from.samples - start.samples);
        save_profile(run, profiler).map(|()| Report::Trained(range.from))
    }
}

impl<S: RowSlab> ReadRows for ParameterStore<TABLES, S> {
    fn read(&mut self, table: usize, ids: Range<u32>) -> Result<Vec<f32>, Failure> {
        self.weights(table, ids.map(u64::from))
    }
}
