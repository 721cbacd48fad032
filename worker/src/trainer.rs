//! A worker's loop: it carries out one order after another.

use std::path::Path;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::orders::{Order, Report};
use sparsemill_core::profile::Profiler;
use sparsemill_kernels::Team;
use sparsemill_proto::{Access, Member};
use sparsemill_store::checkpoint::{self, SavedRows};

use crate::compute::{Compute, Resources};
use crate::debug::{Inspection, save_profile};
use crate::layout::Layout;
use crate::model::{Assignment, Sampler, Share, Table, TableKind};
use crate::parameters::{Collective, ParameterStore, Partners, RowSlab, WriteBack};
use crate::remote::{Contact, ServerClient};
use crate::replicas;
use crate::schedule::StepSchedule;
use crate::steps::{ActiveRange, SchedulerLink};

pub struct Worker<'a> {
    pub assignment: Assignment<'a>,
    pub run_folder: &'a Path,
    pub scheduler: &'a mut dyn SchedulerLink,
    /// `None` in local mode.
    pub member: Option<(&'a Member, &'a Access)>,
}

impl Worker<'_> {
    /// Returns once the job is done. `take_steps` is usually [`sampled_steps`](crate::sampled_steps).
    pub fn run<S: Sampler, C: Compute>(
        self,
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
            scheduler,
            ..
        } = self;
        let (mut schedule, tables) = (StepSchedule::new(assignment), model.tables());
        let (samples, steps_per_epoch) = (sampler.samples(), schedule.steps_per_epoch);
        let mut report = Report::Ready { data: model.data_identity(), samples, steps_per_epoch };
        let (mut steps_at_start, mut divided_epoch) = (None, None);
        loop {
            let (Resources { store, team, profiler }, done) = (&mut *resources, |()| Report::Done);
            let (order, mut divide) = (scheduler.answer(report)?, |done: &[Vec<u64>]| {
                let (divided, share) = StepSchedule::divided(assignment, done);
                schedule = divided;
                sampler.set_share(share);
            });
            match &order {
                Order::Divide { epoch, done } => {
                    divided_epoch = Some(*epoch);
                    divide(done);
                }
                Order::Train(range) | Order::Inspect { range, .. }
                    if divided_epoch.take_if(|epoch| *epoch != range.epoch).is_some() =>
                {
                    divide(&[])
                }
                _ => {}
            }
            let schedule = &schedule;
            let reads_weights =
                matches!(order, Order::Inspect { .. } | Order::Evaluate | Order::WriteModel { .. });
            report = match order {
                Order::Load { checkpoint, steps } => {
                    let folder = checkpoint.map(|name| checkpoint::folder_of(run, &name));
                    load(assignment, folder.transpose()?.map(SavedRows::open).transpose()?, store)?;
                    steps_at_start = Some(steps);
                    store.start_after(steps).map(done)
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
                    let (start, steps_at_start) = (steps.from, &mut steps_at_start);
                    let mut range =
                        ActiveRange { steps: *steps, tables, schedule, scheduler, steps_at_start };
                    profiler.resume();
                    take_steps(&mut range, &mut sampler, &mut compute, resources)?;
                    let (end, profiler) = (range.steps.from, &mut resources.profiler);
                    profiler.count(end.steps - start.steps, end.samples - start.samples);
                    save_profile(run, profiler).map(|()| Report::Trained(end))
                }
                Order::Evaluate => {
                    let mut parts = 0;
                    let counts = compute.evaluate(assignment, resources, &mut || {
                        parts += 1;
                        scheduler.claim(parts, 0).map(|granted| granted == parts)
                    })?;
                    Ok(counts.map_or(Report::Done, Report::Evaluated))
                }
                Order::FlushState => store.write_back(WriteBack::CachedState).map(done),
                Order::Save { folder } => {
                    store.save(&checkpoint::folder_of(run, &folder)?, node).map(Report::Saved)
                }
                Order::PushHeldRows => {
                    replicas::check(store)?;
                    store.write_back(WriteBack::HeldRows).map(done)
                }
                // A job that is refitted gets its model from the refit.
                Order::WriteModel { epoch } if node.rank == 0 && !model.settings().train.refit => {
                    model.save(run, epoch, store).map(done)
                }
                Order::WriteModel { .. } | Order::Divide { .. } => Ok(Report::Done),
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
        &self,
        layout: &Layout,
        place: &S::Place,
        group: Option<Rc<dyn Collective<S>>>,
    ) -> Result<Resources<S>> {
        let Assignment { model, level, .. } = self.assignment;
        let specs = Vec::from_iter(model.tables().iter().map(|table| table.spec.clone()));
        let settings = model.settings();
        let servers = settings.cluster.as_ref().filter(|cluster| cluster.servers > 0);
        let remote = servers.zip(self.member).map(|(cluster, (member, access))| {
            let contact = Contact::of_servers(member, cluster, access);
            ServerClient::connect(contact, &specs, cluster.sharding, cluster.consistency)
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
        let store = ParameterStore::new(specs, placements, partners, place, level, &mut team)?;
        Ok(Resources { store, team, profiler: Profiler::new(self.node(), settings.debug.profile) })
    }
}

/// Gives every table the rows of a checkpoint, or else its first rows.
fn load(
    Assignment { model, rank, .. }: Assignment,
    checkpoint: Option<SavedRows>,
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
    tables.iter().enumerate().try_for_each(|(at, Table { spec, kind, .. })| match kind {
        TableKind::Open => {
            store.keyed(at).into_iter().for_each(|table| table.index.clear());
            saved.for_each_run(spec, (rank, workers), |keys, rows| store.assign(at, keys, rows))
        }
        _ => store.load(at, share(at), &|first, rows| saved.read(spec, first, rows)),
    })
}
