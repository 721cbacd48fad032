//! Where steps come from: the host's sampler, or a graph that samples on the GPU.

mod feed;

use sparsemill_core::Failure;
use sparsemill_core::orders::StepRange;
use sparsemill_core::profile::Phase;
use sparsemill_core::settings::Settings;
use sparsemill_cuda::{PlannedSteps, Replay};
use sparsemill_datasets::sample::Sampler;
use sparsemill_model::{TABLES, table_specs};
use sparsemill_store::TableSpec;

use self::feed::Feed;
use crate::Assignment;
use crate::compute::{Compute, GpuCompute};
use crate::pace::Pace;
use crate::parameters::{NOT_PLACED, ParameterStore};
use crate::trainer::Rig;

pub trait Steps<C: Compute> {
    /// How many steps, from the next one on, a call of `advance` may commit the worker to.
    fn reach(&self) -> u64;

    fn begin_range(
        &mut self,
        range: &StepRange,
        sampler: &mut Sampler,
        rig: &mut Rig<C>,
    ) -> Result<(), Failure>;

    /// Takes one step or more, and moves `range.from` on.
    fn advance(
        &mut self,
        range: &mut StepRange,
        pace: &Pace,
        sampler: &Sampler,
        rig: &mut Rig<C>,
    ) -> Result<(), Failure>;
}

/// Each step is sampled on the host, and has its rows made resident.
pub struct Fed<'a>(Feed<'a>);

impl<'a> Fed<'a> {
    pub fn new(settings: &'a Settings, rig: &Rig<impl Compute>) -> Self {
        Self(Feed::new(settings, &rig.team, &rig.store))
    }
}

impl<C: Compute> Steps<C> for Fed<'_> {
    fn reach(&self) -> u64 {
        self.0.steps_known()
    }

    fn begin_range(
        &mut self,
        range: &StepRange,
        sampler: &mut Sampler,
        rig: &mut Rig<C>,
    ) -> Result<(), Failure> {
        sampler.begin_epoch(range.epoch, &mut rig.team);
        rig.profiler.lap(Phase::Read);
        self.0.begin_range(range, sampler, &mut rig.team, &mut rig.store);
        rig.profiler.lap(Phase::Sample);
        rig.store.timed(&mut rig.profiler, Phase::Pull, ParameterStore::begin_range)
    }

    fn advance(
        &mut self,
        range: &mut StepRange,
        pace: &Pace,
        sampler: &Sampler,
        rig: &mut Rig<C>,
    ) -> Result<(), Failure> {
        let (Rig { store, team, compute, profiler }, beat) =
            (rig, pace.beat(range, range.from.steps));
        self.0.advance(range.until, sampler, team, store);
        profiler.lap(Phase::Sample);
        store.timed(profiler, Phase::Pull, ParameterStore::acquire)?;
        let slices = self.0.current(store);
        compute.train(&beat, slices, store, team, profiler)?;
        range.from.steps += 1;
        range.from.samples += slices.iter().map(|slice| slice.batch.samples()).sum::<u64>();
        store.timed(profiler, Phase::Push, |store| {
            store.release(beat.sent).and_then(|()| store.reduce(beat.of_job))
        })
    }
}

/// For a GPU that holds every table. The host only writes the steps' plans ahead.
pub struct Replayed {
    replay: Replay,
    specs: [TableSpec; TABLES],
    step_samples: u64,
    epoch_samples: u64,
}

impl Replayed {
    pub fn new(
        Assignment { settings, data, .. }: Assignment,
        rig: &Rig<GpuCompute>,
    ) -> Result<Self, Failure> {
        let interactions = (data.train_offsets(), data.train_items(), data.items());
        let (network, groups) = (&rig.compute.network, settings.groups_per_step());
        Ok(Self {
            replay: Replay::new(network, interactions, groups)?,
            specs: table_specs(settings),
            step_samples: (groups * network.config.group_len) as u64,
            epoch_samples: 0,
        })
    }
}

impl Steps<GpuCompute> for Replayed {
    fn reach(&self) -> u64 {
        self.replay.steps_at_once()
    }

    fn begin_range(
        &mut self,
        _: &StepRange,
        sampler: &mut Sampler,
        _: &mut Rig<GpuCompute>,
    ) -> Result<(), Failure> {
        self.epoch_samples = sampler.samples();
        Ok(())
    }

    fn advance(
        &mut self,
        range: &mut StepRange,
        pace: &Pace,
        sampler: &Sampler,
        rig: &mut Rig<GpuCompute>,
    ) -> Result<(), Failure> {
        let [Some(users), Some(items), Some(dense)] = rig.store.whole() else {
            return Err(Failure::run(NOT_PLACED));
        };
        let (epoch, first) = (range.epoch, range.from.steps);
        let end = range.until.min(first + self.replay.steps_at_once());
        let planned = PlannedSteps {
            steps: first..end,
            draws: sampler.draws_of(epoch),
            regularizers: pace.beat(range, first).regularizers,
            rules: &|step| {
                let optimizer_step = pace.beat(range, step).applied;
                self.specs.each_ref().map(|spec| spec.rule(optimizer_step))
            },
        };
        self.replay.queue(&mut rig.compute.network, [users, items, dense], &planned)?;
        (range.from.steps, range.from.samples) =
            (end, self.epoch_samples.min(end * self.step_samples));
        rig.compute.catch_up(epoch).map(|()| rig.profiler.lap(Phase::Compute))
    }
}
