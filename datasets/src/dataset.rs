//! Interactions after the split, in the form that training and evaluation read.

use std::fmt;
use std::path::PathBuf;

use sparsemill_core::orders::DataIdentity;
use sparsemill_core::random::mix;

use crate::column::{Column, Lists, span};
use crate::ids::IdList;
use crate::summary::Summary;

/// In the fingerprint, stands for a user who has no test item, or no validation item.
const NO_ITEM: u32 = u32::MAX;

/// In a sequence, it stands before the events from the date of `data.holdout` on.
pub(crate) const TEST_DATE: u32 = u32::MAX;

/// Users and items are numbered from 0 in sorted order of their original ids. An accessor
/// panics on a number outside that range, as indexing does.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) user_ids: IdList,
    pub(crate) item_ids: IdList,
    /// Empty for an item with no title.
    pub(crate) titles: IdList,
    pub(crate) train: Lists,
    /// Each user's training, validation and test items, in that order, and each oldest first.
    pub(crate) positives: Lists,
    /// The same with each repeat of an item in its place. It is empty for a user who has no repeats.
    pub(crate) sequences: Lists,
    /// Parallel to the items of `positives`; empty with no weight column.
    pub(crate) weights: Column<f32>,
    pub(crate) validation_counts: Column<u32>,
    pub(crate) negatives: Lists,
    pub(crate) dislikes: Lists,
    pub(crate) unlisted_dislikes: Vec<(String, String)>,
    pub(crate) item_counts: Column<u32>,
    pub(crate) fingerprint: u64,
    pub(crate) source_fingerprint: u64,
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

    /// Ascending and distinct. Empty for a user who has only held-out items, or only dislikes.
    #[inline]
    pub fn train_items_of(&self, user: u32) -> &[u32] {
        self.train.get(user)
    }

    /// The training items, oldest first. Ties, and data with no order, go by a hash of the ids.
    #[inline]
    pub fn history_of(&self, user: u32) -> &[u32] {
        &self.positives_of(user)[..self.train_items_of(user).len()]
    }

    /// Parallel to [`Self::history_of`], if there is a weight column. Each is finite and above 0.
    #[inline]
    pub fn weights_of(&self, user: u32) -> Option<&[f32]> {
        Some(&self.positive_weights(user)?[..self.train_items_of(user).len()])
    }

    /// Whether the order of a history means anything.
    #[inline]
    pub fn has_order(&self) -> bool {
        self.summary.has_order
    }

    /// Oldest first.
    #[inline]
    pub fn validation_items(&self, user: u32) -> &[u32] {
        let untrained = &self.positives_of(user)[self.train_items_of(user).len()..];
        &untrained[..self.validation_counts[user as usize] as usize]
    }

    /// Oldest first.
    #[inline]
    pub fn test_items(&self, user: u32) -> &[u32] {
        let untrained = &self.positives_of(user)[self.train_items_of(user).len()..];
        &untrained[self.validation_counts[user as usize] as usize..]
    }

    /// The history, then the validation items, and then the test items. No item is there twice.
    #[inline]
    pub fn positives_of(&self, user: u32) -> &[u32] {
        self.positives.get(user)
    }

    /// The first `count` of [`Self::positives_of`] with their repeats, up to where the next one first
    /// occurs, or to the date on which the test begins.
    pub fn sequence_of(&self, user: u32, count: usize) -> &[u32] {
        let (positives, sequence) = (self.positives_of(user), self.sequences.get(user));
        if sequence.is_empty() {
            return &positives[..count];
        }
        let end = sequence
            .iter()
            .position(|item| *item == TEST_DATE || Some(item) == positives.get(count));
        &sequence[..end.unwrap_or(sequence.len())]
    }

    /// All of a user's events, or nothing if they are just [`Self::positives_of`].
    pub fn repeats_of(&self, user: u32) -> Vec<u32> {
        self.sequences.get(user).iter().copied().filter(|&item| item != TEST_DATE).collect()
    }

    /// Parallel to [`Self::positives_of`], if there is a weight column.
    #[inline]
    pub fn positive_weights(&self, user: u32) -> Option<&[f32]> {
        self.summary.weighted.then(|| &self.weights[span(&self.positives.offsets, user)])
    }

    /// The items that the user last rated below `data.min_rating`, ascending.
    #[inline]
    pub fn disliked(&self, user: u32) -> &[u32] {
        self.dislikes.get(user)
    }

    /// The user id and item id of each dislike whose user or item has no positive, and so no number.
    pub fn unlisted_dislikes(&self) -> &[(String, String)] {
        &self.unlisted_dislikes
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

    /// The fingerprint of the data as it was read, before any [merge](Self::merged_with) or refit.
    pub fn source_fingerprint(&self) -> u64 {
        self.source_fingerprint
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
        DataIdentity::new(fingerprint, size)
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
        hash = self.absorb_held_out(hash, Self::test_items);
        // Stored checkpoints hold the fingerprints of splits with no validation items or weights.
        if self.summary.validated_users > 0 {
            hash = self.absorb_held_out(hash, Self::validation_items);
        }
        if self.summary.weighted {
            let weights: &[u32] = bytemuck::cast_slice(&self.weights);
            hash = absorb(absorb(hash, &self.positives.items), weights);
        }
        hash
    }

    /// With at most one item a user, the hash is that of the first release.
    fn absorb_held_out(&self, hash: u64, items_of: fn(&Self, u32) -> &[u32]) -> u64 {
        let lists = (0..self.users()).map(|user| items_of(self, user));
        let firsts = lists.clone().map(|items| items.first().copied().unwrap_or(NO_ITEM));
        let hash = absorb(hash, &Vec::from_iter(firsts));
        if lists.clone().any(|items| items.len() > 1) { lists.fold(hash, absorb) } else { hash }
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
