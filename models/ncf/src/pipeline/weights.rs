//! A stage's rows of the dense table. The only process of a stage holds them during a step range. Several
//! agree through the servers, as the workers of `ps` mode do.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::profile::{Phase, Profiler};
use sparsemill_core::settings::{ClusterSettings, Consistency, Settings, Stage};
use sparsemill_kernels::{Gradients, SimdLevel, Team, Updater};
use sparsemill_proto::wire::StageStep;
use sparsemill_proto::{Access, Member};
use sparsemill_store::OptimizerStep;
use sparsemill_worker::{
    BetweenSteps, Contact, Links, ParameterStore, Partners, Placement, Resident, ServerClient,
    WriteBack,
};

use crate::settings::NcfSettings;
use crate::shape::{DENSE, DENSE_ROW_WIDTH};
use crate::tables::table_specs;

pub struct Weights {
    store: ParameterStore,
    /// The step under way. There is one at all times within a range of steps.
    step: Option<Resident>,
    keys: Range<u64>,
    /// Those of the current step.
    slots: Vec<u32>,
    updater: Updater,
    team: Team,
    is_synchronous: bool,
}

impl Weights {
    pub fn connect(
        (settings, model): (&Settings, &NcfSettings),
        (cluster, stage): (&ClusterSettings, &Stage),
        level: SimdLevel,
        (member, access): (&Member, &Access),
    ) -> Result<Self> {
        let rows = model.shape.dense_rows_of(&stage.layers);
        let (keys, specs) = (rows.start as u64..rows.end as u64, table_specs(settings, model));
        // To the servers, the stages' processes are the ranks after the workers'.
        let earlier =
            cluster.whole().stages.partition_point(|&number| number < stage.number) as u32;
        let contact = Contact {
            rank: cluster.workers + earlier + member.node.rank,
            ..Contact::of_servers(member, cluster, access)
        };
        let is_synchronous = cluster.consistency == Consistency::Bsp;
        let consistency = if is_synchronous { Consistency::Bsp } else { Consistency::Asp };
        let remote = Some(<ServerClient>::new(
            Box::new(Links::connect(contact)?),
            &specs,
            cluster.sharding,
            consistency,
        )?);
        let own = if stage.processes == 1 {
            Placement::Held(keys.clone())
        } else {
            Placement::PULLED_UNSHARDED
        };
        let (placements, partners) = (
            vec![Placement::PULLED_UNSHARDED, Placement::PULLED_UNSHARDED, own],
            Partners { remote, group: None },
        );
        let mut team = Team::alone();
        let store = ParameterStore::new(specs.into(), placements, partners, &(), level, &mut team)?;
        Ok(Self {
            store,
            team,
            step: None,
            keys,
            slots: Vec::new(),
            updater: Updater::new(level),
            is_synchronous,
        })
    }

    /// Its part of the dense vector.
    pub fn floats(&self) -> Range<usize> {
        self.keys.start as usize * DENSE_ROW_WIDTH..self.keys.end as usize * DENSE_ROW_WIDTH
    }

    pub fn is_in_range(&self) -> bool {
        self.step.is_some()
    }

    /// Begins a range of steps, and its first step.
    pub fn begin_range(&mut self, first_step: u64, profiler: &mut Profiler) -> Result<()> {
        self.store.fetch_held(DENSE)?;
        self.store.start_after(first_step.saturating_sub(1))?;
        let between = self
            .store
            .begin_range(&mut self.team, |_, table, keys, _| list(&self.keys, table, keys))?;
        self.begin_step(between, profiler)
    }

    fn begin_step(&mut self, between: BetweenSteps, profiler: &mut Profiler) -> Result<()> {
        let announced = self.store.announce(between, |table, keys| list(&self.keys, table, keys));
        let step = self.step.insert(
            self.store
                .timed(profiler, Phase::Pull, |store| store.acquire(announced, &mut self.team))?,
        );
        self.slots = match self.store.placements()[DENSE].held_from() {
            Some(_) => (0..(self.keys.end - self.keys.start) as u32).collect(),
            None => self.store.slots(step, DENSE).to_vec(),
        };
        Ok(())
    }

    /// Sets its part of `dense` to the current step's weights.
    pub fn read(&self, dense: &mut [f32]) {
        let Some(step) = &self.step else { return };
        let (rows, own) =
            (self.store.rows(step)[DENSE], dense[self.floats()].chunks_mut(DENSE_ROW_WIDTH));
        own.zip(&self.slots).for_each(|(row, &slot)| row.copy_from_slice(rows.weights(slot)));
    }

    /// Ends the step, whose `gradients` are the sums over `samples`. The next begins at once: only
    /// waiting for the servers' answer notices a refusal, or sends a lost request again, and no
    /// micro-batch comes before they have a synchronous step.
    pub fn update(
        &mut self,
        (gradients, samples): (&[f32], u64),
        step: StageStep,
        profiler: &mut Profiler,
    ) -> Result<()> {
        let Some(resident) = self.step.take() else { return Ok(()) };
        let with_samples = |samples| OptimizerStep { step: step.number, lr: step.lr, samples };
        // The servers add up a synchronous step's samples, and have them from the first stage.
        let [applied, sent] =
            if self.is_synchronous { [step.samples, 0] } else { [samples; 2] }.map(with_samples);
        let source = Gradients {
            slots: &self.slots,
            values: bytemuck::cast_slice(&gradients[self.floats()]),
        };
        let (rows, rule) = &mut self.store.update_targets(&resident, applied).swap_remove(DENSE);
        self.updater.apply(rows, rule, std::iter::once(source));
        let between = self.store.timed(profiler, Phase::Push, |store| {
            store.release(resident, sent, sent, &mut self.team)
        })?;
        self.begin_step(between, profiler)
    }

    /// Returns the range's bytes once the servers have the weights.
    pub fn end_range(&mut self) -> Result<u64> {
        let Some(step) = self.step.take() else { return Ok(0) };
        self.store.end_range(step.abandon())?;
        self.store.write_back(WriteBack::HeldRows).map(|()| self.store.take_traffic().bytes)
    }
}

fn list(own: &Range<u64>, table: usize, keys: &mut Vec<u64>) {
    keys.extend(own.clone().filter(|_| table == DENSE));
}
