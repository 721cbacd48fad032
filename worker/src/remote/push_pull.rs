//! What one table sends and receives in an exchange, as whole rows, before any sharding.

use sparsemill_proto::wire::{Staleness, push::Kind};

/// In the order of their numbers on the wire.
pub const PUSH_KINDS: [Kind; 5] =
    [Kind::Gradient, Kind::Add, Kind::Assign, Kind::AssignState, Kind::Sight];

#[derive(Default)]
pub struct PushList {
    pub keys: Vec<u64>,
    pub values: Vec<f32>,
    /// Empty, or for each key how many updates its row stands for, which only [`PushPull::staleness`]
    /// has sent. For sightings, how many there were.
    pub updates: Vec<u32>,
    /// The share of the servers' optimizer state that stays when it is assigned.
    pub keep: f32,
}

/// Sending takes the keys, and receiving sets the rest.
#[derive(Default)]
pub struct PullList {
    pub keys: Vec<u64>,
    pub values: Vec<f32>,
    /// With [`PushPull::staleness`], each row's count of updates.
    pub updates: Vec<u32>,
}

#[derive(Default)]
pub struct PushPull {
    pushes: [PushList; PUSH_KINDS.len()],
    pub weights: PullList,
    pub with_state: PullList,
    /// Keys that a later exchange will pull. Sending takes them.
    pub read_ahead: Vec<u64>,
    /// Has the servers count the pushed updates, and give the pulled rows' counts. Sending takes it.
    pub staleness: Option<Staleness>,
    /// Has a pulled key that lacks a row give zeros. Sending takes it.
    pub without_creating: bool,
    /// Asks which rows have become stale since the last time. Sending takes it.
    pub watches: bool,
    /// The answer to that: some keys, or any row at all.
    pub stale_keys: Vec<u64>,
    pub all_are_stale: bool,
}

impl PushPull {
    #[inline]
    pub fn pushes_mut(&mut self, kind: Kind) -> &mut PushList {
        &mut self.pushes[kind as usize]
    }

    pub fn pulls_mut(&mut self, with_state: bool) -> &mut PullList {
        if with_state { &mut self.with_state } else { &mut self.weights }
    }

    /// An evicted row's state goes with its change, and is not counted again.
    pub fn rows_pushed(&self) -> u64 {
        self.pushes[..Kind::AssignState as usize].iter().map(|list| list.keys.len() as u64).sum()
    }

    pub fn rows_pulled(&self) -> u64 {
        (self.weights.keys.len() + self.with_state.keys.len()) as u64
    }
}
