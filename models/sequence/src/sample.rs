//! Cuts sequences into windows of at most `max_length` positions, and shuffles those. Every event but
//! a user's first is predicted once in an epoch.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::random::{Stream, scale_below};
use sparsemill_kernels::{Dropout, Team};
use sparsemill_nn::{NegativeSampler, Positive, loss_of};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::DebugSamples;

use crate::job::Job;
use crate::network::Batch;

struct Window {
    user: u32,
    /// Of its inputs in the user's sequence. Each one's target is the event after it.
    places: Range<u32>,
    /// The positions of the epoch before it.
    position: u64,
}

pub struct Sampler<'a> {
    job: &'a Job,
    rank: u32,
    negatives: NegativeSampler,
    epoch: u32,
    windows: Vec<Window>,
}

impl<'a> Sampler<'a> {
    pub fn new(job @ Job { settings, keys, data, .. }: &'a Job, rank: u32) -> Self {
        let scale = keys.temperature.recip() as f32;
        let negatives =
            NegativeSampler::new((settings, rank), data.item_counts(), scale, keys.popularity);
        Self { job, rank, negatives, epoch: 0, windows: Vec::new() }
    }

    pub fn memory_bytes(users: usize, positions: u64, max_length: u32) -> u64 {
        (2 * users as u64 + positions / u64::from(max_length)) * size_of::<Window>() as u64
    }
}

impl sparsemill_worker::Sampler for Sampler<'_> {
    type Batch = Batch;

    fn samples(&self) -> u64 {
        self.job.positions_of(self.rank)
    }

    fn begin_epoch(&mut self, epoch: u32, _: &mut Team) {
        if std::mem::replace(&mut self.epoch, epoch) == epoch {
            return;
        }
        let stream =
            |purpose| Stream::new(self.job.settings.train.seed, purpose).fork(epoch.into());
        let (cuts, longest) = (stream("cuts"), self.job.keys.max_length);
        self.windows.clear();
        for user in self.job.users_of(self.rank) {
            let len = self.job.sequence_of(user).len().saturating_sub(1) as u32;
            // A long sequence is cut at other places in each epoch, so that no event always lacks its past.
            let (mut start, mut end) =
                (0, if len > longest { 1 + cuts.below(user.into(), longest) } else { len });
            while start < len {
                self.windows.push(Window { user, places: start..end, position: 0 });
                (start, end) = (end, len.min(end + longest));
            }
        }
        let (order, mut position) = (stream("order").fork(self.rank.into()), 0);
        for at in (1..self.windows.len()).rev() {
            self.windows.swap(at, scale_below(order.bits(at as u64), at as u64 + 1) as usize);
        }
        for window in &mut self.windows {
            window.position = position;
            position += window.places.len() as u64;
        }
    }

    /// A window belongs to the slice in which it starts, so no position is computed twice.
    fn fill(&self, positions: Range<u64>, batch: &mut Batch) {
        let Job { settings, keys, data, .. } = self.job;
        let Batch { items, starts, serials, dropout, contrast } = batch;
        items.clear();
        serials.clear();
        starts.clear();
        let [first, end] = [positions.start, positions.end]
            .map(|at| self.windows.partition_point(|it| it.position < at));
        if first == end {
            return;
        }
        *dropout = Dropout::new(keys.dropout, settings.train.seed, self.epoch);
        let (mut negatives, mut targets) =
            (self.negatives.begin(contrast, self.epoch, positions.start), Vec::new());
        for &Window { user, places: Range { start, end }, .. } in &self.windows[first..end] {
            let events = &self.job.sequence_of(user)[start as usize..=end as usize];
            starts.push(items.len() as u32);
            items.extend_from_slice(&events[..events.len() - 1]);
            targets.extend_from_slice(&events[1..]);
            serials.extend((start..end).map(|place| u64::from(user) << 32 | u64::from(place)));
            let positives =
                events[1..].iter().map(|&item| Positive { item, weight: 1.0, serial: 0 });
            negatives.add(data.train_items_of(user), positives);
        }
        starts.push(items.len() as u32);
        items.extend(targets.into_iter().chain(negatives.items));
    }

    fn debug_samples(&self, batch: &Batch, weights: &mut dyn ReadRows) -> Result<DebugSamples> {
        let Job { data, network, tables, .. } = self.job;
        let pairs = batch.serials.iter().zip(&batch.items[batch.serials.len()..]);
        let fields = pairs.map(|(serial, &item)| {
            vec![data.user_id((serial >> 32) as u32).into(), data.item_id(item).into()]
        });
        let loss_sum =
            if batch.serials.is_empty() { 0.0 } else { loss_of(network, batch, tables, weights)? };
        Ok(DebugSamples { fields: fields.collect(), loss_sum })
    }
}
