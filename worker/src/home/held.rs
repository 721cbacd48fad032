//! Rows that live in the worker: every table in local mode, and a worker's own users otherwise.

use std::ops::Range;

use sparsemill_core::Failure;
use sparsemill_kernels::{Rows, RowsMut, Rule, Team};
use sparsemill_proto::wire::push::Kind;
use sparsemill_store::{Slab, TableSpec, Tick};

use super::residence::Residence;
use crate::remote::Mail;

pub struct Held {
    spec: TableSpec,
    keys: Range<u64>,
    slab: Slab,
}

impl Held {
    pub fn new(spec: TableSpec, keys: Range<u64>, team: &mut Team) -> Result<Self, Failure> {
        let rows = (keys.end - keys.start) as usize;
        let mut slab = Slab::new(spec.width, spec.stride(), rows)?;
        let (initialize, per_thread) = (spec.initializer(), rows.div_ceil(team.threads()).max(1));
        let mut parts: Vec<_> = slab.floats_mut().chunks_mut(per_thread * spec.stride()).collect();
        parts.resize_with(team.threads(), Default::default);
        team.each(&mut parts, |thread, part| {
            let keys = keys.start + (thread * per_thread) as u64..;
            part.chunks_mut(spec.stride()).zip(keys).for_each(|(row, key)| initialize(key, row));
        });
        Ok(Self { spec, keys, slab })
    }
}

impl Residence for Held {
    fn rows(&self) -> Rows<'_> {
        self.slab.rows()
    }

    fn update_target(&mut self, tick: Tick) -> (RowsMut<'_>, Rule) {
        (self.slab.rows_mut(), self.spec.rule(tick))
    }

    /// A worker evaluates its own users, so nobody else needs these rows before the model is saved.
    fn end_epoch(&mut self, is_last: bool) -> usize {
        if is_last { (self.keys.end - self.keys.start) as usize } else { 0 }
    }

    fn write_back(&mut self, slots: Range<u32>, mail: &mut Mail) {
        for slot in slots {
            let row = self.slab.rows().with_state(slot);
            mail.push(Kind::Assign, self.keys.start + u64::from(slot), row.iter().copied());
        }
    }
}
