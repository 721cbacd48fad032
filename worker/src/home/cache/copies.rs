//! The floats of a cache: each row's copy, and the part of it that the server knows of.

use sparsemill_core::Failure;
use sparsemill_proto::wire::push::Kind;
use sparsemill_store::{Slab, TableSpec};

use crate::remote::Mail;

const PREFETCH_ROWS_AHEAD: usize = 8;

pub struct Copies {
    width: usize,
    stride: usize,
    /// Weights and optimizer state.
    pub rows: Slab,
    /// The weights as last fetched or sent. What a row has beyond these is its unsent change.
    settled: Slab,
    /// The slots that the exchange in flight brings whole rows for, and weights for.
    awaiting_whole: Vec<u32>,
    awaiting_weights: Vec<u32>,
    /// Keys and slots.
    changes_due: Vec<(u64, u32)>,
    states_due: Vec<(u64, u32)>,
}

impl Copies {
    pub fn new(spec: &TableSpec) -> Result<Self, Failure> {
        let (width, stride) = (spec.width, spec.stride());
        let (rows, settled) = (Slab::new(width, stride, 0)?, Slab::new(width, width, 0)?);
        Ok(Self {
            width,
            stride,
            rows,
            settled,
            awaiting_whole: Vec::new(),
            awaiting_weights: Vec::new(),
            changes_due: Vec::new(),
            states_due: Vec::new(),
        })
    }

    pub fn reserve(&mut self, slots: usize) -> Result<(), Failure> {
        self.rows.reserve(slots).and_then(|()| self.settled.reserve(slots))
    }

    pub fn fetch_whole(&mut self, key: u64, slot: u32, mail: &mut Mail) {
        mail.with_state.keys.push(key);
        self.awaiting_whole.push(slot);
    }

    pub fn fetch_weights(&mut self, key: u64, slot: u32, mail: &mut Mail) {
        mail.weights.keys.push(key);
        self.awaiting_weights.push(slot);
    }

    pub fn send_change(&mut self, key: u64, slot: u32) {
        self.changes_due.push((key, slot));
    }

    pub fn send_state(&mut self, key: u64, slot: u32) {
        if self.stride > self.width {
            self.states_due.push((key, slot));
        }
    }

    /// Puts what is due into `mail`, all at once so that the rows can be prefetched. It must be
    /// called before the rows next change.
    pub fn post(&mut self, mail: &mut Mail) {
        for (at, &(key, slot)) in self.changes_due.iter().enumerate() {
            self.prefetch(self.changes_due.get(at + PREFETCH_ROWS_AHEAD).map(|(_, slot)| slot));
            let (weights, mut settled) = (self.rows.rows().weights(slot), self.settled.rows_mut());
            let settled = settled.with_state(slot);
            mail.push(
                Kind::Add,
                key,
                weights.iter().zip(&*settled).map(|(weight, settled)| weight - settled),
            );
            settled.copy_from_slice(weights);
        }
        self.changes_due.clear();
        for (key, slot) in self.states_due.drain(..) {
            mail.push(
                Kind::AssignState,
                key,
                self.rows.rows().with_state(slot)[self.width..].iter().copied(),
            );
        }
    }

    /// Updates made while the weights were on their way are kept, on top of them.
    pub fn receive(&mut self, mail: &Mail) {
        for (at, fetched) in mail.with_state.values.chunks(self.stride).enumerate() {
            self.prefetch(self.awaiting_whole.get(at + PREFETCH_ROWS_AHEAD));
            let slot = self.awaiting_whole[at];
            self.rows.rows_mut().with_state(slot).copy_from_slice(fetched);
            self.settled.rows_mut().with_state(slot).copy_from_slice(&fetched[..self.width]);
        }
        for (at, fetched) in mail.weights.values.chunks(self.width).enumerate() {
            self.prefetch(self.awaiting_weights.get(at + PREFETCH_ROWS_AHEAD));
            let (slot, mut rows, mut settled) =
                (self.awaiting_weights[at], self.rows.rows_mut(), self.settled.rows_mut());
            for ((weight, settled), &fetched) in
                rows.with_state(slot).iter_mut().zip(settled.with_state(slot)).zip(fetched)
            {
                *weight = fetched + (*weight - std::mem::replace(settled, fetched));
            }
        }
        self.awaiting_whole.clear();
        self.awaiting_weights.clear();
    }

    fn prefetch(&self, slot: Option<&u32>) {
        if let Some(&slot) = slot {
            self.rows.rows().prefetch(slot);
            self.settled.rows().prefetch(slot);
        }
    }
}
