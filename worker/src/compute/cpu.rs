//! A step on the CPU: each thread computes its slices, and then updates its share of their rows.

use std::ops::Range;

use sparsemill_core::Failure;
use sparsemill_core::job::Evaluation;
use sparsemill_core::profile::{Phase, Profiler};
use sparsemill_core::settings::Settings;
use sparsemill_core::shape::{ITEMS, USERS};
use sparsemill_kernels::{SimdLevel, Team, Updater};
use sparsemill_model::folder::ReadRows;
use sparsemill_model::{DENSE, Lane, Scorer, Slice, SliceOutput, TABLES, Weights, dense_rows};
use sparsemill_store::Slab;

use super::{Compute, check_loss, evaluation_chunks};
use crate::pace::Beat;
use crate::parameters::ParameterStore;

pub struct CpuCompute {
    /// For each of the system's threads.
    lanes: Vec<Lane>,
    updaters: Vec<Updater>,
    /// For each slice.
    outputs: Vec<SliceOutput>,
    loss_sum: f64,
}

impl CpuCompute {
    pub fn new(level: SimdLevel, settings: &Settings, threads: usize) -> Self {
        let (shape, group_len) = (&settings.model.shape, settings.group_len());
        let os_threads = Team::os_threads_for(threads);
        Self {
            lanes: (0..os_threads).map(|_| Lane::new(level, shape, group_len)).collect(),
            updaters: (0..os_threads).map(|_| Updater::new(level)).collect(),
            outputs: (0..threads).map(|_| SliceOutput::default()).collect(),
            loss_sum: 0.0,
        }
    }
}

impl Compute for CpuCompute {
    type Slab = Slab;

    fn place(&self) -> &() {
        &()
    }

    fn train(
        &mut self,
        beat: &Beat,
        slices: &[Slice],
        store: &mut ParameterStore<TABLES>,
        team: &mut Team,
        profiler: &mut Profiler,
    ) -> Result<(), Failure> {
        let rows = store.rows();
        team.each_share(&mut self.lanes, &mut self.outputs, |share, lane, outputs| {
            lane.compute(&slices[share], outputs, rows, beat.regularizers)
        });
        let outputs = &self.outputs;
        let loss = check_loss(outputs.iter().map(|output| output.loss).sum(), beat)?;
        profiler.lap(Phase::Compute);
        let sources = outputs.iter().zip(slices).map(|(output, slice)| output.gradients(slice));
        let targets = store.update_targets(beat.applied);
        Updater::apply_together(team, &mut self.updaters, targets, &Vec::from_iter(sources));
        self.loss_sum += loss;
        profiler.lap(Phase::Push);
        Ok(())
    }

    fn begin_range(&mut self, loss_sum: f64) {
        self.loss_sum = loss_sum;
    }

    fn end_range(&mut self, _: u32) -> Result<f64, Failure> {
        Ok(self.loss_sum)
    }

    fn evaluate(
        &mut self,
        scorer: &Scorer,
        users: Range<u32>,
        store: &mut ParameterStore<TABLES>,
        team: &mut Team,
        may_go_on: &mut dyn FnMut() -> Result<bool, Failure>,
    ) -> Result<Option<Evaluation>, Failure> {
        evaluate(scorer, users, store, team, may_go_on)
    }
}

pub fn evaluate(
    scorer: &Scorer,
    users: Range<u32>,
    store: &mut ParameterStore<TABLES>,
    team: &mut Team,
    may_go_on: &mut dyn FnMut() -> Result<bool, Failure>,
) -> Result<Option<Evaluation>, Failure> {
    let (shape, mut evaluation) = (&scorer.settings.model.shape, scorer.empty());
    let items = &store.read(ITEMS, 0..scorer.data.items())?;
    let dense = &store.read(DENSE, 0..dense_rows(shape))?;
    for chunk in evaluation_chunks(users, scorer) {
        if !may_go_on()? {
            return Ok(None);
        }
        let users = &store.read(USERS, chunk.clone())?;
        evaluation.absorb(&scorer.evaluate(team, chunk, Weights { users, items, dense }));
    }
    Ok(Some(evaluation))
}
