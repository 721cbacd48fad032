//! The floats of a cache: each row's copy, and the part of it that the server knows of.

use sparsemill_core::Failure;
use sparsemill_proto::wire::push::Kind;
use sparsemill_store::TableSpec;

use crate::home::RowSlab;
use crate::remote::Mail;

pub struct Copies<S> {
    width: usize,
    stride: usize,
    /// Weights and optimizer state.
    pub rows: S,
    /// The weights as last fetched or sent. What a row has beyond these is its unsent change.
    settled: S,
    /// The slots that the exchange in flight brings whole rows for, and weights for.
    awaiting_whole: Vec<u32>,
    awaiting_weights: Vec<u32>,
    /// Keys and slots.
    changes_due: (Vec<u64>, Vec<u32>),
    states_due: (Vec<u64>, Vec<u32>),
}

impl<S: RowSlab> Copies<S> {
    pub fn new(spec: &TableSpec, slots: usize, place: &S::Place) -> Result<Self, Failure> {
        let (width, stride) = (spec.width, spec.stride());
        let (rows, settled) =
            (S::zeros(place, width, stride, slots)?, S::zeros(place, width, width, slots)?);
        Ok(Self {
            width,
            stride,
            rows,
            settled,
            awaiting_whole: Vec::new(),
            awaiting_weights: Vec::new(),
            changes_due: Default::default(),
            states_due: Default::default(),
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
        self.changes_due.extend([(key, slot)]);
    }

    pub fn send_state(&mut self, key: u64, slot: u32) {
        if self.stride > self.width {
            self.states_due.extend([(key, slot)]);
        }
    }

    /// Puts what is due into `mail`, all at once so that the rows can be prefetched, or cross from a
    /// GPU in one copy. It must be called before the rows next change.
    pub fn post(&mut self, mail: &mut Mail) -> Result<(), Failure> {
        let ((keys, slots), changes) = (&mut self.changes_due, mail.pushes_mut(Kind::Add));
        changes.keys.append(keys);
        self.rows.take_changes(&mut self.settled, slots, &mut changes.values)?;
        slots.clear();
        let ((keys, slots), states) = (&mut self.states_due, mail.pushes_mut(Kind::AssignState));
        states.keys.append(keys);
        self.rows.read(slots, self.width..self.stride, &mut states.values)?;
        slots.clear();
        Ok(())
    }

    /// Updates made while the weights were on their way are kept, on top of them.
    pub fn receive(&mut self, mail: &Mail) -> Result<(), Failure> {
        self.rows.admit(&mut self.settled, &self.awaiting_whole, &mail.with_state.values)?;
        self.rows.renew(&mut self.settled, &self.awaiting_weights, &mail.weights.values)?;
        self.awaiting_whole.clear();
        self.awaiting_weights.clear();
        Ok(())
    }
}
