//! Training samples, in groups of one positive and its negatives.

use sparsemill_core::random::Stream;

/// All that fixes an epoch's order and negatives, for a sampler on a GPU.
#[derive(Clone, Copy, Debug)]
pub struct EpochDraws {
    pub groups: u64,
    /// The shuffle's Feistel network.
    pub keys: [u64; 6],
    pub low_bits: u32,
    pub high_bits: u32,
    pub negatives: Stream,
    pub max_retries: u8,
}

/// A group shares its user, so the user's row is read and multiplied once for all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// Samples in a group: one more than the negatives per positive.
    pub group_len: usize,
    /// One for each group.
    pub users: Vec<u32>,
    /// `group_len` for each group, the positive first.
    pub items: Vec<u32>,
    /// Each group's position among all interactions, which fixes its dropout.
    pub serials: Vec<u64>,
    /// The groups, ascending, whose user has seen every item. Only their positive counts; the
    /// places of their negatives repeat it.
    pub lone_positives: Vec<u32>,
}

impl Batch {
    /// For checking kernels: ids below `rows`, so with repeats, and now and then a lone positive.
    pub fn random(groups: usize, group_len: usize, rows: u32, stream: Stream) -> Self {
        let ids = |label, count: usize| {
            (0..count as u64).map(|n| stream.fork(label).below(n, rows)).collect()
        };
        let is_lone = |&group: &u32| stream.fork(12).below(group.into(), 9) == 0;
        Self {
            group_len,
            users: ids(10, groups),
            items: ids(11, groups * group_len),
            serials: (0..groups as u64).map(|group| stream.bits(group)).collect(),
            lone_positives: (0..groups as u32).filter(is_lone).collect(),
        }
    }

    pub fn clear(&mut self, group_len: usize) {
        self.group_len = group_len;
        self.users.clear();
        self.items.clear();
        self.serials.clear();
        self.lone_positives.clear();
    }

    /// Leaves out the places of missing negatives. A step's mean is over all places, `items.len()`,
    /// which any worker can work out for any other.
    pub fn samples(&self) -> u64 {
        (self.items.len() - self.lone_positives.len() * self.group_len.saturating_sub(1)) as u64
    }

    /// How many samples of a group count.
    pub fn samples_in(&self, group: usize) -> usize {
        if self.lone_positives.binary_search(&(group as u32)).is_ok() { 1 } else { self.group_len }
    }
}

impl sparsemill_worker::Batch for Batch {
    type Key = u32;

    fn samples(&self) -> u64 {
        Self::samples(self)
    }

    fn keys(&self, table: usize) -> &[u32] {
        [&self.users, &self.items][table]
    }
}
