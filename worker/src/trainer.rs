//! A worker's loop: it carries out one order after another.

use std::path::Path;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::orders::{EpochStats, Order, Report};
use sparsemill_core::profile::Profiler;
use sparsemill_core::settings::Interval;
use sparsemill_core::stream::Reading;
use sparsemill_kernels::Team;
use sparsemill_proto::{Access, Member};
use sparsemill_store::checkpoint::{CheckpointDir, SavedRows};

use crate::compute::{Compute, Resources};
use crate::debug::{Inspection, save_profile};
use crate::layout::Layout;
use crate::model::{Assignment, Sampler, Share, Table, TableKind};
use crate::parameters::{Collective, ParameterStore, Partners, RowSlab, WriteBack};
use crate::remote::{Contact, Links, ServerClient, Transport};
use crate::replicas;
use crate::schedule::StepSchedule;
use crate::steps::{ActiveRange, SchedulerLink};

pub struct Worker<'a> {
    pub assignment: Assignment<'a>,
    pub run_folder: &'a Path,
    pub checkpoints: CheckpointDir,
    pub scheduler: &'a mut dyn SchedulerLink,
    /// `None` in local mode.
    pub member: Option<(&'a Member, &'a Access)>,
    /// What carries its requests, if not a connection to each of the member's servers.
    pub transport: Option<Box<dyn Transport>>,
}

impl Worker<'_> {
    /// Returns once the job is done. `take_steps` is usually [`sampled_steps`](crate::sampled_steps).
    pub fn run<S: Sampler, C: Compute>(
        mut self,
        mut sampler: S,
        (mut compute, group): (C, Option<Rc<dyn Collective<C::Slab>>>),
        mut take_steps: impl FnMut(
            &mut ActiveRange,
            &mut S,
            &mut C,
            &mut Resources<C::Slab>,
        ) -> Result<()>,
    ) -> Result<()> {
        let (node, layout) = (self.node(), Layout::of(self.assignment));
        let resources = &mut self.set_up(&layout, compute.place(), group)?;
        let Self {
            assignment: assignment @ Assignment { model, .. },
            run_folder: run,
            checkpoints,
            scheduler,
            ..
        } = self;
        let (mut schedule, tables) = (StepSchedule::new(assignment), model.tables());
        let (samples, steps_per_epoch) = (sampler.samples(), schedule.steps_per_epoch);
        let on_servers =
            (0..tables.len()).filter(|&at| is_restored_by_servers(tables, at, &resources.store));
        let on_servers = on_servers.map(|at| tables[at].spec.name.clone()).collect();
        let mut report =
            Report::Ready { data: model.data_identity(), samples, steps_per_epoch, on_servers };
        // An epoch uses nearly every row that has a number, so noting which would only cost time.
        let tracks_changes =
            matches!(model.settings().checkpoint.every, Interval::Steps(_) | Interval::Time(_));
        let (mut latest_step, mut has_trained, mut divided_epoch) = (0, false, None);
        loop {
            let (Resources { store, team, profiler }, done) = (&mut *resources, |()| Report::Done);
            let order = scheduler.answer(report)?;
            if let Order::Train(range) | Order::Inspect { range, .. } = &order
                && divided_epoch.take_if(|epoch| *epoch != range.epoch).is_some()
            {
                schedule = divide(assignment, &mut sampler, None, &[]);
            }
            let reads_weights =
                matches!(order, Order::Inspect { .. } | Order::Evaluate | Order::WriteModel { .. });
            report = match order {
                Order::Load { checkpoint } => {
                    let saved = checkpoint.map(|name| checkpoints.rows(&name)).transpose()?;
                    load(assignment, saved.as_ref(), store)?;
                    latest_step = saved.as_ref().map_or(0, SavedRows::step);
                    if tracks_changes && saved.is_some() {
                        store.track_changes();
                    }
                    Ok(Report::Done)
                }
                Order::Divide { epoch, done, segment } => {
                    let reading =
                        segment.map(|segment| sampler.read_segment(&segment)).transpose()?;
                    let total = reading
                        .as_ref()
                        .map(|it| if let Reading::Rows { count, .. } = it { *count } else { 0 });
                    (schedule, divided_epoch) =
                        (divide(assignment, &mut sampler, total, &done), Some(epoch));
                    Ok(reading.map_or(Report::Done, Report::Read))
                }
                // After a stop under `asp`, this worker may be ahead of the others.
                Order::Inspect { range, step }
                    if range.steps_before + range.from.steps + 1 != step =>
                {
                    Ok(Report::Inspected(None))
                }
                Order::Inspect { range, step } => {
                    let (steps, mut batch) = (range.from.steps, S::Batch::default());
                    sampler.begin_epoch(range.epoch, team);
                    sampler.fill(schedule.positions(steps), &mut batch);
                    let lr = schedule.step(&range, steps).sent.lr;
                    let samples = sampler.debug_samples(&batch, store)?;
                    Inspection { model, node, step, lr, samples }
                        .carry_out(run, store)
                        .map(Report::Inspected)
                }
                Order::Train(steps) => {
                    let (start, steps_done) = (steps.from, steps.steps_before + steps.from.steps);
                    if store.step() != steps_done + 1 {
                        store.start_after(steps_done)?;
                    }
                    let steps_at_start = (!has_trained).then_some(steps_done);
                    let mut range = ActiveRange {
                        steps: *steps,
                        tables,
                        schedule: &schedule,
                        scheduler,
                        steps_at_start,
                    };
                    profiler.resume();
                    take_steps(&mut range, &mut sampler, &mut compute, resources)?;
                    let (end, profiler) = (range.steps.from, &mut resources.profiler);
                    (latest_step, has_trained) =
                        (steps.steps_before + end.steps, range.steps_at_start.is_none());
                    profiler.count(end.steps - start.steps, end.samples - start.samples);
                    save_profile(run, profiler).map(|()| Report::Trained(end))
                }
                Order::Evaluate => {
                    let mut parts = 0;
                    let counts = compute.evaluate(assignment, resources, &mut || {
                        parts += 1;
                        scheduler
                            .claim(parts, &EpochStats::default())
                            .map(|granted| granted == parts)
                    })?;
                    Ok(counts.map_or(Report::Done, Report::Evaluated))
                }
                Order::FlushState => store.write_back(WriteBack::CachedState).map(done),
                Order::Save { folder, is_whole } => {
                    let mut draft = checkpoints.draft(&folder, node.label(), is_whole);
                    store.save(&mut draft, latest_step)?;
                    if tracks_changes {
                        store.track_changes();
                    }
                    let saved = draft.saved.clone();
                    scheduler.persist(draft);
                    Ok(Report::Saved(saved))
                }
                Order::PushHeldRows => {
                    replicas::check(store)?;
                    store.write_back(WriteBack::HeldRows).map(done)
                }
                // A job that is refitted gets its model from the refit.
                Order::WriteModel { epoch } if node.rank == 0 && !model.settings().train.refit => {
                    model.save(run, epoch, store, team).map(done)
                }
                Order::WriteModel { .. } | Order::Restore { .. } => Ok(Report::Done),
                Order::Exit => return Ok(()),
            }?;
            if reads_weights {
                resources.store.finish_reading()?;
            }
        }
    }

    fn node(&self) -> NodeId {
        NodeId { role: Role::Worker, rank: self.assignment.rank }
    }

    fn set_up<S: RowSlab>(
        &mut self,
        layout: &Layout,
        place: &S::Place,
        group: Option<Rc<dyn Collective<S>>>,
    ) -> Result<Resources<S>> {
        let Assignment { model, level, .. } = self.assignment;
        let specs = Vec::from_iter(model.tables().iter().map(|table| table.spec.clone()));
        let settings = model.settings();
        let servers = settings.cluster.as_ref().filter(|cluster| cluster.servers > 0);
        if let Some((cluster, (member, access))) = servers.zip(self.member) {
            self.transport =
                Some(Box::new(Links::connect(Contact::of_servers(member, cluster, access))?));
        }
        let remote = servers.zip(self.transport.take()).map(|(cluster, transport)| {
            ServerClient::new(transport, &specs, cluster.sharding, cluster.consistency)
        });
        let partners = Partners { remote: remote.transpose()?, group };
        tracing::info!("{layout}");
        let Share { groups, owned_keys } = &layout.share;
        let batches = groups.div_ceil(settings.groups_per_step() as u64);
        for table in model.tables().iter().filter(|table| table.kind == TableKind::Owned) {
            let (count, name) = (owned_keys.len(), &table.spec.name);
            tracing::info!("training {count} {name}s, in {batches} batches an epoch");
        }
        let (mut team, placements) = (Team::new(layout.threads)?, layout.placements.clone());
        let mut store = ParameterStore::new(specs, placements, partners, place, level, &mut team)?;
        store.reads_ahead = settings.tables.disk.is_some();
        Ok(Resources { store, team, profiler: Profiler::new(self.node(), settings.debug.profile) })
    }
}

/// Gives the sampler its share of an epoch, and returns that epoch's steps.
fn divide<'a>(
    assignment: Assignment<'a>,
    sampler: &mut impl Sampler,
    total: Option<u64>,
    done: &[Vec<u64>],
) -> StepSchedule<'a> {
    let (schedule, share) = StepSchedule::divided(assignment, total, done);
    sampler.set_share(share);
    schedule
}

/// Whether a worker holds its own rows is its own choice, so it restores those wherever they are.
fn is_restored_by_servers(
    tables: &[Table],
    at: usize,
    store: &ParameterStore<impl RowSlab>,
) -> bool {
    tables[at].kind != TableKind::Owned && store.placements()[at].is_on_servers()
}

/// Gives every table the rows of a checkpoint, or else its first rows.
fn load(
    Assignment { model, rank, .. }: Assignment,
    checkpoint: Option<&SavedRows>,
    store: &mut ParameterStore<impl RowSlab>,
) -> Result<()> {
    let (tables, owned) = (model.tables(), model.share(rank).owned_keys);
    let workers = model.settings().workers();
    let share = |table: usize| {
        let boundary = |rank| tables[table].rows * u64::from(rank) / u64::from(workers);
        match tables[table].kind {
            // The servers must not get rows that another worker holds.
            TableKind::Owned => owned.start.into()..owned.end.into(),
            _ => boundary(rank)..boundary(rank + 1),
        }
    };
    let Some(saved) = checkpoint else {
        model.first_rows(&mut |table, source| store.load(table, share(table), source))?;
        return model
            .first_open_rows(rank, &mut |table, keys, rows| store.assign(table, keys, rows));
    };
    tables.iter().enumerate().try_for_each(|(at, Table { spec, .. })| {
        if is_restored_by_servers(tables, at, store) {
            Ok(())
        } else if let Some(keyed) = store.keyed(at) {
            keyed.restore(saved)
        } else {
            store.load(at, share(at), &|first, rows| saved.read(spec, first, rows))
        }
    })
}
