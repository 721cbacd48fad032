//! Taking a range of steps, as far as the scheduler lets a worker go.

use std::time::Instant;

use sparsemill_core::Result;
use sparsemill_core::orders::{EpochStats, Order, Report, StepRange};
use sparsemill_core::profile::Phase;
use sparsemill_proto::Member;
use sparsemill_store::checkpoint::Draft;

use crate::batches::BatchQueue;
use crate::compute::{Compute, Resources};
use crate::model::{Batch, Sampler, Table};
use crate::schedule::{StepSchedule, TrainStep};

/// The scheduler, as a worker sees it. A failure of either call stops the worker.
pub trait SchedulerLink {
    /// Answers the last order, and waits for the next.
    fn answer(&mut self, report: Report) -> Result<Order>;

    /// Asks to go on to `steps` of the epoch's steps, and returns how far the worker may go.
    /// `done` is its part of the epoch so far.
    fn claim(&mut self, steps: u64, done: &EpochStats) -> Result<u64>;

    /// Has the current order's draft made durable, while the worker goes on.
    fn persist(&mut self, draft: Draft);
}

impl SchedulerLink for &Member {
    fn answer(&mut self, report: Report) -> Result<Order> {
        self.report(&report);
        self.next_order()
    }

    fn claim(&mut self, steps: u64, done: &EpochStats) -> Result<u64> {
        Member::claim(self, steps, done)
    }

    fn persist(&mut self, draft: Draft) {
        Member::persist(self, draft)
    }
}

/// A range of steps that is being taken.
pub struct ActiveRange<'a> {
    /// `from` moves on with each step, and `until` comes nearer if the job pauses.
    pub steps: StepRange,
    pub(crate) tables: &'a [Table],
    pub(crate) schedule: &'a StepSchedule<'a>,
    pub(crate) scheduler: &'a mut dyn SchedulerLink,
    /// The optimizer's steps when the range began, if this is the worker's first and has had no step.
    pub(crate) steps_at_start: Option<u64>,
}

impl ActiveRange<'_> {
    /// Commits the worker to up to `count` more steps, and returns whether there is one to take.
    pub fn claim(&mut self, count: u64) -> Result<bool> {
        let StepRange { steps_before, from, until, .. } = &mut self.steps;
        if self.steps_at_start.take_if(|start| *steps_before + from.steps > *start).is_some() {
            tracing::info!("the first step is done");
        }
        let wanted = (from.steps + count).min(*until);
        let granted = self.scheduler.claim(wanted, from)?;
        *until = if granted < wanted { granted } else { *until };
        Ok(from.steps < *until)
    }

    /// The step that follows `steps` others of the epoch.
    pub fn step(&self, steps: u64) -> TrainStep {
        self.schedule.step(&self.steps, steps)
    }
}

/// Takes steps that the host samples: each has its rows made resident, is computed, and hands its
/// gradients back. A family may use a function of its own instead, such as one that has a GPU
/// sample too.
pub fn sampled_steps<S: Sampler, C: Compute<Batch = S::Batch>>(
    range: &mut ActiveRange,
    sampler: &mut S,
    compute: &mut C,
    resources: &mut Resources<C::Slab>,
) -> Result<()> {
    let Resources { store, team, profiler } = resources;
    let has_step = range.claim(1 + store.steps_ahead() as u64)?;
    sampler.begin_epoch(range.steps.epoch, team);
    profiler.lap(Phase::Read);
    // What evaluation moved is not training's.
    sampler.take_traffic();
    let mut batches = BatchQueue::new(
        (&*sampler, range.schedule),
        (range.tables, store),
        (team.threads(), compute.slices(team.threads())),
        range.steps.from.steps,
    );
    std::thread::scope(|scope| {
        batches.prefetch(scope, range.steps.until)?;
        take_steps((range, has_step), batches, compute, resources)
    })?;
    range.steps.from.traffic.absorb(&sampler.take_traffic());
    Ok(())
}

fn take_steps<S: Sampler, C: Compute<Batch = S::Batch>>(
    (range, mut has_step): (&mut ActiveRange, bool),
    mut batches: BatchQueue<S>,
    compute: &mut C,
    resources: &mut Resources<C::Slab>,
) -> Result<()> {
    let Resources { store, team, profiler } = resources;
    // A step is sampled, and its rows are asked for, this many steps before it is taken.
    let ahead = store.steps_ahead();
    (0..ahead).for_each(|_| batches.advance(range.steps.until, team));
    profiler.lap(Phase::Sample);
    let mut between = store.timed(profiler, Phase::Pull, |store| {
        store.begin_range(team, |step, table, keys, team| {
            batches.list_keys(1 + step, table, keys, team)
        })
    })?;
    team.take_turn_times();
    let start = Instant::now();
    while has_step {
        let Resources { store, team, profiler } = resources;
        let step = range.step(range.steps.from.steps);
        batches.advance(range.steps.until, team);
        let announced =
            store.announce(between, |table, keys| batches.list_keys(ahead, table, keys, team));
        profiler.lap(Phase::Sample);
        let resident =
            store.timed(profiler, Phase::Pull, |store| store.acquire(announced, team))?;
        let (slices, done) = (batches.current(store, &resident, team)?, &mut range.steps.from);
        profiler.lap(Phase::Pull);
        done.loss_sum += compute.train(&step, slices, &resident, resources)?;
        done.samples += slices.iter().map(|slice| slice.batch.samples()).sum::<u64>();
        done.steps += 1;
        between = resources.store.timed(&mut resources.profiler, Phase::Push, |store| {
            store.release(resident, step.sent, step.of_job, &mut resources.team)
        })?;
        has_step = range.claim(1 + ahead as u64)?;
    }
    if let Some(times) = resources.team.take_turn_times() {
        let [whole, all, slowest] =
            [start.elapsed(), times.all_threads, times.slowest_threads].map(|it| it.as_secs_f64());
        tracing::info!(
            "the steps took {whole:.6} s, their threads {all:.6} s, and the slowest of those {slowest:.6} s"
        );
    }
    let (Resources { store, profiler, .. }, done) = (resources, &mut range.steps.from);
    let (loss, traffic) = compute.finish(range.steps.epoch)?;
    profiler.lap(Phase::Wait);
    store.timed(profiler, Phase::Push, |store| store.end_range(between))?;
    done.traffic.absorb(&store.take_traffic());
    done.traffic.absorb(&traffic);
    done.loss_sum += loss;
    Ok(())
}
