//! The floats of a cache: each row's copy, and the part of it that the server knows of.

use sparsemill_core::Result;
use sparsemill_proto::wire::push::Kind;
use sparsemill_store::TableSpec;

use crate::parameters::RowSlab;
use crate::remote::PushPull;

pub struct Copies<S> {
    width: usize,
    stride: usize,
    /// Weights and optimizer state.
    pub rows: S,
    /// The weights as last fetched or sent. What a row has beyond these is its unsent change.
    synced: S,
    /// The slots that the exchange in flight brings whole rows for, and weights for.
    awaiting_whole: Vec<u32>,
    awaiting_weights: Vec<u32>,
    /// The slots whose floats the next `post` is to read.
    changes_due: Vec<u32>,
    states_due: Vec<u32>,
    /// What each of those changes is multiplied by.
    factors: Vec<f32>,
}

impl<S: RowSlab> Copies<S> {
    pub fn new(spec: &TableSpec, slots: usize, place: &S::Place) -> Result<Self> {
        let (width, stride) = (spec.width, spec.stride());
        let (rows, synced) =
            (S::zeros(place, width, stride, slots)?, S::zeros(place, width, width, slots)?);
        Ok(Self {
            width,
            stride,
            rows,
            synced,
            awaiting_whole: Vec::new(),
            awaiting_weights: Vec::new(),
            changes_due: Vec::new(),
            states_due: Vec::new(),
            factors: Vec::new(),
        })
    }

    pub fn reserve(&mut self, slots: usize) -> Result<()> {
        self.rows.reserve(slots).and_then(|()| self.synced.reserve(slots))
    }

    pub fn fetch_whole(&mut self, key: u64, slot: u32, push_pull: &mut PushPull) {
        push_pull.with_state.keys.push(key);
        self.awaiting_whole.push(slot);
    }

    pub fn fetch_weights(&mut self, key: u64, slot: u32, push_pull: &mut PushPull) {
        push_pull.weights.keys.push(key);
        self.awaiting_weights.push(slot);
    }

    pub fn send_change(
        &mut self,
        key: u64,
        slot: u32,
        (updates, factor): (u32, f32),
        push_pull: &mut PushPull,
    ) {
        let changes = push_pull.pushes_mut(Kind::Add);
        changes.keys.push(key);
        changes.updates.push(updates);
        self.changes_due.push(slot);
        self.factors.push(factor);
    }

    /// The share `keep` of the server's state stays. It is the same for all states of one message.
    pub fn send_state(&mut self, key: u64, slot: u32, keep: f32, push_pull: &mut PushPull) {
        if self.stride > self.width {
            let states = push_pull.pushes_mut(Kind::AssignState);
            states.keys.push(key);
            states.keep = keep;
            self.states_due.push(slot);
        }
    }

    /// Puts the floats that are due into `push_pull`, all at once so that the rows can be prefetched, or
    /// cross from a GPU in one copy. It must be called before the rows next change.
    pub fn fill_pushes(&mut self, push_pull: &mut PushPull) -> Result<()> {
        let changes = &mut push_pull.pushes_mut(Kind::Add).values;
        self.rows.take_changes(&mut self.synced, &self.changes_due, changes)?;
        for (change, factor) in changes.rchunks_mut(self.width).zip(self.factors.drain(..).rev()) {
            if factor != 1.0 {
                change.iter_mut().for_each(|float| *float *= factor);
            }
        }
        self.changes_due.clear();
        let states = &mut push_pull.pushes_mut(Kind::AssignState).values;
        self.rows.read(&self.states_due, self.width..self.stride, states)?;
        self.states_due.clear();
        Ok(())
    }

    /// Takes in the rows that came, and reports each one's slot and count of updates. Updates made
    /// while the weights were on their way are kept, on top of them.
    pub fn receive(
        &mut self,
        push_pull: &PushPull,
        mut fetched: impl FnMut(u32, u32),
    ) -> Result<()> {
        for (slots, pulled) in [
            (&self.awaiting_whole, &push_pull.with_state),
            (&self.awaiting_weights, &push_pull.weights),
        ] {
            let counts = pulled.updates.iter().copied().chain(std::iter::repeat(0));
            slots.iter().zip(counts).for_each(|(&slot, updates)| fetched(slot, updates));
        }
        self.rows.admit(&mut self.synced, &self.awaiting_whole, &push_pull.with_state.values)?;
        self.rows.renew(&mut self.synced, &self.awaiting_weights, &push_pull.weights.values)?;
        self.awaiting_whole.clear();
        self.awaiting_weights.clear();
        Ok(())
    }
}
