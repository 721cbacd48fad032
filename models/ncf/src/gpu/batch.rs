//! A batch that the host has sampled, and where its rows are.

use std::ops::Range;

use sparsemill_cuda::arguments::Candidates;

use super::arguments::Group;
use crate::batch::Batch;

/// Samples whose users and items are given as slots.
#[derive(Clone, Default)]
pub struct SlotBatch {
    pub(crate) groups: Vec<Group>,
    pub(crate) items: Vec<u32>,
    pub(crate) lists: Vec<Candidates>,
    /// The slot of each row of the dense weights.
    pub dense_slots: Vec<u32>,
}

impl SlotBatch {
    pub fn clear(&mut self) {
        self.groups.clear();
        self.items.clear();
        self.lists.clear();
        self.dense_slots.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Adds `batch`, given the slot of each of its users and items.
    pub fn extend(&mut self, batch: &Batch, [users, items]: [impl Iterator<Item = u32>; 2]) {
        let groups = users.zip(&batch.serials).enumerate();
        self.groups.extend(groups.map(|(group, (user, &serial))| Group {
            serial,
            user,
            samples: batch.samples_in(group) as u32,
        }));
        self.items.extend(items);
    }

    /// Each list's places among the samples, and its items.
    pub fn lists(&self) -> impl Iterator<Item = (Range<usize>, &[u32])> {
        let places =
            self.lists.iter().map(|list| list.first as usize..(list.first + list.count) as usize);
        places.map(|places| (places.clone(), &self.items[places]))
    }

    /// Adds one user's candidates, padded to whole groups.
    pub fn push_list(&mut self, group_len: usize, user: u32, items: &[u32]) {
        self.lists.push(Candidates { first: self.items.len() as u32, count: items.len() as u32 });
        let group = Group { serial: 0, user, samples: group_len as u32 };
        self.groups.extend(std::iter::repeat_n(group, items.len().div_ceil(group_len)));
        self.items.extend_from_slice(items);
        self.items.resize(self.groups.len() * group_len, items[0]);
    }
}
