//! Every table whole in this process: a row's slot is its id.

use std::ops::Range;

use sparsemill_core::Failure;
use sparsemill_core::shape::{ITEMS, USERS};
use sparsemill_kernels::{Rows, Team, Updater};
use sparsemill_model::folder::ReadRows;
use sparsemill_model::{DENSE, Slice, TABLES, initial_dense, table_specs};
use sparsemill_store::{Slab, TableSpec};

use super::{Computed, Home};
use crate::Assignment;

pub struct LocalHome {
    specs: [TableSpec; TABLES],
    slabs: [Slab; TABLES],
    updaters: Vec<Updater>,
}

impl LocalHome {
    pub fn new(assignment: Assignment, team: &mut Team) -> Result<Self, Failure> {
        let Assignment { settings, data, level, threads, .. } = assignment;
        let specs = table_specs(settings);
        let slabs = [
            random_slab(&specs[USERS], data.users(), team)?,
            random_slab(&specs[ITEMS], data.items(), team)?,
            slab_of(&specs[DENSE], &initial_dense(&settings.model.shape, settings.train.seed))?,
        ];
        Ok(Self { specs, slabs, updaters: (0..threads).map(|_| Updater::new(level)).collect() })
    }
}

fn random_slab(spec: &TableSpec, rows: u32, team: &mut Team) -> Result<Slab, Failure> {
    let mut slab = Slab::new(spec.width, spec.stride(), rows as usize)?;
    let (initialize, per_thread) =
        (spec.initializer(), (rows as usize).div_ceil(team.threads()).max(1));
    let mut parts: Vec<_> = slab.floats_mut().chunks_mut(per_thread * spec.stride()).collect();
    parts.resize_with(team.threads(), Default::default);
    team.each(&mut parts, |thread, part| {
        let keys = (thread * per_thread) as u64..;
        part.chunks_mut(spec.stride()).zip(keys).for_each(|(row, key)| initialize(key, row));
    });
    Ok(slab)
}

fn slab_of(spec: &TableSpec, weights: &[f32]) -> Result<Slab, Failure> {
    let mut slab = Slab::new(spec.width, spec.stride(), weights.len() / spec.width)?;
    for (row, weights) in
        slab.floats_mut().chunks_mut(spec.stride()).zip(weights.chunks(spec.width))
    {
        row[..spec.width].copy_from_slice(weights);
    }
    Ok(slab)
}

impl Home for LocalHome {
    fn request(&mut self, step: &mut [Slice]) -> Result<(), Failure> {
        step.iter_mut().for_each(|slice| (0..TABLES).for_each(|table| slice.place(table, |id| id)));
        Ok(())
    }

    fn acquire(&mut self) -> Result<[Rows<'_>; TABLES], Failure> {
        Ok(self.slabs.each_ref().map(Slab::rows))
    }

    fn release(
        &mut self,
        team: &mut Team,
        computed: Computed,
        next: &mut [Slice],
    ) -> Result<(), Failure> {
        let rules = self.specs.each_ref().map(|spec| spec.rule(computed.tick));
        let slabs = self.slabs.each_mut().map(Slab::rows_mut);
        team.each_sharing(&mut self.updaters, slabs, |_, updater, mut shares| {
            for (table, rows) in shares.iter_mut().enumerate() {
                updater.apply(rows, &rules[table], computed.gradients(table));
            }
        });
        self.request(next)
    }

    fn network_bytes(&self) -> u64 {
        0
    }
}

impl ReadRows for LocalHome {
    fn read(&mut self, table: usize, ids: Range<u32>) -> Result<Vec<f32>, Failure> {
        let rows = self.slabs[table].rows();
        let mut weights = Vec::with_capacity(ids.len() * rows.width());
        ids.for_each(|id| weights.extend_from_slice(rows.weights(id)));
        Ok(weights)
    }
}
