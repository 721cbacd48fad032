//! An epoch's samples: each interaction once, shuffled, with fresh negatives.
//!
//! A negative is a hash of its interaction's number and a retry count. Checking that it is unseen
//! is cheap in user order and slow in shuffled order, so an epoch starts with a pass in user order
//! that stores each retry count. Filling a batch then reads one short record for each group.
//! `batch.cu` draws the same samples on a GPU.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::permutation::Permutation;
use sparsemill_core::random::Stream;
use sparsemill_datasets::Dataset;
use sparsemill_kernels::{Pages, Team, prefetch_for_later};
use sparsemill_ranking::{ItemSet, interactions_of, share_of};

use crate::batch::{Batch, EpochDraws};

/// After this many retries a negative is counted out among the unseen items instead.
const MAX_RETRIES: u8 = 16;
/// A record is the user, the item, and then a byte of retry count for each negative.
const RECORD_HEAD_WORDS: usize = 2;

fn record_words(negatives: usize) -> usize {
    RECORD_HEAD_WORDS + negatives.div_ceil(size_of::<u32>())
}

#[derive(Clone, Copy)]
struct Draws {
    stream: Stream,
    negatives: usize,
    items: u32,
}

impl Draws {
    #[inline]
    fn below(&self, serial: u64, negative: usize, retry: u8, bound: u32) -> u32 {
        let position = (serial * self.negatives as u64 + negative as u64) << 5 | u64::from(retry);
        self.stream.below(position, bound)
    }

    fn record_words(&self) -> usize {
        record_words(self.negatives)
    }

    fn write_records(&self, data: &Dataset, users: Range<u32>, records: &mut [u32]) {
        let mut seen = ItemSet::new(self.items);
        let serials = interactions_of(data, &users);
        let mut records = records.chunks_exact_mut(self.record_words()).zip(serials);
        for user in users {
            let items = data.train_items_of(user);
            seen.insert_all(items);
            for (&item, (record, serial)) in items.iter().zip(&mut records) {
                let (head, retries) = record.split_at_mut(RECORD_HEAD_WORDS);
                head.copy_from_slice(&[user, item]);
                let retries: &mut [u8] = &mut bytemuck::cast_slice_mut(retries)[..self.negatives];
                for (negative, stored) in retries.iter_mut().enumerate() {
                    let mut retry = 0;
                    while seen.contains(self.below(serial, negative, retry, self.items))
                        && retry < MAX_RETRIES
                    {
                        retry += 1;
                    }
                    *stored = retry;
                }
            }
            seen.remove_all(items);
        }
    }
}

/// An epoch's order of the interactions `serials`, and its stream of negatives.
fn randomness(seed: u64, epoch: u32, serials: &Range<u64>) -> (Permutation, Stream) {
    let [order, negatives] =
        ["order", "negatives"].map(|purpose| Stream::new(seed, purpose).fork(epoch.into()));
    (Permutation::new(serials.end - serials.start, order.fork(serials.start)), negatives)
}

pub fn epoch_draws(seed: u64, epoch: u32, serials: Range<u64>) -> EpochDraws {
    let (Permutation { keys, low_bits, high_bits, .. }, negatives) =
        randomness(seed, epoch, &serials);
    let groups = serials.end - serials.start;
    EpochDraws { groups, keys, low_bits, high_bits, negatives, max_retries: MAX_RETRIES }
}

/// The samples of one worker's users. They depend on the seed, the epoch, the data and those
/// users, and not on the number of threads.
pub struct Sampler<'a> {
    data: &'a Dataset,
    users: Range<u32>,
    serials: Range<u64>,
    seed: u64,
    draws: Draws,
    order: Permutation,
    records: Pages<u32>,
}

impl<'a> Sampler<'a> {
    pub fn new(data: &'a Dataset, users: Range<u32>, negatives: u32, seed: u64) -> Result<Self> {
        let serials = interactions_of(data, &users);
        let stream = Stream::new(seed, "no epoch");
        let draws = Draws { stream, negatives: negatives as usize, items: data.items() };
        let records = Pages::zeros((serials.end - serials.start) as usize * draws.record_words())?;
        Ok(Self { data, users, serials, seed, draws, order: Permutation::new(0, stream), records })
    }

    pub fn memory_bytes(data: &Dataset, users: &Range<u32>, negatives: u32) -> u64 {
        let serials = interactions_of(data, users);
        (serials.end - serials.start) * (record_words(negatives as usize) * size_of::<u32>()) as u64
    }

    /// The groups in an epoch.
    pub fn groups(&self) -> u64 {
        self.serials.end - self.serials.start
    }

    /// The samples in an epoch.
    pub fn samples(&self) -> u64 {
        let counts = self.users.clone().map(|user| self.data.train_items_of(user).len() as u64);
        let with_negatives: u64 = counts.filter(|&count| count < self.data.items().into()).sum();
        self.groups() + with_negatives * self.draws.negatives as u64
    }

    pub fn draws_of(&self, epoch: u32) -> EpochDraws {
        epoch_draws(self.seed, epoch, self.serials.clone())
    }

    pub fn begin_epoch(&mut self, epoch: u32, team: &mut Team) {
        let (order, stream) = randomness(self.seed, epoch, &self.serials);
        // An epoch goes on after a checkpoint.
        if std::mem::replace(&mut self.draws.stream, stream) == stream {
            return;
        }
        self.order = order;
        let (data, draws) = (self.data, self.draws);
        let mut rest = &mut self.records[..];
        let mut parts: Vec<_> = (0..team.threads())
            .map(|thread| {
                let users = share_of(data, &self.users, thread, team.threads());
                let serials = interactions_of(data, &users);
                let words = (serials.end - serials.start) as usize * draws.record_words();
                (users, rest.split_off_mut(..words).unwrap_or_default())
            })
            .collect();
        team.each(&mut parts, |_, (users, records)| {
            draws.write_records(data, users.clone(), records)
        });
    }

    /// Sets `batch` to the groups at `positions` in the epoch's order.
    pub fn fill(&self, positions: Range<u64>, batch: &mut Batch) {
        let (words, records, draws) = (self.draws.record_words(), &*self.records, self.draws);
        batch.clear(1 + draws.negatives);
        batch
            .serials
            .extend(positions.map(|position| self.serials.start + self.order.at(position)));
        // In a loop of their own, so that the CPU looks up many pages at once.
        for &serial in &batch.serials {
            let index = (serial - self.serials.start) as usize;
            prefetch_for_later(records.as_ptr().wrapping_add(index * words));
        }
        batch.items.resize(batch.serials.len() * batch.group_len, 0);
        let groups = batch.serials.iter().zip(batch.items.chunks_exact_mut(batch.group_len));
        for (group, (&serial, items)) in groups.enumerate() {
            let record = &records[(serial - self.serials.start) as usize * words..][..words];
            let (user, retries) = (record[0], bytemuck::cast_slice(&record[RECORD_HEAD_WORDS..]));
            batch.users.push(user);
            items[0] = record[1];
            for (negative, (item, &retry)) in items[1..].iter_mut().zip(retries).enumerate() {
                *item = if retry < MAX_RETRIES {
                    draws.below(serial, negative, retry, draws.items)
                } else {
                    self.count_out(user, serial, negative).unwrap_or(record[1])
                };
            }
            if items.get(1) == Some(&record[1]) {
                batch.lone_positives.push(group as u32);
            }
        }
    }

    /// Draws among the items that `user` has not seen, if there are any.
    #[cold]
    fn count_out(&self, user: u32, serial: u64, negative: usize) -> Option<u32> {
        let seen = self.data.train_items_of(user);
        let unseen = Some(self.data.items() - seen.len() as u32).filter(|&unseen| unseen > 0)?;
        let rank = self.draws.below(serial, negative, MAX_RETRIES + 1, unseen);
        // Finds how many seen items lie below the unseen one of that rank.
        let (mut low, mut high) = (0, seen.len() as u32);
        while low < high {
            let middle = low.midpoint(high);
            if seen[middle as usize] - middle <= rank { low = middle + 1 } else { high = middle }
        }
        Some(rank + low)
    }
}
