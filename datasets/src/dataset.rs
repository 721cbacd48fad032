//! Interactions after the split, in the form that training and evaluation read.

use std::fmt;
use std::path::PathBuf;

use sparsemill_core::orders::DataIdentity;
use sparsemill_core::random::mix;

use crate::column::{Column, Lists};
use crate::ids::IdList;
use crate::summary::Summary;

/// In `held_out` and `validation`, marks a user who has no such item.
pub(crate) const NO_ITEM: u32 = u32::MAX;

/// Users and items are numbered from 0 in sorted order of their original ids. An accessor
/// panics on a number outside that range, as indexing does.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) user_ids: IdList,
    pub(crate) item_ids: IdList,
    /// Empty for an item with no title.
    pub(crate) titles: IdList,
    pub(crate) train: Lists,
    pub(crate) held_out: Column<u32>,
    pub(crate) validation: Column<u32>,
    pub(crate) negatives: Lists,
    pub(crate) item_counts: Column<u32>,
    pub(crate) fingerprint: u64,
    pub(crate) summary: Summary,
    pub(crate) source_files: Vec<PathBuf>,
    /// The file that it is mapped from, if any.
    pub(crate) cache_entry: Option<PathBuf>,
}

impl Dataset {
    #[inline]
    pub fn users(&self) -> u32 {
        self.summary.users
    }

    #[inline]
    pub fn items(&self) -> u32 {
        self.summary.items
    }

    /// Where each user's items start in [`Self::train_items`], and then where the last one's end.
    #[inline]
    pub fn train_offsets(&self) -> &[u64] {
        &self.train.offsets
    }

    /// Every user's training items, user after user.
    #[inline]
    pub fn train_items(&self) -> &[u32] {
        &self.train.items
    }

    /// Ascending and distinct. Empty only for a user whom a given split tests but never trains.
    #[inline]
    pub fn train_items_of(&self, user: u32) -> &[u32] {
        self.train.get(user)
    }

    #[inline]
    pub fn held_out(&self, user: u32) -> Option<u32> {
        Some(self.held_out[user as usize]).filter(|&item| item != NO_ITEM)
    }

    /// Under `data.validation: last`. It is neither a training item nor the held-out one.
    #[inline]
    pub fn validation_item(&self, user: u32) -> Option<u32> {
        Some(self.validation[user as usize]).filter(|&item| item != NO_ITEM)
    }

    /// As in the file, so the list may hold repeats or the held-out item.
    #[inline]
    pub fn given_negatives(&self, user: u32) -> &[u32] {
        self.negatives.get(user)
    }

    /// The length of the longest given list, if the split came with negatives.
    #[inline]
    pub fn given_negative_count(&self) -> Option<u32> {
        self.summary.given_negatives
    }

    /// Training interactions per item.
    #[inline]
    pub fn item_counts(&self) -> &[u32] {
        &self.item_counts
    }

    #[inline]
    pub fn user_id(&self, user: u32) -> &str {
        self.user_ids.get(user)
    }

    #[inline]
    pub fn item_id(&self, item: u32) -> &str {
        self.item_ids.get(item)
    }

    /// Free of control characters, and no part of the fingerprint.
    pub fn item_title(&self, item: u32) -> Option<&str> {
        Some(self.titles.get(item)).filter(|title| !title.is_empty())
    }

    /// A hash of the ids and the split, whatever the host, the file's format or its row order.
    #[inline]
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    pub fn identity(&self) -> DataIdentity {
        let counts = [self.users().into(), self.items().into(), self.summary.interactions];
        Self::identity_of(format!("{:016x}", self.fingerprint), counts)
    }

    pub fn identity_of(
        fingerprint: String,
        [users, items, interactions]: [u64; 3],
    ) -> DataIdentity {
        let size = format!("{users} users, {items} items and {interactions} interactions");
        DataIdentity { fingerprint, size }
    }

    #[inline]
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The files that it was read from; none for generated data.
    pub fn source_files(&self) -> &[PathBuf] {
        &self.source_files
    }

    pub(crate) fn hash_content(&self) -> u64 {
        let mut hash = 0;
        for ids in [&self.user_ids, &self.item_ids] {
            hash = absorb(absorb(hash, &ids.offsets), ids.text.as_bytes());
        }
        for lists in [&self.train, &self.negatives] {
            hash = absorb(absorb(hash, &lists.offsets), &lists.items);
        }
        hash = absorb(hash, &self.held_out);
        // Stored checkpoints hold the fingerprints of splits that have no validation items.
        if self.summary.validated_users > 0 { absorb(hash, &self.validation) } else { hash }
    }
}

fn absorb<T: Copy + Into<u64>>(hash: u64, values: &[T]) -> u64 {
    let start = mix(hash ^ !(values.len() as u64));
    values.iter().fold(start, |hash, &value| mix(hash ^ value.into()))
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dataset").field("summary", &self.summary).finish_non_exhaustive()
    }
}
